"""Takes a reply's steps a draft at a time, for a caller who samples and feeds one token at a time."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence

from sfi_gguf.engine.context import Cancel, Context, Logits
from sfi_gguf.policy import Drafter, Kind

Source = Callable[[list[int]], Sequence[int]]  # from the tokens so far to a draft


class Drafting:
    """The context may run ahead of the reply, so `settle` it before anything else uses it.

    The caller's sampler never sees a draft. It gets the logits that a step would have given it, where a step would
    have left them, and a drafted token counts only once that sampler has chosen it.
    """

    def __init__(self, context: Context, source: Source | None = None) -> None:
        self._context = context
        self._source = source
        self._drafter: Drafter | None = None
        self._ahead: deque[tuple[int, Logits]] = deque()  # the drafted tokens that are still to be sampled

    @property
    def n_tokens(self) -> int:
        """In the context, and not merely drafted."""
        return len(self._context.tokens) - len(self._ahead)

    @property
    def is_ahead(self) -> bool:
        return bool(self._ahead)

    def step(self, token: int, room: int, cancel: Cancel | None = None) -> bool:
        """Evaluates a token, which `room` more may follow. False if it was cancelled."""
        if self._drafter is not None:
            self._drafter.follow(token)
        if self._ahead and self._ahead[0][0] == token:
            self._show(self._ahead.popleft()[1])
            self._context.accept()
            return True
        self._take_back()
        context = self._context
        draft = self._draft(token, min(room, context.longest_draft))
        began = time.perf_counter()
        kinds = context.step([token], cancel, draft)
        if n_drafted := max(len(kinds) - 1, 0):
            rows = [*map(context.logits, range(1, n_drafted)), context.logits(n_drafted).copy()]
            self._ahead.extend(zip(draft, rows, strict=False))
        if kinds and draft:
            self._show(context.logits(0))
        # Where a draft changes the rounding, the clock must not choose it, or a seed would not repeat.
        if kinds and Kind.SLOW not in kinds and not context.status.inexact_drafts:
            context.draft_costs.note(n_drafted, time.perf_counter() - began)
        return bool(kinds)

    def settle(self) -> None:
        self._take_back()
        self._drafter = None

    def _draft(self, token: int, most: int) -> Sequence[int]:
        context = self._context
        if most <= 0:
            return ()
        if self._source:
            return self._source([*context.tokens, token])[:most]
        if self._drafter is None or len(self._drafter) != len(context.tokens) + 1:
            self._drafter = Drafter(context.tokens)
            self._drafter.follow(token)
        return self._drafter.draft(most, context.draft_costs.by_draft)

    def _show(self, logits: Logits) -> None:
        """After a step of one token, llama.cpp's first row of logits is also its last, and programs read either."""
        self._context.logits(0)[:] = self._context.logits(-1)[:] = logits

    def _take_back(self) -> None:
        self._ahead.clear()
        self._context.take_back()
