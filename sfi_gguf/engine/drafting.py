"""Takes a reply's steps a draft at a time, for a caller who samples and feeds one token at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from sfi_gguf.engine.context import Context, Logits
from sfi_gguf.engine.draft_model import DraftModel
from sfi_gguf.engine.guessing import Guessing
from sfi_gguf.engine.runner import Batch
from sfi_gguf.policy import Drafter, Kind

Source = Callable[[list[int]], Sequence[int]]  # from the tokens so far to a draft


class Drafting:
    """The context may run ahead of the reply, so `settle` it before anything else uses it.

    The caller's sampler never sees a draft. It gets the logits that a step would have given it, where a step would
    have left them, and a drafted token counts only once that sampler has chosen it.

    A draft comes from `source` if there is one. Otherwise it is copied from the context, or else guessed by `model`.
    """

    def __init__(self, context: Context, source: Source | None = None, model: DraftModel | None = None) -> None:
        self._context = context
        self._source = source
        self._drafter: Drafter | None = None
        self._ahead: deque[tuple[int, Logits]] = deque()  # the drafted tokens that are still to be sampled
        self._n_drafted = 0  # in the last step
        self._guessing = Guessing(context, model) if model and context.longest_draft else None

    @property
    def n_tokens(self) -> int:
        """In the context, and not merely drafted."""
        return len(self._context.tokens) - len(self._ahead)

    @property
    def is_ahead(self) -> bool:
        return bool(self._ahead)

    def on_read(self, tokens: Sequence[int], n_to_come: int) -> None:
        """After each batch of a prompt, and with no tokens before the first."""
        if self._guessing:
            self._guessing.on_read(tokens, n_to_come)

    def step(self, token: int, room: int) -> None:
        """Evaluates a token, which `room` more may follow."""
        if not self.accept(token):
            self._context.run(batch := self.begin(token, room))
            self.end(batch)

    def accept(self, token: int) -> bool:
        """Whether a token that was just sampled is the next drafted one. If not, `begin` its step."""
        if self._drafter is not None:
            self._drafter.follow(token)
        if self._guessing:
            self._guessing.follow(token)
        if not (self._ahead and self._ahead[0][0] == token):
            return False
        self._show(self._ahead.popleft()[1])
        self._context.accept()
        return True

    def begin(self, token: int, room: int, n_together: int = 1) -> Batch:
        """`n_together` replies, with this one, will share the pass over the weights."""
        self._take_back()
        return self._context.begin_step([token], self._draft(token, min(room, self._context.longest_draft), n_together))

    def end(self, batch: Batch, *, timed: bool = True) -> bool:
        """False if it was cancelled. `timed`: the batch ran alone, so its time tells what such a draft costs."""
        context = self._context
        if not (kinds := context.end_step(batch)):
            return False
        if self._guessing:
            self._guessing.on_step(batch.tokens)
        self._n_drafted = n_drafted = len(kinds) - 1
        if n_drafted:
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
        if self._guessing:
            self._guessing.close()

    def _draft(self, token: int, most: int, n_together: int) -> Sequence[int]:
        context = self._context
        if most <= 0:
            return ()
        if self._source:
            return self._source([*context.tokens, token])[:most]
        if self._drafter is None or len(self._drafter) != len(context.tokens) + 1:
            self._drafter = Drafter(context.tokens)
            self._drafter.follow(token)
        costs, guessing = context.draft_costs, self._guessing
        if not guessing or (costs.wants_single and not context.status.inexact_drafts and n_together == 1):
            return self._drafter.draft(most, costs.by_draft)
        rate = guessing.rate(costs.by_draft, n_together)
        if (copied := self._drafter.draft(most, costs.by_draft, rival=rate)) or rate < 1:
            return copied
        return guessing.draft(token, costs.by_draft[: most + 1])

    def _show(self, logits: Logits) -> None:
        """After a step of one token, llama.cpp's first row of logits is also its last, and programs read either."""
        self._context.logits(0)[:] = self._context.logits(-1)[:] = logits

    def _take_back(self) -> None:
        if self._guessing and self._ahead:
            self._guessing.take_back(self._n_drafted - len(self._ahead), len(self._ahead))
        self._ahead.clear()
        self._context.take_back()
