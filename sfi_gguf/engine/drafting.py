"""Takes a reply's steps a draft at a time, for a caller who samples and feeds one token at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from sfi_gguf.engine.context import Context, Logits
from sfi_gguf.engine.runner import Batch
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

    def step(self, token: int, room: int) -> None:
        """Evaluates a token, which `room` more may follow."""
        if not self.accept(token):
            self._context.run(batch := self.begin(token, room))
            self.end(batch)

    def accept(self, token: int) -> bool:
        """Whether a token that was just sampled is the next drafted one. If not, `begin` its step."""
        if self._drafter is not None:
            self._drafter.follow(token)
        if not (self._ahead and self._ahead[0][0] == token):
            return False
        self._show(self._ahead.popleft()[1])
        self._context.accept()
        return True

    def begin(self, token: int, room: int) -> Batch:
        self._take_back()
        return self._context.begin_step([token], self._draft(token, min(room, self._context.longest_draft)))

    def end(self, batch: Batch, *, timed: bool = True) -> bool:
        """False if it was cancelled. `timed`: the batch ran alone, so its time tells what such a draft costs."""
        context = self._context
        if not (kinds := context.end_step(batch)):
            return False
        if n_drafted := len(kinds) - 1:
            rows = [*map(context.logits, range(1, n_drafted)), context.logits(n_drafted).copy()]
            self._ahead.extend(zip(batch.tokens[1:], rows, strict=True))
            self._show(context.logits(0))
        # Where a draft changes the rounding, the clock must not choose it, or a seed would not repeat.
        if timed and Kind.SLOW not in kinds and not context.status.inexact_drafts:
            context.draft_costs.note(n_drafted, batch.seconds)
        return True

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
