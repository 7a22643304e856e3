"""The settings of Slow-Fast Inference."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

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
    "scout": (0, _MAX_ROWS),
    "look_ahead": (0, 256),
    "pool": (0, 16),
    "queries": (1, 8),
}
_ROWS_PER_SELECTED, _ROWS_PER_SCOUTED, _MIN_SCOUTED = 16, 32, 256
_WITHOUT_SCOUT: list[dict[str, Any]] = [
    {"min_selected": 1536, "max_selected": 4096},
    {"min_span": 16, "max_span": 64},
    {"pool": 16},
]


@dataclass(frozen=True, kw_only=True)
class SfiConfig:
    """Which KV rows a fast step reads, and when a slow step chooses them again.

    Where a `min_` field exceeds its `max_` field, the one that has its default gives way.

    Attributes:
        sink: The first rows, always read.
        recent: Rows before the last slow step that are always read, with all rows since.
        min_selected: Each KV head selects a sixteenth of the context, but at least this many rows.
        max_selected: And at most this many.
        min_span: Steps after a slow step before a boundary makes the next one.
        max_span: Steps after which a slow step comes without a boundary.
        echo: The most rows that a fast step finds from the token ids. 0 turns echo off.
        scout: The most rows that a fast step's own queries find, in the mean KV head. Within that it is a thirty-second
            of the context, and at least 256 (or `min_selected`, if less). 0 turns the scout off.
        look_ahead: Rows after a hit that share its score.
        pool: The prompt's last queries that a reply's first selection hears.
        queries: How many a later selection aims to hear for each KV head. Where fewer query heads share one, it
            also pools queries from the reply's last fast steps. 1 turns that off.
        refine: Run the published prior, fusion, Soft-NMS and head exclusivity.
        sparse: False makes every step dense.
    """

    sink: int = 4
    recent: int = 256
    min_selected: int = 1024
    max_selected: int = 1024
    min_span: int = 96
    max_span: int = 192
    echo: int = 256
    scout: int = 1024
    look_ahead: int = 16
    pool: int = 0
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
            if low > high and high == getattr(SfiConfig, f"max_{name}"):
                object.__setattr__(self, f"max_{name}", low)
            elif low > high and low == getattr(SfiConfig, f"min_{name}"):
                object.__setattr__(self, f"min_{name}", high)
            elif low > high:
                raise ValueError(f"min_{name} ({low}) must not exceed max_{name} ({high})")

    def __setstate__(self, state: dict[str, int]) -> None:
        """A field that a pickle lacks is of a part that its configuration did not have."""
        self.__dict__.update({"queries": 1, "scout": 0, **state})

    @classmethod
    def paper(cls) -> SfiConfig:
        """The published method, with the authors' LongBench constants."""
        return cls(min_selected=2016, max_selected=2016, echo=0, look_ahead=0, queries=1, refine=True).without_scout()

    @classmethod
    def dense(cls) -> SfiConfig:
        """Exact attention over every row, on our kernel."""
        return cls(sparse=False)

    def selected(self, n_rows: int) -> int:
        """How many rows each KV head selects in a context of `n_rows`."""
        return min(max(n_rows // _ROWS_PER_SELECTED, self.min_selected), self.max_selected)

    def scouted(self, n_rows: int) -> int:
        """How many rows the scout finds for the mean KV head in a context of `n_rows`."""
        return min(max(n_rows // _ROWS_PER_SCOUTED, min(_MIN_SCOUTED, self.min_selected)), self.scout)

    def budget(self, n_rows: int) -> int:
        """The rows that a fast step may read just after a slow step. A context that fits them runs dense.

        A scouted row counts twice, since it costs more to read.
        """
        return self.sink + self.selected(n_rows) + self.recent + self.echo + 2 * self.scouted(n_rows)

    def without_scout(self) -> SfiConfig:
        """As it runs on a GPU. Fields that have their defaults make up for the scout, with more rows and slow steps."""
        config = replace(self, scout=0)
        for group in _WITHOUT_SCOUT:
            if self.scout and all(getattr(self, name) == getattr(SfiConfig, name) for name in group):
                config = replace(config, **group)
        return config
