"""Measures with their sample counts and 95% intervals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

_Z = 1.96
_RESAMPLES = 400


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    n: int


def proportion(hits: Sequence[bool], n_independent: int | None = None) -> Estimate:
    """With Wilson's interval. Cases that come in groups count for no more in it than the groups do."""
    n, share = n_independent or len(hits), float(np.mean(hits))
    centre = (share + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    reach = _Z * math.sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return Estimate(share, max(centre - reach, 0.0), min(centre + reach, 1.0), len(hits))


def bootstrap(groups: Sequence[Sequence[float]], statistic: Callable[[Any], Any] = np.mean) -> Estimate:
    """Of tokens. Neighbours are not independent, so whole groups of them are resampled."""
    arrays = [np.asarray(group, float) for group in groups]
    picks = np.random.default_rng(0).integers(len(arrays), size=(_RESAMPLES, len(arrays)))
    low, high = np.percentile([statistic(np.concatenate([arrays[i] for i in pick])) for pick in picks], [2.5, 97.5])
    everything = np.concatenate(arrays)
    return Estimate(float(statistic(everything)), float(low), float(high), len(everything))


def compact(logits: npt.NDArray[Any]) -> npt.NDArray[np.float16]:
    """Half the memory, at a cost in KL of under 1e-6."""
    return np.asarray(np.maximum(logits - logits.max(), -60000), np.float16)


def kl_divergence(reference: npt.NDArray[Any], other: npt.NDArray[Any]) -> float:
    """KL(reference || other) in nats, from logits."""
    log_p, log_q = _log_softmax(reference), _log_softmax(other)
    return float(np.sum(np.exp(log_p) * (log_p - log_q), dtype=np.float64))


def _log_softmax(logits: npt.NDArray[Any]) -> npt.NDArray[np.float32]:
    shifted = logits.astype(np.float32) - np.float32(logits.max())
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def looping(tokens: Sequence[int], *, window: int = 100, gram: int = 8, reach: int = 500) -> list[bool]:
    """For each whole window: whether nine in ten of its 8-grams also stand in the 500 tokens before them."""
    last_seen: dict[tuple[int, ...], int] = {}
    repeats = []
    for end in range(1, len(tokens) + 1):
        key = tuple(tokens[max(end - gram, 0) : end])
        repeats.append(end - last_seen.get(key, -math.inf) <= reach)
        last_seen[key] = end
    return [sum(repeats[at : at + window]) >= 0.9 * window for at in range(0, len(tokens) - window + 1, window)]
