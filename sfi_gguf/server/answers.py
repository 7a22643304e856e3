"""A reply in OpenAI's shapes: whole, or as the chunks of a stream."""

from __future__ import annotations

import dataclasses
import itertools
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

from sfi_gguf.chat.events import Logprob, Piece, Reasoning, Result, Text

Json: TypeAlias = dict[str, Any]


class Answer(ABC):
    """The shapes for one request."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model_name: str, include_usage: bool) -> None:
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": model_name}
        self._include_usage = include_usage

    def whole(self, result: Result) -> Json:
        choices = [_choice(self._content(result), result)]
        body = {"object": self.whole_object, "choices": choices, "usage": _usage(result), "sfi": _statistics(result)}
        return self._head | body

    def first_chunk(self) -> Json:
        return self.chunk(None)

    def chunk(self, piece: Piece | None) -> Json:
        """None gives an empty one."""
        return self._chunk([_choice(self._delta(piece))])

    def last_chunks(self, result: Result) -> list[Json]:
        chunks = [self._chunk([_choice(self._delta(None), result)]) | {"sfi": _statistics(result)}]
        if self._include_usage:
            chunks.append(self._chunk([]) | {"usage": _usage(result)})
        return chunks

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._include_usage else {}
        return {**self._head, "object": self.chunk_object, "choices": choices, **usage}

    @abstractmethod
    def _content(self, result: Result) -> Json: ...

    @abstractmethod
    def _delta(self, piece: Piece | None) -> Json: ...


class TextAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def _content(self, result: Result) -> Json:
        return {"text": result.text}

    def _delta(self, piece: Piece | None) -> Json:
        return {"text": piece.text if isinstance(piece, Text) else ""}


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model_name: str, include_usage: bool) -> None:
        super().__init__(model_name, include_usage)
        self._call_indices = itertools.count()

    def first_chunk(self) -> Json:
        return self._chunk([_choice({"delta": {"role": "assistant", "content": ""}})])

    def _content(self, result: Result) -> Json:
        content = None if result.tool_calls and not result.text else result.text
        return {"message": result.message | {"content": content, "refusal": None}}

    def _delta(self, piece: Piece | None) -> Json:
        if piece is None or isinstance(piece, Logprob):
            return {"delta": {}}
        if isinstance(piece, Text):
            return {"delta": {"content": piece.text}}
        if isinstance(piece, Reasoning):
            return {"delta": {"reasoning_content": piece.text}}
        function = {"name": piece.name, "arguments": piece.arguments}
        call = {"index": next(self._call_indices), "id": piece.id, "type": "function", "function": function}
        return {"delta": {"tool_calls": [call]}}


def _choice(content: Json, result: Result | None = None) -> Json:
    reason = result.finish_reason if result else None
    return {"index": 0, **content, "logprobs": None, "finish_reason": "length" if reason == "context" else reason}


def _usage(result: Result) -> Json:
    return {
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": result.reply_tokens,
        "total_tokens": result.prompt_tokens + result.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": result.cached_tokens},
    }


def _statistics(result: Result) -> Json:
    names = ("finish_reason", "prompt_seconds", "prompt_speed", "reply_seconds", "reply_speed")
    return {name: getattr(result, name) for name in names} | dataclasses.asdict(result.sfi)
