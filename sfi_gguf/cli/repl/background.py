"""With --skim, reads the chat's files whole while the user is reading or typing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from sfi_gguf.chat.conversation import Conversation, follow
from sfi_gguf.chat.document import Document
from sfi_gguf.chat.reply import OnProgress, Reply
from sfi_gguf.errors import SfiError


class Background:
    """It has a conversation of its own, so that skimmed replies do not write over what it has read."""

    def __init__(self) -> None:
        self._reader: Conversation | None = None

    def n_unread(self, chat: Conversation, pending: Sequence[Document]) -> int | None:
        """The tokens that a reply from the whole would still have to read. None if they do not fit the context."""
        found = None

        def report(done: int, total: int) -> None:
            nonlocal found
            found = total if done == 0 else found
            reply.cancel()

        with suppress(SfiError):  # such as no memory for it
            reply = self._start(chat, pending, report)
            reply.result()
        return found

    @contextmanager
    def reading(self, chat: Conversation) -> Iterator[None]:
        reply = self._start(chat, (), None)
        try:
            yield
        finally:
            reply.cancel()
            with suppress(SfiError):
                reply.result()

    def close(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None

    def _start(self, chat: Conversation, pending: Sequence[Document], on_progress: OnProgress | None) -> Reply:
        self._reader = self._reader or Conversation(chat.model)
        follow(self._reader, chat)
        return self._reader.read_ahead(pending, on_progress=on_progress, **chat.options)
