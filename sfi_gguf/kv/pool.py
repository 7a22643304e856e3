"""A model's contexts: which one serves a prompt, which one grows, and which one goes."""

from __future__ import annotations

import ctypes
import functools
import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from sfi_gguf.engine import SfiStats
from sfi_gguf.engine.config import KvTypes, Settings
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.weights import Weights
from sfi_gguf.kv.capacity import SHORT, Capacity, Shape
from sfi_gguf.kv.prefix import Pieces, match
from sfi_gguf.kv.store import WORTH_COPYING, KvStore

MAX_CONTEXTS = 4  # of a kind: short or long, with an owner or without
_SMALL_LOSS = 512  # tokens

_log = logging.getLogger("sfi_gguf")


@dataclass(eq=False)
class Owner:
    """Stands for a conversation, whose context no other prompt overwrites while there is room."""

    saved_kv: Path | None = None
    today: date | None = None  # templates put the date before the document, so a chat keeps that of its first turn


@dataclass(eq=False)
class Slot:
    context: Context
    owner: Owner | None
    n_prompt: int = 0  # where its last reply starts

    @property
    def shape(self) -> Shape:
        return self.context.size, self.context.kv_types


class Pool:
    """Used only by the model's worker thread."""

    def __init__(self, weights: Weights, settings: Settings, budget: Capacity, shelf: KvStore) -> None:
        self.shelf = shelf
        self.slots: list[Slot] = []  # the least recently used first
        self._weights = weights
        self._settings = settings
        self._budget = budget
        self._warn_once: Callable[[str], None] = functools.cache(_log.warning)

    def take(
        self, prompt: list[int], owner: Owner | None, cancel: ctypes.c_int32, *, exact: bool
    ) -> tuple[Slot, list[int]]:
        """A context that holds as much as possible of the prompt but its last token, and the prompt in its tokens."""
        pieces = None if exact else self._weights
        slot = self._choose(prompt, owner, pieces)
        self.slots.remove(slot)
        self.slots.append(slot)
        self.reserve(slot, len(prompt) + 1)

        context = slot.context
        limit = self._budget.limits[context.kv_types]
        for file in self.shelf.better_than(context, prompt, pieces, owner.saved_kv if owner else None):
            # A short prompt must not become a long context for the sake of a file.
            suits = len(file.tokens) <= (limit if len(prompt) > SHORT else min(limit, 2 * len(prompt) + SHORT // 2))
            if suits and self.reserve(slot, len(file.tokens)) and self.shelf.load(file, context, cancel):
                break

        same = match(context.tokens, prompt, pieces)
        if len(prompt) + same.n_cached - same.n_prompt >= limit:
            same = match(context.tokens, prompt, None)
        prompt = context.tokens[: same.n_cached] + prompt[same.n_prompt :]
        context.rewind(min(same.n_cached, len(prompt) - 1))
        slot.n_prompt = len(prompt)
        self.reserve(slot, len(prompt) + 1)
        return slot, prompt

    def reserve(self, slot: Slot, n_tokens: int) -> bool:
        """Grows the context to hold `n_tokens`, and empties it if that takes other KV types. False past the limit."""
        if n_tokens > self._budget.n_ctx:
            return False
        size, types = slot.shape
        if n_tokens > self._budget.limits[types]:
            size, types = 0, self._types_for(n_tokens)
        if n_tokens > size:
            size = self._budget.size_for(n_tokens, types)
            self._make_room((size, types), slot.owner, n_tokens, instead_of=slot)
            self._resize(slot, (size, types))
        return True

    def owned_by(self, owner: Owner) -> Slot | None:
        return next((slot for slot in self.slots if slot.owner is owner), None)

    def release(self, owner: Owner) -> None:
        if slot := self.owned_by(owner):
            self._drop(slot)

    def probe(self) -> SfiStats:
        """The statistics of a context that has done nothing."""
        with closing(Context(self._weights, self._settings, self._budget.types_for(0), 256)) as context:
            return context.stats

    def close(self) -> None:
        while self.slots:
            self._drop(self.slots[0])

    def _choose(self, prompt: list[int], owner: Owner | None, pieces: Pieces | None) -> Slot:
        same = {slot: match(slot.context.tokens, prompt, pieces).n_cached for slot in self.slots}
        kept = {s: s.context.reach(n) * (len(prompt) < self._budget.limits[s.shape[1]]) for s, n in same.items()}
        # Without an owner, a prompt that repeats nearly all of a context's last one is its next turn.
        mine = [
            s for s, n in same.items() if s.owner is owner and (owner or s.n_prompt - n <= min(_SMALL_LOSS, n // 4))
        ]
        own = max(mine, key=kept.__getitem__, default=None)
        best = max(kept, key=kept.__getitem__, default=None)
        worth = best and kept[best] >= (kept[own] if own else 0) + WORTH_COPYING
        if (
            best
            and worth
            and (branch := self._branch(best, kept[best], len(prompt) + 1, owner, own if owner else None))
        ):
            return branch
        if own:
            return own
        types = self._types_for(len(prompt))
        shape = self._budget.size_for(len(prompt) + 1, types), types
        self._make_room(shape, owner, len(prompt))
        return self._add(shape, owner)

    def _branch(self, source: Slot, n_kept: int, n_tokens: int, owner: Owner | None, old: Slot | None) -> Slot | None:
        """A copy of another's start, in place of `old`. Without room for that, its context itself or nothing."""
        n_source, types = len(source.context.tokens), source.context.kv_types
        shape = self._budget.size_for(n_tokens, types), types
        whole = max(shape[0], n_source), types  # a state can be copied only whole
        can_copy = n_kept >= n_source // 16 and self._budget.fits([source.shape, whole, (n_source, types)])
        both_fit = shape[0] <= SHORT or self._budget.fits([source.shape, shape])
        is_heir = n_tokens > SHORT and n_kept >= source.n_prompt - _SMALL_LOSS
        if not can_copy and both_fit and not is_heir:
            return None
        if old:
            self._drop(old)
        if not can_copy:
            source.owner = owner
            return source
        self._make_room(shape, owner, n_tokens, spare=source)
        slot = self._add(whole, owner)
        slot.context.copy_from(source.context)
        slot.context.rewind(min(n_kept, n_tokens - 1))
        if whole != shape:
            self._resize(slot, shape)
        return slot

    def _types_for(self, n_tokens: int) -> KvTypes:
        types = self._budget.types_for(n_tokens)
        if types != self._budget.preferred:
            self._warn_once(f"an f16 KV cache of this length does not fit in memory, so it is {types.k}")
        return types

    def _add(self, shape: Shape, owner: Owner | None) -> Slot:
        slot = Slot(Context(self._weights, self._settings, shape[1], shape[0]), owner)
        self.slots.append(slot)
        if self._settings.sfi and slot.context.off_reason:
            self._warn_once(f"SFI is off: {slot.context.off_reason}")
        return slot

    def _resize(self, slot: Slot, shape: Shape) -> None:
        try:
            slot.context.resize(*shape)
        except BaseException:
            self._drop(slot)
            raise

    def _make_room(
        self,
        shape: Shape,
        owner: Owner | None,
        n_tokens: int,
        *,
        instead_of: Slot | None = None,
        spare: Slot | None = None,
    ) -> None:
        """Drops the least recently used, those without an owner first. A short context never pushes out a long one."""
        short = shape[0] <= SHORT
        others = [slot for slot in self.slots if slot is not instead_of]
        peers = [s for s in others if (s.context.size <= SHORT) == short and bool(s.owner) == bool(owner)]
        if len(peers) >= MAX_CONTEXTS:
            # Small requests take turns in one more context, rather than push out chats twice their length.
            small = [slot for slot in peers if len(slot.context.tokens) <= 2 * n_tokens + WORTH_COPYING]
            for slot in [s for s in small + peers * (len(peers) > MAX_CONTEXTS) if s is not spare][:1]:
                self._drop(slot)
        for slot in sorted(others, key=lambda slot: (slot.context.size > SHORT, bool(slot.owner))):
            if slot in self.slots and slot is not spare and (slot.context.size <= SHORT or not short):
                if self._budget.fits([*(s.shape for s in self.slots if s is not instead_of), shape]):
                    return
                self._drop(slot)

    def _drop(self, slot: Slot) -> None:
        self.slots.remove(slot)
        slot.context.close()
