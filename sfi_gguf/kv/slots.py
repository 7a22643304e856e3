"""A model's contexts: making one, growing one, and dropping others so that they all fit."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Cancel, Context
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.engine.weights import Weights
from sfi_gguf.errors import ModelError
from sfi_gguf.kv.aside import Aside
from sfi_gguf.kv.capacity import SHORT, Capacity, Shape

MAX_CONTEXTS = 4  # of a kind: short or long, a conversation's or nobody's
WORTH_COPYING = 64  # tokens that another context or a file must save

_log = logging.getLogger("sfi_gguf")


@dataclass(eq=False)
class Slot:
    context: Context
    shape: Shape
    conversation: object | None  # no other prompt overwrites a conversation's context while there is room
    n_prompt: int = 0  # where its last reply starts
    busy: bool = False  # in the middle of a reply, so that no other may use or drop it
    marks: frozenset[str] = frozenset()  # of the texts in its last prompt and reply, for the prompt cache

    @property
    def is_short(self) -> bool:
        return self.shape.size <= SHORT


def _makes_way(slot: Slot, new: Shape) -> bool:
    """A short context never pushes out a long one."""
    return not slot.busy and (slot.is_short or new.size > SHORT)


class Slots:
    def __init__(self, weights: Weights, config: ContextConfig, capacity: Capacity) -> None:
        self.aside = Aside()
        self._all: list[Slot] = []
        self._weights = weights
        self.config = config
        self._capacity = capacity
        self._warn_once: Callable[[str], None] = functools.cache(_log.warning)

    @property
    def all(self) -> list[Slot]:
        """The least recently used first, once any work that a cancelled reply left has ended."""
        self.aside.wait()
        return self._all

    def of(self, conversation: object) -> Slot | None:
        return next((slot for slot in self.all if slot.conversation is conversation), None)

    def touch(self, slot: Slot) -> None:
        self.all.remove(slot)
        self.all.append(slot)

    def add(self, n_prompt: int, conversation: object | None) -> Slot:
        shape = self._capacity.shape_for(n_prompt + 1, self._types_for(n_prompt))
        self._make_room(shape, n_prompt, conversation)
        return self._open(shape, n_prompt + 1, conversation)

    def can_copy(self, source: Slot, n_tokens: int) -> bool:
        """Beside the contexts that `add_copy` would not drop. For a moment the copy is as long as its source."""
        held = Shape(len(source.context.tokens), source.shape.types)
        shape = self._capacity.shape_for(n_tokens, held.types)
        staying = [slot.shape for slot in self.all if slot is source or not _makes_way(slot, shape)]
        return self._capacity.fits_moving([*staying, max(shape, held)], held)

    def add_copy(self, source: Slot, n_kept: int, n_tokens: int, conversation: object | None) -> Slot:
        """With room for `n_tokens`, and the first `n_kept` of `source`. A state is copied whole, and then cut."""
        shape = self._capacity.shape_for(n_tokens, source.shape.types)
        held = Shape(len(source.context.tokens), shape.types)
        self._make_room(shape, n_tokens, conversation, source=source)
        slot = self._open(max(shape, held), max(n_tokens, held.size), conversation, source)
        slot.context.copy_from(source.context)
        slot.context.rewind(n_kept)
        if slot.shape > shape:
            self._resize(slot, shape, n_tokens)
        return slot

    def fits_beside_busy(self, n_tokens: int) -> bool:
        shape = self._capacity.shape_for(n_tokens + 1, self._capacity.types_for(n_tokens))
        return self._capacity.fits([shape, *(slot.shape for slot in self.all if slot.busy)])

    def room(self, slot: Slot) -> int:
        """The most tokens for which `reserve` leaves the context as it is."""
        return min(slot.shape.size, self._capacity.n_ctx, self._capacity.limits[slot.shape.types])

    def reserve(self, slot: Slot, n_tokens: int) -> bool:
        """Grows the context to hold `n_tokens`, and empties it if that takes other KV types. False past the limit.

        Raises ModelError if the memory is not there after all. The context then keeps what it holds, if it can.
        """
        if n_tokens > self._capacity.n_ctx:
            return False
        size, types = slot.shape
        if n_tokens > self._capacity.limits[types]:
            size, types = 0, self._types_for(n_tokens)
        if n_tokens > size:
            shape = self._capacity.shape_for(n_tokens, types)
            self._make_room(shape, n_tokens, slot.conversation, replaced=slot)
            self._resize(slot, shape, n_tokens)
        return True

    def grow(self, slot: Slot, n_tokens: int, cancel: Cancel) -> bool:
        """`reserve` in the middle of a reply. Raises Abandoned if that is cancelled meanwhile."""
        return n_tokens <= self.room(slot) or self.aside.run(functools.partial(self.reserve, slot, n_tokens), cancel)

    def probe(self) -> SfiStats:
        """The statistics of a context that has done nothing."""
        with closing(Context.open(self._weights, self.config, 256, self._capacity.types_for(0))) as context:
            return context.stats

    def drop(self, slot: Slot | None) -> None:
        if slot:
            self.all.remove(slot)
            slot.context.close()

    def close(self) -> None:
        while self.all:
            self.drop(self.all[0])

    def _types_for(self, n_tokens: int) -> KvTypes:
        types = self._capacity.types_for(n_tokens)
        if types != self._capacity.preferred:
            self._warn_once(f"an f16 KV cache of this length does not fit in memory, so it is {types.k}")
        return types

    def _open(self, shape: Shape, n_tokens: int, conversation: object | None, source: Slot | None = None) -> Slot:
        failure: ModelError
        for attempt in itertools.chain([shape], self._retries(shape, n_tokens, source)):
            try:
                self.all.append(slot := Slot(Context.open(self._weights, self.config, *attempt), attempt, conversation))
            except ModelError as error:
                failure = error
            else:
                self._notice_sfi_off(slot)
                return slot
        raise failure

    def _resize(self, slot: Slot, shape: Shape, n_tokens: int) -> None:
        old = slot.shape

        def fallbacks() -> Iterator[Any]:
            for attempt in itertools.chain(self._retries(shape, n_tokens, slot), [old]):
                slot.shape = attempt
                yield self.config.params(*attempt)

        try:
            slot.shape = shape
            slot.context.resize(self.config.params(*shape), fallbacks())
        except BaseException:
            slot.shape = old
            if not slot.context.ctx:
                self.drop(slot)
            raise
        self._notice_sfi_off(slot)
        if slot.shape.size < n_tokens or slot.shape.types != shape.types:
            raise ModelError(
                f"there is no longer memory for a context of {n_tokens:,} tokens; "
                "close other programs, or use fewer GPU layers or q8_0 KV"
            )

    def _retries(self, failed: Shape, n_tokens: int, kept: Slot | None) -> Iterator[Shape]:
        """Other programs may have taken memory since it was counted. So: with little room to grow, and then alone."""
        least = min(failed, Shape(max(n_tokens - n_tokens % -256 + 256, self._capacity.smallest), failed.types))
        if least < failed:
            yield least
        if others := [slot for slot in self.all if slot is not kept and not slot.busy and failed.size > SHORT]:
            for slot in others:
                self.drop(slot)
            yield least

    def _notice_sfi_off(self, slot: Slot) -> None:
        if self.config.sfi and slot.context.off_reason:
            self._warn_once(f"SFI is off: {slot.context.off_reason}")

    def _make_room(
        self,
        new: Shape,
        n_tokens: int,
        conversation: object,
        *,
        replaced: Slot | None = None,
        source: Slot | None = None,
    ) -> None:
        """For a context that takes the place of `replaced`, or starts as a copy of `source`."""
        short = new.size <= SHORT
        others = [slot for slot in self.all if slot is not replaced]

        # By number. Small requests take turns in one more context, rather than push out chats twice their length.
        peers = [s for s in others if s.is_short == short and (s.conversation is None) == (conversation is None)]
        if len(peers) >= MAX_CONTEXTS:
            small = [slot for slot in peers if len(slot.context.tokens) <= 2 * n_tokens + WORTH_COPYING]
            candidates = small + peers if len(peers) > MAX_CONTEXTS else small
            self.drop(next((slot for slot in candidates if slot is not source and not slot.busy), None))

        # By memory. Short ones go first, and nobody's before a conversation's.
        copied = replaced or source
        held = Shape(len(copied.context.tokens), copied.shape.types) if copied else Shape(0, new.types)
        largest = max(new, held) if source else new
        candidates = [s for s in self.all if s is not copied and _makes_way(s, new)]
        for slot in sorted(candidates, key=lambda slot: (not slot.is_short, slot.conversation is not None)):
            if not self._capacity.fits_moving([largest, *(s.shape for s in self.all if s is not replaced)], held):
                self.drop(slot)
