"""What every reader has at hand: the file's name, its limits, and ways to say why there is no text, or less of it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from sfi_gguf.errors import InputError
from sfi_gguf.files.pictures import Picture

MAX_BYTES = 32 << 20  # of text: about 8 million tokens, more than any model's context
MAX_IMPLIED_CELLS = 200_000  # those that a span or a repeat stands for, beyond ten for each that is written out


class NoText(InputError):
    """A file that a folder passes over without naming it. `kind` is why, such as "binary" or "empty"."""

    def __init__(self, message: str, kind: str = "binary") -> None:
        super().__init__(message)
        self.kind = kind


@dataclass
class Reading:
    """One file on its way to text."""

    name: str
    inner: Callable[[bytes, str], str] = lambda *_: ""  # the text of a file that it holds, from its bytes and name
    pictures: list[Picture] | None = None  # that its text has marks for; None if only text is wanted
    left_out: dict[str, None] = field(default_factory=dict)
    _n_implied: int = 0

    def leave_out(self, what: str) -> None:
        self.left_out[what] = None

    def embedded(self, data: bytes, name: str) -> str:
        """An attachment that cannot be read does not spoil the rest."""
        try:
            return self.inner(data, name)
        except InputError as error:
            self.leave_out(f"{name} ({error.kind if isinstance(error, NoText) else error})")
            return ""

    def joined(self, parts: Iterable[str], between: str) -> str:
        kept, size = [], 0
        for part in filter(None, parts):
            kept.append(part)
            self.check_text(size := size + len(part))
        return between.join(kept)

    def check_text(self, size: int) -> None:
        if size > MAX_BYTES:
            raise InputError(f"{self.name} has over {MAX_BYTES >> 20} MiB of text, too much for a context; give a part")

    def count_cells(self, n_in_grid: int, n_written: int) -> None:
        """A few bytes can stand for millions of cells."""
        self._n_implied += n_in_grid - 10 * n_written
        if self._n_implied > MAX_IMPLIED_CELLS:
            raise InputError(f"{self.name} has over {MAX_IMPLIED_CELLS:,} repeated or empty cells; give a part of it")

    @contextmanager
    def parsing(self, kind: str) -> Iterator[None]:
        """A damaged file can raise nearly anything in a parser. A panic in Rust is not even an `Exception`."""
        try:
            yield
        except RecursionError:
            raise InputError(f"{self.name} is nested too deeply to be read; save it as text") from None
        except (InputError, MemoryError):
            raise
        except BaseException as error:
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            way_out = "get another copy, or save it as text"
            raise InputError(f"{self.name} is a damaged {kind} ({error!s:.80}); {way_out}") from error
