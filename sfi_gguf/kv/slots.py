"""A model's contexts: making one, growing one, and dropping others so that they all fit."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.engine.weights import Weights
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

    @property
    def is_short(self) -> bool:
        return self.shape.size <= SHORT


class Slots:
    def __init__(self, weights: Weights, config: ContextConfig, capacity: Capacity) -> None:
        self.all: list[Slot] = []  # the least recently used first
        self._weights = weights
        self.config = config
        self._capacity = capacity
        self._warn_once: Callable[[str], None] = functools.cache(_log.warning)

    def of(self, conversation: object) -> Slot | None:
        return next((slot for slot in self.all if slot.conversation is conversation), None)

    def touch(self, slot: Slot) -> None:
        self.all.remove(slot)
        self.all.append(slot)

    def add(self, n_prompt: int, conversation: object | None) -> Slot:
        shape = self._capacity.shape_for(n_prompt + 1, self._types_for(n_prompt))
        self._make_room(shape, n_prompt, conversation)
        return self._open(shape, conversation)

    def can_copy(self, source: Slot, n_tokens: int) -> bool:
        """For a moment there are three: the source, the copy, and the state on its way between them."""
        held = Shape(len(source.context.tokens), source.shape.types)
        return self._capacity.fits([source.shape, max(self._capacity.shape_for(n_tokens, held.types), held), held])

    def add_copy(self, source: Slot, n_kept: int, n_tokens: int, conversation: object | None) -> Slot:
        """With room for `n_tokens`, and the first `n_kept` of `source`. A state is copied whole, and then cut."""
        shape = self._capacity.shape_for(n_tokens, source.shape.types)
        self._make_room(shape, n_tokens, conversation, kept=source)
        slot = self._open(max(shape, Shape(len(source.context.tokens), shape.types)), conversation)
        slot.context.copy_from(source.context)
        slot.context.rewind(n_kept)
        if slot.shape != shape:
            self._resize(slot, shape)
        return slot

    def fits_beside_busy(self, n_tokens: int) -> bool:
        shape = self._capacity.shape_for(n_tokens + 1, self._capacity.types_for(n_tokens))
        return self._capacity.fits([shape, *(slot.shape for slot in self.all if slot.busy)])

    def room(self, slot: Slot) -> int:
        """The most tokens for which `reserve` leaves the context as it is."""
        return min(slot.shape.size, self._capacity.n_ctx, self._capacity.limits[slot.shape.types])

    def reserve(self, slot: Slot, n_tokens: int) -> bool:
        """Grows the context to hold `n_tokens`, and empties it if that takes other KV types. False past the limit."""
        if n_tokens > self._capacity.n_ctx:
            return False
        size, types = slot.shape
        if n_tokens > self._capacity.limits[types]:
            size, types = 0, self._types_for(n_tokens)
        if n_tokens > size:
            shape = self._capacity.shape_for(n_tokens, types)
            self._make_room(shape, n_tokens, slot.conversation, replaced=slot)
            self._resize(slot, shape)
        return True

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

    def _open(self, shape: Shape, conversation: object | None) -> Slot:
        slot = Slot(Context.open(self._weights, self.config, *shape), shape, conversation)
        self.all.append(slot)
        if self.config.sfi and slot.context.off_reason:
            self._warn_once(f"SFI is off: {slot.context.off_reason}")
        return slot

    def _resize(self, slot: Slot, shape: Shape) -> None:
        try:
            slot.context.resize(self.config.params(*shape))
        except BaseException:
            self.drop(slot)
            raise
        slot.shape = shape

    def _make_room(
        self, new: Shape, n_tokens: int, conversation: object, *, replaced: Slot | None = None, kept: Slot | None = None
    ) -> None:
        short = new.size <= SHORT
        others = [slot for slot in self.all if slot is not replaced]

        # By number. Small requests take turns in one more context, rather than push out chats twice their length.
        peers = [s for s in others if s.is_short == short and (s.conversation is None) == (conversation is None)]
        if len(peers) >= MAX_CONTEXTS:
            small = [slot for slot in peers if len(slot.context.tokens) <= 2 * n_tokens + WORTH_COPYING]
            candidates = small + peers if len(peers) > MAX_CONTEXTS else small
            self.drop(next((slot for slot in candidates if slot is not kept and not slot.busy), None))

        # By memory. Short ones go first, and nobody's before a conversation's. A short one never pushes out a long one.
        candidates = [s for s in self.all if s not in (replaced, kept) and not s.busy and (s.is_short or not short)]
        for slot in sorted(candidates, key=lambda slot: (not slot.is_short, slot.conversation is not None)):
            if not self._capacity.fits([new, *(s.shape for s in self.all if s is not replaced)]):
                self.drop(slot)
