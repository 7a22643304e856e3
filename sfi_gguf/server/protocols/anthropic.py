"""Anthropic's Messages API."""

# ruff: noqa: RUF012  pydantic copies defaults

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, Field

from sfi_gguf.chat.document import Document
from sfi_gguf.chat.events import Message, Reasoning, Result, Text, ToolCallPart
from sfi_gguf.chat.values import json_object
from sfi_gguf.server.answers import BlockAnswer, Content, Json, extras, new_id
from sfi_gguf.server.errors import ApiError
from sfi_gguf.server.journal import log_ignored
from sfi_gguf.server.models import Models
from sfi_gguf.server.protocols import media, shared
from sfi_gguf.server.protocols.openai import JsonSchema
from sfi_gguf.server.routes import Items, Route
from sfi_gguf.server.service import Ask, Plan, Service

_MODES: dict[str, shared.Mode] = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
_REASONS = {"length": "max_tokens", "context": "model_context_window_exceeded", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"  # clients drop a thinking block without one
_SDK_HEADER = "x-stainless-lang"  # each of Anthropic's SDKs sends it
_BILLING = "x-anthropic-billing-header:"  # a system block that differs in each request, and so would defeat the cache


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


class DocumentSource(BaseModel):
    type: str
    data: str | None = None  # a URL or a file's id has none


class DocumentBlock(BaseModel):
    type: Literal["document"]
    source: DocumentSource
    title: str | None = None


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class ImageSource(BaseModel):
    data: str | None = None


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: ImageSource = ImageSource()


class ToolReferenceBlock(BaseModel):
    type: Literal["tool_reference"]
    tool_name: str


ResultPart: TypeAlias = TextBlock | DocumentBlock | ImageBlock | ToolReferenceBlock


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[ResultPart, Field(discriminator="type")]] | None = None
    is_error: bool | None = None


Block: TypeAlias = TextBlock | DocumentBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[Block, Field(discriminator="type")]]

    def messages(self, files: media.Files, *, is_last: bool) -> Iterator[Message]:
        blocks = [] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if isinstance(block, ToolResultBlock)]
        for result in results:
            content = "Error: " * bool(result.is_error) + _text(result.content or "", files)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if (content := _text(self.content, files, is_new=is_last)) or not results:
            thought = "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
            calls = [shared.call(use.id, use.name, use.input) for use in blocks if isinstance(use, ToolUseBlock)]
            yield {"role": self.role, "content": content, "reasoning_content": thought, "tool_calls": calls}


def _text(content: str | Sequence[Block | ResultPart], files: media.Files, *, is_new: bool = False) -> str:
    def parts() -> Iterator[str | Document]:
        for block in content:
            if isinstance(block, TextBlock) and not block.text.startswith(_BILLING):
                yield block.text
            elif isinstance(block, DocumentBlock) and block.source.type == "text" and block.source.data is not None:
                yield files.added(Document(block.title or "file", block.source.data))
            elif isinstance(block, DocumentBlock):
                yield files.decoded(block.title, block.source.data, is_new=is_new)
            elif isinstance(block, ImageBlock):
                yield files.image(block.source.data, is_new=is_new)
            elif isinstance(block, ToolReferenceBlock):
                yield block.tool_name

    return content if isinstance(content, str) else media.content_of(parts())


class Tool(BaseModel):
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None  # Anthropic's own tools have none, and are left out


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class OutputConfig(BaseModel):
    format: JsonSchema | None = None


class MessagesRequest(shared.Sampling, shared.Thinking, shared.Overflow):
    lacking = {"mcp_servers": ([],), "container": ()}

    messages: Items[Turn]
    system: str | Items[TextBlock] = ""
    max_tokens: int | None = Field(None, description="0, which warms the cache, gives one token.")
    stop_sequences: Items[str] = []
    stream: bool = False
    tools: Items[Tool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: JsonSchema | None = None

    def ask(self, service: Service) -> Ask:
        files, choice = media.Files(service.sight), self.tool_choice
        messages = [{"role": "system", "content": text}] if (text := _text(self.system, files)) else []
        for turn in self.messages:
            messages += turn.messages(files, is_last=turn is self.messages[-1])
        # Thinking is off unless asked for: clients take the first block for the text.
        defaults = {"reasoning": False, **service.settings.defaults}
        options = self.with_thinking(self.sampling(defaults, 1 if self.max_tokens == 0 else self.max_tokens))
        options["stop"] = [*filter(None, self.stop_sequences)] or options.get("stop")
        if wanted := self.output_config.format or self.output_format:
            options["json_schema"] = wanted.schema_
        if messages and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
            options["continue_final_message"] = True
        tools = [
            {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
            for tool in self.tools
            if tool.input_schema is not None
        ]
        log_ignored("tool", [tool.name for tool in self.tools if tool.input_schema is None])
        only = [choice.name] if choice.type == "tool" else None
        options |= shared.tool_options(tools, _MODES[choice.type], not choice.disable_parallel_tool_use, only)
        return Ask(options=self.with_overflow(options), messages=messages, documents=files.documents)


class MessagesAnswer(BlockAnswer):
    def __init__(self, model_name: str) -> None:
        super().__init__()
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model_name}
        self._drops_pings = False

    def body(self, result: Result) -> Json:
        return {**self._head, "content": self.blocks, **_ending(result), "usage": _usage(result), **extras(result)}

    def start(self, headers: Mapping[str, str]) -> list[Json]:
        self._drops_pings = _SDK_HEADER in headers
        usage = {"input_tokens": 0, "output_tokens": 0}  # they come in message_delta
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def heartbeat(self) -> Json:
        """A block that was opened only for this would stay in the message."""
        if self.first:
            return self.delta(self.first, "")
        if not self._drops_pings:
            return {"type": "ping"}  # some other clients, such as LiteLLM, take any message_delta for the end
        delta = {"stop_reason": None, "stop_sequence": None}
        return {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 0}}

    def end(self, results: list[Result]) -> list[Json]:
        (result,) = results
        last = {"type": "message_delta", "delta": _ending(result), "usage": _usage(result), **extras(result)}
        return [last, {"type": "message_stop"}]

    def failure(self, error: ApiError) -> Json:
        return error.anthropic()

    def opened(self, first: Content) -> list[Json]:
        return [self._told("start", content_block=_block(first, ""))]

    def delta(self, first: Content, more: str) -> Json:
        if isinstance(first, ToolCallPart):
            return self._told("delta", delta={"type": "input_json_delta", "partial_json": more})
        kind = "text" if isinstance(first, Text) else "thinking"
        return self._told("delta", delta={"type": f"{kind}_delta", kind: more})

    def closed(self, first: Content) -> tuple[Json, list[Json]]:
        signed = self._told("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        return _block(first, self.text), [signed] * isinstance(first, Reasoning) + [self._told("stop")]

    def _told(self, kind: str, **fields: object) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self.blocks), **fields}


def _block(first: Content, text: str) -> Json:
    if isinstance(first, ToolCallPart):
        return {"type": "tool_use", "id": first.id, "name": first.name, "input": json_object(text) or {}}
    if isinstance(first, Reasoning):
        return {"type": "thinking", "thinking": text, "signature": text and _SIGNATURE}
    return {"type": "text", "text": text}


def _ending(result: Result) -> Json:
    reason = _REASONS.get(result.finish_reason, "stop_sequence" if result.stop else "end_turn")
    return {"stop_reason": reason, "stop_sequence": result.stop}


def _usage(result: Result) -> Json:
    return {
        "input_tokens": result.prompt_tokens - result.cached_tokens,
        "cache_read_input_tokens": result.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": result.reply_tokens,
    }


def routes(models: Models) -> list[Route]:
    def create(service: Service, body: MessagesRequest) -> Plan:
        return service.reply(body.ask(service), MessagesAnswer(service.name), stream=body.stream)

    def count(service: Service, body: MessagesRequest) -> Json:
        return {"input_tokens": len(service.prompt(body.ask(service)).tokens)}

    return [
        Route("POST", "/v1/messages", create, MessagesRequest),
        Route("POST", "/v1/messages/count_tokens", count, MessagesRequest),
    ]
