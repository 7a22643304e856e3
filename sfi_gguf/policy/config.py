"""The settings of Slow-Fast Inference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

MAX_DRAFT = 15
_MAX_ROWS = 1 << 24

# The native limits in sfi.h bound echo, look_ahead, pool, queries and draft.
_RANGES = {
    "sink": (0, _MAX_ROWS),
    "recent": (0, _MAX_ROWS),
    "min_selected": (0, _MAX_ROWS),
    "max_selected": (0, _MAX_ROWS),
    "min_span": (1, _MAX_ROWS),
    "max_span": (1, _MAX_ROWS),
    "echo": (0, 512),
    "scout": (0, _MAX_ROWS),
    "look_ahead": (0, 256),
    "pool": (0, 16),
    "queries": (1, 8),
    "draft": (0, MAX_DRAFT),
}
_ROWS_PER_SELECTED = 16
_SCOUT_COST = 1536  # in rows that are read in order: about what the scout takes in a context of that length
_WITH_SCOUT = {"min_selected": 0, "max_selected": 0, "min_span": 96, "max_span": 192, "pool": 0}
_WITHOUT_SCOUT = {"min_selected": 1536, "max_selected": 4096, "min_span": 16, "max_span": 64, "pool": 16}
_LIMITS = (("min_selected", "max_selected"), ("min_span", "max_span"))
_BY_SCOUT: Any = None  # stands for the default in one of the two tables above


@dataclass(frozen=True, kw_only=True)
class SfiConfig:
    """Which KV rows a fast step reads, and when a slow step chooses them again.

    The defaults of `min_selected`, `max_selected`, `min_span`, `max_span` and `pool` are 0, 0, 96, 192 and 0.
    With `scout=0` they are 1536, 4096, 16, 64 and 16. A default limit gives way to a given one that it would cross.

    Attributes:
        sink: The first rows, always read.
        recent: Rows before the last slow step that are always read, with all rows since.
        min_selected: Each KV head selects a sixteenth of the context, but at least this many rows.
        max_selected: And at most this many. Without the scout, 0 in either stands for its default.
        min_span: Steps after a slow step before a boundary makes the next one.
        max_span: Steps after which a slow step comes without a boundary.
        echo: The most rows that a fast step finds from the token ids. 0 turns echo off.
        scout: The most rows that a fast step's own queries are meant to find, in a layer's mean KV head. Most layers
            need far fewer. 0 turns the scout off.
        look_ahead: Rows after a hit that share its score.
        pool: The prompt's last queries that a reply's first selection hears.
        queries: How many a later selection aims to hear for each KV head. Where fewer query heads share one, it
            also pools queries from the reply's last fast steps. 1 turns that off.
        refine: Run the published prior, fusion, Soft-NMS and head exclusivity.
        sparse: False makes every step and every reading dense.
        sparse_reading: Read the middle of a long prompt sparsely. False reads all of it densely, and so does `scout=0`.
        draft: The most tokens that are guessed from the context and checked with a step. 0 turns drafts off.
    """

    sink: int = 4
    recent: int = 256
    min_selected: int = _BY_SCOUT
    max_selected: int = _BY_SCOUT
    min_span: int = _BY_SCOUT
    max_span: int = _BY_SCOUT
    echo: int = 256
    scout: int = 2048
    look_ahead: int = 16
    pool: int = _BY_SCOUT
    queries: int = 4
    refine: bool = False
    sparse: bool = True
    sparse_reading: bool = True
    draft: int = MAX_DRAFT

    def __post_init__(self) -> None:
        fields = self.__dict__
        # `dataclasses.replace` passes the default's zeros on.
        for name in ("max_selected",) if self.scout else ("min_selected", "max_selected"):
            if type(fields[name]) is int and fields[name] == 0:
                fields[name] = _BY_SCOUT
        defaults = _WITH_SCOUT if self.scout else _WITHOUT_SCOUT
        unset = {name: value for name, value in defaults.items() if fields[name] is _BY_SCOUT}
        fields.update(unset)
        for name, (least, most) in _RANGES.items():
            value = fields[name]
            if not isinstance(value, int) or isinstance(value, bool):
                raise TypeError(f"{name} must be an int, not {value!r}")
            if not least <= value <= most:
                raise ValueError(f"{name} must be from {least} to {most}, not {value}")
        for name in ("refine", "sparse", "sparse_reading"):
            if not isinstance(fields[name], bool):
                raise TypeError(f"{name} must be True or False, not {fields[name]!r}")
        for low, high in _LIMITS:
            if fields[low] <= fields[high]:
                continue
            if low not in unset and high not in unset:
                raise ValueError(f"{low} ({fields[low]}) must not exceed {high} ({fields[high]})")
            fields[low] = fields[high] = fields[high if low in unset else low]

    @classmethod
    def paper(cls) -> SfiConfig:
        """The published method, with the authors' LongBench constants."""
        return cls(min_selected=2016, max_selected=2016, echo=0, scout=0, look_ahead=0, queries=1, refine=True, draft=0)

    @classmethod
    def fast(cls) -> SfiConfig:
        """At most 512 scouted rows: a little quicker on long contexts, and further from dense attention."""
        return cls(scout=512)

    @classmethod
    def dense(cls) -> SfiConfig:
        """Exact attention over every row, on our kernel."""
        return cls(sparse=False)

    @property
    def reads_sparsely(self) -> bool:
        """Whether long prompts are read sparsely."""
        return self.sparse and self.sparse_reading and self.scout > 0

    def selected(self, n_rows: int) -> int:
        """How many rows each KV head selects in a context of `n_rows`."""
        return min(max(n_rows // _ROWS_PER_SELECTED, self.min_selected), self.max_selected)

    def budget(self, n_rows: int) -> int:
        """The rows that a fast step may read just after a slow step. A context that fits them runs dense.

        A scouted row counts twice, since it costs more to read, but a short context gives the scout few to find.
        """
        return self.sink + self.selected(n_rows) + self.recent + self.echo + min(2 * self.scout, _SCOUT_COST)
