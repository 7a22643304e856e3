"""Echo: the rows that a quotation or a look-up needs next, found from token ids alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice

from .suffixes import Suffixes

MAX_ROWS = 256

CONTINUATIONS = 208  # earlier occurrences of the token being fed that are followed
BEST_CONTINUATIONS = 16  # those that outrank rare phrases, and are read themselves as well as the row after

RARE_LOOKBACK = 8  # latest tokens that may end a rare phrase
RARE_LENGTHS = (1, 6)  # a word, or a run of common tokens such as the end of a UUID
RARE_MAX_COUNT = 4  # occurrences among the candidates up to which a phrase is rare
RARE_BEFORE = 2  # rows read before each occurrence
RARE_AFTER = 7  # rows read after it, plus one for each token fed since the phrase


class Echo:
    """Finds the echo rows for each step of one reply. Row i holds the i-th id given to `extend`."""

    def __init__(self, *, first_candidate: int, max_rows: int = MAX_ROWS) -> None:
        if first_candidate < 0 or max_rows < 0:
            raise ValueError(f"first_candidate and max_rows cannot be negative, got {first_candidate} and {max_rows}")
        self._max_rows = max_rows
        self._index = Suffixes(first_candidate)

    def __len__(self) -> int:
        return len(self._index)

    def extend(self, folded_ids: Iterable[int]) -> None:
        """Append ids, as for `Suffixes`, to the history. The last is the token being fed."""
        self._index.extend(folded_ids)

    def truncate(self, length: int) -> None:
        """Take back ids that have not been candidates."""
        self._index.truncate(length)

    def rows(self, candidates_end: int) -> list[int]:
        """The echo rows among first_candidate..candidates_end-1, ascending. `candidates_end` must never fall.

        Past `max_rows`, the best continuations win over rare phrases, and those over the other continuations.
        """
        self._index.admit(candidates_end)
        first, end = self._index.first, self._index.end
        matches = self._matches()
        found: list[int] = []
        for start, stop in (*((row, row + 2) for row in matches[:BEST_CONTINUATIONS]), *self._rare_phrases()):
            found += range(start if start > first else first, stop if stop < end else end)
        found += [row + 1 for row in matches[BEST_CONTINUATIONS:]]
        distinct = dict.fromkeys(found)
        distinct.pop(end, None)
        return sorted(islice(distinct, self._max_rows))

    def _matches(self) -> list[int]:
        """The candidates that hold the token being fed: the best by longest common suffix, then by newest."""
        path = []
        for rows in self._index.matches():
            path.append(rows)
            if len(rows) == 1:
                break
        ranked: dict[int, None] = {}
        while path and len(ranked) < CONTINUATIONS:
            ranked |= dict.fromkeys(reversed(path.pop()[-CONTINUATIONS:]))
        return list(islice(ranked, CONTINUATIONS))

    def _rare_phrases(self) -> Iterator[tuple[int, int]]:
        """Half-open row ranges: latest phrase first, then newest occurrence first."""
        for back in range(RARE_LOOKBACK):
            for length, rows in enumerate(islice(self._index.matches(back), RARE_LENGTHS[-1]), 1):
                if length in RARE_LENGTHS and len(rows) <= RARE_MAX_COUNT:
                    for row in reversed(rows):
                        yield row - RARE_BEFORE, row + back + RARE_AFTER + 1
                    break
