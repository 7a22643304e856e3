"""Which tokens of a prompt are read sparsely."""

from __future__ import annotations

from .config import SfiConfig

VERSION = 2  # raise it when the rules here or in native/cpu/draw.cpp change, so that `eval` reads afresh
CHUNK = 128  # tokens that share their choice of rows, as in native/cpu/draw.h
DENSE_START = 2048  # before that there is too little to leave out
DENSE_END = 64  # at least; where the question is


def sparse_positions(config: SfiConfig, start: int, end: int) -> range:
    """Of a reading that begins with `start` tokens in the cache, and ends with `end`.

    One that goes on after a cancel gets the rest of the same positions.
    """
    if not config.reads_sparsely:
        return range(0)
    chunks = [at for at in range(start, end - DENSE_END - CHUNK + 1, CHUNK) if at >= DENSE_START]
    return range(chunks[0], chunks[-1] + CHUNK) if chunks else range(0)
