"""Which tokens of a prompt are read sparsely."""

from __future__ import annotations

from .config import SfiConfig

DENSE_START = 2048  # tokens; before that there is too little to leave out
DENSE_END = 256  # where the question is
SHORT = 1024  # no prompt or follow-up of up to this many tokens is read sparsely


def sparse_positions(config: SfiConfig, start: int, end: int) -> range:
    """Of a reading that begins with `start` tokens in the cache, and ends with `end`."""
    if not config.reads_sparsely or end - start <= SHORT:
        return range(0)
    return range(max(start, DENSE_START), end - DENSE_END)
