"""Decides whether a reply reads its files whole, skims them, or reads them in parts."""

from __future__ import annotations

import logging
import threading

from sfi_gguf.chat.long.aside import Aside
from sfi_gguf.chat.long.index import Index
from sfi_gguf.chat.long.parts import Parts
from sfi_gguf.chat.long.shelf import Shelf
from sfi_gguf.chat.long.skim import skimmed
from sfi_gguf.chat.options import Options
from sfi_gguf.chat.pace import SKIM_TOKENS
from sfi_gguf.chat.task import ConversationState, Picked, View
from sfi_gguf.files.read import first_few

_log = logging.getLogger("sfi_gguf")
_N_INDEXES = 2
_N_PICKED = 4096  # turns of chats that have no `Conversation`


def may_cut(options: Options) -> bool:
    return bool(options.get("skim")) or options.get("overflow") in ("skim", "parts")


class Reader:
    """One for each model. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._indexes: list[Index] = []  # the last used first
        self._picked: dict[str, Picked] = {}

    def view(self, aside: Aside, state: ConversationState | None = None) -> View | None:
        """What the model is shown in place of the messages. None if it is shown them as they are."""
        shelf, options = Shelf(aside.messages, aside.documents), aside.options
        if not shelf.documents or (not options.get("skim") and aside.room_beside(aside.messages) >= 0):
            return None
        bare, last = shelf.with_inserts({}), shelf.turns[-1].at
        kept = [each for at, each in enumerate(bare) if at == last or each["role"] in ("system", "developer")]
        room = aside.room_beside(kept)
        n_tokens = min(options.get("skim_tokens") or SKIM_TOKENS, room * 3 // 4)
        texts = [each.text for each in shelf.documents]
        is_short = not shelf.with_scans and sum(map(len, texts)) < 16 * n_tokens
        if room < 0 or (is_short and sum(aside.count(texts)) <= n_tokens):
            return None  # the files are not what is too long
        if shelf.with_scans:
            _log.warning("the scanned pages of %s are left out, since only text is cut", first_few(shelf.with_scans))
        if options.get("overflow") == "parts" and not options.get("skim"):
            return Parts(aside, shelf, room * 3 // 4).view()
        return skimmed(aside, shelf, self._index(aside, shelf), state.picked if state else self._trimmed(), n_tokens)

    def _index(self, aside: Aside, shelf: Shelf) -> Index:
        index = next((each for each in self._indexes if _is_same(each, shelf)), None)
        index = index or Index(shelf.documents, aside.relay.check)
        self._indexes = [index, *(each for each in self._indexes if each is not index)][:_N_INDEXES]
        return index

    def _trimmed(self) -> dict[str, Picked]:
        with self._lock:
            for key in list(self._picked)[:-_N_PICKED]:
                del self._picked[key]
        return self._picked


def _is_same(index: Index, shelf: Shelf) -> bool:
    """Documents are equal whatever their first lines."""
    ours, theirs = ([(each, each.first_line) for each in side] for side in (index.documents, shelf.documents))
    return ours == theirs
