"""What anydoc misses in the binary files of Office 97 to 2003. The numbers are those of [MS-DOC] and [MS-XLS]."""

import re
import struct
from collections.abc import Callable, Iterator

from anydoc import Inline

from sfi_gguf.errors import InputError
from sfi_gguf.files import looks
from sfi_gguf.files.office.rtf import FIELD
from sfi_gguf.files.reading import Reading

_PAGE, _SECTOR = 512, 64  # a small file has small sectors
_DELETED, _HIDDEN, _ITALIC, _STRUCK, _IGNORED = 0x0800, 0x083C, 0x0836, 0x0837, 0x0811
_POSITION, _SYMBOL, _FONT = 0x2A48, 0x6A09, 0x4A4F
_SIZES = (1, 1, 2, 4, 2, 2, None, 3)  # of a property's value, by the top bits of its code
_POWER = re.compile(r"[-+−–]|[-+−–]?\d[\d,.)–-]*\s*")  # or a note's number. A style may make other text italic
# Anywhere, so also in a style, but not where the bytes round it are those of a list of offsets.
_HIDES = re.compile(rb"(?<![\0\x01]\0)\x3c\x08(?=[\x01\x81])|\x3c\x08(?=[\x01\x81][^\0])")
_RAISED_FONT = re.compile(rb"\x31\0[\x11-\x50]\0.{6}(?:\x90\x01|\xbc\x02)\x01\0", re.DOTALL)
_RUBY = re.compile(rb"\x13\0((?: \0)?E\0Q\0 \0(?:..){1,400}?)\x15\0", re.DOTALL)


def mended_doc(data: bytes, reading: Reading) -> bytes:
    """Of a run's properties anydoc gives "struck" and "italic". Here they come to mean "not shown" and "raised"."""
    start, end = (bracket.encode("utf-16-le") for bracket in FIELD)
    new = bytearray(_HIDES.sub(struct.pack("<H", _STRUCK), _RUBY.sub(lambda field: start + field[1] + end, data)))
    header = next((at for at in range(_PAGE, len(data), _SECTOR) if data.startswith(b"\xec\xa5", at)), 0)
    for at, what in ((0x5C, "comments"), (0x64, "text boxes")):  # the lengths of their text
        if header and any(data[header + at : header + at + 4]):
            reading.leave_out(what)
    symbol_fonts = [struct.pack("<H", index) for index, name in enumerate(_fonts(data)) if name == "Symbol"]
    for at, code, value in _properties(data):
        if code == _SYMBOL or (code == _FONT and value in symbol_fonts):
            raise InputError(f"{reading.name} has symbols that cannot be read from a .doc file; save it as DOCX")
        if code in (_DELETED, _HIDDEN) and value in (b"\1", b"\x81"):
            struct.pack_into("<HB", new, at, _STRUCK, 1)
        elif code == _POSITION and value == b"\1":
            struct.pack_into("<HB", new, at, _ITALIC, 0x81)  # the opposite of its style's
        elif code == _ITALIC or (code, value) == (_STRUCK, b"\0"):
            struct.pack_into("<H", new, at, _IGNORED)
    return bytes(new)


def _fonts(data: bytes) -> Iterator[str]:
    """Their table has its count, and starts with Times New Roman. An entry has its length, and 40 bytes on its name."""
    at = data.find("Times New Roman\0".encode("utf-16-le")) - 40
    for _ in range(data[at - 4] if at > 0 else 0):
        yield data[at + 40 : at + 120].decode("utf-16-le", "replace").partition("\0")[0]
        at += 1 + sum(data[at : at + 1])


def _properties(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """A page of them has the rising bounds of its runs, where each run's list is, and last their number."""
    for page in range(_PAGE, len(data) - _PAGE + 1, _SECTOR):
        if not 0 < (n_runs := data[page + _PAGE - 1]) <= 101:
            continue
        bounds = struct.unpack_from(f"<{n_runs + 1}I", data, page)
        if list(bounds) != sorted(set(bounds)) or bounds[-1] > len(data):
            continue
        for half in set(data[page + 4 * n_runs + 4 : page + 5 * n_runs + 4]) - {0}:
            at = page + 2 * half + 1
            end = min(at + data[at - 1], page + _PAGE)
            while at + 2 < end and (code := data[at] | data[at + 1] << 8) >> 10 & 7 == 2:  # one of characters
                size = _SIZES[code >> 13] or 1 + data[at + 2]
                yield at, code, data[at + 2 : at + 2 + size]
                at += 2 + size


def doc_text(inlines: list[Inline], write: Callable[[Inline], str], reading: Reading) -> str:
    parts, was_italic = [""], None
    for inline in inlines:
        text, style = write(inline), inline.style
        if style and style.strike:
            looks.shown(text, {"hidden": "hidden, deleted or struck text"}, reading)
        elif style and style.italic != was_italic and parts[-1][-1:].strip() and _POWER.fullmatch(text):
            parts.append(text.join(looks.brackets("^")))
        elif text:
            parts.append(text)
            was_italic = style.italic if style else was_italic
    return "".join(parts)


def check_xls(data: bytes, reading: Reading) -> None:
    """Each pattern is a record's type and length, then its fields up to the one that matters."""
    if _RAISED_FONT.search(data):
        raise InputError(f"{reading.name} has raised digits that cannot be read from an .xls file; save it as XLSX")
    for what, record, mask in (
        ("hidden sheets", rb"\x85\0[\x09-\x46]\0.{4}([\0-\x02])\0[\x01-\x1f][\0\x01]", 3),
        ("hidden rows", rb"\x08\x02\x10\0.{12}(.)", 0x20),
        ("hidden columns", rb"\x7d\0\x0c\0.{8}(.)", 1),
    ):
        if any(flags[0] & mask for flags in re.findall(record, data, re.DOTALL)):
            reading.leave_out(what)
