"""Which context serves a prompt, and how it comes to hold as much of that prompt as anything here does."""

from __future__ import annotations

from pathlib import Path

from sfi_gguf.engine.context import Cancel
from sfi_gguf.kv.capacity import SHORT, Capacity
from sfi_gguf.kv.prefix import Match, Pieces, match
from sfi_gguf.kv.slots import WORTH_COPYING, Slot, Slots
from sfi_gguf.kv.store import KvStore

_SMALL_LOSS = 512  # tokens


class Pool:
    """Used only by the model's worker thread."""

    def __init__(self, slots: Slots, store: KvStore, capacity: Capacity) -> None:
        self.slots = slots
        self.store = store
        self.capacity = capacity

    def take(
        self,
        prompt: list[int],
        pieces: Pieces | None,
        conversation: object | None,
        saved: Path | None,
        cancel: Cancel,
        *,
        dense: bool = False,
    ) -> tuple[Slot, list[int]]:
        """A context that holds as much as possible of the prompt but its last token, and the prompt in its tokens.

        With `pieces`, the same text in other tokens counts as held. `saved` is the conversation's KV file.
        With `dense`, no row that was read sparsely counts.
        """
        slot = self._choose(prompt, pieces, conversation, dense)
        self.slots.touch(slot)
        self.slots.reserve(slot, len(prompt) + 1)
        self._load_better_file(slot, prompt, pieces, saved, cancel, dense)
        prompt = self._rewind_to(slot, prompt, pieces, dense)
        self.slots.reserve(slot, len(prompt) + 1)
        return slot, prompt

    def nearest(self, prompt: list[int], pieces: Pieces | None) -> tuple[Match, int]:
        """The longest match with what a context holds, and how many tokens that context has."""
        held = (slot.context.tokens for slot in self.slots.all if not slot.busy)
        matches = ((match(tokens, prompt, pieces), len(tokens)) for tokens in held)
        return max(matches, key=lambda found: (found[0], -found[1]), default=(Match(0, 0), 0))

    def _choose(self, prompt: list[int], pieces: Pieces | None, conversation: object | None, dense: bool) -> Slot:
        """The prompt's own context, unless another holds much more of it. Failing both, a new one."""
        same = {slot: match(slot.context.tokens, prompt, pieces).n_cached for slot in self.slots.all if not slot.busy}
        kept = {s: s.context.reach(n, dense=dense) if len(prompt) < self._limit(s) else 0 for s, n in same.items()}
        if conversation is None:
            # A prompt that repeats nearly all of a context's last one is its next turn.
            turns = [
                s for s, n in same.items() if s.conversation is None and s.n_prompt - n <= min(_SMALL_LOSS, n // 4)
            ]
            own = max(turns, key=kept.__getitem__, default=None)
        else:
            own = self.slots.of(conversation)

        best = max(kept, key=kept.__getitem__, default=None)
        if best and kept[best] >= (kept[own] if own else 0) + WORTH_COPYING:
            own = self._borrow(best, kept[best], len(prompt), conversation) or own
        return own or self.slots.add(len(prompt), conversation)

    def _borrow(self, source: Slot, n_kept: int, n_prompt: int, conversation: object | None) -> Slot | None:
        """A copy of the start of `source`, or `source` itself, or None where it is better to read that start again."""
        copies = n_kept >= len(source.context.tokens) // 16 and self.slots.can_copy(source, n_prompt + 1)
        if not copies and not self._takes_over(source, n_kept, n_prompt):
            return None
        if conversation is not None:
            self.slots.drop(self.slots.of(conversation))
        if copies:
            return self.slots.add_copy(source, min(n_kept, n_prompt), n_prompt + 1, conversation)
        source.conversation = conversation
        return source

    def _takes_over(self, source: Slot, n_kept: int, n_prompt: int) -> bool:
        """A long prompt does if the source loses little by it, or would have to make room anyway."""
        shape = self.capacity.shape_for(n_prompt + 1, source.shape.types)
        loses_little = n_prompt >= SHORT and n_kept >= source.n_prompt - _SMALL_LOSS
        return loses_little or (shape.size > SHORT and not self.capacity.fits([source.shape, shape]))

    def _load_better_file(
        self, slot: Slot, prompt: list[int], pieces: Pieces | None, saved: Path | None, cancel: Cancel, dense: bool
    ) -> None:
        most = self._limit(slot)
        if len(prompt) <= SHORT:  # it must not become a long context for the sake of a file
            most = min(most, 2 * len(prompt) + SHORT // 2)
        for file in self.store.better_than(slot, prompt, pieces, saved, dense=dense):
            fits = len(file.tokens) <= most and self.slots.reserve(slot, len(file.tokens))
            if fits and self.store.load(file, slot.context, cancel):
                return

    def _rewind_to(self, slot: Slot, prompt: list[int], pieces: Pieces | None, dense: bool) -> list[int]:
        cached = slot.context.tokens
        same = match(cached, prompt, pieces)
        if len(prompt) + same.n_cached - same.n_prompt >= self._limit(slot):  # the cache's spelling is too long
            same = match(cached, prompt, None)
        prompt = cached[: same.n_cached] + prompt[same.n_prompt :]
        slot.context.rewind(slot.context.reach(min(same.n_cached, len(prompt) - 1), dense=dense))
        slot.n_prompt = len(prompt)
        return prompt

    def _limit(self, slot: Slot) -> int:
        return self.capacity.limits[slot.shape.types]
