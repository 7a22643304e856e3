"""What the scheduler needs of a request, and what it tells it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from sfi_gguf.engine.context import Context
from sfi_gguf.engine.prefix import Match, Pieces
from sfi_gguf.engine.runner import Cancel
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.engine.tiles import Tiles
from sfi_gguf.policy import SfiConfig

Reason = Literal["stop", "length", "context", "cancelled"]  # why a reply ends


@dataclass(frozen=True, kw_only=True)
class Job:
    """A prompt that fits the context, and how to run it."""

    prompt: list[int]
    sfi: SfiConfig | None
    tiles: Tiles | None = None  # of its pictures
    max_tokens: int | None = None  # with 0 it is only read
    pieces: Pieces | None = None  # with these, the same text in other tokens counts as cached
    saved_kv: Path | None = None  # a file that may hold its start
    starts_turn: bool = True  # as in `Context.read`
    is_stored: bool = True  # in the prompt cache

    @property
    def is_dense(self) -> bool:
        """Whether no row that was read sparsely may serve it."""
        return not (self.sfi and self.sfi.reads_sparsely)


class Admission(NamedTuple):
    prompt: list[int]  # as the cache spells it
    n_cached: int
    sparse: range  # the positions that will be read sparsely
    nearest: Match  # with the most similar text that an idle context held
    n_nearest: int  # tokens in that text
    seconds: float  # that it took to find, copy or load what is cached


class Request(Protocol):
    """The scheduler calls these on its thread, in this order. An exception in any of them ends only this request."""

    @property
    def owner(self) -> object | None:
        """Its conversation, if it has one. That keeps a context, and its requests run one after another."""

    @property
    def cancelled(self) -> Cancel: ...

    def prepare(self) -> Job: ...

    def claim(self) -> bool:
        """True once, unless a cancel has ended the request first. Only then do the calls below follow."""

    def start(self, admission: Admission) -> range:
        """Returns the rows for `Context.watch`."""

    def on_read(self, n_tokens: int, seconds: float) -> None:
        """After each batch of the prompt, which now has `n_tokens` in the context."""

    def write(self, context: Context, n_tokens: int) -> int | None:
        """Samples the token after the first `n_tokens`, and gives it to the reader. None where the reply stops."""

    def finish(self, reason: Reason, stats: SfiStats) -> None: ...

    def fail(self, error: BaseException) -> None: ...

    def marks(self) -> frozenset[str]:
        """Of the texts in its prompt and, once it has finished, its reply. For the prompt cache."""

    def cancel(self) -> None:
        """From any thread, at any time."""
