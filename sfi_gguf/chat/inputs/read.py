"""Reads a file within a limit, and hands it to the reader of its format."""

import os
import re
import sys
import unicodedata
from pathlib import Path
from typing import BinaryIO

from sfi_gguf.chat.inputs import pdf, plain
from sfi_gguf.errors import InputError

MAX_BYTES = 32 << 20  # about 8 million tokens, more than any model's context
MAX_PDF_BYTES = 512 << 20  # pictures and fonts are most of a PDF

_CONTAINERS = {b"PK\x03\x04": "a ZIP or Office file", b"\xd0\xcf\x11\xe0": "an Office file", b"\x1f\x8b": "compressed"}
_NOISE = re.compile(r"\x1b\[[0-9;]*m|[\x00\x1a\ufeff]")  # colour codes, stray NULs, DOS end marks, byte-order marks


def read_document(name: str | os.PathLike[str]) -> str:
    """The text of a file, or of standard input for `-`, with `\\n` line ends and no blank lines round it."""
    data = _read(os.fspath(name))
    name = label(os.fspath(name))
    for magic, kind in _CONTAINERS.items():
        if data.startswith(magic):
            raise InputError(f"{name} is {kind}, not plain text; save it as text or as a PDF")
    text = pdf.extract(data, name, MAX_BYTES) if pdf.is_pdf(data) else plain.decode(data, name)
    text = _NOISE.sub("", text).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = unicodedata.normalize("NFC", text).rstrip().lstrip("\n")  # models learned composed accents
    if not text:
        raise InputError(f"{name} is empty; give a file with text in it")
    return text


def label(name: str) -> str:
    return "standard input" if name == "-" else name.encode(errors="replace").decode()


def _read(name: str) -> bytes:
    if name == "-":
        return _read_limited(sys.stdin.buffer, name)
    try:
        if Path(name).is_dir():
            raise InputError(f"{name or '.'} is a folder; give the files in it one by one")
        with Path(name).open("rb") as file:
            return _read_limited(file, name)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error


def _read_limited(file: BinaryIO, name: str) -> bytes:
    data, limit = file.read(MAX_BYTES + 1), MAX_BYTES
    if pdf.is_pdf(data):
        data, limit = data + file.read(MAX_PDF_BYTES + 1 - len(data)), MAX_PDF_BYTES
    if len(data) > limit:
        raise InputError(f"{label(name)} is over {limit >> 20} MiB, more than a context holds; give a part of it")
    return data
