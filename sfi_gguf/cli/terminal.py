"""All that the commands print. Control sequences in a reply, a file name or an error never reach the terminal."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from rich.console import Console

# Without its introducer (ESC, or an 8-bit control), the rest of a sequence is harmless, however it is split.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` without control characters other than tab and newline."""
    return _CONTROLS.sub("", text)


def encodable(text: str) -> str:
    """Bytes that the locale cannot decode arrive as lone surrogates, and on Windows a typed emoji as a pair."""
    try:
        return text.encode(errors="surrogateescape").decode(errors="replace")
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def shortened(text: str, n_chars: int) -> str:
    """On one line."""
    line = " ".join(printable(text[: 4 * n_chars]).split())
    return line if len(line) <= n_chars and len(text) <= 4 * n_chars else f"{line[: n_chars - 3]}..."


def size(n_bytes: int) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 999.5e6 else f"{n_bytes / 1e6:.0f} MB"


def tell(text: str) -> None:
    """Prints one line on stderr."""
    print(_line(text), file=sys.stderr, flush=True)


def note(text: str, style: str = "dim") -> None:
    """A line that is not the model's: dim on a terminal, and else in brackets."""
    if console := styled_console(sys.stderr):
        console.print(_line(text), style=style, soft_wrap=True)
    else:
        tell(f"[{text}]")


def warn(text: str) -> None:
    note(text, "yellow")


def styled_console(file: TextIO) -> Console | None:
    """None unless `file` is a terminal that can move its cursor."""
    if not file.isatty():
        return None
    from rich.console import Console

    console = Console(file=file, force_terminal=True, markup=False, emoji=False, highlight=False)
    return None if console.is_dumb_terminal or console.legacy_windows else console


def print_table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> None:
    """Plain columns, which never cut a name that the user wants to copy."""
    from tabulate import tabulate

    sides = ["right" if i in right else "left" for i in range(len(rows[0]))]
    print(tabulate([list(map(_line, row)) for row in rows], tablefmt="plain", colalign=sides, disable_numparse=True))


def _line(text: str) -> str:
    return printable(text).replace("\n", " ").encode(errors="backslashreplace").decode()


def new_bar(**settings: Any) -> Any:
    """On stderr, and only on a terminal. Each update may redraw it, so it needs no thread to watch it."""
    from tqdm import tqdm

    tqdm.monitor_interval = 0
    return tqdm(leave=False, disable=None, miniters=0, **settings)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Gives `show(label, share done)`."""
    layout = "{desc:<42.42} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with new_bar(total=1000, bar_format=layout, smoothing=0) as bar:

        def show(label: str, share: float) -> None:
            bar.set_description_str(label, refresh=False)
            bar.update(int(1000 * share) - bar.n)

        yield show


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        # Above a progress bar. A server outlives its terminal, and a lost line must not fail a request.
        with suppress(OSError), tqdm.external_write_mode(file=sys.stderr):
            note(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "dim")


@contextmanager
def notices_shown() -> Iterator[None]:
    """Prints the library's warnings, and what it downloads, on stderr."""
    handler, library, models = _Notices(), logging.getLogger("sfi_gguf"), logging.getLogger("sfi_gguf.models")
    level = models.level
    library.addHandler(handler)
    models.setLevel(logging.INFO)
    try:
        yield
    finally:
        library.removeHandler(handler)
        models.setLevel(level)


@contextmanager
def download_bar() -> Iterator[Callable[[int, int], None]]:
    """Gives `show(bytes done, total)`, which draws a bar for each file."""
    bar: Any = None

    def show(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and done < total:
            bar = new_bar(total=total, initial=done, unit="B", unit_scale=True)
        elif bar is not None:
            bar.update(done - bar.n)
            if done == total:
                bar = bar.close()

    try:
        yield show
    finally:
        if bar is not None:
            bar.close()
