"""Marks say which texts an entry of the prompt cache holds, so that deleting a text needs no model and no tokens."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from sfi_gguf.chat.attachments import Attachments
from sfi_gguf.chat.document import Document
from sfi_gguf.chat.events import Message

_START = 512  # characters


def texts_of(messages: Iterable[Message], documents: Iterable[Document]) -> set[str]:
    """What can be deleted by itself: each of the attached `documents`, and each message's words and reasoning."""
    known, texts = Attachments(documents), set()
    for message in messages:
        placed, words = known.split(message)
        texts |= {words, message.get("reasoning_content") or "", *(each.document.text for each in placed)}
    return {text.strip() for text in texts} - {""}


def marks_of(texts: Iterable[str]) -> frozenset[str]:
    """A long text has a second mark for its start, since an entry also serves a text that only starts like its own."""
    parts = (part for text in map(str.strip, texts) for part in {text, text[:_START]})
    return frozenset(hashlib.sha256(part.encode(errors="replace")).hexdigest()[:16] for part in parts)
