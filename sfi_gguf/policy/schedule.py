"""Decides the kind of each step of a reply."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from .config import SfiConfig
from .echo import Echo
from .vocabulary import Vocabulary

# A mark may be split over this many byte tokens.
_MARK_TOKENS = 4


class Kind(IntEnum):
    """As `sfi_step_kind` in sfi.h."""

    DENSE = 0
    SLOW = 1
    FAST = 2


class Plan(NamedTuple):
    kind: Kind
    echo: Sequence[int] = ()


class Schedule:
    """One run of steps. Any change to the history but an append or `take_back` calls for a new schedule.

    Call `plan` and `record` for each step.
    """

    def __init__(self, config: SfiConfig, vocabulary: Vocabulary, history: list[int]) -> None:
        self._config = config
        self._vocabulary = vocabulary
        self._tokens = history
        self._echo = Echo(first_candidate=config.sink, max_rows=config.echo)
        self._span: int | None = None  # steps since the last slow one; None while there is no selection
        self._recent_start = 0
        self._only_dense = False

    def __len__(self) -> int:
        return len(self._tokens)

    def limit(self, quickest: Kind) -> None:
        """What the cache allows: after a change the next step cannot be fast, and with gaps all are dense."""
        self._only_dense = quickest == Kind.DENSE
        if quickest != Kind.FAST:
            self._span = None

    def plan(self, token: int) -> Plan:
        """Append the token that is about to be fed, and plan its step."""
        kind = self.kind_of(token)
        self._tokens.append(token)
        return Plan(kind, self._echo_rows() if kind == Kind.FAST else ())

    def kind_of(self, token: int) -> Kind:
        """The step that `plan` would give it."""
        config, n_rows = self._config, len(self._tokens) + 1
        if self._only_dense or not config.sparse or n_rows <= config.budget(n_rows):
            return Kind.DENSE
        return Kind.SLOW if self._span is None or self._is_due(self._span + 1, token) else Kind.FAST

    def record(self, kind: Kind, recent_start: int) -> None:
        """Take note of a planned step. `recent_start` counts only for a slow one."""
        if kind == Kind.SLOW:
            self._span, self._recent_start = 0, recent_start
        elif kind == Kind.FAST and self._span is not None:
            self._span += 1
        else:
            self._span = None

    def take_back(self, n: int) -> None:
        """Forget the last `n` tokens, whose steps were recorded and were not slow."""
        del self._tokens[len(self._tokens) - n :]
        self._echo.truncate(len(self._tokens))
        if self._span is not None:
            self._span -= n

    def _is_due(self, span: int, token: int) -> bool:
        if span >= self._config.max_span:
            return True
        return span >= self._config.min_span and self._vocabulary.is_boundary(
            [*self._tokens[1 - _MARK_TOKENS :], token]
        )

    def _echo_rows(self) -> Sequence[int]:
        if not self._config.echo:
            return ()
        self._echo.extend(map(self._vocabulary.fold, self._tokens[len(self._echo) :]))
        return self._echo.rows(self._recent_start)
