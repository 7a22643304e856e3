"""OpenAI's chat completions, completions, embeddings and models, with llama-server's additions."""

# ruff: noqa: RUF012  pydantic copies defaults

from __future__ import annotations

import base64
import itertools
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, StrictBool, StrictInt

from sfi_gguf.chat.events import Event, Logprob, Message, Piece, Reasoning, Result, Text, ToolCall, ToolCallPart
from sfi_gguf.server import fields
from sfi_gguf.server.answers import Answer, Json, extras, logprob_entry, new_id, timings
from sfi_gguf.server.errors import ApiError, invalid
from sfi_gguf.server.models import Models
from sfi_gguf.server.offers import Offer
from sfi_gguf.server.protocols import media, shared
from sfi_gguf.server.routes import Body, Items, Route
from sfi_gguf.server.service import MAX_REPLIES, Ask, Plan, Service, Vectors


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    schema_: Json | None = Field(None, alias="schema")


class ResponseFormat(JsonSchema):
    """The Responses API and llama.cpp's clients put the schema here, and chat completions one level down."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> Json | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema is None and self.schema_ is None:
            raise invalid("response_format.json_schema", "it is missing")
        return (self.json_schema or self).schema_ or {"type": "object"}


class Function(BaseModel):
    name: str


class NamedTool(BaseModel):
    type: Literal["function"]
    function: Function


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: Items[NamedTool]


class AllowedChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ReplyRequest(shared.Constrained):
    """What chat and plain completions share."""

    lacking = fields.NEUTRAL | {"tools": ([],)}  # a plain completion has no template to show them

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_REPLIES)
    n_predict: int | None = None
    max_tokens: int | None = Field(None, description="-1 for no limit.")
    max_completion_tokens: int | None = None
    response_format: ResponseFormat | None = None

    def options(self, defaults: Any) -> Json:
        options = self.sampling(defaults, self.n_predict, self.max_tokens, self.max_completion_tokens)
        if self.response_format:
            options["json_schema"] = self.response_format.constraint()
        return options | self.constraints()


class CompletionRequest(ReplyRequest):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]] = Field(
        description="Text or token ids, or a list of either."
    )
    suffix: str = ""
    logprobs: StrictBool | StrictInt | None = None

    def ask(self, service: Service) -> Ask:
        given = self.prompt
        prompts: list[Any] = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        if self.suffix:
            if len(prompts) > 1 or not isinstance(prompts[0], str):
                raise invalid("suffix", "it needs one prompt, as text")
            prompts = [service.infill(prompts[0], self.suffix)]
        options = self.options({"max_tokens": 16} | shared.plain_defaults(service.settings.defaults))  # OpenAI's
        return Ask(
            options=options | {"logprobs": None if self.logprobs is False else self.logprobs}, prompts=prompts, n=self.n
        )


class ChatRequest(ReplyRequest, shared.Thinking, shared.Overflow):
    messages: Items[Json]
    tools: Items[Json] = []
    tool_choice: shared.Mode | NamedTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    continue_final_message: bool | None = None
    add_generation_prompt: bool = Field(True, description="False only with continue_final_message.")

    def ask(self, service: Service) -> Ask:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise invalid("add_generation_prompt", "it can be false only with continue_final_message")
        options = self.with_thinking(self.options(service.settings.defaults)) | self._tool_options()
        options["logprobs"] = self.top_logprobs if self.logprobs or self.top_logprobs else None
        options["continue_final_message"] = self.continue_final_message
        files = media.Files(service.sight)
        messages = [_with_files_read(each, files, is_last=each is self.messages[-1]) for each in self.messages]
        return Ask(options=self.with_overflow(options), messages=messages, documents=files.documents, n=self.n)

    def _tool_options(self) -> Json:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return shared.tool_options(self.tools, choice, parallel)
        if isinstance(choice, NamedTool):
            return shared.tool_options(self.tools, "required", parallel, [choice.function.name])
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return shared.tool_options(self.tools, choice.allowed_tools.mode, parallel, names)


def _with_files_read(message: Message, files: media.Files, *, is_last: bool) -> Message:
    """Other faults in it are the library's to name."""
    parts = message.get("content")
    if not isinstance(parts, list):
        return message
    documents, rest, is_new = [], [], is_last and message.get("role") != "tool"
    for part in parts:
        kind = str(part.get("type")) if isinstance(part, dict) else None
        if kind == "file":
            file = part["file"] if isinstance(part.get("file"), dict) else {}
            documents.append(files.decoded(file.get("filename"), file.get("file_data"), is_new=is_new))
        elif kind == "image_url":
            url = part[kind].get("url") if isinstance(part.get(kind), dict) else part.get(kind)
            rest.append({"type": "text", "text": files.image(url, is_new=is_new)})
        elif kind == "input_audio":
            rest.append({"type": "text", "text": media.audio(is_new=is_new)})
        else:
            rest.append(part)
    if not documents:
        return message | {"content": rest}
    return message | {"content": [{"type": "text", "text": media.content_of(documents) + "\n" * bool(rest)}, *rest]}


class EmbeddingRequest(Body):
    input: str | Items[str] | Items[StrictInt] | Items[Items[StrictInt]]
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"


class _Choices(Answer):
    id_prefix: str
    whole_object: str
    chunk_object: str
    last_line = "data: [DONE]\n\n"

    def __init__(self, model_name: str, request: ReplyRequest) -> None:
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model_name}
        self._include_usage, self._n = bool(request.stream_options.include_usage), request.n

    def whole(self, results: list[Result]) -> Json:
        choices = [
            self._choice(at, self._content(result), result.logprobs, result) for at, result in enumerate(results)
        ]
        body = {"object": self.whole_object, "choices": choices, "usage": self._usage(results)}
        return self._head | body | extras(results[0]) | timings(results[0])

    def start(self, headers: Mapping[str, str]) -> list[Json]:
        return [self.heartbeat()]

    def event(self, index: int, event: Event) -> Iterator[Json]:
        if isinstance(event, Result):
            yield (
                self._chunk([self._choice(index, self._delta(index, None), (), event)]) | extras(event) | timings(event)
            )
        elif not isinstance(event, ToolCall):
            yield self._chunk(
                [self._choice(index, self._delta(index, event), [event] if isinstance(event, Logprob) else ())]
            )

    def heartbeat(self) -> Json:
        return self._chunk([self._choice(0, self._delta(0, None), ())])

    def end(self, results: list[Result]) -> list[Json]:
        return [self._chunk([]) | {"usage": self._usage(results)}] if self._include_usage else []

    def failure(self, error: ApiError) -> Json:
        return error.openai()

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._include_usage else {}
        return {**self._head, "object": self.chunk_object, "choices": choices, **usage}

    def _choice(self, index: int, content: Json, logprobs: Sequence[Logprob], result: Result | None = None) -> Json:
        reason = result and ("length" if result.finish_reason == "context" else result.finish_reason)
        told = self._logprobs(index, logprobs) if logprobs else None
        return {"index": index, **content, "logprobs": told, "finish_reason": reason}

    def _usage(self, results: list[Result]) -> Json:
        firsts = results[:: self._n]  # a prompt counts once
        n_prompt, n_reply = sum(first.prompt_tokens for first in firsts), sum(each.reply_tokens for each in results)
        return {
            "prompt_tokens": n_prompt,
            "completion_tokens": n_reply,
            "total_tokens": n_prompt + n_reply,
            "prompt_tokens_details": {"cached_tokens": sum(first.cached_tokens for first in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in results)},
        }

    @abstractmethod
    def _content(self, result: Result) -> Json: ...

    @abstractmethod
    def _delta(self, index: int, piece: Piece | None) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json: ...


class TextAnswer(_Choices):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model_name: str, request: ReplyRequest) -> None:
        super().__init__(model_name, request)
        self._offsets: defaultdict[int, int] = defaultdict(int)

    def _content(self, result: Result) -> Json:
        return {"text": result.text}

    def _delta(self, index: int, piece: Piece | None) -> Json:
        return {"text": piece.text if isinstance(piece, Text) else ""}

    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json:
        told = [logprob_entry(entry) for entry in entries]
        tokens = [entry["token"] for entry in told]
        *offsets, self._offsets[index] = itertools.accumulate(map(len, tokens), initial=self._offsets[index])
        best = [{other["token"]: other["logprob"] for other in (*entry["top_logprobs"], entry)} for entry in told]
        values = [entry.logprob for entry in entries]
        return {"tokens": tokens, "token_logprobs": values, "top_logprobs": best, "text_offset": offsets}


class ChatAnswer(_Choices):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    streams_calls = True

    def __init__(self, model_name: str, request: ReplyRequest) -> None:
        super().__init__(model_name, request)
        self._call_ids: defaultdict[int, list[str]] = defaultdict(list)

    def start(self, headers: Mapping[str, str]) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([self._choice(index, opening, ())]) for index in range(self._n)]

    def _content(self, result: Result) -> Json:
        content = None if result.tool_calls and not result.text else result.text
        return {"message": result.message | {"content": content, "refusal": None}}

    def _delta(self, index: int, piece: Piece | None) -> Json:
        if isinstance(piece, Text):
            return {"delta": {"content": piece.text}}
        if isinstance(piece, Reasoning):
            return {"delta": {"reasoning_content": piece.text}}
        if isinstance(piece, ToolCallPart):
            call: Json = {"function": {"arguments": piece.arguments}}
            if piece.id not in (ids := self._call_ids[index]):
                ids.append(piece.id)
                call = shared.call(piece.id, piece.name, piece.arguments)
            return {"delta": {"tool_calls": [{"index": len(ids) - 1, **call}]}}
        return {"delta": {}}

    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json:
        return {"content": [logprob_entry(entry) for entry in entries], "refusal": None}


def routes(models: Models) -> list[Route]:
    started = int(time.time())

    def card(offer: Offer) -> Json:
        n_ctx = models.context_of(offer)
        found = {"id": offer.name, "object": "model", "created": started, "owned_by": "sfi-gguf"}
        found |= {"context_length": n_ctx, "max_model_len": n_ctx}  # OpenRouter's name and vLLM's
        since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started))
        return found | {
            "type": "model",
            "display_name": offer.name,
            "created_at": since,
        }  # Anthropic has this route too

    def chat(service: Service, body: ChatRequest) -> Plan:
        return service.reply(body.ask(service), ChatAnswer(service.name, body), stream=body.stream)

    def complete(service: Service, body: CompletionRequest) -> Plan:
        return service.reply(body.ask(service), TextAnswer(service.name, body), stream=body.stream)

    def embed(service: Service, body: EmbeddingRequest) -> Plan:
        given: list[Any] = [body.input] if isinstance(body.input, str) else body.input
        if not all(isinstance(text, str) for text in given):  # they would be those of OpenAI's tokenizer
            raise invalid("input", "it must be text, not tokens; in LangChain, set check_embedding_ctx_length=False")

        def encoded(vector: Any) -> Any:
            as_bytes = body.encoding_format == "base64"
            return base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_bytes else vector.tolist()

        def whole(vectors: Vectors, n_tokens: int) -> Json:
            data = [{"object": "embedding", "index": at, "embedding": encoded(each)} for at, each in enumerate(vectors)]
            usage = {"prompt_tokens": n_tokens, "total_tokens": n_tokens}
            return {
                "object": "list",
                "data": data,
                "model": service.name,
                "usage": usage,
            }

        return service.embed(given, body.dimensions, whole)

    def listed(name: str = "") -> Json:
        if name:
            return card(models.find(name, embeds=None))
        return {"object": "list", "data": [card(offer) for offer in models.usable()], "has_more": False}

    return [
        Route("POST", "/v1/chat/completions", chat, ChatRequest),
        Route("POST", "/v1/completions", complete, CompletionRequest),
        Route("POST", "/v1/embeddings", embed, EmbeddingRequest, "embedding"),
        Route("GET", "/v1/models", listed, needs=None),
        Route("GET", "/v1/models/{name:path}", listed, needs=None),
    ]
