"""When a draft model is worth running, and how far: from how often it has been right, by how sure it was."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

_LEVELS = 5  # of confidence
_USUAL = 0.7  # the chance that a guess is right, before any has been tried
_PRIOR_WEIGHT = 3  # of that, in guesses
_DOUBT = 1.0  # standard errors by which that chance may be better than it has been
_TRIAL = 25  # guesses; with fewer, it has never paid
_MEMORY = 0.995  # what an earlier guess still counts after a later one
_FIRST_REST, _LONGEST_REST = 64, 1024  # tokens


class Odds:
    """`costs` are those of a batch by the tokens drafted, and `each` that of one guess, all in single steps."""

    def __init__(self) -> None:
        self.n_resting = 0  # tokens until it is tried again
        self._right, self._tried = [0.0] * _LEVELS, [0.0] * _LEVELS
        self._open: deque[tuple[int, float]] = deque()  # guesses that have not been checked, with their confidence
        self._next_rest = _FIRST_REST

    def follow(self, token: int) -> None:
        """Each token of the reply."""
        self.n_resting = max(self.n_resting - 1, 0)
        if self._open:
            guess, confidence = self._open.popleft()
            self._fade(_MEMORY)
            self._right[_level(confidence)] += guess == token
            self._tried[_level(confidence)] += 1
            if guess != token:
                self._open.clear()

    def forget_guesses(self) -> None:
        """The reply has ended."""
        self._open.clear()

    def rate(self, costs: Sequence[float], each: float) -> float:
        """The tokens to expect for the time of a single step, with drafts of the best length."""
        return _best_rate(self._usual(), costs, each)

    def may_pay(self, costs: Sequence[float], each: float) -> bool:
        """With the benefit of the doubt, so that a few wrong guesses do not put a good model to rest."""
        usual = self._usual()
        error = math.sqrt(usual * (1 - usual) / (sum(self._tried) + _PRIOR_WEIGHT))
        return _best_rate(min(usual + _DOUBT * error, 1.0), costs, each) > 1

    def rest(self) -> None:
        """It does not pay. It will get a fresh chance, after a longer time each time that it fails again."""
        is_new = sum(self._tried) < _TRIAL
        self.n_resting = self._next_rest if is_new else _FIRST_REST
        self._next_rest = min(4 * self.n_resting, _LONGEST_REST)
        self._fade(1 / max(sum(self._tried), 1))

    def goes_on(self, confidences: Sequence[float], costs: Sequence[float], each: float) -> bool:
        """Whether one more guess promises more than its time would give otherwise."""
        if (n := len(confidences)) + 1 >= len(costs):
            return False
        chance = self._chances(confidences)[-1] * self._usual()
        return chance > self.rate(costs, each) * (each + _slope(costs, n + 1))

    def draft(self, guesses: list[int], confidences: list[float], costs: Sequence[float], each: float) -> list[int]:
        """Those of the guesses that are worth checking, now that they are paid for. It learns from them all."""
        self._open = deque(zip(guesses, confidences, strict=False))
        rate, chances = self.rate(costs, each), self._chances(confidences)
        return guesses[: max(range(len(guesses) + 1), key=lambda n: sum(chances[:n]) - rate * costs[n])]

    def _usual(self) -> float:
        return (sum(self._right) + _PRIOR_WEIGHT * _USUAL) / (sum(self._tried) + _PRIOR_WEIGHT)

    def _chances(self, confidences: Sequence[float]) -> list[float]:
        """That each guess is right, with all before it."""
        chances = [1.0]
        for confidence in confidences:
            level = _level(confidence)
            prior = (confidence + self._usual()) / 2
            chance = (self._right[level] + _PRIOR_WEIGHT * prior) / (self._tried[level] + _PRIOR_WEIGHT)
            chances.append(chances[-1] * chance)
        return chances[1:]

    def _fade(self, factor: float) -> None:
        self._right, self._tried = ([count * factor for count in counts] for counts in (self._right, self._tried))


def _best_rate(chance: float, costs: Sequence[float], each: float) -> float:
    expected, best = 1.0, 0.0
    for n in range(1, len(costs)):
        expected += chance**n
        best = max(best, expected / (costs[n] + n * each))
    return best


def _level(confidence: float) -> int:
    return min(int(confidence * _LEVELS), _LEVELS - 1) if confidence > 0 else 0


def _slope(costs: Sequence[float], n: int) -> float:
    return (costs[n] - costs[0]) / n
