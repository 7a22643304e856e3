"""What a model does on its worker thread: makes a prompt, finds it a context, and runs the turn."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from sfi_gguf.chat.events import Message, Result
from sfi_gguf.chat.options import Options
from sfi_gguf.chat.prompt import overflow
from sfi_gguf.chat.prompt.template import Prompt, Template
from sfi_gguf.chat.reply import Channel
from sfi_gguf.chat.turn import Turn
from sfi_gguf.chat.worker import Worker
from sfi_gguf.engine.context import DecodeError
from sfi_gguf.engine.weights import Weights
from sfi_gguf.errors import InputError
from sfi_gguf.kv.pool import Pool
from sfi_gguf.kv.prefix import match
from sfi_gguf.kv.slots import Slot

_log = logging.getLogger("sfi_gguf")


@dataclass(eq=False)
class ConversationState:
    """What lasts from one turn to the next, beside the messages. The pool knows a conversation by this object."""

    saved_kv: Path | None = None
    today: date | None = None  # templates put the date before the document, so a chat keeps that of its first turn


class Responder:
    """Owns what it is given, until `worker` is closed. Call its methods through `worker`."""

    def __init__(self, weights: Weights, template: Template, pool: Pool) -> None:
        self.pool = pool
        self._weights = weights
        self._template = template
        self._last_used: Slot | None = None  # from the start of a reply until it has been tidied up
        self.worker = Worker(tidy=self._tidy, finish=self._close)

    def respond(
        self, messages: list[Message], options: Options, state: ConversationState | None, channel: Channel
    ) -> Result:
        if not messages:
            raise InputError("there is no message to reply to; send one first")

        def render(kept: list[Message]) -> Prompt:
            self._refuse_huge("".join(str(message.get("content") or "") for message in kept))
            return self._checked(self._template.render(kept, options, state.today if state else None))

        if options.get("overflow") == "drop":
            prompt, n_dropped = overflow.drop_oldest(messages, render, self.pool.capacity)
        else:
            prompt, n_dropped = render(messages), 0
        if n_dropped:
            _log.warning("the context is full, so the model no longer sees %d early messages", n_dropped)
        result = self._run(prompt, options, state, channel, last_role=messages[-1]["role"])
        return replace(result, dropped_messages=n_dropped)

    def complete(self, prompt: str | Sequence[int], options: Options, channel: Channel) -> Result:
        if isinstance(prompt, str):
            self._refuse_huge(prompt)
        return self._run(self._checked(self._template.raw(prompt, options)), options, None, channel, last_role=None)

    def save(self, state: ConversationState, path: Path, edited: list[Message] | None, options: Options) -> bool:
        """Writes a conversation's KV, without what is no longer in the `edited` messages. False if there is none."""
        slot = self.pool.slots.of(state)
        if slot is None or (edited is not None and (not edited or slot is self._last_used)):
            return False
        if edited:
            tokens = self._template.render(edited, options, state.today).tokens
            slot.context.rewind(match(slot.context.tokens, tokens, self._weights).n_cached)
        if slot.context.tokens:
            self.pool.store.save(path, slot)
        return bool(slot.context.tokens)

    def release(self, state: ConversationState) -> None:
        self.pool.slots.drop(self.pool.slots.of(state))

    def _tidy(self) -> None:
        slot, self._last_used = self._last_used, None
        if slot and slot in self.pool.slots.all:
            self.pool.store.offer(slot)

    def _close(self) -> None:
        self.pool.slots.close()
        self._template.close()
        self._weights.close()

    def _refuse_huge(self, text: str) -> None:
        overflow.refuse_huge(
            text, lambda sample: len(self._weights.tokenize(sample, special=False)), self.pool.capacity
        )

    def _checked(self, prompt: Prompt) -> Prompt:
        overflow.check_fits(len(prompt.tokens), self.pool.capacity)
        return prompt

    def _run(
        self, prompt: Prompt, options: Options, state: ConversationState | None, channel: Channel, last_role: str | None
    ) -> Result:
        """`last_role` is None for a plain completion, whose tokens must stay exactly as they are."""
        began = time.perf_counter()
        with closing(prompt.writer()) as writer:
            pieces, saved = self._weights if last_role else None, state.saved_kv if state else None
            sfi = self.pool.slots.config.sfi
            if sfi and options.get("dense"):
                sfi = replace(sfi, sparse=False)
            dense = not (sfi and sfi.reads_sparsely)
            slot, tokens = self.pool.take(prompt.tokens, pieces, state, saved, channel.cancelled, dense=dense)
            self._last_used = slot
            if sfi:
                slot.context.configure(sfi)
            turn = Turn(self.pool.slots, slot, tokens, channel, self.worker.run_errands)
            try:
                return turn.run(writer, options.get("max_tokens"), began, starts_turn=last_role != "tool")
            except DecodeError:
                slot.context.clear()  # a recurrent state may be half updated
                raise
