"""KL by position in a long reply that is given, and fed through steps from its first token."""

from __future__ import annotations

from statistics import fmean
from typing import Any

from sfi_gguf.measure.eval.estimates import compact, kl_divergence
from sfi_gguf.measure.eval.feeder import Feeder
from sfi_gguf.measure.eval.policies import DENSE, Policy
from sfi_gguf.measure.eval.scorecard import WORST_REPLY, Scorecard

_LAST = 1000  # tokens, all of which are scored
_WINDOW = 125  # tokens that are scored at each of the earlier places
_N_PLACES = 5


def _windows(n_tokens: int, planned: int) -> dict[str, range]:
    """The tokens to score, by the name of their measure. Replies of one `planned` length share their places."""
    last = range(max(n_tokens - _LAST, 0), n_tokens)
    apart = max(round(planned / _N_PLACES, -3), 1000)
    places = range(int(apart), last.start + 1, int(apart))
    return {f"mean KL at {end:,}": range(end - _WINDOW, end) for end in places} | {"mean KL, last 1,000": last}


class Drift:
    """Dense attention's logits in windows of one reply."""

    def __init__(self, dense: Feeder, prompt: list[int], reply: list[int], planned: int) -> None:
        self._prompt, self._reply = prompt, reply
        self._windows = _windows(len(reply), planned)
        self._reference: dict[int, Any] = {}
        for window in reversed(self._windows.values()):  # so that one reading serves them all
            dense.begin(prompt + reply[: window.start], DENSE.config)
            logits = dense.dense_logits(reply[window.start : window.stop])
            self._reference.update(zip(window, map(compact, logits), strict=True))
        self._kl: dict[int, float] = {}
        self._fast: list[bool] = []

    def begin(self, feeder: Feeder, policy: Policy) -> None:
        feeder.begin(self._prompt, policy.config)
        self._kl, self._fast = {}, []

    def follow(self, feeder: Feeder, n_tokens: int) -> None:
        """Goes on until the context holds so many of the reply."""
        start = len(self._fast)
        for at, (logits, is_fast) in enumerate(feeder.steps(self._reply[start:n_tokens]), start):
            self._fast.append(is_fast)
            if at in self._reference:
                self._kl[at] = kl_divergence(self._reference[at], logits)

    def finish(self, feeder: Feeder, card: Scorecard, task: str, policy: Policy) -> None:
        self.follow(feeder, len(self._reply))
        for measure, window in self._windows.items():
            card.add_tokens(task, measure, policy.name, [self._kl[at] for at in window])
        card.add(task, WORST_REPLY, policy.name, [fmean(self._kl[at] for at in window)])
        card.add_tokens(task, "last 1,000 on fast steps", policy.name, self._fast[-_LAST:])
