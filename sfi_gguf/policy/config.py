"""The settings of Slow-Fast Inference."""

from __future__ import annotations

from dataclasses import dataclass

_MAX_ROWS = 1 << 24

# The native limits in sfi.h bound echo, look_ahead, pool and queries.
_RANGES = {
    "sink": (0, _MAX_ROWS),
    "recent": (0, _MAX_ROWS),
    "min_selected": (1, _MAX_ROWS),
    "max_selected": (1, _MAX_ROWS),
    "min_span": (1, _MAX_ROWS),
    "max_span": (1, _MAX_ROWS),
    "echo": (0, 512),
    "look_ahead": (0, 256),
    "pool": (0, 16),
    "queries": (1, 8),
}
_ROWS_PER_SELECTED = 16


@dataclass(frozen=True, kw_only=True)
class SfiConfig:
    """Which KV rows a fast step reads, and when a slow step chooses them again.

    Attributes:
        sink: The first rows, always read.
        recent: Rows before the last slow step that are always read, with all rows since.
        min_selected: Each KV head selects a sixteenth of the context, but at least this many rows.
        max_selected: And at most this many.
        min_span: Steps after a slow step before a boundary makes the next one.
        max_span: Steps after which a slow step comes without a boundary.
        echo: The most rows that a fast step finds from the token ids. 0 turns echo off.
        look_ahead: Rows after a hit that share its score.
        pool: The prompt's last queries that a reply's first selection hears.
        queries: How many a later selection aims to hear for each KV head. Where fewer query heads share one, it
            also pools queries from the reply's last fast steps. 1 turns that off.
        refine: Run the published prior, fusion, Soft-NMS and head exclusivity.
        sparse: False makes every step dense.
    """

    sink: int = 4
    recent: int = 256
    min_selected: int = 1536
    max_selected: int = 4096
    min_span: int = 16
    max_span: int = 64
    echo: int = 256
    look_ahead: int = 16
    pool: int = 16
    queries: int = 4
    refine: bool = False
    sparse: bool = True

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if not isinstance(value, int) or isinstance(value, bool):
                raise TypeError(f"{name} must be an int, not {value!r}")
            if not low <= value <= high:
                raise ValueError(f"{name} must be from {low} to {high}, not {value}")
        for name in ("refine", "sparse"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        for name in ("selected", "span"):
            low, high = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if low > high:
                raise ValueError(f"min_{name} ({low}) must not exceed max_{name} ({high})")

    def __setstate__(self, state: dict[str, int]) -> None:
        """A pickle without `queries` is of a configuration that pooled nothing from the reply."""
        self.__dict__.update({"queries": 1, **state})

    @classmethod
    def paper(cls) -> SfiConfig:
        """The published method, with the authors' LongBench constants."""
        return cls(min_selected=2016, max_selected=2016, echo=0, look_ahead=0, pool=16, queries=1, refine=True)

    @classmethod
    def dense(cls) -> SfiConfig:
        """Exact attention over every row, on our kernel."""
        return cls(sparse=False)

    def selected(self, n_rows: int) -> int:
        """How many rows each KV head selects in a context of `n_rows`."""
        return min(max(n_rows // _ROWS_PER_SELECTED, self.min_selected), self.max_selected)

    def budget(self, n_rows: int) -> int:
        """The rows that a fast step may read just after a slow step. A context that fits them runs dense."""
        return self.sink + self.selected(n_rows) + self.recent + self.echo
