"""Writes one reply, on the worker thread: make the prompt, read what is new, then step."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from sfi_gguf.chat.events import FinishReason, Message, Reasoning, Result, Text, ToolCall
from sfi_gguf.chat.options import Options
from sfi_gguf.chat.output.writer import Writer
from sfi_gguf.chat.prompt import overflow
from sfi_gguf.chat.prompt.template import Prompt, Template
from sfi_gguf.chat.reply import UNSTARTED, Channel, Progress
from sfi_gguf.engine.weights import Weights
from sfi_gguf.errors import InputError, ModelError
from sfi_gguf.kv.capacity import Capacity
from sfi_gguf.kv.pool import Owner, Pool, Slot
from sfi_gguf.kv.prefix import match

_log = logging.getLogger("sfi_gguf")


class Generator:
    """Owns what it is given."""

    def __init__(self, weights: Weights, template: Template, pool: Pool, budget: Capacity) -> None:
        self.pool = pool
        self._weights = weights
        self._template = template
        self._budget = budget
        self._last_used: Slot | None = None  # from the start of a reply until it has been tidied up
        self.between_steps: Callable[[], None] = lambda: None

    def respond(self, messages: list[Message], options: Options, owner: Owner | None, channel: Channel) -> Result:
        if not messages:
            raise InputError("there is no message to reply to; send one first")

        def render(kept: list[Message]) -> Prompt:
            self._refuse_huge("".join(str(message.get("content") or "") for message in kept))
            return self._checked(self._template.render(kept, options, owner.today if owner else None))

        dropping = options.get("overflow") == "drop"
        prompt, n_dropped = overflow.drop_oldest(messages, render, self._budget) if dropping else (render(messages), 0)
        if n_dropped:
            _log.warning("the context is full, so the model no longer sees %d early messages", n_dropped)
        result = self._run(prompt, options, owner, channel, last_role=messages[-1]["role"])
        return replace(result, dropped_messages=n_dropped)

    def complete(self, prompt: str | Sequence[int], options: Options, channel: Channel) -> Result:
        if isinstance(prompt, str):
            self._refuse_huge(prompt)
        return self._run(self._checked(self._template.raw(prompt, options)), options, None, channel, last_role=None)

    def save(self, owner: Owner, path: Path, edited: list[Message] | None, options: Options) -> bool:
        """Writes a conversation's KV, without what is no longer in the `edited` messages. False if there is none."""
        slot = self.pool.owned_by(owner)
        if slot is None or (edited is not None and (not edited or slot is self._last_used)):
            return False
        if edited:
            tokens = self._template.render(edited, options, owner.today).tokens
            slot.context.rewind(match(slot.context.tokens, tokens, self._weights).n_cached)
        if slot.context.tokens:
            self.pool.shelf.save(path, slot.context, slot.n_prompt)
        return bool(slot.context.tokens)

    def tidy(self) -> None:
        slot, self._last_used = self._last_used, None
        if slot and slot in self.pool.slots:
            self.pool.shelf.offer(slot.context, slot.n_prompt)

    def close(self) -> None:
        self.pool.close()
        self._template.close()
        self._weights.close()

    def _refuse_huge(self, text: str) -> None:
        overflow.refuse_huge(text, lambda sample: len(self._weights.tokenize(sample, special=False)), self._budget)

    def _checked(self, prompt: Prompt) -> Prompt:
        if not prompt.tokens:
            raise InputError("the prompt is empty; give some text")
        overflow.check_fits(len(prompt.tokens), self._budget)
        return prompt

    def _run(
        self, prompt: Prompt, options: Options, owner: Owner | None, channel: Channel, *, last_role: str | None
    ) -> Result:
        """`last_role` is None for a plain completion."""
        start = time.perf_counter()
        with closing(prompt.writer()) as writer:
            slot, tokens = self.pool.take(prompt.tokens, owner, channel.cancelled, exact=last_role is None)
            self._last_used, context = slot, slot.context
            context.use_dense(bool(options.get("dense")))
            n_cached, before = len(context.tokens), context.stats

            channel.put(Progress(0, len(tokens) - n_cached))
            for n_done in context.read(tokens, channel.cancelled, starts_turn=last_role != "tool"):
                channel.put(Progress(n_done - n_cached, len(tokens) - n_cached))
                self.between_steps()

            result = UNSTARTED
            if not channel.cancelled.value:
                result = self._write(slot, list(tokens), writer, options.get("max_tokens"), channel, start)
        return replace(result, prompt_tokens=len(tokens), cached_tokens=n_cached, sfi=context.stats - before)

    def _write(
        self, slot: Slot, tokens: list[int], writer: Writer, max_tokens: int | None, channel: Channel, start: float
    ) -> Result:
        context = slot.context
        token = writer.sample(context.ctx)
        first = last = time.perf_counter()
        n_written = 0
        finish: FinishReason = "stop"
        while not self._weights.is_end(token):
            n_written, last = n_written + 1, time.perf_counter()
            for piece in writer.feed(token):
                channel.put(piece)
            if writer.stopped:
                break
            tokens.append(token)
            if cut := "length" if n_written == max_tokens else self._advance(slot, tokens, channel):
                finish = cut
                break
            token = writer.sample(context.ctx)
        for piece in writer.finish(finish == "stop"):
            channel.put(piece)

        calls = tuple(item for item in channel.items if isinstance(item, ToolCall))
        return replace(
            UNSTARTED,
            text="".join(item.text for item in channel.items if isinstance(item, Text)),
            reasoning="".join(item.text for item in channel.items if isinstance(item, Reasoning)),
            tool_calls=calls,
            finish_reason="tool_calls" if calls and finish == "stop" else finish,
            reply_tokens=n_written,
            prompt_seconds=first - start,
            reply_seconds=last - first if n_written > 1 else 0.0,
        )

    def _advance(self, slot: Slot, tokens: list[int], channel: Channel) -> FinishReason | None:
        """Evaluates the token just written, or says why the reply ends with it."""
        self.between_steps()
        if channel.cancelled.value:
            return "cancelled"
        try:
            if not self.pool.reserve(slot, len(tokens) + 1):
                return "context"
        except (ModelError, MemoryError) as error:
            _log.warning("the context could not grow: %s", error)
            return "context"
        if len(slot.context.tokens) == len(tokens) - 1:
            return None if slot.context.step(tokens[-1], channel.cancelled) else "cancelled"
        for n_done in slot.context.read(tokens, channel.cancelled):  # it has moved to other KV types
            channel.put(Progress(n_done, len(tokens)))
        return "cancelled" if channel.cancelled.value else None
