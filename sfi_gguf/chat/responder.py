"""What a model does on its worker thread: makes a prompt, finds it a context, and runs the turn."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import cast

from sfi_gguf.chat.document import N_LARGEST, Document
from sfi_gguf.chat.events import Divergence, Message, Result
from sfi_gguf.chat.guests import Guests
from sfi_gguf.chat.marks import marks_of, texts_of
from sfi_gguf.chat.messages import joined
from sfi_gguf.chat.options import Options, may_reason
from sfi_gguf.chat.prompt import overflow
from sfi_gguf.chat.prompt.template import Prompt, Template
from sfi_gguf.chat.reply import UNSTARTED, Channel
from sfi_gguf.chat.sources import Trail, pasted
from sfi_gguf.chat.turn import Steps, Turn
from sfi_gguf.chat.typed import ClassSchema
from sfi_gguf.chat.worker import Worker
from sfi_gguf.engine.context import DecodeError
from sfi_gguf.engine.weights import Weights
from sfi_gguf.errors import ContextError, InputError
from sfi_gguf.kv.aside import Abandoned
from sfi_gguf.kv.pool import Pool
from sfi_gguf.kv.prefix import match
from sfi_gguf.kv.slots import Slot
from sfi_gguf.models.presets import Presets

_log = logging.getLogger("sfi_gguf")
_SAMPLE = 1 << 18  # characters of a file that are tokenized to tell its size


@dataclass(eq=False)
class ConversationState:
    """What lasts from one turn to the next, beside the messages. The pool knows a conversation by this object."""

    saved_kv: Path | None = None
    today: date | None = None  # templates put the date before the document, so a chat keeps that of its first turn


@dataclass(frozen=True, kw_only=True)
class Task:
    """A prompt that fits, and all else that its reply needs. A plain completion has no `messages`."""

    prompt: Prompt
    options: Options
    messages: Sequence[Message] = ()
    documents: Sequence[Document] = ()  # that are in the messages
    only_reads: bool = False
    n_dropped: int = 0
    state: ConversationState | None = None

    def marks(self, reply: Message | None = None) -> frozenset[str]:
        messages = list(self.messages)
        if reply and messages:
            messages.append(joined(messages.pop(), reply) if self.options.get("continue_final_message") else reply)
        return marks_of(texts_of(messages, self.documents))


class Responder:
    """Owns what it is given, until `worker` is closed. Call its methods through `worker`, but for `submit`."""

    def __init__(self, weights: Weights, template: Template, pool: Pool, presets: Presets) -> None:
        self.pool = pool
        self.presets = presets
        self.weights = weights
        self.template = template
        self._last_used: Slot | None = None  # from the start of a reply until it has been tidied up
        self._last_offered: Slot | None = None  # from then until the next reply
        self._forgotten = frozenset[str]()  # the marks that were deleted since the last reply started
        self.worker = Worker(tidy=self._tidy, finish=self._close, hurry=pool.store.hurry)
        self._guests = Guests(self.worker, pool.slots.fits_beside_busy)

    def submit(self, prepare: Callable[[], Task]) -> Channel:
        """Queues a reply of no conversation. If it is short, it does not wait for a long reading."""
        return self.worker.stream(_Request(self, functools.cache(prepare)))

    def chat_task(
        self,
        messages: list[Message],
        options: Options,
        state: ConversationState | None = None,
        documents: Sequence[Document] = (),
    ) -> Task:
        if not messages:
            raise InputError("there is no message to reply to; send one first")
        options = self._with_presets(options)

        def render(kept: list[Message]) -> Prompt:
            return self._checked(self.render(kept, options, state.today if state else None))

        try:
            if options.get("overflow") == "drop":
                prompt, n_dropped = overflow.drop_oldest(messages, render, self.pool.capacity)
            else:
                prompt, n_dropped = render(messages), 0
        except ContextError as error:
            if len(documents) < 2:
                raise
            raise ContextError(f"{error}. {self._largest(documents)}", error.n_tokens, error.limit) from None
        if n_dropped:
            _log.warning("the context is full, so the model no longer sees %d early messages", n_dropped)
        return Task(
            prompt=prompt, options=options, messages=messages, documents=documents, n_dropped=n_dropped, state=state
        )

    def text_task(self, prompt: str | Sequence[int], options: Options) -> Task:
        options = self._with_presets(options)
        if isinstance(prompt, str):
            self.refuse_huge(prompt)
        return Task(prompt=self._checked(self.template.raw(prompt, options)), options=options)

    def render(self, messages: list[Message], options: Options, today: date | None = None) -> Prompt:
        """The prompt need not fit, but one that is far too long is refused."""
        self.refuse_huge("".join(str(message.get("content") or "") for message in messages))
        return self.template.render(self.presets.with_system(messages), options, today)

    def run(self, task: Task, channel: Channel) -> Result:
        """Writes a reply, and in its pauses runs errands and short replies."""
        self._guests.start()
        try:
            with closing(self.steps(task, channel)) as steps:
                while True:
                    pause = next(steps)
                    self.worker.run_errands()
                    self._guests.serve(pause)
        except StopIteration as end:
            result: Result = end.value
            return result

    def steps(self, task: Task, channel: Channel, *, as_guest: bool = False) -> Steps:
        began = time.perf_counter()
        prompt, options, state = task.prompt, task.options, task.state
        with closing(prompt.writer()) as writer:
            pieces = self.weights if task.messages else None  # a completion's tokens must stay exactly as they are
            saved = state.saved_kv if state else None
            sfi = self.pool.slots.config.sfi
            if sfi and options.get("dense"):
                sfi = replace(sfi, sparse=False)
            dense = not (sfi and sfi.reads_sparsely)
            self._last_offered = None
            same, n_held = self.pool.nearest(prompt.tokens, pieces)
            take = functools.partial(
                self.pool.take, prompt.tokens, pieces, state, saved, channel.cancelled, dense=dense
            )
            try:
                slot, tokens = self.pool.slots.aside.run(take, channel.cancelled)
            except Abandoned:
                return UNSTARTED
            slot.marks = task.marks()
            if not as_guest:
                self._last_used, self._forgotten = slot, frozenset()
            if sfi:
                slot.context.configure(sfi)
            starts_turn = not task.messages or task.messages[-1]["role"] != "tool"
            trail = Trail(tokens, self.weights, task.documents or pasted(task.messages))
            max_tokens = 0 if task.only_reads else options.get("max_tokens")
            turn, slot.busy = Turn(self.pool.slots, slot, tokens, channel, trail), True
            try:
                result = yield from turn.run(writer, max_tokens, began, starts_turn=starts_turn)
            except DecodeError:
                slot.context.clear()  # a recurrent state may be half updated
                raise
            finally:
                slot.busy = False
        if result.text or result.reasoning:
            slot.marks = task.marks(result.message)
        if result.sfi.fast_steps and not dense and slot.context.first_sparse is None:
            slot.context.first_sparse = len(tokens)  # so that a dense reply reads this one again
        if isinstance(schema := options.get("json_schema"), ClassSchema) and result.text and not result.tool_calls:
            result = replace(result, parsed=schema.parse(result.text))
        if result.cached_tokens <= same.n_cached < n_held and same.n_prompt < len(prompt.tokens):
            message = prompt.message_at(same.n_prompt, task.messages)
            result = replace(result, divergence=Divergence(same.n_cached, n_held, message))
        return replace(result, dropped_messages=task.n_dropped)

    def save(self, state: ConversationState, path: Path, edited: list[Message] | None, options: Options) -> bool:
        """Writes a conversation's KV, without what is no longer in the `edited` messages. False if there is none."""
        slot = self.pool.slots.of(state)
        if slot is None or (edited is not None and (not edited or slot is self._last_used)):
            return False
        if edited:
            tokens = self.template.render(self.presets.with_system(edited), options, state.today).tokens
            slot.context.rewind(match(slot.context.tokens, tokens, self.weights).n_cached)
        if slot.context.tokens:
            self.pool.store.save(path, slot)
        return bool(slot.context.tokens)

    def forget(self, marks: frozenset[str], staying: frozenset[str]) -> None:
        """Takes these texts out of the prompt cache, and keeps out a reply with them that is not stored yet.

        If the last context holds only what is `staying`, it fills the gap.
        """
        if marks and self.pool.store.cache:
            self.pool.slots.aside.wait()
            self._forgotten |= marks
            self.pool.store.cache.forget(marks)
            if (slot := self._last_offered) and slot in self.pool.slots.all and slot.marks <= staying:
                self.pool.store.offer(slot)

    def release(self, state: ConversationState) -> None:
        self.pool.slots.drop(self.pool.slots.of(state))

    def _tidy(self) -> None:
        self._guests.finish()
        slot, self._last_used = self._last_used, None
        if slot and slot in self.pool.slots.all and self._forgotten.isdisjoint(slot.marks):
            self.pool.store.offer(slot)
            self._last_offered = slot

    def _close(self) -> None:
        self.pool.slots.close()
        self.template.close()
        self.weights.close()

    def refuse_huge(self, text: str) -> None:
        overflow.refuse_huge(text, lambda sample: len(self.weights.tokenize(sample, special=False)), self.pool.capacity)

    def _largest(self, documents: Sequence[Document]) -> str:
        def n_tokens(text: str) -> int:
            sample = text[:_SAMPLE]
            return len(self.weights.tokenize(sample, special=False)) * len(text) // max(len(sample), 1)

        longest = sorted(documents, key=lambda each: -len(each.text.encode(errors="replace")))[: 2 * N_LARGEST]
        largest = sorted(((n_tokens(each.text), each.name) for each in longest), reverse=True)[:N_LARGEST]
        listed = ", ".join(f"{name} {n:,}" for n, name in largest)
        return f"The largest of the {len(documents):,} files, in tokens: {listed}"

    def _with_presets(self, options: Options) -> Options:
        return cast(Options, {**self.presets.defaults(reasons=may_reason(options)), **options})

    def _checked(self, prompt: Prompt) -> Prompt:
        overflow.check_fits(len(prompt.tokens), self.pool.capacity)
        return prompt


@dataclass(frozen=True)
class _Request:
    """The work of a `Channel`, and a `Guest`."""

    responder: Responder
    task: Callable[[], Task]

    def __call__(self, channel: Channel) -> Result:
        return self.responder.run(self.task(), channel)

    def n_tokens(self) -> int:
        return len(self.task().prompt.tokens)

    def steps(self, channel: Channel) -> Steps:
        return self.responder.steps(self.task(), channel, as_guest=True)
