"""Runs a draft model for one reply, where that pays."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from statistics import median

from sfi_gguf.engine.context import Context
from sfi_gguf.engine.draft_model import DraftModel
from sfi_gguf.engine.guessers import LOOK_BACK, Guesser
from sfi_gguf.errors import ModelError
from sfi_gguf.policy.odds import Odds

_READING = 0.15  # of a guess: what it costs to read a token
_PATIENCE = 0.3  # of the steps so far: the most that catching up may cost, so that a short reply loses little
_FREE = 2.0  # steps that it may always cost


class Guessing:
    """Where a draft changes the rounding, it learns from this reply alone and from no clock, so that a seed repeats."""

    def __init__(self, context: Context, model: DraftModel) -> None:
        self._context = context
        self._model = model
        self._is_exact = not context.status.inexact_drafts
        self._odds = copy.deepcopy(model.odds) if self._is_exact else Odds()
        self._guesser: Guesser | None = None
        self._has_failed = False
        self._seconds: deque[float] = deque(maxlen=9)  # for a guess
        self._n_written = 0

    def on_read(self, tokens: Sequence[int], n_to_come: int) -> None:
        """As `Drafting.on_read`. A head has to be there before the first batch that it hears."""
        if self._model.is_head:
            with self._or_give_up():
                if self._guesser and tokens and min(tokens) < 0:  # a picture
                    self._guesser.skip()
                elif self._guesser:
                    self._guesser.hear(tokens)
                elif n_to_come <= (LOOK_BACK if self._is_exact else 1):
                    self._open()

    def on_step(self, tokens: Sequence[int]) -> None:
        with self._or_give_up():
            if self._guesser and self._odds.n_resting > 1:
                self._guesser.skip()
            elif self._guesser:
                self._guesser.hear(tokens)

    def take_back(self, n_kept: int, n_dropped: int) -> None:
        if self._guesser:
            self._guesser.take_back(n_kept, n_dropped)

    def follow(self, token: int) -> None:
        self._n_written += 1
        self._odds.follow(token)

    def rate(self, costs: Sequence[float], n_together: int) -> float:
        """The tokens that its drafts promise for the time of a step without. 0 while it would make none.

        Beside other replies a step has only its share of the weights to pay for, and a guess is no cheaper.
        """
        if self._has_failed or self._odds.n_resting:
            return 0.0
        if not self._odds.may_pay(costs, self._each()):
            self._odds.rest()
            return 0.0
        if n_together == 1 or not self._is_exact:
            return max(self._odds.rate(costs, self._each()), 1.0)  # only guessing tells whether it does pay
        share = costs[min(n_together, len(costs)) - 1] / min(n_together, len(costs))
        return self._odds.rate([(cost - 1 + share) / share for cost in costs], self._each() / share)

    def draft(self, token: int, costs: Sequence[float]) -> list[int]:
        """After the context's tokens and `token`. It has fewer tokens than there are `costs`."""
        history, each, confidences = self._context.tokens, self._each(), list[float]()

        def goes_on(confidence: float) -> bool:
            confidences.append(confidence)
            return self._odds.goes_on(confidences, costs, each)

        with self._or_give_up():
            guesser = self._guesser or (None if self._model.is_head else self._open())
            if not guesser or (n_unread := guesser.count_unread(history)) is None:
                return []
            if n_unread * _READING * each > _FREE + _PATIENCE * self._n_written:
                return []
            guesser.catch_up(history)
            began = time.perf_counter()
            guesses = guesser.guess(token, goes_on)
            self._seconds.append((time.perf_counter() - began) / len(guesses))
            known = list(takewhile(range(self._model.n_vocab).__contains__, guesses))  # its own may be padded
            return self._odds.draft(known, confidences, costs, each)
        return []

    def close(self) -> None:
        if self._guesser:
            self._guesser.close()
        if self._is_exact:
            self._odds.forget_guesses()
            self._model.odds = self._odds
        self._guesser, self._has_failed = None, True

    def _open(self) -> Guesser | None:
        if not self._has_failed:
            self._guesser = self._model.open(self._context)
        return self._guesser

    def _each(self) -> float:
        single = self._context.draft_costs.single_seconds
        return (
            median(self._seconds) / single if self._is_exact and single and len(self._seconds) > 2 else self._model.cost
        )

    @contextmanager
    def _or_give_up(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            self._model.note_failure(error)
            self.close()
