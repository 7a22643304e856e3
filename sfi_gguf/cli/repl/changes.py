"""Which of a chat's files are no longer on disk as they were attached."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import replace

from sfi_gguf.chat.document import Document, Origin
from sfi_gguf.errors import InputError
from sfi_gguf.files import credentials, read

_log = logging.getLogger("sfi_gguf")


def places(documents: Iterable[Document]) -> str:
    """Their names, or their whole paths where the names lead elsewhere from this folder."""
    pairs = ((each.name, each.origin.path if each.origin else each.name) for each in documents)
    return read.first_few([name if os.path.abspath(name) == path else path for name, path in pairs], 5)  # noqa: PTH100


class Changes:
    """A file is read again only when its time or its size is new."""

    def __init__(self, encoding: str | None, can_see: Callable[[], bool]) -> None:
        self._encoding, self._can_see = encoding, can_see
        self._seen: dict[str, tuple[Origin | None, Document | None]] = {}  # by path
        self._told: set[str] = set()

    def among(self, documents: Iterable[Document]) -> dict[Document, Document]:
        """Each that has another text now, and what it has become."""
        pairs = ((old, self._now(old)) for old in documents)
        return {old: replace(new, name=old.name) for old, new in pairs if new and new.text != old.text}

    def newly_lost(self, documents: Iterable[Document]) -> list[Document]:
        """Those that are gone or unreadable, each only once."""
        lost = [old for old in documents if old.origin and old.origin.path not in self._told and not self._now(old)]
        self._told.update(each.origin.path for each in lost if each.origin)
        return lost

    def _now(self, old: Document) -> Document | None:
        if not old.origin or (origin := Origin.of(path := old.origin.path)) == old.origin:
            return old
        if path not in self._seen or self._seen[path][0] != origin:
            try:
                found = (
                    read.extract(read.read_bytes(path), old.name, self._encoding, sees=self._can_see())
                    if origin
                    else None
                )
            except InputError:
                found = None
            if found and credentials.are_in(found.text) and not credentials.are_in(old.text):
                _log.warning("%s now holds a key or credentials, so its new text is taken only by /read", old.name)
                found = found._replace(text=old.text, pictures=old.pictures)
            self._seen[path] = origin, found and Document.of("", found, origin)
        return self._seen[path][1]
