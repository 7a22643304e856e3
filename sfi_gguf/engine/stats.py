"""What the op did."""

from __future__ import annotations

from dataclasses import dataclass, replace

_COUNTERS = (
    "fast_steps",
    "slow_steps",
    "dense_steps",
    "rows_read",
    "rows_total",
    "drafted",
    "accepted",
    "checks",
    "found",
)


@dataclass(frozen=True, kw_only=True)
class SfiStats:
    """Counts since the model was loaded. `later - earlier` gives those in between.

    Attributes:
        fast_steps: Steps that read only some of the rows.
        slow_steps: Steps that read every row and prepared the fast ones after them.
        dense_steps: Prompt batches, and steps in a context that fits the budget.
        rows_read: KV rows that steps read, for each KV head of a global layer. Rejected drafts count too.
        rows_total: KV rows that dense attention would have read in those steps.
        drafted: Tokens that were guessed, and checked in a batch of steps.
        accepted: Those of them that were then sampled. Only they count among the steps.
        kernel: Where the op runs: "cuda", "portable", a CPU's "avx512", "avx2", "neon" or "plain", or with partial
            offload two, as in "cuda+avx2". None if upstream's attention runs.
        reason: Why no step can be fast, or None if SFI is on.
        draft_reason: Why a model that SFI covers makes no drafts, or None.
        checks: Slow steps that tried the scout on their own queries.
        found: The sum, over those, of the share of attention on rows that a fast step would have read.
    """

    fast_steps: int = 0
    slow_steps: int = 0
    dense_steps: int = 0
    rows_read: int = 0
    rows_total: int = 0
    drafted: int = 0
    accepted: int = 0
    kernel: str | None = None
    reason: str | None = None
    draft_reason: str | None = None
    checks: int = 0
    found: float = 0.0

    @property
    def rows_read_share(self) -> float:
        """`rows_read / rows_total`, and 1 before the first step."""
        return self.rows_read / self.rows_total if self.rows_total else 1.0

    @property
    def found_share(self) -> float | None:
        """`found / checks`, or None before the first check. Sampled rows stand for most of the rest."""
        return self.found / self.checks if self.checks else None

    def __add__(self, other: SfiStats) -> SfiStats:
        return replace(self, **{name: getattr(self, name) + getattr(other, name) for name in _COUNTERS})

    def __sub__(self, earlier: SfiStats) -> SfiStats:
        return replace(self, **{name: getattr(self, name) - getattr(earlier, name) for name in _COUNTERS})
