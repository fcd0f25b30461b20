"""Loading a model, and what it can then do."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsIndex, TypeAlias, Unpack

from . import _native
from ._errors import InvalidArgumentError
from ._messages import Message, read_message
from ._options import EmbedOptions, GenerateOptions, LoadOptions, RerankOptions, StrPath
from ._reply import Reply, Stream

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import NDArray

Prompt: TypeAlias = str | Iterable[SupportsIndex] | Iterable[Message]
"""Plain text to continue, token ids, or messages for the chat template."""

MAX_TOKEN_ID = 2**32 - 1


def load(
    model: StrPath,
    *,
    progress: Callable[[Literal["download", "kernels", "weights"], int, int], object] | None = None,
    **options: Unpack[LoadOptions],
) -> Model:
    """Loads a GGUF file, a safetensors folder, or a hub id such as `owner/repo[@revision][:quant]`.

    `progress` is called with a stage, what is done of it, and its total. If it raises, the load is given up.
    """
    return Model(_native.load(model, dict(options), progress))


class Model:
    """A model in memory, from `load`. Any number of threads may use it at once, and their requests are batched."""

    def __init__(self, native: _native.Model) -> None:
        self._native = native

    @property
    def device(self) -> str:
        """Where the model runs, such as `cpu (avx2, 8 threads)`."""
        return self._native.device

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._native.context

    @property
    def vocabulary(self) -> int:
        """The number of logits in a row."""
        return self._native.vocabulary

    @property
    def embedding_size(self) -> int | None:
        """The number of values in a vector, if this is an embedding model."""
        return self._native.embedding_size

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Stream:
        """Starts a reply, and returns once it is in the queue. Replies that are under way together share a batch."""
        if isinstance(prompt, str):
            return Stream(self._native.generate(prompt, [], dict(options)))
        if isinstance(prompt, Mapping | bytes):
            raise TypeError(f"a prompt is a str, token ids or a list of messages, and not {type(prompt).__name__}")
        items: list[Any] = list(prompt)
        if items and all(isinstance(item, Mapping) for item in items):
            return Stream(self._native.generate(None, [read_message(item) for item in items], dict(options)))
        return Stream(self._native.generate(token_ids(items), [], dict(options)))

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Reply:
        """The whole reply to a prompt."""
        with self.stream(prompt, **options) as stream:
            return stream.wait()

    def embed(
        self, inputs: str | Iterable[str | Iterable[SupportsIndex]], **options: Unpack[EmbedOptions]
    ) -> NDArray[float32]:
        """The vector of one text, or `[inputs, dimensions]` for several texts or lists of token ids."""
        if isinstance(inputs, str):
            return self.embed([inputs], **options).reshape(-1)
        plain = [item if isinstance(item, str) else token_ids(item) for item in inputs]
        return to_numpy(self._native.embed(plain, dict(options)))

    def rerank(self, query: str, documents: Iterable[str], **options: Unpack[RerankOptions]) -> NDArray[float32]:
        """Each document's relevance to the query, in the documents' order. A higher score is more relevant."""
        listed = [documents] if isinstance(documents, str) else list(documents)
        return to_numpy(self._native.rerank(query, listed, dict(options)))

    def logits(
        self, prompt: str | Iterable[SupportsIndex], *, images: Sequence[StrPath | bytes] = ()
    ) -> NDArray[float32]:
        """The logits after each token, as `[tokens, vocabulary]`. Each image fills a run of the image token."""
        tokens = self.tokenize(prompt) if isinstance(prompt, str) else token_ids(prompt)
        return to_numpy(self._native.logits(tokens, images))

    def tokenize(self, text: str, *, add_bos: bool = True) -> list[int]:
        """The token ids of plain text, after the BOS token if the model has one."""
        return self._native.tokenize(text, add_bos)

    def detokenize(self, tokens: Iterable[SupportsIndex]) -> str:
        """The text of token ids, with special tokens spelled out."""
        return self._native.detokenize(token_ids(tokens))

    def close(self) -> None:
        """Frees the model, once the replies that are under way have ended. Dropping it does the same."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def token_ids(tokens: Iterable[SupportsIndex]) -> list[int]:
    ids = [operator.index(token) for token in tokens]
    if wrong := [token for token in ids if not 0 <= token <= MAX_TOKEN_ID]:
        raise InvalidArgumentError(f"{wrong[0]} is not a token id")
    return ids


def to_numpy(array: _native.Array) -> NDArray[float32]:
    # The command imports this package too, and would start more slowly with NumPy.
    import numpy

    return numpy.asarray(array)
