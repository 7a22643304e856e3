"""One reply, on the worker thread: read what is new in the prompt, then sample and step."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Generator
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from sfi_gguf.chat.events import FinishReason, Logprob, Piece, Reasoning, Result, Text, ToolCall
from sfi_gguf.chat.forecast import Forecast
from sfi_gguf.chat.output.writer import Writer
from sfi_gguf.chat.reply import UNSTARTED, Channel, Progress
from sfi_gguf.chat.sources import Trail
from sfi_gguf.engine.drafting import Drafting
from sfi_gguf.errors import ModelError
from sfi_gguf.kv.aside import Abandoned
from sfi_gguf.kv.capacity import SIZE_UNIT
from sfi_gguf.kv.slots import Slot, Slots

_log = logging.getLogger("sfi_gguf")


class Pause(NamedTuple):
    """Between two batches or steps. The model may do other work before the turn goes on."""

    n_tokens: int  # of the prompt and the reply so far
    n_unread: int


Steps: TypeAlias = Generator[Pause, None, Result]


class Turn:
    """`slot` holds a start of `prompt`."""

    def __init__(self, slots: Slots, slot: Slot, prompt: list[int], channel: Channel, trail: Trail) -> None:
        self._slots = slots
        self._slot = slot
        self._context = slot.context
        self._drafting = Drafting(slot.context)
        self._tokens = list(prompt)  # and then the reply
        self._channel = channel
        self._trail = trail
        self._paused = 0.0  # seconds
        self._pieces: list[Piece] = []

    def run(self, writer: Writer, max_tokens: int | None, began: float, *, starts_turn: bool) -> Steps:
        """With a `max_tokens` of 0 it only reads."""
        n_prompt, n_cached, before = len(self._tokens), len(self._context.tokens), self._context.stats
        self._channel.put(Progress(0, n_prompt - n_cached))
        self._context.watch(self._trail.rows)
        try:
            is_read = yield from self._read(starts_turn)
            if not is_read:
                result = UNSTARTED
            elif max_tokens == 0:
                result = replace(UNSTARTED, finish_reason="length", prompt_seconds=self._now() - began)
            else:
                result = yield from self._write(writer, max_tokens, began)
        finally:
            self._drafting.settle()
        return replace(result, prompt_tokens=n_prompt, cached_tokens=n_cached, sfi=self._context.stats - before)

    def _now(self) -> float:
        """By a clock that stands still in the pauses."""
        return time.perf_counter() - self._paused

    def _pause(self, n_unread: int = 0) -> Generator[Pause, None, None]:
        began = time.perf_counter()
        yield Pause(len(self._tokens), n_unread)
        self._paused += time.perf_counter() - began

    def _read(self, starts_turn: bool) -> Generator[Pause, None, bool]:
        """False if it was cancelled."""
        start, end = len(self._context.tokens), len(self._tokens)
        forecast, began = Forecast(start, end, self._context.sparse_positions(end)), time.perf_counter()
        for n_done in self._context.read(self._tokens, self._channel.cancelled, starts_turn=starts_turn):
            self._channel.seconds_left = forecast.after(n_done, time.perf_counter() - began)
            self._channel.put(Progress(n_done - start, end - start))
            yield from self._pause(end - n_done)
            began = time.perf_counter()
        return not self._channel.cancelled.value

    def _write(self, writer: Writer, max_tokens: int | None, began: float) -> Steps:
        token = writer.sample(self._context.ctx)
        first = last = self._now()
        n_written = 0
        finish: FinishReason = "stop"
        while not writer.is_end(token):
            n_written, last = n_written + 1, self._now()
            self._emit(writer.logprobs(token, self._context.logits) + writer.feed(token))
            if writer.stopped:
                break
            n_left = max_tokens - n_written if max_tokens else sys.maxsize
            if cut := (yield from self._advance(token, n_left)) if n_left else "length":
                finish = cut
                break
            token = writer.sample(self._context.ctx)
            self._trail.add(self._context.peaks(len(self._tokens) - 1), token)  # so no rejected draft counts
        self._emit(writer.finish(finish == "stop"))

        calls = tuple(piece for piece in self._pieces if isinstance(piece, ToolCall))
        return replace(
            UNSTARTED,
            text="".join(piece.text for piece in self._pieces if isinstance(piece, Text)),
            reasoning="".join(piece.text for piece in self._pieces if isinstance(piece, Reasoning)),
            tool_calls=calls,
            logprobs=tuple(piece for piece in self._pieces if isinstance(piece, Logprob)),
            stop=writer.stop,
            sources=self._trail.sources(),
            finish_reason="tool_calls" if calls and finish == "stop" else finish,
            reply_tokens=n_written,
            reasoning_tokens=writer.n_reasoning,
            prompt_seconds=first - began,
            reply_seconds=last - first if n_written > 1 else 0.0,
        )

    def _emit(self, pieces: list[Piece]) -> None:
        self._pieces += pieces
        for piece in pieces:
            self._channel.put(piece)

    def _advance(self, token: int, n_left: int) -> Generator[Pause, None, FinishReason | None]:
        """Evaluates the token just written, which `n_left` may follow, or says why the reply ends with it."""
        self._tokens.append(token)
        yield from self._pause()
        if self._channel.cancelled.value:
            return "cancelled"
        try:
            if not self._slots.grow(self._slot, len(self._tokens) + 1, self._channel.cancelled):
                return "context"
        except Abandoned:
            return "cancelled"
        except (ModelError, MemoryError) as error:
            _log.warning("the context could not grow: %s", error)
            return "context"
        if len(self._context.tokens) < len(self._tokens) - 1:  # it has moved to other KV types
            return None if (yield from self._read(starts_turn=True)) else "cancelled"
        # A context that grows loses its selection. One that has room does the same here, so the reply is the same.
        to_growth = -len(self._tokens) % SIZE_UNIT
        if to_growth == 0:
            self._drafting.settle()
            is_read = list(self._context.read(self._tokens, self._channel.cancelled, starts_turn=False))
            return None if is_read else "cancelled"
        room = min(n_left, to_growth, self._slots.room(self._slot) - len(self._tokens)) - 1  # the last is not evaluated
        return None if self._drafting.step(token, room, self._channel.cancelled) else "cancelled"
