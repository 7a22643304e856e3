"""Carries the policy's plans to the op, and the op's outcome back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import Array

import numpy as np
import numpy.typing as npt

from sfi_gguf.engine import native
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.policy import Kind, Schedule, SfiConfig, Vocabulary


class Stepper:
    """The Python side of one context that SFI accepted."""

    def __init__(self, ctx: int, config: SfiConfig, vocabulary: Vocabulary) -> None:
        self._ctx = ctx
        self._vocabulary = vocabulary
        self._kernel: str = native.get_kernel(ctx).decode()
        self._plan = native.Plan()
        self._schedule: Schedule | None = None
        self.status = native.Status()
        self.configure(config)
        self.refresh()

    def configure(self, config: SfiConfig) -> None:
        """Change the settings. The context has room only for as many selected rows as it was made with."""
        self._config = config
        self._plan.selector = native.Selector(
            n_sink=config.sink,
            n_recent=config.recent,
            n_pool=config.pool,
            n_queries=config.queries,
            look_ahead=config.look_ahead,
            refine=config.refine,
        )
        self.restart()

    def restart(self) -> None:
        """The history changed other than by a step."""
        self._schedule = None

    def refresh(self) -> None:
        native.get_status(self._ctx, self.status)

    @contextmanager
    def step(self, history: npt.NDArray[np.intc] | list[int], token: int) -> Iterator[None]:
        """Plan the decode of `token` that the body makes."""
        schedule = self._take_schedule(history)
        self._write_plan(self._plan, schedule, token)
        with self._planned(self._plan, 1):
            yield
        schedule.record(Kind(self.status.last_kind), self.status.recent_start)
        self._schedule = schedule

    @contextmanager
    def steps(self, history: npt.NDArray[np.intc] | list[int], tokens: Sequence[int]) -> Iterator[list[Kind]]:
        """Plan a step for each of `tokens`, which the body decodes as one batch on the CPU. Gives the steps' kinds.

        Echo needs each slow step's start of recent before that step has run, so it is foreseen here and checked after.
        """
        schedule = self._take_schedule(history)
        plans = (native.Plan * len(tokens))()
        expected = list(self.status.steps)
        recent_start = self.status.recent_start
        for plan, token in zip(plans, tokens, strict=True):
            plan.selector = self._plan.selector
            self._write_plan(plan, schedule, token)
            if plan.kind == Kind.SLOW:
                recent_start = len(schedule) - 1 - self._config.recent
            schedule.record(Kind(plan.kind), recent_start)
            expected[plan.kind] += 1
        with self._planned(plans, len(plans)):
            yield [Kind(plan.kind) for plan in plans]
        if (list(self.status.steps), self.status.recent_start) != (expected, recent_start):
            raise RuntimeError("the batch did not take the steps that were planned")
        self._schedule = schedule

    def _take_schedule(self, history: npt.NDArray[np.intc] | list[int]) -> Schedule:
        """It is put back only after a decode that succeeds."""
        schedule, self._schedule = self._schedule, None
        if schedule is None or len(schedule) != len(history):
            schedule = Schedule(self._config, self._vocabulary, np.asarray(history).tolist())
        return schedule

    def _write_plan(self, plan: native.Plan, schedule: Schedule, token: int) -> None:
        plan.kind, echo = schedule.plan(token)
        plan.selector.n_selected = self._config.selected(len(schedule))
        plan.n_echo = len(echo)
        plan.echo[: len(echo)] = echo

    @contextmanager
    def _planned(self, plans: native.Plan | Array[native.Plan], n_plans: int) -> Iterator[None]:
        native.set_plans(self._ctx, plans, n_plans)
        try:
            yield
        except BaseException:
            native.set_plans(self._ctx, plans, 0)  # the decode may have failed before it took them
            raise
        self.refresh()

    def stats(self) -> SfiStats:
        """As of the last `refresh`, so that it can be read from any thread, and after the context is closed."""
        status = self.status
        reason = None
        if not self._config.sparse:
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
