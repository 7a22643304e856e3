"""The text of a plain file, whichever program saved it."""

import codecs
import re

from sfi_gguf.errors import InputError
from sfi_gguf.files.reading import NoText

# What a program tells a terminal (ECMA-48): control sequences, strings such as a window's title, and short escapes.
_ESCAPE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])"
ESCAPES = re.compile(_ESCAPE)
_IN_LOGS = re.compile(rb"%b|[\x07\x08]|\x1a\Z" % _ESCAPE.encode())
_SURE = 0.14  # chardet's confidence in a legacy encoding. UTF-8 with a broken byte mostly gets less


def decode(data: bytes, name: str, encoding: str | None, may_be_binary: bool) -> tuple[str, str | None]:
    """The text, and its encoding if that is a guess at a legacy one. Any bytes are text in a given `encoding`."""
    import chardet

    if encoding and not may_be_binary:
        return data.decode(encoding, errors="replace"), None
    # chardet would take a coloured log for binary. Spaces keep UTF-16's pairs of bytes in step.
    blanked = _IN_LOGS.sub(lambda match: b" " * len(match[0]), data)
    found = chardet.detect(blanked, max_bytes=len(data) + 1, prefer_superset=True, exclude_encodings=["utf-7", "hz"])
    if not (guess := found["encoding"]):
        raise NoText(f"{name} is a binary file; leave it out, or if it is text, give its --encoding, such as utf-16-le")
    text = data.decode(encoding or guess, errors="replace")
    if encoding or text.isascii() or codecs.lookup(guess).name.startswith("utf"):
        return text, None
    if found["confidence"] < _SURE:
        raise InputError(
            f"{name} is not valid UTF-8, and its encoding is unclear; give --encoding (encoding=): "
            "utf-8 if it only has a broken byte, or else its code page, such as cp1252"
        )
    return text, guess


def check_encoding(encoding: str) -> None:
    try:
        b"text".decode(encoding, errors="replace")
    except (LookupError, TypeError, ValueError):
        raise InputError(f"{encoding!r:.60} is not an encoding; give one such as cp1250, shift_jis or utf-8") from None
