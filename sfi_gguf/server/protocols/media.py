"""The files, images and audio in a request's messages.

What the model cannot read is refused only where it `is_new`: in the last message, unless that is a tool's result.
Elsewhere it becomes a note. Clients send their whole history each time, so a refusal there would end the chat.
"""

from __future__ import annotations

import base64
import binascii
from collections.abc import Iterable

from sfi_gguf.chat.attachments import attach
from sfi_gguf.chat.document import MAX_CHARACTERS, Document, from_bytes
from sfi_gguf.errors import InputError
from sfi_gguf.server.errors import ApiError, invalid

MAX_FILES = 256  # of one request
UNSEEN = "(An image, which you cannot see.)"
UNHEARD = "(Audio, which you cannot hear.)"
UNREAD = "(A file, which you cannot read.)"


def noted(note: str, *, is_new: bool) -> str:
    """What stands in for an image or audio."""
    if is_new:
        message = "The model reads only text and files. Send the last message without its image or audio."
        raise ApiError(400, "invalid_value", message)
    return note


class Files:
    """Those of one request."""

    def __init__(self) -> None:
        self.documents: list[Document] = []
        self._n_characters = 0

    def decoded(self, name: object, data: object, *, is_new: bool) -> Document | str:
        """`data` is base64, or a data: URL."""
        try:
            document = _read(name, data)
        except (ApiError, InputError):
            if is_new:
                raise
            return UNREAD
        return self.added(document)

    def added(self, document: Document) -> Document:
        self.documents.append(document)
        self._n_characters += len(document.text)
        if len(self.documents) > MAX_FILES or self._n_characters > MAX_CHARACTERS:
            raise invalid("file", f"a request may have {MAX_FILES} files, with {MAX_CHARACTERS:,} characters in all")
        return document


def _read(name: object, data: object) -> Document:
    if not isinstance(data, str) or not isinstance(name, str | None):
        raise invalid("file", "it must come with its data, in base64; the server keeps no files and fetches no URL")
    try:
        raw = base64.b64decode("".join(data.rpartition(",")[2].split()), validate=True)
    except (binascii.Error, ValueError):
        raise invalid("file", "its data is not base64") from None
    return from_bytes(name or "file", raw)


def content_of(parts: Iterable[str | Document]) -> str:
    """The files first, as in a chat, so that another question about them finds them cached."""
    listed = list(parts)
    words = "\n".join(part for part in listed if isinstance(part, str))
    return attach([part for part in listed if isinstance(part, Document)], words)
