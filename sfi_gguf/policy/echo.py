"""Echo: the rows that a quotation or a look-up needs next, found from token ids alone."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

MAX_ROWS = 256

CONTINUATIONS = 208  # earlier occurrences of the token being fed that are followed
BEST_CONTINUATIONS = 16  # those that outrank rare phrases, and are read themselves as well as the row after
MAX_SUFFIX = 16  # tokens of common suffix that rank them, the token itself included

RARE_LOOKBACK = 8  # latest tokens that may end a rare phrase
RARE_LENGTHS = (1, 6)  # a word, or a run of common tokens such as the end of a UUID
RARE_MAX_COUNT = 4  # occurrences among the candidates up to which a phrase is rare
RARE_BEFORE = 2  # rows read before each occurrence
RARE_AFTER = 7  # rows read after it, plus one for each token fed since the phrase

_NO_TOKEN = -1  # pads the history, so that a suffix stops matching at row 0
_PAD = MAX_SUFFIX
_ROW_BITS = 32


class _Node:
    """The candidates whose last `depth` tokens are the same: a node of a suffix trie that is built on demand.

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


class Echo:
    """Finds the echo rows for each step of one reply. Row i holds the i-th id given to `extend`."""

    def __init__(self, *, first_candidate: int, max_rows: int = MAX_ROWS) -> None:
        if first_candidate < 0 or max_rows < 0:
            raise ValueError(f"first_candidate and max_rows cannot be negative, got {first_candidate} and {max_rows}")
        self._first = first_candidate
        self._end = first_candidate
        self._max_rows = max_rows
        self._history = array("q", [_NO_TOKEN] * _PAD)
        self._root = _Node(0)

    def extend(self, folded_ids: Iterable[int]) -> None:
        """Append ids (0 to 2**31 - 1) to the history. The last is the token being fed."""
        self._history.fromlist(list(folded_ids))

    def rows(self, candidates_end: int) -> list[int]:
        """The echo rows among first_candidate..candidates_end-1, ascending. `candidates_end` must never fall.

        Past `max_rows`, the best continuations win over rare phrases, and those over the other continuations.
        """
        self._admit(candidates_end)
        if not self._root.rows:
            return []
        first, end = self._first, self._end
        matches = self._matches()
        found: list[int] = []
        for start, stop in (*((row, row + 2) for row in matches[:BEST_CONTINUATIONS]), *self._rare_phrases()):
            found += range(start if start > first else first, stop if stop < end else end)
        found += [row + 1 for row in matches[BEST_CONTINUATIONS:]]
        distinct = dict.fromkeys(found)
        distinct.pop(end, None)
        return sorted(islice(distinct, self._max_rows))

    def _admit(self, candidates_end: int) -> None:
        end = max(candidates_end, self._first)
        if end == self._end:
            return
        length = len(self._history) - _PAD
        if not self._end < end <= length:
            raise ValueError(
                f"candidates_end cannot fall below {self._end} or pass the history's {length} ids, got {candidates_end}"
            )
        self._root.rows.frombytes(np.arange(self._end, end, dtype=np.int64).tobytes())
        self._end = end

    def _matches(self) -> list[int]:
        """The candidates that hold the token being fed: the best by longest common suffix, then by newest."""
        history = self._history
        path = [self._root.child(history[-1], history)]
        while len(path) < MAX_SUFFIX and len(path[-1].rows) > 1:
            path.append(path[-1].child(history[-1 - len(path)], history))
        ranked: dict[int, None] = {}
        while path and len(ranked) < CONTINUATIONS:
            ranked |= dict.fromkeys(reversed(path.pop().rows[-CONTINUATIONS:]))
        return list(islice(ranked, CONTINUATIONS))

    def _rare_phrases(self) -> Iterator[tuple[int, int]]:
        """Half-open row ranges: latest phrase first, then newest occurrence first."""
        history = self._history
        for back in range(RARE_LOOKBACK):
            node = self._root
            while node.rows and node.depth < RARE_LENGTHS[-1]:
                node = node.child(history[-1 - back - node.depth], history)
                if node.depth in RARE_LENGTHS and len(node.rows) <= RARE_MAX_COUNT:
                    for row in reversed(node.rows):
                        yield row - RARE_BEFORE, row + back + RARE_AFTER + 1
                    break
