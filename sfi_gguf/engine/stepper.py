"""Carries the policy's plans to the op, and the op's outcome back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sfi_gguf.engine import native
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.policy import Kind, Schedule, SfiConfig, Vocabulary, reading


class Stepper:
    """The Python side of one context that SFI accepted. After each decode, call `record` or `restart`."""

    def __init__(self, ctx: int, config: SfiConfig, vocabulary: Vocabulary) -> None:
        self.config = config
        self.status = native.Status()
        self._ctx = ctx
        self._vocabulary = vocabulary
        self._kernel: str = native.get_kernel(ctx).decode()
        self._planned: list[Kind] = []
        self._schedule: Schedule | None = None
        self.restart()

    def restart(self) -> None:
        """The history or the configuration changed other than by a step."""
        self._schedule = None
        self._config_in_use = replace(self.config, scout=0) if "cuda" in self._kernel else self.config
        native.set_plans(self._ctx, None, 0)  # a decode may have failed before it took them
        native.get_status(self._ctx, self.status)

    def sparse_positions(self, start: int, end: int) -> range:
        return reading.sparse_positions(self._config_in_use, start, end)

    def plan(self, history: list[int], tokens: Sequence[int]) -> int:
        """Plans a step for the first of `tokens`, and returns for how many.

        A slow step is the last, since the plans after it depend on the selection that it makes.
        """
        config = self._config_in_use
        if self._schedule is None or len(self._schedule) != len(history):
            self._schedule = Schedule(config, self._vocabulary, list(history))
        plans, self._planned = (native.Plan * len(tokens))(), []
        for plan, token in zip(plans, tokens, strict=True):
            if self._planned:
                self._schedule.record(self._planned[-1], self.status.recent_start)
            kind, echo = self._schedule.plan(token)
            plan.kind, plan.selector, plan.n_echo = kind, selector(config, len(self._schedule)), len(echo)
            plan.echo[: len(echo)] = echo
            self._planned.append(kind)
            if kind == Kind.SLOW:
                break
        native.set_plans(self._ctx, plans, len(self._planned))
        return len(self._planned)

    def record(self) -> list[Kind]:
        """The steps that ran. The native side has the last word: a fast step that would be stale is a slow one."""
        assert self._schedule is not None
        before = list(self.status.steps)
        native.get_status(self._ctx, self.status)
        kinds = [*self._planned[:-1], Kind(self.status.last_kind)]
        if any(self.status.steps[kind] - before[kind] != kinds.count(kind) for kind in Kind):
            self.restart()
            raise RuntimeError("the batch did not take the steps that were planned")
        self._schedule.record(kinds[-1], self.status.recent_start)
        return kinds

    def stats(self) -> SfiStats:
        """As of the last decode, so that it can be read from any thread, and after the context is closed."""
        status = self.status
        reason = None
        if not self.config.sparse:
            reason = "the configuration asks for dense attention"
        elif status.scattered:
            reason = "the KV cache was shifted or has gaps; reset the model to use SFI again"
        return SfiStats(
            fast_steps=status.steps[Kind.FAST],
            slow_steps=status.steps[Kind.SLOW],
            dense_steps=status.steps[Kind.DENSE],
            rows_read=status.rows_read,
            rows_total=status.rows_total,
            kernel=self._kernel,
            reason=reason,
        )


def selector(config: SfiConfig, n_rows: int) -> native.Selector:
    return native.Selector(
        n_sink=config.sink,
        n_recent=config.recent,
        n_selected=config.selected(n_rows),
        n_pool=config.pool,
        n_queries=config.queries,
        look_ahead=config.look_ahead,
        refine=config.refine,
        n_scout=config.scouted(n_rows),
    )
