"""A loaded model from the inside: it makes tasks from messages, and gives them to the scheduler."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import cast

from sfi_gguf.chat import pace
from sfi_gguf.chat.document import N_LARGEST, Document
from sfi_gguf.chat.events import Message, Result
from sfi_gguf.chat.forecast import as_first_tokens
from sfi_gguf.chat.messages import plain
from sfi_gguf.chat.options import Options, may_reason
from sfi_gguf.chat.prompt import overflow
from sfi_gguf.chat.prompt.template import Prompt, Template
from sfi_gguf.chat.reply import Channel
from sfi_gguf.chat.sight import Sight, with_parts
from sfi_gguf.chat.task import ConversationState, Task, View
from sfi_gguf.chat.turn import Turn
from sfi_gguf.engine.draft_model import DraftModel
from sfi_gguf.engine.embedding import Embedder
from sfi_gguf.engine.notes import Notes
from sfi_gguf.engine.pool import Pool
from sfi_gguf.engine.prefix import match
from sfi_gguf.engine.request import Job
from sfi_gguf.engine.scheduler import Scheduler
from sfi_gguf.errors import ContextError, FilesTooLong, InputError, ModelError
from sfi_gguf.models.presets import Presets
from sfi_gguf.policy.reading import sparse_positions
from sfi_gguf.runtime.weights import Weights

_log = logging.getLogger("sfi_gguf")
_SAMPLE = 1 << 18  # characters of a file that are tokenized to tell its size


class Responder:
    """Owns what it is given, until `scheduler` is closed. But for `submit`, its methods are for that one's thread."""

    def __init__(
        self,
        weights: Weights,
        template: Template,
        pool: Pool,
        presets: Presets,
        parallel: int,
        draft_model: DraftModel | None,
        embedder: Embedder,
        sight: Sight,
    ) -> None:
        self.sight = sight
        self.embedder = embedder
        self.pool = pool
        self.presets = presets
        self.weights = weights
        self.template = template
        self.notes = pool.store.cache.notes if pool.store.cache else Notes()
        self.longest_prompt = pool.capacity.n_ctx - overflow.reply_room(pool.capacity)
        self._pace: pace.Pace | None = None
        self.draft_model = draft_model
        self.scheduler = Scheduler(pool, parallel, draft_model, self._close)

    def submit(
        self,
        make_task: Callable[[], Task],
        state: ConversationState | None = None,
        on_result: Callable[[Task, Result], None] | None = None,
    ) -> Channel:
        turn = Turn(self.weights, self.pool.slots.config.sfi, make_task, state, on_result)
        self.scheduler.submit(turn)
        return turn.channel

    def chat_task(
        self,
        messages: list[Message],
        options: Options,
        state: ConversationState | None = None,
        documents: Sequence[Document] = (),
        view: View | None = None,
    ) -> Task:
        if not messages:
            raise InputError("there is no message to reply to; send one first")
        options, known = self._with_presets(options), with_parts(documents, messages) if view else documents

        def render(kept: list[Message]) -> Prompt:
            return self._checked(self.render(kept, options, state.today if state else None, known))

        shown, way = view.messages if view else messages, options.get("overflow", "error")
        try:
            if way == "error":
                prompt, n_dropped = render(shown), 0
            else:
                prompt, n_dropped = overflow.drop_oldest(shown, render, self.pool.capacity)
        except ContextError as error:
            if view or not documents:
                raise
            raise self._refusal(error, documents, offers=way in ("error", "drop")) from None
        if n_dropped:
            _log.warning("the context is full, so the model no longer sees %d early messages", n_dropped)
        return Task(
            prompt=prompt, options=options, messages=messages, documents=documents, view=view, n_dropped=n_dropped
        )

    def text_task(self, prompt: str | Sequence[int], options: Options) -> Task:
        options = self._with_presets(options)
        if isinstance(prompt, str):
            self.refuse_huge(prompt)
        return Task(prompt=self._checked(self.template.raw(prompt, options)), options=options)

    def render(
        self, messages: list[Message], options: Options, today: date | None = None, documents: Sequence[Document] = ()
    ) -> Prompt:
        """The prompt need not fit, but one that is far too long is refused."""
        self.refuse_huge("".join(plain(message)["content"] for message in messages))
        return self.render_any(messages, options, today, documents)

    def render_any(
        self, messages: list[Message], options: Options, today: date | None, documents: Sequence[Document]
    ) -> Prompt:
        messages, seen = self.sight.show(messages, documents)
        return self.template.render(self.presets.with_system(messages), options, today, seen)

    def backlog(
        self, messages: list[Message], options: Options, state: ConversationState, documents: Sequence[Document]
    ) -> pace.Backlog:
        """What a reply to `messages` would first have to read."""
        prompt, config = (
            self.render(messages, self._with_presets(options), state.today, documents).tokens,
            self.pool.slots.config,
        )
        sfi = replace(config.sfi, sparse=False) if config.sfi and options.get("dense") else config.sfi
        n_held = self.pool.count_held(Job(prompt=prompt, sfi=sfi, pieces=self.weights, saved_kv=state.saved_kv))
        has_pictures = min(prompt[n_held:], default=0) < 0  # whose time is not known
        if len(prompt) - n_held < pace.WORTH_TIMING or has_pictures or not (speed := self._measured_pace()):
            return pace.Backlog(len(prompt) - n_held, 0)
        sparse = sparse_positions(sfi, n_held, len(prompt)) if sfi and not config.on_gpu else range(0)
        return pace.Backlog(len(prompt) - n_held, speed.reading * as_first_tokens(n_held, len(prompt), sparse))

    def save(
        self,
        state: ConversationState,
        path: Path,
        edited: list[Message] | None,
        options: Options,
        documents: Sequence[Document],
    ) -> bool:
        """Writes a conversation's KV, without what is no longer in the `edited` messages. False if there is none."""
        slot = self.pool.slots.of(state)
        if slot is None or (edited is not None and (not edited or slot.busy)):
            return False
        if edited:
            tokens = self.render_any(edited, options, state.today, documents).tokens
            slot.context.rewind(match(slot.context.tokens, tokens, self.weights).n_cached)
        if slot.context.tokens:
            self.pool.store.save(path, slot)
        return bool(slot.context.tokens)

    def _close(self) -> None:
        if self.draft_model:
            self.draft_model.close()
        self.embedder.close()
        self.sight.close()
        self.template.close()
        self.weights.close()

    def refuse_huge(self, text: str) -> None:
        overflow.refuse_huge(text, lambda sample: len(self.weights.tokenize(sample, special=False)), self.pool.capacity)

    def _refusal(self, error: ContextError, documents: Sequence[Document], *, offers: bool) -> ContextError:
        message = f"{error}. {self._largest(documents)}" if len(documents) > 1 else str(error)
        n_in_files = self._about("".join(each.text for each in documents))
        n_in_files += sum(self.sight.count_tokens(each) for each in documents if each.has_text)
        if not offers or error.n_tokens - n_in_files > max(self.longest_prompt // 2, error.n_tokens // 4):
            return ContextError(message, error.n_tokens, error.limit)
        speed = self._measured_pace()
        seconds = {"skim": speed.skim(), "parts": speed.parts(n_in_files)} if speed else {}
        skim, parts = (f" in about {pace.spoken(seconds[way])}" if seconds else "" for way in ("skim", "parts"))
        message += (
            f'. --skim (overflow="skim") answers from the passages that a search finds{skim}, '
            f'and --whole (overflow="parts") from notes on all of it{parts}'
        )
        return FilesTooLong(message, error.n_tokens, error.limit, seconds)

    def _measured_pace(self) -> pace.Pace | None:
        with suppress(ModelError):  # no memory for the trial
            self._pace = self._pace or pace.measure(self.weights, self.pool)
        return self._pace

    def _about(self, text: str) -> int:
        """Its tokens, by a sample."""
        sample = text[:_SAMPLE]
        return len(self.weights.tokenize(sample, special=False)) * len(text) // max(len(sample), 1)

    def _largest(self, documents: Sequence[Document]) -> str:
        longest = sorted(documents, key=lambda each: -overflow.size_of(each.text))[: 2 * N_LARGEST]
        sizes = ((self._about(each.text) + self.sight.count_tokens(each), each.name) for each in longest)
        largest = sorted(sizes, reverse=True)[:N_LARGEST]
        listed = ", ".join(f"{name} {n:,}" for n, name in largest)
        return f"The largest of the {len(documents):,} files, in tokens: {listed}"

    def _with_presets(self, options: Options) -> Options:
        return cast(Options, {**self.presets.defaults(reasons=may_reason(options)), **options})

    def _checked(self, prompt: Prompt) -> Prompt:
        if not self.weights.can_write:
            raise InputError("this is an embedding model, which writes no text; use a chat model")
        overflow.check_fits(len(prompt.tokens), self.pool.capacity)
        return prompt
