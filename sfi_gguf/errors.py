"""The errors that sfi-gguf raises on purpose. Each message names the cause and the way out."""


class SfiError(Exception):
    """Base class. The command line prints one of these as a single line."""


class ModelError(SfiError, ValueError):
    """A model cannot be found, downloaded, converted, loaded or run."""


class InputError(SfiError, ValueError):
    """A file, prompt or option cannot be used."""


class ContextError(InputError):
    """A prompt of `n_tokens` leaves no room for a reply in a context of at most `limit`."""

    def __init__(self, message: str, n_tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.n_tokens = n_tokens
        self.limit = limit


class FilesTooLong(ContextError):
    """The files are what does not fit. `seconds` is about what each `overflow` that gets round it would take."""

    def __init__(
        self, message: str, n_tokens: int = 0, limit: int = 0, seconds: dict[str, float] | None = None
    ) -> None:
        super().__init__(message, n_tokens, limit)
        self.seconds = seconds or {}


class StateError(SfiError, RuntimeError):
    """A saved state or conversation cannot be read or written."""
