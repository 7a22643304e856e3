"""What a protocol has to say of replies, whole or as a stream, and the parts that protocols share."""

from __future__ import annotations

import dataclasses
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from sfi_gguf.chat.events import Event, Logprob, Reasoning, Result, Text, ToolCall, ToolCallPart
from sfi_gguf.server.errors import ApiError

Json: TypeAlias = dict[str, Any]
Content: TypeAlias = Text | Reasoning | ToolCallPart


class Answer(ABC):
    """The shapes for one request. A stream is `start`, then `event`s and `heartbeat`s, then `end` or `failure`."""

    media_type = "text/event-stream"
    last_line = ""
    streams_calls = False  # whether it tells a call by its ToolCallParts

    @abstractmethod
    def whole(self, results: list[Result]) -> Json: ...

    def start(self, headers: Mapping[str, str]) -> Iterable[Json]:
        """`headers` are the request's."""
        return ()

    @abstractmethod
    def event(self, index: int, event: Event) -> Iterable[Json]:
        """Of the reply with this index. Its last is its Result."""

    @abstractmethod
    def heartbeat(self) -> Json:
        """A real event, since SDKs hide a comment from their callers' idle timers."""

    def end(self, results: list[Result]) -> Iterable[Json]:
        return ()

    @abstractmethod
    def failure(self, error: ApiError) -> Json: ...

    def frame(self, value: Json) -> str:
        return f"data: {compact(value)}\n\n"


class BlockAnswer(Answer):
    """One reply as blocks, with named events. A run of text or of reasoning is one block, and so is a call."""

    streams_calls = True

    def __init__(self) -> None:
        self.blocks: list[Json] = []  # those that are closed
        self.first: Content | None = None  # of the block that is open
        self._parts: list[str] = []

    @property
    def text(self) -> str:
        """All that the open block has so far."""
        return "".join(self._parts)

    def whole(self, results: list[Result]) -> Json:
        (result,) = results
        texts = [piece for piece in (Reasoning(result.reasoning), Text(result.text)) if piece.text]
        calls = [ToolCallPart(call.id, call.name, call.arguments) for call in result.tool_calls]
        for event in (*texts, *calls, result):
            list(self.event(0, event))
        return self.body(result)

    def event(self, index: int, event: Event) -> Iterator[Json]:
        if isinstance(event, Logprob | ToolCall):
            return
        if self.first and _block_of(event) != _block_of(self.first):
            block, events = self.closed(self.first)
            yield from events
            self.blocks.append(block)
            self.first, self._parts = None, []
        if not isinstance(event, Result):
            if not self.first:
                self.first = event
                yield from self.opened(event)
            self._parts.append(more := event.arguments if isinstance(event, ToolCallPart) else event.text)
            yield self.delta(self.first, more)

    def frame(self, value: Json) -> str:
        return f"event: {value['type']}\n{super().frame(value)}"

    @abstractmethod
    def body(self, result: Result) -> Json: ...

    @abstractmethod
    def opened(self, first: Content) -> list[Json]: ...

    @abstractmethod
    def delta(self, first: Content, more: str) -> Json: ...

    @abstractmethod
    def closed(self, first: Content) -> tuple[Json, list[Json]]:
        """The block, and the events that end it."""


def _block_of(event: Event) -> object:
    return event.id if isinstance(event, ToolCallPart) else type(event)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def compact(value: Json) -> str:
    # In ASCII, because some clients also split lines at U+2028 and U+0085.
    return json.dumps(value, separators=(",", ":"))


def logprob_entry(entry: Logprob) -> Json:
    def alone(entry: Logprob) -> Json:
        return {"token": entry.piece.decode(errors="replace"), "logprob": entry.logprob, "bytes": list(entry.piece)}

    return alone(entry) | {"top_logprobs": [alone(other) for other in entry.best]}


def extras(result: Result) -> Json:
    """Our own fields, in every protocol."""
    names = ("finish_reason", "prompt_seconds", "prompt_speed", "reply_seconds", "reply_speed")
    statistics = {name: getattr(result, name) for name in names} | dataclasses.asdict(result.sfi)
    coverage = {"coverage": dataclasses.asdict(result.coverage)} if result.coverage else {}
    return {"sfi": statistics, "sources": [dataclasses.asdict(source) for source in result.sources], **coverage}


def timings(result: Result) -> Json:
    """As llama-server's."""
    found: Json = {"cache_n": result.cached_tokens}
    for name, n_tokens, seconds, speed in (
        ("prompt", result.prompt_tokens - result.cached_tokens, result.prompt_seconds, result.prompt_speed),
        ("predicted", result.reply_tokens, result.reply_seconds, result.reply_speed),
    ):
        found |= {f"{name}_n": n_tokens, f"{name}_ms": 1000 * seconds, f"{name}_per_second": speed}
        found[f"{name}_per_token_ms"] = 1000 / speed if speed else 0.0
    return {"timings": found}
