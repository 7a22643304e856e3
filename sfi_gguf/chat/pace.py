"""How long a reading, or a way round a full context, would take on this machine."""

from __future__ import annotations

import time
from typing import NamedTuple

from sfi_gguf.engine.pool import Pool
from sfi_gguf.runtime.weights import Weights

SKIM_TOKENS = 2000  # of passages for a question: under a minute for a 3B model on two cores
PART_TOKENS = 4096
WORTH_TIMING = 512  # tokens to read

_QUERY, _QUERY_STEPS, _NOTE_STEPS = 300, 25, 80  # tokens that are usually read for a query, and written
_DEEPER = 1.15  # a token's cost within a few thousand of them, against the first ones'
_ENOUGH = 0.3  # seconds in a batch


class Backlog(NamedTuple):
    """What has to be read before a reply. `seconds` is 0 where that is little."""

    n_tokens: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.n_tokens:,} tokens" + (f", about {spoken(self.seconds)}" if self.seconds else "")


class Pace(NamedTuple):
    """Seconds for a token."""

    reading: float
    writing: float

    def skim(self) -> float:
        return _DEEPER * ((SKIM_TOKENS + _QUERY) * self.reading + _QUERY_STEPS * self.writing)

    def parts(self, n_tokens: int) -> float:
        n_noted = _NOTE_STEPS * n_tokens / PART_TOKENS
        return _DEEPER * ((n_tokens + n_noted) * self.reading + n_noted * self.writing)


def measure(weights: Weights, pool: Pool) -> Pace:
    """Takes a second or two of the scheduler's thread."""
    with pool.slots.blank() as context:

        def seconds(n_tokens: int) -> float:
            began = time.perf_counter()
            context.decode([token % weights.n_vocab for token in range(n_tokens)])
            return time.perf_counter() - began

        seconds(1)  # the weights may have to come from the disk
        writing, first = seconds(1), seconds(32)
        return Pace(first / 32 if first > _ENOUGH else seconds(128) / 128, writing)


def spoken(seconds: float) -> str:
    if seconds < 100:
        return f"{max(round(seconds / 5), 1) * 5} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
