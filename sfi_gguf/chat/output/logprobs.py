"""How likely the model found a token."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sfi_gguf.chat.events import Logprob
from sfi_gguf.engine.context import Logits

_LOWEST = -9999.0  # as OpenAI's: JSON has no infinity


def logprob_of(token: int, logits: Logits, n_best: int, piece: Callable[[int], bytes]) -> Logprob:
    """From the model's own logits, before any bias, penalty, temperature or grammar."""
    highest = logits.max()
    total = highest + np.log(np.exp(logits - highest).sum(dtype=np.float64))

    def entry(token: int, best: tuple[Logprob, ...] = ()) -> Logprob:
        return Logprob(token, piece(token), float(np.fmax(logits[token] - total, _LOWEST)), best)

    best = np.argpartition(logits, -n_best)[-n_best:].tolist() if n_best else []
    return entry(token, tuple(map(entry, sorted(best, key=lambda token: (-logits[token], token)))))
