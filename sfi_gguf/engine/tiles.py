"""Pictures among a prompt's tokens.

A tile is a part of a picture that is encoded at once. Each of its rows has a negative token that is drawn from the
picture's hash. So whatever compares or stores tokens tells pictures apart, and needs to know no more of them. Two bits
of such a token say whether the tile goes on, and whether the row shares a position, as most do under M-RoPE.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import numpy.typing as npt

from sfi_gguf.engine.runner import Cancel

if TYPE_CHECKING:
    from sfi_gguf.runtime.projector import Chunk

_GOES_ON, _SHARES, _DRAWN = 1, 2, 0x7FFF_FFF8
_ALWAYS = 4  # so that none is -1, which is llama.cpp's "no token"

Encode = Callable[[int, Cancel], npt.NDArray[np.float32] | None]  # the chunk with an index, unless it is cancelled


class Tile(NamedTuple):
    chunk: Chunk
    number: int  # of that
    encode: Encode


Tiles = Mapping[tuple[int, ...], Tile]  # by their tokens


def tokens_of(chunks: Iterable[Chunk], key: str, encode: Encode) -> tuple[list[int], Tiles]:
    """`key` stands for the projector and, unless its chunks have names, for the picture."""
    tokens, tiles = [], {}
    for index, chunk in enumerate(chunks):
        tokens += chunk.tokens
        if n := chunk.n_rows:
            drawn = hashlib.shake_256(f"{key} {chunk.name} {index} {n} {chunk.n_positions}".encode()).digest(4 * n)
            bits = np.frombuffer(drawn, "<i4") & _DRAWN | _ALWAYS
            bits[:-1] |= _GOES_ON
            bits[chunk.n_positions :] |= _SHARES
            tokens += (rows := (~bits).tolist())
            tiles[tuple(rows)] = Tile(chunk, index, encode)
    return tokens, tiles


def last_border(tokens: Sequence[int] | npt.NDArray[np.intc], n: int) -> int:
    """`n`, or the start of the tile that it would cut."""
    while 0 < n <= len(tokens) and tokens[n - 1] < 0 and ~tokens[n - 1] & _GOES_ON:
        n -= 1
    return n


def rows_at(tokens: Sequence[int], at: int) -> range:
    """Those of the tile that has this one."""
    end = next((i for i in range(at, len(tokens)) if tokens[i] >= 0 or not ~tokens[i] & _GOES_ON), at) + 1
    return range(last_border(tokens, at), end)


def tiles_from(tokens: Sequence[int], at: int) -> Iterator[range]:
    while at < len(tokens):
        if tokens[at] < 0:
            yield (rows := rows_at(tokens, at))
            at = rows.stop
        else:
            at += 1


def count_positions(tokens: Sequence[int] | npt.NDArray[np.intc]) -> int:
    array = np.asarray(tokens, np.intc)
    return len(array) - int(np.count_nonzero(~array[array < 0] & _SHARES))
