"""Reads a file within a limit, and hands it to the reader of its format."""

import codecs
import logging
import os
import re
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import BinaryIO, NamedTuple

from sfi_gguf.errors import InputError
from sfi_gguf.files import layout, notebook, pictures, plain
from sfi_gguf.files.pictures import Picture
from sfi_gguf.files.reading import MAX_BYTES, NoText, Reading

MAX_RICH_BYTES = 512 << 20  # pictures and fonts are most of a PDF, an Office file, a notebook or a mailbox
MAX_NESTING = 4  # of files in files
STDIN = "standard input"

_log = logging.getLogger("sfi_gguf")
_STARTS = {
    "PDF": re.compile(rb"(?:\xef\xbb\xbf)?\s{0,1024}%PDF-\d"),
    "Office file or book": re.compile(rb"PK\x03\x04"),
    "Office file": re.compile(rb"\xd0\xcf\x11\xe0"),
    "RTF file": re.compile(rb"\{\\rtf"),
    "picture": pictures.START,
}
_SUFFIXES = {".ipynb": "notebook"} | dict.fromkeys((".eml", ".mbox", ".mht", ".mhtml"), "mail file")
_MAIL = re.compile(rb"(?i)(?!From [0-9a-f]{40} )(?:(?:From |[\w-]+:|[ \t]).*\n){0,200}MIME-Version:")  # not Git's patch
_HTML = re.compile(r"\s*(?:<\?xml[^>]*>\s*)?<(?:!doctype\s+html|html[\s>])", re.IGNORECASE)
_NOISE = re.compile(r"[\x00\x07\x1a\ufeff]")  # stray NULs, bells, DOS end marks, byte-order marks
_PILE = re.compile(r"([^\w\s]{64})")  # such as accents, which take quadratic time to compose unless they are split


class Extracted(NamedTuple):
    text: str  # with `\n` line ends, and no blank lines round it
    first_line: int  # where that starts in the file
    guessed: str | None  # the legacy encoding that it was taken to have
    left_out: list[str]  # such as "hidden rows"
    pictures: tuple[Picture, ...] = ()  # that the text has marks for


def read_document(name: str | os.PathLike[str], encoding: str | None = None) -> str:
    """The text of a file, or of standard input for `-`."""
    found = extract(read_bytes(name := os.fspath(name)), label(name), encoding)
    tell({label(name): found})
    return found.text


def extract(
    data: bytes,
    name: str,
    encoding: str | None = None,
    *,
    may_be_binary: bool = False,
    sees: bool = False,
    depth: int = 0,
) -> Extracted:
    """Only for one who `sees` does it take a picture, or scanned pages."""
    guessed: str | None = None

    def inner(content: bytes, inner_name: str) -> str:
        nonlocal guessed
        if depth == MAX_NESTING:
            raise InputError(f"it lies over {MAX_NESTING} files deep")
        given = None if content.startswith(codecs.BOM_UTF8) else encoding
        found = extract(content, label(inner_name), given, may_be_binary=True, depth=depth + 1)
        guessed = found.guessed or guessed
        for what in found.left_out:
            reading.leave_out(f"{what} in {inner_name}")
        return found.text

    _check_size(len(data), data, name)
    if data.startswith(b"\x1f\x8b"):
        raise NoText(f"{name} is compressed; unpack it")
    reading, kind = Reading(name, inner, [] if sees else None), _kind(data, name)
    if kind in (None, "notebook"):
        text, guessed = plain.decode(data, name, encoding, may_be_binary)
        text = _without_markup(text.lstrip("\ufeff"), reading)
    else:
        text = _from_bytes(data, str(kind), reading)
    text = _NOISE.sub("", plain.ESCAPES.sub("", text)).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    found_pictures = {each.digest: each for each in reading.pictures or ()}
    if not text.isascii():  # models learned composed accents
        text = pictures.MARK.sub(lambda mark: mark[0] * (mark[1] in found_pictures), text)
        text = "".join(unicodedata.normalize("NFC", part) for part in _PILE.split(text))
    if not (body := (text := text.rstrip()).lstrip("\n")):
        but = f" but for {first_few(list(reading.left_out))}" if reading.left_out else ""
        raise NoText(f"{name} is empty{but}; give a file with text in it", "empty")
    return Extracted(body, 1 + len(text) - len(body), guessed, list(reading.left_out), tuple(found_pictures.values()))


def _kind(data: bytes, name: str) -> str | None:
    """The content tells the format. Only those that are also text go by their names."""
    if kind := next((kind for kind, start in _STARTS.items() if start.match(data)), None):
        return kind
    return _SUFFIXES.get(_suffix(name)) if _suffix(name) else "mail file" if _MAIL.match(data[:65536]) else None


def _from_bytes(data: bytes, kind: str, reading: Reading) -> str:
    if kind == "picture":
        if reading.pictures is None:
            raise NoText(f"{reading.name} is a picture, and only text can be read here")
        try:
            reading.pictures += pictures.read(data, reading.name)
        except InputError as error:
            raise NoText(str(error), "unreadable image") from error
        pages = (f"{layout.mark('Page', each.page)}\n" * bool(each.page) + each.mark for each in reading.pictures)
        return "\n\n".join(pages)
    if kind == "PDF":
        from sfi_gguf.files import pdf

        with reading.parsing(kind):
            return pdf.extract(data, reading)
    if kind == "mail file":
        from sfi_gguf.files import mail

        with reading.parsing(kind):
            return reading.joined(mail.messages(data, reading), "\n\n")
    from sfi_gguf.files import office
    from sfi_gguf.files.package import Package

    with reading.parsing(kind):
        if kind == "RTF file":
            return office.from_rtf(data, reading)
        if kind == "Office file":
            return office.from_binary(data, reading)
        if "META-INF/container.xml" in (package := Package(data, reading.name)):
            from sfi_gguf.files.web import book

            return reading.joined(book.chapters(package, reading), "\n\n")
        return office.from_package(package, data, reading)


def _without_markup(text: str, reading: Reading) -> str:
    if (suffix := _suffix(reading.name)) == ".ipynb" and text.strip():
        with reading.parsing("notebook"):
            return reading.joined(notebook.extract(text), "\n\n")
    if suffix in (".html", ".htm", ".xhtml") or (not suffix and _HTML.match(text)):
        from sfi_gguf.files.web import page

        with reading.parsing("web page"):  # one that is all script can only be asked about as code
            return page.markdown(text, reading) or (text if "<script" in text.lower() else "")
    return text


def first_few(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def tell(files: dict[str, Extracted]) -> None:
    """One line for the encodings that were guessed, and one for what was left out."""
    if guesses := [f"{name} as {found.guessed}" for name, found in files.items() if found.guessed]:
        way_out = "if that is wrong, give --encoding (encoding=), which is utf-8 for UTF-8 with a broken byte"
        _log.warning("read %s; %s", first_few(guesses), way_out)
    if gaps := [f"{name} ({first_few(found.left_out, 8)})" for name, found in files.items() if found.left_out]:
        _log.warning("left out of %s", " ".join(first_few(gaps).split()))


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
    if size > (limit := MAX_RICH_BYTES if _kind(head, name) else MAX_BYTES):
        raise InputError(f"{name} is over {limit >> 20} MiB, more than a context holds; give a part of it")
    return limit


def _suffix(name: str) -> str:
    return PurePath(name).suffix.lower()
