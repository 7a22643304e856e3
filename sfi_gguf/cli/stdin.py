"""Standard input as a document."""

from __future__ import annotations

import io
import os
import select
import sys
from typing import TYPE_CHECKING

from sfi_gguf.cli import windows
from sfi_gguf.cli.terminal import note
from sfi_gguf.errors import InputError

if TYPE_CHECKING:
    from sfi_gguf.chat.document import Document

_PATIENCE = 3.0  # seconds


def piped_document(encoding: str | None, *, wait: bool) -> list[Document]:
    """What is piped in, if anything is. Scripts and ssh often pass on a pipe that nobody will write to or close."""
    from sfi_gguf.chat.document import read_files

    source = getattr(sys.stdin, "buffer", None)
    if not isinstance(source, io.BufferedReader) or source.isatty():
        return []
    if not _has_input(source.fileno()):
        if not wait:
            note("nothing has come on standard input, so it is not read; -f - waits for it")
            return []
        note("waiting for standard input; </dev/null skips it")
    return read_files("-", encoding=encoding) if source.peek(1) else []


def _has_input(descriptor: int) -> bool:
    if sys.platform == "win32":
        return windows.has_input(descriptor, _PATIENCE)
    return bool(select.select([descriptor], [], [], _PATIENCE)[0])


def return_to_terminal() -> None:
    """Lets the user type after a document was piped in."""
    if sys.stdin.isatty():
        return
    if sys.platform == "win32" or not sys.stderr.isatty():
        raise InputError("standard input holds the document, so give the question as an argument, or --once")
    descriptor = os.open(os.ttyname(sys.stderr.fileno()), os.O_RDWR)  # macOS cannot poll /dev/tty
    os.dup2(descriptor, sys.stdin.fileno())
    os.close(descriptor)
