"""The files, images and audio in a request's messages.

What the model cannot read is refused only where it `is_new`: in the last message, unless that is a tool's result.
Elsewhere it becomes a note. Clients send their whole history each time, so a refusal there would end the chat.
"""

from __future__ import annotations

from collections.abc import Iterable

from sfi_gguf.chat.attachments import attach
from sfi_gguf.chat.document import MAX_CHARACTERS, Document, from_bytes
from sfi_gguf.chat.sight import UNSEEN, Sight
from sfi_gguf.errors import InputError
from sfi_gguf.files import pictures
from sfi_gguf.server.errors import ApiError, invalid

MAX_FILES, MAX_IMAGES = 256, 4096  # of one request
UNHEARD = "(Audio, which you cannot hear.)"
UNREAD = "(A file, which you cannot read.)"


def audio(*, is_new: bool) -> str:
    if is_new:
        raise ApiError(400, "invalid_value", "Audio is not supported. Send the last message without it.")
    return UNHEARD


class Files:
    """Those of one request. Their `data` is base64, or a data: URL."""

    def __init__(self, sight: Sight) -> None:
        self.documents: list[Document] = []
        self._sight = sight
        self._n_characters = self._n_files = self._n_images = self._n_shown = 0

    def decoded(self, name: object, data: object, *, is_new: bool) -> Document | str:
        try:
            if not isinstance(name, str | None):
                raise invalid("file", "its name must be a string")
            (document,) = self._sight.readable([from_bytes(name or "file", _bytes_of("file", data))])
        except (ApiError, InputError):
            if is_new:
                raise
            return UNREAD
        return self.added(document)

    def image(self, data: object, *, is_new: bool) -> str:
        """What stands for it among the texts."""
        self._n_images += 1
        name = f"image {self._n_images}"
        try:
            if not self._sight.file:
                raise self._sight.refusal("the message has an image") if is_new else InputError(UNSEEN)
            found = pictures.read(_bytes_of("image", data), name)
        except (ApiError, InputError):
            if is_new:
                raise
            return UNSEEN
        self.documents.append(Document(name, "".join(each.mark for each in found), pictures=tuple(found)))
        self._n_shown += len(found)
        if self._n_shown > MAX_IMAGES:
            raise invalid("image", f"a request may have {MAX_IMAGES:,}; leave out the oldest")
        return self.documents[-1].text

    def added(self, document: Document) -> Document:
        self.documents.append(document)
        self._n_files, self._n_characters = self._n_files + 1, self._n_characters + len(document.text)
        if self._n_files > MAX_FILES or self._n_characters > MAX_CHARACTERS:
            raise invalid("file", f"a request may have {MAX_FILES} files, with {MAX_CHARACTERS:,} characters in all")
        return document


def _bytes_of(what: str, data: object) -> bytes:
    if (found := pictures.decoded(data)) is None:
        raise invalid(what, "it must come with its data, in base64; the server keeps no files and fetches no URL")
    return found


def content_of(parts: Iterable[str | Document]) -> str:
    """The files first, as in a chat, so that another question about them finds them cached."""
    listed = list(parts)
    words = pictures.joined(part for part in listed if isinstance(part, str))
    return attach([part for part in listed if isinstance(part, Document)], words)
