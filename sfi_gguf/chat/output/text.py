"""Token bytes to streamed text."""

from __future__ import annotations

import codecs
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from sfi_gguf.errors import InputError

MAX_STOP_LENGTH = 1_000
PLAIN = 2**31 - 1  # stands for any ordinary token: upstream's parser reads a special token up to the next id


class Chunk(NamedTuple):
    text: str
    token: int  # the special token that the text spells, or PLAIN


class ReplyText:
    """Gives out whole characters only, and no part of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        if any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            raise InputError(f"a stop string may have at most {MAX_STOP_LENGTH:,} characters")
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._waiting: deque[Chunk] = deque()
        self._n_waiting = 0  # characters
        self._held = ""  # the end of what waits, which may become a stop string
        self.stop: str | None = None  # the one that was met

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def feed(self, piece: bytes, token: int = PLAIN) -> list[Chunk]:
        if self.stopped:
            return []
        if token == PLAIN:
            chunks = [Chunk(self._decoder.decode(piece), PLAIN)]
        else:
            chunks = [Chunk(self._decoder.decode(b"", final=True), PLAIN), Chunk(piece.decode(errors="replace"), token)]
        added = "".join(chunk.text for chunk in chunks)
        self._waiting += [chunk for chunk in chunks if chunk.text]
        self._n_waiting += len(added)

        text = self._held + added
        if met := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.stop = min(met)
        else:
            start = next(i for i in range(len(text) + 1) if i == len(text) or self._may_stop(text[i:]))
        self._held = text[start:]
        return self._release(self._n_waiting - len(self._held))

    def flush(self) -> list[Chunk]:
        """What was held back as a possible stop. Half a character is dropped."""
        self._held = ""
        return [] if self.stopped else self._release(self._n_waiting)

    def _may_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)

    def _release(self, count: int) -> list[Chunk]:
        released = []
        while count:
            chunk = self._waiting[0]
            if len(chunk.text) <= count:
                self._waiting.popleft()
            elif chunk.token == PLAIN or self.stopped:
                self._waiting[0], chunk = Chunk(chunk.text[count:], PLAIN), Chunk(chunk.text[:count], PLAIN)
            else:
                break  # a special token stays whole
            released.append(chunk)
            count -= len(chunk.text)
            self._n_waiting -= len(chunk.text)
        return released
