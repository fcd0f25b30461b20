"""Runs language models from GGUF files, safetensors folders and the Hugging Face hub.

For example:

    import tensorweld

    model = tensorweld.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    for text in model.stream([{"role": "user", "content": "Why is the sky blue?"}]):
        print(text, end="")
"""

from ._errors import (
    ContextOverflowError,
    DeviceError,
    Error,
    HubError,
    InvalidArgumentError,
    ModelError,
    QueueFullError,
    ResourceError,
)
from ._messages import Message
from ._model import Model, Prompt, load
from ._native import __version__
from ._options import EmbedOptions, GenerateOptions, LoadOptions, RerankOptions
from ._reply import Piece, Reply, Stream, ToolCall

__all__ = [
    "ContextOverflowError",
    "DeviceError",
    "EmbedOptions",
    "Error",
    "GenerateOptions",
    "HubError",
    "InvalidArgumentError",
    "LoadOptions",
    "Message",
    "Model",
    "ModelError",
    "Piece",
    "Prompt",
    "QueueFullError",
    "Reply",
    "RerankOptions",
    "ResourceError",
    "Stream",
    "ToolCall",
    "__version__",
    "load",
]
