"""A model's contexts, and the memory that they use: making one, giving one more rows, and dropping idle ones."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.memory import SHORT, Capacity, Shape
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.errors import ModelError
from sfi_gguf.runtime.weights import Weights

MAX_IDLE = 4  # contexts of a kind: short or long, a conversation's or nobody's
WORTH_COPYING = 64  # tokens that another context or a file must save

Storing = Literal["when idle", "when dropped"]

_log = logging.getLogger("sfi_gguf")


@dataclass(eq=False)
class Slot:
    """A context, and what it was last used for."""

    context: Context
    shape: Shape  # what it has memory for
    owner: object | None  # no other prompt overwrites a conversation's context while there is room
    limit: int = 0  # the most tokens that it can ever hold
    busy: bool = False
    freed: float = 0.0  # when it was last busy, by time.perf_counter
    is_abandoned: bool = False  # by its conversation, so it goes once it is idle
    n_prompt: int = 0  # where its last reply starts
    prompt: list[int] = field(default_factory=list)  # which it may not have read yet
    asked: list[int] = field(default_factory=list)  # the same text, as the request spelled it
    sparse: range = range(0)  # where that would be read sparsely from its start
    marks: frozenset[str] = frozenset()  # of the texts in its last prompt and reply, for the prompt cache
    storing: Storing | None = None  # it is still to be written to the prompt cache

    @property
    def is_short(self) -> bool:
        return self.shape.size <= SHORT


class Slots:
    def __init__(self, weights: Weights, config: ContextConfig, capacity: Capacity) -> None:
        self.all: list[Slot] = []  # the least recently used first
        self.config = config
        self.before_drop: Callable[[Slot], None] = lambda _: None
        self.before_taking: Callable[[int], None] = lambda _: None  # so many more bytes of RAM; it may raise ModelError
        self._weights = weights
        self._capacity = capacity
        self._warn_once: Callable[[str], None] = functools.cache(_log.warning)

    def of(self, owner: object) -> Slot | None:
        return next((slot for slot in self.all if slot.owner is owner), None)

    def touch(self, slot: Slot) -> None:
        self.all.remove(slot)
        self.all.append(slot)

    def add(self, n_tokens: int, owner: object | None, source: Slot | None = None) -> Slot | None:
        """An empty one with memory for `n_tokens`. None if that has to wait, or does not fit beside `source`.

        Raises ModelError if nothing is running, and the system still refuses the memory.
        """
        types = source.shape.types if source else self._types_for(n_tokens)
        size = self._capacity.size_for(max(n_tokens, len(source.context.tokens) if source else 0), types)
        shape = self._capacity.shape_for(n_tokens, types) if self._capacity.reserves else Shape(size, types)
        self._limit_number(shape, n_tokens, owner, source)
        if source and not source.busy:
            self._park_for(source, shape)
        if not self._make_room(shape, spared=source):
            return None
        # Other programs may have taken memory since it was counted. So again: with little to spare, alone, off the GPU.
        least = size if source else min(size, self._capacity.least_size(n_tokens))
        small = Shape(min(shape.size, least), types)
        attempts = [(size, shape, False), (least, small, False), (least, small, True)]
        for attempt, counted, alone in dict.fromkeys([*attempts, (least, self._capacity.parked(small), True)]):
            if alone:
                self._drop_idle(shape, source)
            try:
                return self._open(attempt, counted, owner)
            except ModelError as error:
                failure = error
        if source or any(slot.busy for slot in self.all):
            return None
        raise failure

    def extend(self, slot: Slot, n_tokens: int) -> bool:
        """Gives it the memory for `n_tokens`, or for its limit. False if that is not there now."""
        if min(n_tokens, slot.limit) <= slot.shape.size:
            return True
        shape = self._capacity.shape_for(min(n_tokens, slot.limit), slot.shape.types)
        if not self._make_room(shape, replaced=slot):
            return False
        try:
            self.before_taking(self._capacity.ram_for([shape]) - self._capacity.ram_for([slot.shape]))
        except ModelError:
            return False
        if not slot.context.commit(shape.size):
            self._drop_idle(shape, slot)
            if not slot.context.commit(shape.size):
                return False
        slot.shape = shape
        return True

    def unpark(self, slot: Slot) -> None:
        """Brings it back to the GPU, if there is room there now."""
        usual = slot.shape._replace(is_parked=False)
        if slot.shape.is_parked and self._capacity.fits([usual, *(each.shape for each in self.all)]):
            self._move(slot, usual)

    def blank(self) -> closing[Context]:
        """A small context, for a trial."""
        return closing(self._context(256, Shape(256, self._capacity.types_for(0))))

    def status(self) -> SfiStats:
        """Of a context that has done nothing."""
        with self.blank() as context:
            return context.stats

    def release(self, owner: object) -> None:
        """A conversation has been closed."""
        if slot := self.of(owner):
            slot.is_abandoned = True
            self.tidy()

    def tidy(self) -> None:
        for slot in self.all.copy():
            if slot.is_abandoned and not slot.busy:
                self.drop(slot)

    def drop(self, slot: Slot | None) -> None:
        if slot in self.all:
            self.all.remove(slot)
            with closing(slot.context):
                self.before_drop(slot)

    def close(self) -> None:
        self.before_taking = lambda _: None  # it may hold the model, whose finalizer holds this
        while self.all:
            self.drop(self.all[0])

    def _types_for(self, n_tokens: int) -> KvTypes:
        types = self._capacity.types_for(n_tokens)
        if types != self._capacity.preferred:
            self._warn_once(f"an f16 KV cache of this length does not fit in memory, so it is {types.k}")
        return types

    def _context(self, size: int, shape: Shape) -> Context:
        self.before_taking(self._capacity.ram_for([shape]))
        config = replace(self.config, placement=self._capacity.placement_of(shape))
        return Context.open(self._weights, config, size, shape.types, n_committed=shape.size)

    def _park_for(self, source: Slot, copy: Shape) -> None:
        """Moves it to RAM, where the GPU cannot hold both it and its copy."""
        parked, fits = self._capacity.parked(source.shape), self._capacity.fits
        if fits([copy, source.shape]) or not (fits([copy, parked]) and fits([source.shape, parked])):
            return
        if self._make_room(parked, spared=source):
            self._move(source, parked)

    def _move(self, slot: Slot, shape: Shape) -> None:
        """It stays as it is if that fails."""
        with suppress(ModelError):
            context = self._context(shape.size, shape)
            context.copy_from(slot.context, len(slot.context.tokens))
            if len(context.tokens) == len(slot.context.tokens):
                context, slot.context, slot.shape = slot.context, context, shape
            context.close()

    def _open(self, size: int, shape: Shape, owner: object | None) -> Slot:
        context = self._context(size, shape)
        self.all.append(slot := Slot(context, shape, owner, min(size, self._capacity.limits[shape.types])))
        if self.config.sfi and context.off_reason:
            self._warn_once(f"SFI is off: {context.off_reason}")
        return slot

    def _limit_number(self, new: Shape, n_tokens: int, owner: object | None, source: Slot | None) -> None:
        """Small requests take turns in one more context, rather than push out chats twice their length."""
        kind = (new.size <= SHORT, owner is None)
        peers = [slot for slot in self.all if not slot.busy and (slot.is_short, slot.owner is None) == kind]
        while len(peers) >= MAX_IDLE:
            small = [slot for slot in peers if len(slot.context.tokens) <= 2 * n_tokens + WORTH_COPYING]
            candidates = small + peers if len(peers) > MAX_IDLE else small
            if not (dropped := next((slot for slot in candidates if slot is not source), None)):
                return
            peers.remove(dropped)
            self.drop(dropped)

    def _make_room(self, new: Shape, *, replaced: Slot | None = None, spared: Slot | None = None) -> bool:
        """Drops idle ones until it fits: short ones first, and nobody's before a conversation's."""

        def fits_beside(others: list[Slot]) -> bool:
            return self._capacity.fits([new, *(slot.shape for slot in others if slot is not replaced)])

        droppable = self._droppable(new, replaced or spared)
        staying = [slot for slot in self.all if slot not in droppable and slot is not replaced]
        if not fits_beside(staying) and (spared or any(slot.busy for slot in staying)):
            return False
        for slot in sorted(droppable, key=lambda slot: (not slot.is_short, slot.owner is not None)):
            if not fits_beside(self.all):
                self.drop(slot)
        return True

    def _drop_idle(self, new: Shape, spared: Slot | None) -> None:
        for slot in self._droppable(new, spared):
            self.drop(slot)

    def _droppable(self, new: Shape, spared: Slot | None) -> list[Slot]:
        """A short context never pushes out a long one."""
        return [
            slot for slot in self.all if not slot.busy and slot is not spared and (slot.is_short or new.size > SHORT)
        ]
