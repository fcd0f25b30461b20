"""A reply, as it streams and when it is whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from . import _native
from ._errors import Error


class ToolCall(NamedTuple):
    """A model's request to run a tool."""

    id: str
    name: str
    arguments: str
    """The text of a JSON object, which is incomplete if the reply was cut off inside it."""


class Piece(NamedTuple):
    """More of a reply. A `call` has the name of a tool, and its `arguments` follow."""

    kind: Literal["reasoning", "answer", "call", "arguments"]
    text: str


@dataclass(frozen=True)
class Reply:
    """A finished reply. It prints as its answer."""

    answer: str
    reasoning: str
    text: str
    """Everything that was generated, tags included."""
    calls: list[ToolCall]
    tokens: list[int]
    """The generated ids, with the end token if there was one."""
    logprobs: list[float]
    """The log-probability of each token, if `logprobs` asked for them."""
    top_logprobs: list[list[tuple[int, float]]]
    """For each of those, the likeliest ids with their log-probabilities, best first."""
    finish: Literal["stop", "length", "context", "cancelled"]
    seed: int
    """The seed that reproduces the reply."""
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens were in the prefix cache."""
    prefill_rate: float | None
    """Tokens prefilled per second."""
    decode_rate: float | None
    """Tokens generated per second, after the first."""

    def __str__(self) -> str:
        return self.answer

    def message(self) -> dict[str, Any]:
        """The reply as a message of the conversation, for the next prompt."""
        message: dict[str, Any] = {"role": "assistant", "content": self.answer}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls
            ]
        return message


class Stream:
    """A reply that is under way, and an iterator over the text of its answer.

    The model never waits for the text to be taken. Dropping the stream, or leaving its `with` block, cancels the reply.
    """

    def __init__(self, generation: _native.Generation) -> None:
        # The generation keeps the model loaded, so the reply takes its place at the end.
        self._state: _native.Generation | Reply = generation

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(piece.text for piece in self.pieces() if piece.kind == "answer")

    def pieces(self) -> Iterator[Piece]:
        """The rest of the reply, with its reasoning and its calls."""
        while not isinstance(self._state, Reply):
            if piece := self._advance(self._state, skips_pieces=False):
                yield piece

    def wait(self) -> Reply:
        """The whole reply, once it has ended."""
        while not isinstance(self._state, Reply):
            self._advance(self._state, skips_pieces=True)
        return self._state

    def cancel(self) -> None:
        """Ends the reply, from any thread. What it has so far can still be read."""
        if not isinstance(state := self._state, Reply):
            state.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _advance(self, generation: _native.Generation, *, skips_pieces: bool) -> Piece | None:
        """Waits for the next piece, or for the end."""
        update = generation.next(skips_pieces)
        if update is None:
            raise Error("the reply has ended with an error")
        if isinstance(update, tuple):
            return Piece(*update)
        calls = [ToolCall(*call) for call in update.pop("calls")]
        self._state = Reply(calls=calls, **update)
        return None
