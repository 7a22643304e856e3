"""Which context serves a prompt, and how it comes to hold as much of that prompt as anything here does."""

from __future__ import annotations

import logging

from sfi_gguf.engine import runner
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.kv_file import KvFile
from sfi_gguf.engine.kv_store import KvStore
from sfi_gguf.engine.memory import SHORT, Capacity
from sfi_gguf.engine.prefix import Match, common_length, match
from sfi_gguf.engine.request import Job
from sfi_gguf.engine.runner import Cancel
from sfi_gguf.engine.slots import WORTH_COPYING, Slot, Slots, Storing
from sfi_gguf.policy.reading import sparse_positions

_SMALL_LOSS = 512  # tokens

_log = logging.getLogger("sfi_gguf")


class Pool:
    """For the scheduler's thread."""

    def __init__(self, slots: Slots, store: KvStore, capacity: Capacity) -> None:
        self.slots = slots
        self.store = store
        self.capacity = capacity
        self._last_offered: Slot | None = None  # until it is used again
        slots.before_drop = self._store

    def take(self, job: Job, owner: object | None, submitted: float, cancel: Cancel) -> tuple[Slot, list[int]] | None:
        """A context that holds as much as possible of the prompt but its last token, and the prompt in its tokens.

        None if it has to wait for memory.
        """
        kept = {slot: self._count_usable(slot, job, owner, submitted) for slot in self.slots.all}
        n_held = max((match(slot.context.tokens, job.prompt, None).n_cached for slot in kept if slot.busy), default=0)
        if not (slot := self._choose(job, owner, kept, cancel)):
            return None
        if not self.slots.extend(slot, len(job.prompt) + 1):
            if any(other.busy for other in self.slots.all):
                return None
            raise runner.failure()
        self.slots.touch(slot)
        self.slots.unpark(slot)
        if kept.get(slot, 0) < min(slot.n_prompt, len(slot.context.tokens)) - _SMALL_LOSS:
            self._store(slot)  # before it is written over
        self._last_offered = slot.storing = None
        if slot in kept and _ran_beside(slot, owner, submitted):
            n_held = max(n_held, common_length(slot.context.tokens, job.prompt))
            slot.context.rewind(kept[slot])
        self._load_better_file(slot, job, n_held, cancel)
        slot.prompt = self._rewind_to(slot, job)
        slot.n_prompt, slot.asked, slot.sparse = len(slot.prompt), job.prompt, _sparse_from_start(job)
        return slot, slot.prompt

    def is_being_read(self, job: Job) -> bool:
        """Whether a running request has still to read a start of this prompt, which can then be copied."""
        unread = [slot for slot in self.slots.all if slot.busy and len(slot.context.tokens) < slot.n_prompt]
        n_to_come = max((n for slot in unread if (n := _count_alike(slot, job)) > len(slot.context.tokens)), default=0)
        if not n_to_come:
            return False
        idle = (slot for slot in self.slots.all if not slot.busy)
        n_held = max((self._count_usable(slot, job, slot.owner, slot.freed) for slot in idle), default=0)
        return _is_worth_copying(n_to_come, n_held, job)

    def nearest(self, job: Job) -> tuple[Match, int]:
        """The longest match with what an idle context holds, and how many tokens that context has."""
        held = (slot.context.tokens for slot in self.slots.all if not slot.busy)
        matches = ((match(tokens, job.prompt, job.pieces), len(tokens)) for tokens in held)
        return max(matches, key=lambda found: (found[0], -found[1]), default=(Match(0, 0), 0))

    def count_held(self, job: Job) -> int:
        """The most of the prompt that an idle context or a file holds."""
        idle = [slot for slot in self.slots.all if not slot.busy]
        held: list[tuple[Context | KvFile, list[int]]] = [(slot.context, slot.context.tokens) for slot in idle]
        held += [(file, file.tokens) for slot in idle[-1:] for file in self.store.better_than(slot, job)]
        kept = (
            each.most_kept(match(tokens, job.prompt, job.pieces).n_cached, dense=job.is_dense) for each, tokens in held
        )
        return min(max(kept, default=0), len(job.prompt))

    def offer(self, slot: Slot, when: Storing) -> None:
        """To the prompt cache, after a reply."""
        slot.storing, self._last_offered = when, slot

    def store_offered(self) -> None:
        for slot in self.slots.all:
            if slot.storing == "when idle":
                self._store(slot)

    def forget(self, marks: frozenset[str], staying: frozenset[str]) -> None:
        """Takes these texts out of the prompt cache. If the last context holds only what stays, it fills the gap."""
        if marks and self.store.cache:
            self.store.cache.forget(marks)
            for each in self.slots.all:
                each.storing = each.storing if marks.isdisjoint(each.marks) else None
            if (slot := self._last_offered) in self.slots.all and slot.marks <= staying:
                self.store.offer(slot)

    def _store(self, slot: Slot) -> None:
        is_due, slot.storing = slot.storing, None
        try:
            if is_due:
                self.store.offer(slot)
        except Exception:
            _log.exception("a background job failed")

    def _count_usable(self, slot: Slot, job: Job, owner: object | None, submitted: float) -> int:
        if len(job.prompt) >= self.capacity.limits[slot.shape.types]:
            return 0
        if _ran_beside(slot, owner, submitted):
            n = min(_count_alike(slot, job), len(slot.context.tokens))
        else:
            n = match(slot.context.tokens, job.prompt, job.pieces).n_cached
        return slot.context.most_kept(n, dense=job.is_dense)

    def _choose(self, job: Job, owner: object | None, kept: dict[Slot, int], cancel: Cancel) -> Slot | None:
        """The prompt's own context, unless another holds much more of it. Failing both, a new one."""
        earlier = self.slots.of(owner) if owner is not None else self._last_turn(job, kept)
        own = earlier if earlier and len(job.prompt) < earlier.limit else None
        best = max(kept, key=kept.__getitem__, default=None)
        if best and _is_worth_copying(kept[best], kept[own] if own else 0, job):
            own = self._borrow(best, kept[best], job, owner, cancel) or own
        if earlier is not own and (owner is not None or not own or earlier is best):
            self.slots.drop(earlier)
        return own if own in self.slots.all else self.slots.add(len(job.prompt) + 1, owner)

    def _last_turn(self, job: Job, kept: dict[Slot, int]) -> Slot | None:
        """Without a conversation, a prompt that repeats nearly all of a context's last one is its next turn."""

        def is_last_turn(slot: Slot) -> bool:
            n = match(slot.context.tokens, job.prompt, job.pieces).n_cached
            return slot.n_prompt - n <= min(_SMALL_LOSS, n // 4)

        idle = (slot for slot in kept if slot.owner is None and not slot.busy)
        return max(filter(is_last_turn, idle), key=kept.__getitem__, default=None)

    def _borrow(self, source: Slot, n_kept: int, job: Job, owner: object | None, cancel: Cancel) -> Slot | None:
        """A copy of the start of `source`, or `source` itself, or None where it is better to read that start again."""
        n_prompt = len(job.prompt)
        # A cache that is allocated whole would have to be as long as its source.
        is_cheap = self.capacity.reserves or n_kept >= len(source.context.tokens) // 16
        if is_cheap and (copy := self.slots.add(max(n_prompt, n_kept) + 1, owner, source)):
            copy.context.copy_from(source.context, n_kept, cancel)
            copy.prompt, copy.n_prompt, copy.marks = job.prompt, n_prompt, source.marks
            return copy
        # A long prompt takes it over if it loses little by that, or would have to make room anyway.
        shape = self.capacity.shape_for(n_prompt + 1, source.shape.types)
        loses_little = n_prompt >= SHORT and n_kept >= source.n_prompt - _SMALL_LOSS
        makes_room = shape.size > SHORT and not self.capacity.fits([source.shape, shape])
        if source.busy or n_prompt >= source.limit or not (loses_little or makes_room):
            return None
        source.owner = owner
        return source

    def _load_better_file(self, slot: Slot, job: Job, n_held: int, cancel: Cancel) -> None:
        most = slot.limit
        if len(job.prompt) <= SHORT:  # it must not become a long context for the sake of a file
            most = min(most, 2 * len(job.prompt) + SHORT // 2)
        for file in self.store.better_than(slot, job, n_held):
            fits = len(file.tokens) <= most and self.slots.extend(slot, len(file.tokens))
            if fits and self.store.load(file, slot.context, cancel):
                return

    def _rewind_to(self, slot: Slot, job: Job) -> list[int]:
        cached = slot.context.tokens
        same = match(cached, job.prompt, job.pieces)
        if len(job.prompt) + same.n_cached - same.n_prompt >= slot.limit:  # the cache's spelling is too long
            same = match(cached, job.prompt, None)
        prompt = cached[: same.n_cached] + job.prompt[same.n_prompt :]
        slot.context.rewind(slot.context.most_kept(min(same.n_cached, len(prompt) - 1), dense=job.is_dense))
        return prompt


def _ran_beside(slot: Slot, owner: object | None, submitted: float) -> bool:
    """Whether its last request was still open when this one came. A conversation's own turns do not count."""
    return (slot.busy or slot.freed > submitted) and (owner is None or slot.owner is not owner)


def _count_alike(slot: Slot, job: Job) -> int:
    """The start of the slot's prompt that this one would read in the very same batches, and so to the same bits.

    A request takes only that from one that ran beside it. So its reply does not depend on their timing.
    """
    ours, theirs = _sparse_from_start(job), slot.sparse
    if job.prompt == slot.asked and ours == theirs:
        return len(slot.prompt) - 1
    ends = [slot.context.first_stop(len(prompt)) for prompt in (job.prompt, slot.prompt)]
    if ours != theirs:
        ends.append(min(ours.stop, theirs.stop) if ours and theirs else (ours or theirs).start)
    n = min(common_length(job.prompt, slot.prompt), *ends)
    return max(n - n % slot.context.n_batch, 0)


def _sparse_from_start(job: Job) -> range:
    return sparse_positions(job.sfi, 0, len(job.prompt)) if job.sfi else range(0)


def _is_worth_copying(n_offered: int, n_held: int, job: Job) -> bool:
    """It always is for another reply to the same prompt."""
    return n_offered >= n_held + WORTH_COPYING or (not n_held and n_offered >= max(len(job.prompt) - 1, 1))
