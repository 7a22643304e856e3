"""OpenAI's Responses API."""

# ruff: noqa: RUF012  pydantic copies defaults

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from sfi_gguf.chat.events import Reasoning, Result, Text, ToolCallPart
from sfi_gguf.chat.marks import marks_of, texts_of
from sfi_gguf.chat.values import json_object
from sfi_gguf.server.answers import BlockAnswer, Content, Json, extras, new_id
from sfi_gguf.server.errors import ApiError, invalid
from sfi_gguf.server.models import Models
from sfi_gguf.server.protocols import media, shared
from sfi_gguf.server.protocols.items import Item, MessageItem, Reference, ToolsItem, messages_of
from sfi_gguf.server.protocols.openai import ResponseFormat
from sfi_gguf.server.protocols.store import Store
from sfi_gguf.server.protocols.toolbox import Toolbox
from sfi_gguf.server.routes import Items, Route
from sfi_gguf.server.service import Ask, Plan, Service

# For each type of call, what its events are named after, and the key of its text.
_CALLS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store"}
_ECHOED |= {"temperature", "tool_choice", "tools", "top_p", "truncation"}
_ITEMS: TypeAdapter[list[Item]] = TypeAdapter(list[Item])


class TextConfig(BaseModel):
    format: ResponseFormat | None = None


class NamedFunction(BaseModel):
    type: Literal["function", "custom"]
    name: str


class AllowedFunctions(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[NamedFunction]


class ResponsesRequest(shared.Sampling, shared.Thinking, shared.Overflow):
    lacking = {"background": (False,), "conversation": (), "prompt": (), "top_logprobs": (0,)}

    input: str | Items[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = None
    tools: Items[Json] = []
    tool_choice: shared.Mode | NamedFunction | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = {}

    def options(self, service: Service, toolbox: Toolbox) -> Json:
        options = self.with_thinking(self.sampling(service.settings.defaults, self.max_output_tokens))
        if self.text.format:
            options["json_schema"] = self.text.format.constraint()
        if self.truncation == "auto":
            options["overflow"] = "drop"
        options = self.with_overflow(options)
        tools, choice, parallel = toolbox.functions, self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return options | shared.tool_options(tools, choice, parallel)
        if isinstance(choice, NamedFunction):
            return options | shared.tool_options(tools, "required", parallel, toolbox.names([choice.name]))
        names = toolbox.names(tool.name for tool in choice.tools)
        return options | shared.tool_options(tools, choice.mode, parallel, names)

    def history(self, store: Store) -> list[Item]:
        earlier: list[Item] = []
        if self.previous_response_id:
            if not (stored := store.get(self.previous_response_id)):
                message = "The previous response is not stored, or no longer. Send the whole history as input."
                raise ApiError(400, "previous_response_not_found", message, param="previous_response_id")
            earlier = _ITEMS.validate_python(stored.items)
        if isinstance(self.input, str):
            return [*earlier, MessageItem(role="user", content=self.input)]
        outputs = store.outputs() if any(isinstance(item, Reference) for item in self.input) else {}

        def resolved(item: Item) -> Item:
            if isinstance(item, Reference) and item.id not in outputs:
                raise invalid("input", "it refers to an item that is not stored, or no longer; send the item itself")
            return _ITEMS.validate_python([outputs[item.id]])[0] if isinstance(item, Reference) else item

        return [*earlier, *map(resolved, self.input)]


class ResponsesAnswer(BlockAnswer):
    def __init__(
        self, model_name: str, request: ResponsesRequest, toolbox: Toolbox, keep: Callable[[Json, Result], None]
    ) -> None:
        super().__init__()
        self._toolbox, self._keep = toolbox, keep
        self._numbers = itertools.count()
        self._item_id = ""
        self._n_sent = 0  # characters of the open call's arguments or input
        head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model_name}
        empty: Json = {"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None}
        self._response = request.model_dump(include=_ECHOED) | head | empty

    def body(self, result: Result) -> Json:
        usage = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": result.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": result.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
            "total_tokens": result.prompt_tokens + result.reply_tokens,
        }
        output = [item for item in self.blocks if item["status"] == "completed"]
        response = self._response | {"status": "completed", "output": output, "usage": usage} | extras(result)
        if result.finish_reason in ("length", "context"):
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        self._keep(response, result)
        return response

    def start(self, headers: Mapping[str, str]) -> list[Json]:
        return [self._told("created", response=self._response), self.heartbeat()]

    def heartbeat(self) -> Json:
        """An SDK may put its response in the place of all that it has gathered."""
        output = [*self.blocks, self._item(self.first, "in_progress")] if self.first else self.blocks
        return self._told("in_progress", response=self._response | {"output": output})

    def end(self, results: list[Result]) -> list[Json]:
        response = self.body(results[0])
        return [self._told(response["status"], response=response)]

    def failure(self, error: ApiError) -> Json:
        code = error.code if error.code == "context_length_exceeded" else "server_error"
        failed = {"status": "failed", "output": self.blocks, "error": {"code": code, "message": str(error)}}
        return self._told("failed", response=self._response | failed)

    def opened(self, first: Content) -> list[Json]:
        self._item_id, self._n_sent = new_id({Text: "msg_", Reasoning: "rs_", ToolCallPart: "fc_"}[type(first)]), 0
        empty: Json = {} if isinstance(first, ToolCallPart) else {"content": []}
        item = self._item(first, "in_progress") | empty
        events = [self._told("output_item.added", output_index=len(self.blocks), item=item)]
        if not isinstance(first, ToolCallPart):
            events.append(self._of_item("content_part.added", content_index=0, part=_part(first, "")))
        return events

    def delta(self, first: Content, more: str) -> Json:
        if isinstance(first, ToolCallPart):
            subject, key = _CALLS[(item := self._toolbox.item(first, self.text))["type"]]
            self._n_sent += len(more := item[key][self._n_sent :])
            return self._of_item(f"{subject}.delta", delta=more)
        return self._of_item(f"{_subject(first)}.delta", content_index=0, delta=more, logprobs=[])

    def closed(self, first: Content) -> tuple[Json, list[Json]]:
        if isinstance(first, ToolCallPart) and json_object(self.text) is None:
            return self._item(first, "incomplete"), []  # it was cut, and agents run any call that is told as done
        item = self._item(first, "completed")
        if isinstance(first, ToolCallPart):
            subject, key = _CALLS[item["type"]]
            events = [self._of_item(f"{subject}.done", name=item["name"], **{key: item[key]})]
        else:
            events = [self._of_item(f"{_subject(first)}.done", content_index=0, text=self.text, logprobs=[])]
            events.append(self._of_item("content_part.done", content_index=0, part=_part(first, self.text)))
        return item, [*events, self._told("output_item.done", output_index=len(self.blocks), item=item)]

    def _item(self, first: Content, status: str) -> Json:
        item: Json = {"id": self._item_id, "status": status}
        if isinstance(first, ToolCallPart):
            return item | self._toolbox.item(first, self.text)
        if isinstance(first, Text):
            return item | {"type": "message", "role": "assistant", "content": [_part(first, self.text)]}
        return item | {"type": "reasoning", "summary": [], "content": [_part(first, self.text)]}

    def _of_item(self, kind: str, **fields: object) -> Json:
        return self._told(kind, item_id=self._item_id, output_index=len(self.blocks), **fields)

    def _told(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _subject(piece: Text | Reasoning) -> str:
    return "output_text" if isinstance(piece, Text) else "reasoning_text"


def _part(piece: Text | Reasoning, text: str) -> Json:
    part: Json = {"type": _subject(piece), "text": text}
    return part | {"annotations": []} if isinstance(piece, Text) else part


def routes(models: Models) -> list[Route]:
    store = Store()

    def create(service: Service, body: ResponsesRequest) -> Plan:
        history, files = body.history(store), media.Files(service.sight)
        first = [{"role": "system", "content": body.instructions}] if body.instructions else []
        added = (tool for item in history if isinstance(item, ToolsItem) for tool in item.tools)
        toolbox, messages = Toolbox([*body.tools, *added]), first + messages_of(history, files)
        ask = Ask(options=body.options(service, toolbox), messages=messages, documents=files.documents)

        def keep(response: Json, result: Result) -> None:
            if body.store:
                marks = marks_of(filter(None, [*texts_of(messages, files.documents), result.text, result.reasoning]))
                store.put(response, [item.model_dump(by_alias=True) for item in history], marks)

        return service.reply(ask, ResponsesAnswer(service.name, body, toolbox, keep), stream=body.stream)

    def retrieve(name: str, *, remove: bool = False) -> Json:
        if not (stored := store.get(name, remove=remove)):
            raise ApiError(404, "response_not_found", "The response is not stored, or no longer.")
        if not remove:
            return stored.response
        models.forget(stored.marks, staying=store.marks())
        return {"id": name, "object": "response", "deleted": True}

    return [
        Route("POST", "/v1/responses", create, ResponsesRequest),
        Route("GET", "/v1/responses/{name}", retrieve, needs=None),
        Route("DELETE", "/v1/responses/{name}", lambda name: retrieve(name, remove=True), needs=None),
    ]
