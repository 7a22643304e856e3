"""The responses that a later request may name."""

from __future__ import annotations

import threading
from typing import NamedTuple

from sfi_gguf.server.answers import Json, compact

MAX_RESPONSES = 1000
MAX_BYTES = 64 << 20


class Stored(NamedTuple):
    response: Json
    items: list[Json]  # its whole history, and then its output
    n_bytes: int
    marks: frozenset[str]  # of its texts, as the prompt cache knows them


class Store:
    """In memory. The least recently used goes first. Any thread may use it."""

    def __init__(self) -> None:
        self._kept: dict[str, Stored] = {}
        self._lock = threading.Lock()

    def put(self, response: Json, history: list[Json], marks: frozenset[str]) -> None:
        stored = Stored(response, history + response["output"], len(compact({"": [response, history]})), marks)
        with self._lock:
            self._kept[response["id"]] = stored
            n_bytes = sum(each.n_bytes for each in self._kept.values())
            while len(self._kept) > MAX_RESPONSES or n_bytes > MAX_BYTES:
                n_bytes -= self._kept.pop(next(iter(self._kept))).n_bytes

    def get(self, id: str, *, remove: bool = False) -> Stored | None:
        with self._lock:
            if (stored := self._kept.pop(id, None)) and not remove:
                self._kept[id] = stored
            return stored

    def marks(self) -> frozenset[str]:
        with self._lock:
            return frozenset(mark for each in self._kept.values() for mark in each.marks)

    def outputs(self) -> dict[str, Json]:
        """Each output item by its id."""
        with self._lock:
            return {item["id"]: item for each in self._kept.values() for item in each.response["output"]}
