"""The text of a plain file, whichever program saved it."""

import codecs
import re

from sfi_gguf.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")  # logs hold bells, backspaces and escapes


def decode(data: bytes, name: str) -> str:
    encoding = next((known for mark, known in _MARKS.items() if data.startswith(mark)), None) or _guess(data)
    text = data.decode(encoding, errors="replace")
    if len(_BINARY.findall(text, 0, 8192)) > 1 + min(len(text), 8192) // 100:
        raise InputError(f"{name} is a binary file; give a text file")
    # Western text has an accent here and there. Runs of them are Cyrillic, Greek or CJK in a legacy code page.
    if encoding == "cp1252" and 10 * sum(map(len, re.findall(rb"[\x80-\xff]{4,}", data))) > len(data):
        raise InputError(f"{name} is not UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return text


def _guess(data: bytes) -> str:
    # UTF-16 without a mark: the high bytes of ASCII letters are zeros, all on one side.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > max(10 * min(even, odd), len(data) // 20):
        return "utf-16-le" if odd > even else "utf-16-be"
    # A few broken bytes, as in a file cut mid-character, must not turn the rest of UTF-8 into mojibake.
    text = data.decode(errors="ignore")
    broken = len(data) - len(text.encode())
    whole = len(text) - len(text.encode("ascii", errors="ignore"))
    return "utf-8" if broken <= whole else "cp1252"
