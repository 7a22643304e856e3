"""An index of a history by what leads up to each of its rows."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator

import numpy as np

MAX_SUFFIX = 16  # tokens

_NO_TOKEN = -1  # pads the history, so that a suffix stops matching at row 0
_PAD = MAX_SUFFIX + 8  # and a suffix may end that many tokens back
_ROW_BITS = 32


class _Node:
    """The rows whose last `depth` tokens are the same: a node of a suffix trie that is built on demand.

    The first visit sorts the rows by the token that precedes that suffix. After it, a child costs a bisection, and a
    new row is handed down once.
    """

    __slots__ = ("_children", "_handed", "_keys", "depth", "rows")

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.rows = array("q")  # ascending
        self._handed = 0  # rows[:_handed] are in _keys or in _children
        self._keys = array("q")  # token << _ROW_BITS | row, ascending
        self._children: dict[int, _Node] = {}

    def child(self, token: int, history: array[int]) -> _Node:
        """The rows whose suffix is preceded by `token`."""
        waiting = len(self.rows) - self._handed
        if waiting:
            if waiting > self._handed:  # on the first visit, or once the rows have more than doubled
                self._sort(history)
            else:
                offset = _PAD - self.depth
                for row in self.rows[self._handed :]:
                    self._find(history[row + offset]).rows.append(row)
            self._handed = len(self.rows)
        return self._find(token)

    def _sort(self, history: array[int]) -> None:
        rows = np.frombuffer(self.rows, np.int64)
        tokens = np.frombuffer(history, np.int64)[_PAD - self.depth :][rows]
        self._keys = array("q", np.sort(tokens << _ROW_BITS | rows).tobytes())
        self._children = {}

    def _find(self, token: int) -> _Node:
        child = self._children.get(token)
        if child is None:
            child = self._children[token] = _Node(self.depth + 1)
            base = token << _ROW_BITS
            start = bisect_left(self._keys, base)
            stop = bisect_left(self._keys, base + (1 << _ROW_BITS), start)
            if start < stop:
                child.rows.frombytes((np.frombuffer(self._keys, np.int64)[start:stop] - base).tobytes())
        return child


class Suffixes:
    """Row i holds the i-th id given to `extend`. The rows from `first` to `end` can be found."""

    def __init__(self, first: int = 0) -> None:
        self.first = self.end = first
        self._history = array("q", [_NO_TOKEN] * _PAD)
        self._root = _Node(0)

    def __len__(self) -> int:
        return len(self._history) - _PAD

    def extend(self, ids: Iterable[int]) -> None:
        """They have 32 bits, and none is -1."""
        self._history.fromlist(list(ids))

    def truncate(self, length: int) -> None:
        """Only for rows from `end` on."""
        del self._history[_PAD + length :]

    def admit(self, end: int) -> None:
        end = max(end, self.first)
        if end == self.end:
            return
        if not self.end < end <= len(self):
            raise ValueError(f"the end cannot fall below {self.end} or pass the history's {len(self)} ids, got {end}")
        self._root.rows.frombytes(np.arange(self.end, end, dtype=np.int64).tobytes())
        self.end = end

    def matches(self, back: int = 0) -> Iterator[array[int]]:
        """The rows, ascending, that end in the history's last id, then in its last two, and so on while there are any.

        With `back`, up to 8, the history ends that many ids sooner.
        """
        node, history = self._root, self._history
        while node.depth < MAX_SUFFIX and (node := node.child(history[-1 - back - node.depth], history)).rows:
            yield node.rows
