"""Reads a file within a limit, and hands it to the reader of its format."""

import logging
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import BinaryIO, NamedTuple

from sfi_gguf.errors import InputError
from sfi_gguf.files import archive, notebook, office, pdf, plain, web
from sfi_gguf.files.errors import NoText, parsing

MAX_BYTES = 32 << 20  # about 8 million tokens, more than any model's context
MAX_RICH_BYTES = 512 << 20  # pictures and fonts are most of a PDF, an Office file or a notebook
STDIN = "standard input"

_log = logging.getLogger("sfi_gguf")
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "an old Office file, or one with a password; save it as DOCX, XLSX or PPTX without one",
    b"\x1f\x8b": "compressed; unpack it",
}
_RTF = b"{\\rtf"
_NOISE = re.compile(r"[\x00\x07\x1a\ufeff]")  # stray NULs, bells, DOS end marks, byte-order marks


class Extracted(NamedTuple):
    text: str  # with `\n` line ends, and no blank lines round it
    first_line: int  # where that starts in the file
    guessed: str | None  # the legacy encoding that it was taken to have


def read_document(name: str | os.PathLike[str], encoding: str | None = None) -> str:
    """The text of a file, or of standard input for `-`."""
    found = extract(read_bytes(name := os.fspath(name)), label(name), encoding)
    tell_guesses({label(name): found.guessed})
    return found.text


def extract(data: bytes, name: str, encoding: str | None = None, *, may_be_binary: bool = False) -> Extracted:
    """The content tells the format. Only a web page and a notebook, which are also text, go by their names."""
    _check_size(len(data), data, name)
    for magic, kind in _REFUSED.items():
        if data.startswith(magic):
            raise NoText(f"{name} is {kind}")
    guessed = None
    if pdf.is_pdf(data):
        with parsing(name, "PDF"):
            text = _joined(pdf.extract(data, name), "\n\n", name)
    elif archive.is_archive(data):
        with parsing(name, "Office file or book"):
            text = _joined(*archive.extract(data, name), name)
    elif data.startswith(_RTF):
        with parsing(name, "RTF file"):
            text = _joined(office.rtf(data, name), "", name)
    else:
        text, guessed = plain.decode(data, name, encoding, may_be_binary)
        text = _without_markup(text.lstrip("\ufeff"), name)
    text = _NOISE.sub("", plain.ESCAPES.sub("", text)).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = unicodedata.normalize("NFC", text).rstrip()  # models learned composed accents
    if not (body := text.lstrip("\n")):
        raise NoText(f"{name} is empty; give a file with text in it", "empty")
    return Extracted(body, 1 + len(text) - len(body), guessed)


def first_few(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def tell_guesses(encodings: dict[str, str | None]) -> None:
    if guesses := [f"{name} as {encoding}" for name, encoding in encodings.items() if encoding]:
        way_out = "if that is wrong, give --encoding (encoding=), which is utf-8 for UTF-8 with a broken byte"
        _log.warning("read %s; %s", first_few(guesses), way_out)


def label(name: str) -> str:
    """On one line, and valid in UTF-8."""
    return STDIN if name == "-" else re.sub(r"[\x00-\x1f]", "?", name.encode(errors="replace").decode())


def read_bytes(name: str) -> bytes:
    if name == "-":
        return _read_limited(sys.stdin.buffer, STDIN, 0)
    if os.path.isdir(name or "."):  # noqa: PTH112  pathlib raises for a name that is too long
        raise InputError(f"{name or '.'} is a folder; give a file")
    try:
        with Path(name).open("rb") as file:
            return _read_limited(file, label(name), os.fstat(file.fileno()).st_size)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {label(name):.200}: {getattr(error, 'strerror', error)}") from error


def _read_limited(file: BinaryIO, name: str, size: int) -> bytes:
    """`size` is 0 for a pipe."""
    head = file.read(2048)
    return head + file.read(_check_size(size, head, name) + 1 - len(head))


def _check_size(size: int, head: bytes, name: str) -> int:
    """Returns the limit."""
    is_rich = pdf.is_pdf(head) or archive.is_archive(head) or head.startswith(_RTF) or _suffix(name) == ".ipynb"
    if size > (limit := MAX_RICH_BYTES if is_rich else MAX_BYTES):
        raise InputError(f"{name} is over {limit >> 20} MiB, more than a context holds; give a part of it")
    return limit


def _without_markup(text: str, name: str) -> str:
    if _suffix(name) == ".ipynb" and text.strip():
        with parsing(name, "notebook"):
            return _joined(notebook.extract(text), "\n\n", name)
    if _suffix(name) in (".html", ".htm", ".xhtml") or (not _suffix(name) and web.is_html(text)):
        with parsing(name, "web page"):
            return web.markdown(text) or text  # a page that is all script can only be asked about as code
    return text


def _joined(parts: Iterable[str], between: str, name: str) -> str:
    kept, size = [], 0
    for part in filter(None, parts):
        kept.append(part)
        if (size := size + len(part)) > MAX_BYTES:
            raise InputError(f"{name} has over {MAX_BYTES >> 20} MiB of text, more than a context holds; give a part")
    return between.join(kept)


def _suffix(name: str) -> str:
    return PurePath(name).suffix.lower()
