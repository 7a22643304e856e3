"""Plans a context's steps, and counts them."""

from __future__ import annotations

from collections.abc import Sequence

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.engine import speeds
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.policy import Kind, Schedule, SfiConfig, Vocabulary, reading
from sfi_gguf.policy.config import MAX_DRAFT
from sfi_gguf.runtime import native

_SCATTERED = "the KV cache was shifted or has gaps; reset the model to use SFI again"


class Steps:
    """The Python side of one context that SFI accepted. After each decode, call `record` or `restart`."""

    def __init__(self, ctx: int, config: SfiConfig, vocabulary: Vocabulary, *, is_hybrid: bool) -> None:
        self.config = config
        self.status = native.Status()
        self._ctx = ctx
        self._vocabulary = vocabulary
        self._kernel: str = native.get_kernel(ctx).decode()
        native.get_status(ctx, self.status)
        most = native.MAX_GPU_DRAFT if self.status.has_gpu else MAX_DRAFT
        self.most_drafted: int = min(llama_cpp.llama_n_rs_seq(ctx), most) if is_hybrid else most
        self._break_even = None if self.status.other_layers else 0
        self._planned: list[Kind] = []
        self._n_guessed = 0  # of the planned steps
        self._drafted = self._accepted = self._checks = 0
        self._found = 0.0
        self.n_pending = 0  # drafted tokens at the end of the cache, which have not been sampled
        self._lost = [0] * len(Kind)  # such tokens that a change of the cache took; the native side counts them
        self._schedule: Schedule | None = None
        self.restart()

    @property
    def draft_reason(self) -> str | None:
        """Why there are no drafts."""
        if not self.config.draft:
            return "the configuration asks for none"
        if self._takes_one_token:
            return "without the scout, only the CPU op takes several tokens at a time"
        if not self.most_drafted:
            return "llama.cpp cannot take back this model's recurrent state, or snapshots of it would be too large"
        return _SCATTERED if self.status.scattered else None

    @property
    def _takes_one_token(self) -> bool:
        return bool(self.status.other_layers) and self.config.sparse and not self.config.scout

    def find_break_even(self) -> int:
        if self._break_even is None:
            self._break_even = speeds.break_even(self._ctx)
            native.set_break_even(self._ctx, self._break_even)
        return self._break_even

    def restart(self) -> None:
        """The history or the configuration changed other than by a step."""
        self._schedule = None
        self._lost[self.status.last_kind] += self.n_pending
        self.n_pending = 0
        native.set_plans(self._ctx, None, 0)  # a decode may have failed before it took them
        native.get_status(self._ctx, self.status)

    def sparse_positions(self, start: int, end: int) -> range:
        return reading.sparse_positions(self.config, start, end) if self.status.reads_on_cpu else range(0)

    def plan(self, history: list[int], tokens: Sequence[int], draft: Sequence[int] = ()) -> int:
        """Plans a step for the first of `tokens` and then of `draft`, and returns for how many.

        A slow step is the last, since the plans after it depend on the selection that it makes. A drafted token never
        takes one, since that could not be taken back. Except on the CPU op, all are of one kind.
        """
        config, status, n_rows = self.config, self.status, len(history) + len(tokens) + len(draft)
        is_short = config.sparse and n_rows > config.budget(n_rows) and len(history) < self.find_break_even()
        quickest = Kind(native.get_quickest_kind(self._ctx, len(history)))
        if self._takes_one_token or quickest == Kind.DENSE:
            tokens, draft = tokens[:1], ()
        elif status.other_layers:
            tokens = tokens[: 1 + native.MAX_GPU_DRAFT]
        if self._schedule is None or len(self._schedule) != len(history):
            self._schedule = Schedule(config, self._vocabulary, list(history))
        self._schedule.limit(Kind.DENSE if is_short and not status.cpu_layers else quickest)
        schedule, plans, self._planned = self._schedule, (native.Plan * (len(tokens) + len(draft)))(), []
        for plan, token in zip(plans, [*tokens, *draft], strict=True):
            is_given, kind = len(self._planned) < len(tokens), schedule.kind_of(token)
            if (kind == Kind.SLOW and not is_given) or (status.other_layers and self._planned[:1] not in ([], [kind])):
                break
            kind, echo = schedule.plan(token)
            plan.kind, plan.selector, plan.n_echo = kind, native.selector(config, len(schedule)), len(echo)
            plan.echo[: len(echo)] = echo
            self._planned.append(kind)
            if kind == Kind.SLOW:
                break
            schedule.record(kind, self.status.recent_start)
        self._n_guessed = max(len(self._planned) - len(tokens), 0)
        native.set_plans(self._ctx, plans, len(self._planned))
        return len(self._planned)

    def record(self) -> list[Kind]:
        """The planned steps have run."""
        assert self._schedule is not None
        native.get_status(self._ctx, self.status)
        self._drafted += self._n_guessed
        self.n_pending = self._n_guessed
        if self._planned[-1] == Kind.SLOW:
            self._schedule.record(Kind.SLOW, self.status.recent_start)
            if self.status.found_share >= 0:
                self._checks, self._found = self._checks + 1, self._found + self.status.found_share
        return self._planned

    def accept(self) -> None:
        self.n_pending -= 1
        self._accepted += 1

    def take_back(self) -> None:
        assert self._schedule is not None
        n, self.n_pending = self.n_pending, 0
        self._schedule.take_back(n)
        native.take_back(self._ctx, len(self._schedule))
        native.get_status(self._ctx, self.status)

    def stats(self) -> SfiStats:
        """As of the last decode, so that it can be read from any thread, and after the context is closed."""
        status = self.status
        reason = None
        if not self.config.sparse:
            reason = "the configuration asks for dense attention"
        elif status.scattered:
            reason = _SCATTERED
        steps = [n - lost for n, lost in zip(status.steps, self._lost, strict=True)]
        steps[status.last_kind] -= self.n_pending
        return SfiStats(
            fast_steps=steps[Kind.FAST],
            slow_steps=steps[Kind.SLOW],
            dense_steps=steps[Kind.DENSE],
            rows_read=status.rows_read,
            rows_total=status.rows_total,
            drafted=self._drafted,
            accepted=self._accepted,
            checks=self._checks,
            found=self._found,
            kernel=self._kernel,
            reason=reason,
            draft_reason=self.draft_reason,
        )
