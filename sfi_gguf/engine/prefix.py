"""How much of a prompt is in a cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

_BLOCK = 256  # tokens that are compared in one call
_LONGEST_RESPELLING = 64  # tokens on both sides together


class Pieces(Protocol):
    def piece(self, token: int) -> bytes: ...
    def is_special(self, token: int) -> bool: ...


class Match(NamedTuple):
    """The cache's first `n_cached` tokens stand for the prompt's first `n_prompt`."""

    n_cached: int
    n_prompt: int


def common_length(a: Sequence[int], b: Sequence[int], i: int = 0, j: int = 0) -> int:
    """Of `a[i:]` and `b[j:]`."""
    most = min(len(a) - i, len(b) - j)
    n = 0
    while n + _BLOCK <= most and a[i + n : i + n + _BLOCK] == b[j + n : j + n + _BLOCK]:
        n += _BLOCK
    return next((at for at in range(n, most) if a[i + at] != b[j + at]), most)


def match(cached: Sequence[int], prompt: Sequence[int], pieces: Pieces | None) -> Match:
    """With `pieces`, the same text in other tokens matches too: a model need not write as the tokenizer would."""
    at = Match(0, 0)
    while True:
        n = common_length(cached, prompt, *at)
        at = Match(at.n_cached + n, at.n_prompt + n)
        further = _same_text(cached, prompt, at, pieces) if pieces else None
        if further is None:
            return at
        at = further


def _same_text(cached: Sequence[int], prompt: Sequence[int], at: Match, pieces: Pieces) -> Match | None:
    sides, ends, texts = (cached, prompt), list(at), [b"", b""]
    for _ in range(_LONGEST_RESPELLING):
        side = int(len(texts[1]) < len(texts[0]))
        if ends[side] == len(sides[side]) or pieces.is_special(token := sides[side][ends[side]]):
            return None
        texts[side] += pieces.piece(token)
        ends[side] += 1
        if texts[0] and texts[0] == texts[1]:
            return Match(*ends)
        if not (texts[0].startswith(texts[1]) or texts[1].startswith(texts[0])):
            return None
    return None
