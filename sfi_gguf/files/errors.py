"""Why a file gives no text."""

from collections.abc import Iterator
from contextlib import contextmanager

from sfi_gguf.errors import InputError


class NoText(InputError):
    """A file that a folder passes over without naming it. `kind` is "binary" or "empty"."""

    def __init__(self, message: str, kind: str = "binary") -> None:
        super().__init__(message)
        self.kind = kind


@contextmanager
def parsing(name: str, kind: str) -> Iterator[None]:
    """A damaged file can raise nearly anything in a parser."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except RecursionError:
        raise InputError(f"{name} is nested too deeply to be read; save it as text") from None
    except Exception as error:
        raise InputError(f"{name} is a damaged {kind} ({error!s:.80}); get another copy, or save it as text") from error
