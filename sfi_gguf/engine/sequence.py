"""One request on its way through the scheduler: it reads its prompt, and then takes a step for each token."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace

from sfi_gguf.engine.draft_model import DraftModel
from sfi_gguf.engine.drafting import Drafting
from sfi_gguf.engine.request import Job, Reason, Request
from sfi_gguf.engine.runner import Batch
from sfi_gguf.engine.slots import Slot
from sfi_gguf.engine.stats import SfiStats

_TAIL = 64  # tokens; the small batches that end a prompt are read in one go


class Sequence:
    """`job` is there once the request has been prepared, and `slot` while it runs."""

    job: Job
    slot: Slot

    def __init__(self, request: Request) -> None:
        self.request = request
        self.submitted = time.perf_counter()
        self.is_prepared = self.has_started = False
        self.served = 0.0  # its place in the scheduler's sharing of time
        self.n_turns = 0
        self.forgotten = frozenset[str]()  # marks that were deleted since it was submitted
        self.tokens: list[int] = []  # the prompt, and the reply so far
        self.watched = range(0)
        self.reason: Reason | None = None  # once the reply has ended
        self.stats = SfiStats()
        self._n_written = 0
        self._reading: Iterator[int] | None = None

    @property
    def n_unread(self) -> int:
        return len(self.tokens) - len(self.slot.context.tokens) if self._reading else 0

    def enter(self, slot: Slot, prompt: list[int], draft_model: DraftModel | None) -> None:
        """`slot` holds a start of `prompt`."""
        self.slot, self.tokens, context = slot, list(prompt), slot.context
        if self.job.sfi:
            context.configure(self.job.sfi)
        context.watch(self.watched)
        self._before, self._drafting = context.stats, Drafting(context, model=draft_model)
        self._reading = context.read(
            prompt, self.request.cancelled, starts_turn=self.job.starts_turn, tiles=self.job.tiles
        )
        self._drafting.on_read((), self.n_unread)

    def leave(self) -> None:
        """It may `enter` another slot, with the reply so far as part of its prompt."""
        context = self.slot.context
        self._drafting.settle()
        self._reading, taken = None, context.stats - self._before
        self.stats = taken + self.stats
        if taken.fast_steps and not self.job.is_dense and context.first_sparse is None:
            context.first_sparse = self.slot.n_prompt  # so that a dense reply reads this one again
        self.job, self.submitted = replace(self.job, prompt=self.tokens, pieces=None), time.perf_counter()

    def read(self) -> None:
        """One batch of the prompt."""
        while self._reading:
            began, start = time.perf_counter(), len(self.slot.context.tokens)
            if n_read := next(self._reading, None):
                self._drafting.on_read(self.tokens[start:n_read], self.n_unread)
            if n_read and not self._n_written:
                self.request.on_read(n_read, time.perf_counter() - began)
            if self.request.cancelled.value:
                self.reason = "cancelled"
                return
            if n_read == len(self.tokens):
                self._reading = None
            elif self.n_unread > _TAIL:
                return

    def begin_step(self, n_together: int) -> Batch:
        """For the last token, with a draft."""
        room = self.slot.limit - len(self.tokens)
        if self.job.max_tokens:
            room = min(room, self.job.max_tokens - self._n_written)
        return self._drafting.begin(self.tokens[-1], room - 1, n_together)  # the last is never evaluated

    def end_step(self, batch: Batch, *, alone: bool) -> None:
        if not self._drafting.end(batch, timed=alone):
            self.reason = "cancelled"

    def write(self) -> None:
        """Once the logits are there: the next token, and more for as long as the draft was right."""
        while not (self.reason or self._reading):
            if self.job.max_tokens == 0:
                self.reason = "length"
            elif (token := self.request.write(self.slot.context, len(self.tokens))) is None:
                self.reason = "stop"
            else:
                self.tokens.append(token)
                self._n_written += 1
                if self._n_written == self.job.max_tokens:
                    self.reason = "length"
                elif self.request.cancelled.value:
                    self.reason = "cancelled"
                elif not self._drafting.accept(token):
                    return
