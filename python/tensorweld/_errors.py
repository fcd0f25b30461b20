"""The exceptions. The extension module raises them by name."""


class Error(Exception):
    """The base of all that the engine raises."""


class InvalidArgumentError(Error, ValueError):
    """An option, a prompt, a schema or an image cannot be used."""


class ContextOverflowError(InvalidArgumentError):
    """An input needs a context of `needed` tokens, and the limit is `context`."""

    def __init__(self, message: str, needed: int, context: int) -> None:
        # Pickling passes these to the constructor again.
        super().__init__(message, needed, context)
        self.needed = needed
        self.context = context

    def __str__(self) -> str:
        return str(self.args[0])


class ModelError(Error):
    """A model's files cannot be read, are damaged, or use something that is not supported."""


class HubError(Error):
    """A hub id could not be turned into files."""


class ResourceError(Error, MemoryError):
    """The model or its sequences do not fit in memory, or the system refused a thread."""


class DeviceError(Error):
    """A GPU is missing, is out of memory, or was lost. The message has the remedy."""


class QueueFullError(Error):
    """Too many requests are waiting. One may be made again when another has ended."""
