"""How long the rest of a reading will take. The speed so far would promise too much, since tokens get dearer."""

from collections.abc import Sequence

import numpy as np

# What a sparse token's attention costs, in rows read densely: some for any position, and a share of the position.
_SPARSE_ROWS, _SPARSE_SHARE = 900, 1 / 8
# The number of rows at which attention costs as much as the weights: what it may be, and what it usually is.
_BREAK_EVENS, _USUAL = np.geomspace(500, 500_000, 61)[:, None], 8000
_NOISE = 0.05  # of a batch's time


def as_first_tokens(start: int, end: int, sparse: range) -> float:
    """How many of a prompt's first tokens usually take as long as these."""
    return end - start + float(_rows_read(end, sparse)[start:].sum()) / _USUAL


def _rows_read(end: int, sparse: range) -> np.ndarray:
    rows = np.arange(end, dtype=float)
    rows[sparse.start : sparse.stop] = _SPARSE_ROWS + _SPARSE_SHARE * rows[sparse.start : sparse.stop]
    return rows


class Forecast:
    """A token's time is in proportion to a model's break-even plus the rows that it reads. Both factors are fitted.

    `picture_rows` also go through the encoder, each in the time that the earlier ones took.
    """

    def __init__(self, start: int, end: int, sparse: range, picture_rows: Sequence[range] = ()) -> None:
        self._tiles, self._encoding = picture_rows, 0.0
        self._rows_before = np.concatenate([[0], _rows_read(end, sparse).cumsum()])
        self._ends = [start]
        self._seconds: list[float] = []

    def after(self, n_tokens: int, seconds: float, encoding: float = 0.0) -> float | None:
        """The seconds left, after a batch that took `seconds` and ended at `n_tokens`. None before a first picture.

        `encoding` is the encoder's time so far, of which the batch's part is in `seconds`.
        """
        reading = self._reading_after(n_tokens, seconds - (encoding - self._encoding))
        self._encoding = encoding
        n_done = sum(len(tile) for tile in self._tiles if tile.start < n_tokens)
        n_left = sum(map(len, self._tiles)) - n_done
        return reading if not n_left else reading + encoding * n_left / n_done if n_done else None

    def _reading_after(self, n_tokens: int, seconds: float) -> float:
        self._ends.append(n_tokens)
        self._seconds.append(max(seconds, 1e-9))
        first = int(len(self._seconds) > 1)  # it may have waited for the weights to come from the disk
        ends, times = self._ends[first:], np.array(self._seconds[first:])

        work = _BREAK_EVENS * np.diff(ends) + np.diff(self._rows_before[ends])
        misfit = len(times) * np.log(times / work).var(axis=1) / _NOISE**2 + np.log(_BREAK_EVENS[:, 0] / _USUAL) ** 2
        best = misfit.argmin()
        tokens_left = len(self._rows_before) - 1 - n_tokens
        work_left = _BREAK_EVENS[best, 0] * tokens_left + self._rows_before[-1] - self._rows_before[n_tokens]
        return float(work_left * times.sum() / work[best].sum())
