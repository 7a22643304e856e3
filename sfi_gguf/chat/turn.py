"""One reply as the scheduler sees it: from a task to a job, and from logits to the reader's events."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

from sfi_gguf.chat.events import Divergence, Logprob, Piece, Reasoning, Result, Text, ToolCall
from sfi_gguf.chat.forecast import Forecast
from sfi_gguf.chat.output.writer import Writer
from sfi_gguf.chat.reply import UNSTARTED, Channel, Progress
from sfi_gguf.chat.sight import places
from sfi_gguf.chat.sources import SourceFinder, pasted
from sfi_gguf.chat.task import ConversationState, Task
from sfi_gguf.chat.typed import ClassSchema
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.request import Admission, Job, Reason
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.engine.tiles import tiles_from
from sfi_gguf.policy import SfiConfig
from sfi_gguf.runtime.weights import Weights


class Turn:
    """A `Request`. `make_task` and `on_result` run on the scheduler's thread, the second before any reader has it."""

    _task: Task

    def __init__(
        self,
        weights: Weights,
        sfi: SfiConfig | None,
        make_task: Callable[[], Task],
        owner: ConversationState | None = None,
        on_result: Callable[[Task, Result], None] | None = None,
    ) -> None:
        self.channel = Channel(waits=True)
        self.owner, self.cancelled = owner, self.channel.cancelled
        self.claim, self.cancel = self.channel.claim, self.channel.cancel
        self._weights = weights
        self._sfi = sfi
        self._make_task = make_task
        self._on_result = on_result
        self._writer: Writer | None = None
        self._admission: Admission | None = None
        self._pieces: list[Piece] = []
        self._n_written = 0
        self._prompt_seconds = 0.0
        self._first = self._last = 0.0  # when the first token and the last were sampled
        self._result = UNSTARTED

    def prepare(self) -> Job:
        task = self._task = self._make_task()
        self._writer = task.prompt.writer()
        return Job(
            prompt=task.prompt.tokens,
            tiles={rows: tile for each in task.prompt.pictures for rows, tile in each.tiles.items()},
            sfi=replace(self._sfi, sparse=False) if self._sfi and task.options.get("dense") else self._sfi,
            max_tokens=0 if task.only_reads else task.options.get("max_tokens"),
            pieces=self._weights if task.messages else None,  # a completion's tokens must stay exactly as they are
            saved_kv=self.owner.saved_kv if self.owner else None,
            starts_turn=not task.messages or task.messages[-1]["role"] != "tool",
            is_stored=not task.view or task.view.coverage is not None,  # a book's parts would push out all else
        )

    def start(self, admission: Admission) -> range:
        prompt, task = admission.prompt, self._task
        documents = task.view.documents if task.view else task.documents or pasted(task.messages)
        pictures = [(shown.picture, span) for shown, span in places(prompt, task.prompt.pictures)]
        self._sources = SourceFinder(prompt, self._weights, documents, pictures)
        unread = list(tiles_from(prompt, admission.n_cached)) if pictures else []
        self._forecast = Forecast(admission.n_cached, len(prompt), admission.sparse, unread)
        self.channel.n_pictures = sum(span.stop > unread[0].start for _, span in pictures) if unread else 0
        self._admission, self._prompt_seconds = admission, admission.seconds
        self.channel.put(Progress(0, len(prompt) - admission.n_cached))
        return self._sources.rows

    def on_read(self, n_tokens: int, seconds: float) -> None:
        assert self._admission
        start, end = self._admission.n_cached, len(self._admission.prompt)
        self._prompt_seconds += seconds
        encoding = sum(each.seconds for each in self._task.prompt.pictures)
        self.channel.seconds_left = self._forecast.after(n_tokens, seconds, encoding)
        self.channel.put(Progress(n_tokens - start, end - start))

    def write(self, context: Context, n_tokens: int) -> int | None:
        assert self._writer
        writer, began = self._writer, time.perf_counter()
        token = writer.sample(context.ctx)
        if not self._first:
            self._first = time.perf_counter()
            self._prompt_seconds += self._first - began
        elif self._sources.rows:
            self._sources.add(context.peaks(n_tokens - 1), token)  # here, so that no rejected draft counts
        if writer.is_end(token):
            return None
        self._n_written, self._last = self._n_written + 1, time.perf_counter()
        self._emit(writer.logprobs(token, context.logits) + writer.feed(token))
        return None if writer.stopped else token

    def finish(self, reason: Reason, stats: SfiStats) -> None:
        if self._admission:
            self._result = self._outcome(self._admission, reason, stats)
            if self._on_result:
                self._on_result(self._task, self._result)
        self._end(self._result)

    def fail(self, error: BaseException) -> None:
        self._end(error)

    def marks(self) -> frozenset[str]:
        return self._task.marks(self._result.message if self._result.text or self._result.reasoning else None)

    def _emit(self, pieces: list[Piece]) -> None:
        self._pieces += pieces
        for piece in pieces:
            self.channel.put(piece)

    def _end(self, outcome: Result | BaseException) -> None:
        if self._writer:
            self._writer.close()
        self.channel.end(outcome)

    def _outcome(self, admission: Admission, reason: Reason, stats: SfiStats) -> Result:
        assert self._writer
        task, writer = self._task, self._writer
        if self._first:
            self._emit(writer.finish(reason == "stop"))
        text = "".join(piece.text for piece in self._pieces if isinstance(piece, Text))
        calls = tuple(piece for piece in self._pieces if isinstance(piece, ToolCall))
        schema = task.options.get("json_schema")
        return Result(
            text=text,
            reasoning="".join(piece.text for piece in self._pieces if isinstance(piece, Reasoning)),
            tool_calls=calls,
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            prompt_tokens=len(admission.prompt),
            cached_tokens=admission.n_cached,
            reply_tokens=self._n_written,
            reasoning_tokens=writer.n_reasoning,
            prompt_seconds=self._prompt_seconds if self._first or reason == "length" else 0.0,
            reply_seconds=self._last - self._first if self._n_written > 1 else 0.0,
            dropped_messages=task.n_dropped,
            sfi=stats,
            coverage=task.view.coverage if task.view else None,
            stop=writer.stop,
            logprobs=tuple(piece for piece in self._pieces if isinstance(piece, Logprob)),
            divergence=self._divergence(admission),
            sources=self._sources.sources(),
            parsed=schema.parse(text) if isinstance(schema, ClassSchema) and text and not calls else None,
        )

    def _divergence(self, admission: Admission) -> Divergence | None:
        same, prompt = admission.nearest, self._task.prompt
        if admission.n_cached <= same.n_cached < admission.n_nearest and same.n_prompt < len(prompt.tokens):
            return Divergence(same.n_cached, admission.n_nearest, prompt.message_at(same.n_prompt, self._task.messages))
        return None
