"""Drafts: how a reply may go on, guessed from where its last tokens stood before, and how much of that to check."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from statistics import median

from .config import MAX_DRAFT
from .suffixes import MAX_SUFFIX, Suffixes

_NEAR = 256  # tokens after the last source, within which a copy is taken to go on after an edit
_LONG = 2 * MAX_SUFFIX  # a match that has held for so long is as good as any
_PRIOR_WEIGHT = 3  # of a match's usual odds, in guesses
_MEMORY = 0.95  # what an earlier guess still counts after a later one with the same length of match
_MARGIN = 1.08  # by which a draft must promise to pay; the step after it has to build its graph again

_FIRST_SLOPE, _GPU_SLOPE = 0.35, 0.12  # of a step's time, for each drafted token
_STALE = 50  # batches without a single step
_REMEMBERED = 200  # batches of any size, so that a bad spell is forgotten


class Costs:
    """What batches of steps have lately cost, in single steps."""

    def __init__(self, *, on_gpu: bool = False) -> None:
        self._first_slope = _GPU_SLOPE if on_gpu else _FIRST_SLOPE
        self._singles: deque[float] = deque(maxlen=9)
        self._batches: deque[tuple[int, int, float]] = deque(maxlen=48)  # when, drafted tokens, cost
        self._clock = self._last_single = 0
        self.by_draft = self._fit()

    @property
    def single_seconds(self) -> float | None:
        return median(self._singles) if self._singles else None

    @property
    def wants_single(self) -> bool:
        """Whether a step should go without a draft, so that there is something to set the others against."""
        return len(self._singles) < 2 or self._clock > self._last_single + _STALE

    def note(self, n_drafted: int, seconds: float) -> None:
        self._clock += 1
        if not n_drafted:
            self._singles.append(seconds)
            self._last_single = self._clock
        elif self._singles:
            self._batches.append((self._clock, n_drafted, seconds / median(self._singles)))
        if expired := bool(self._batches) and self._batches[0][0] < self._clock - _REMEMBERED:
            self._batches.popleft()
        if n_drafted or expired:
            self.by_draft = self._fit()

    def _fit(self) -> list[float]:
        """A line through them all, which a size leaves once it has been tried twice: kernels have favourite sizes."""
        slope = median([self._first_slope] * 2 + [(cost - 1) / n for _, n, cost in self._batches])
        costs = [[1 + slope * n] for n in range(MAX_DRAFT + 1)]
        for _, n, cost in self._batches:
            costs[n].append(cost)
        return [max(median(each), 1.0) if len(each) > 2 else max(each[0], 1.0) for each in costs]


class Drafter:
    """For one reply. Tell it each token through `follow`, whether or not a draft is wanted: it learns from them all."""

    def __init__(self, history: Sequence[int]) -> None:
        self._tokens = list(history)
        self._index = Suffixes()
        self._index.extend(history)
        self._source = self._length = 0  # the row that is guessed to come next, and the tokens that match before it
        self._copied = -_NEAR  # the last source with a long match
        # By length of match: right guesses, and all of them.
        self._right, self._tried = [0.0] * (_LONG + 1), [0.0] * (_LONG + 1)

    def __len__(self) -> int:
        return len(self._tokens)

    def follow(self, token: int) -> None:
        length = self._length
        is_right = length > 0 and token == self._tokens[self._source]
        self._right[length] = self._right[length] * _MEMORY + is_right
        self._tried[length] = self._tried[length] * _MEMORY + 1
        self._tokens.append(token)
        self._index.extend([token])
        if is_right and length >= MAX_SUFFIX:
            self._source = self._copied = self._source + 1
            self._length = min(length + 1, _LONG)
        else:
            self._find()

    def draft(self, most: int, costs: Sequence[float], rival: float = 0.0) -> list[int]:
        """The one with the most tokens to expect for its time, if that beats `rival`. `costs` is by tokens drafted."""
        best, n_best, expected, chance = max(_MARGIN, rival), 0, 1.0, 1.0
        for n in range(1, most + 1 if self._length else 0):
            chance *= self._chance(min(self._length + n - 1, _LONG))
            expected += chance
            if expected > best * costs[n]:
                best, n_best = expected / costs[n], n
        known = self._tokens[self._source : self._source + n_best]
        copied = (known[i % len(known)] for i in range(n_best))  # a source that runs into the draft repeats
        return list(takewhile(lambda token: token >= 0, copied))  # up to a picture

    def _chance(self, length: int) -> float:
        usual = length**1.5 / (length**1.5 + 5)
        return float((self._right[length] + _PRIOR_WEIGHT * usual) / (self._tried[length] + _PRIOR_WEIGHT))

    def _find(self) -> None:
        """The longest match. Of several, one that goes on from the last copy, or else the newest."""
        self._index.admit(len(self._tokens) - 1)
        self._length = 0
        for self._length, rows in enumerate(self._index.matches(), 1):  # noqa: B020
            at = bisect_left(rows, self._copied)
            self._source = 1 + (rows[at] if at < len(rows) and rows[at] < self._copied + _NEAR else rows[-1])
