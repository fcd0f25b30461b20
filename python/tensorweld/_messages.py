"""Reads a conversation in the form of OpenAI's chat API."""

import base64
import binascii
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ._errors import InvalidArgumentError

Message: TypeAlias = Mapping[str, Any]
"""A `role` and `content`, and optionally `name`, `reasoning_content`, `tool_calls` and `tool_call_id`."""

KEYS = {"role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id"}


class Turn(NamedTuple):
    """A message as the extension module takes it."""

    role: str
    # A string is text. An image is a path, or the bytes of its file.
    parts: list[str | Path | bytes]
    name: str | None
    reasoning: str | None
    # The id, the name and the arguments of each call.
    calls: list[tuple[str, str, str]]
    call_id: str | None


def read_message(message: Message) -> Turn:
    if unknown := [key for key, value in message.items() if key not in KEYS and value is not None]:
        raise InvalidArgumentError(f"a message cannot have {unknown[0]!r}; its keys are {', '.join(sorted(KEYS))}")
    content = message.get("content") or ""
    try:
        return Turn(
            role=message["role"],
            parts=[content] if isinstance(content, str) else [read_part(part) for part in content],
            name=message.get("name"),
            reasoning=message.get("reasoning_content"),
            calls=[read_call(call) for call in message.get("tool_calls") or []],
            call_id=message.get("tool_call_id"),
        )
    except KeyError as missing:
        raise InvalidArgumentError(f"a message, or a part of it, lacks {missing}") from None


def read_part(part: Mapping[str, Any]) -> str | Path | bytes:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image", "image": image}:
            return image if isinstance(image, bytes) else Path(image)
        case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:"):
            try:
                return base64.b64decode(url.partition(",")[2])
            except binascii.Error as why:
                raise InvalidArgumentError(f"an image's data: URL must hold base64: {why}") from None
    raise InvalidArgumentError(
        f"a part of a message must be a text, an image, or an image_url with a data: URL, and not {part!r:.80}"
    )


def read_call(call: Mapping[str, Any]) -> tuple[str, str, str]:
    arguments = call["function"]["arguments"]
    return call["id"], call["function"]["name"], arguments if isinstance(arguments, str) else json.dumps(arguments)
