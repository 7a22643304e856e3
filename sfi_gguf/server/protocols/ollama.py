"""Ollama's API, but for managing models."""

# ruff: noqa: RUF012  pydantic copies defaults

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from gguf import LlamaFileType
from pydantic import BaseModel, Field, model_validator

from sfi_gguf.chat.events import Event, Logprob, Message, Reasoning, Result, Text, ToolCall
from sfi_gguf.models import check_model
from sfi_gguf.server.answers import Answer, Json, compact, extras, logprob_entry
from sfi_gguf.server.errors import ApiError
from sfi_gguf.server.journal import log_ignored
from sfi_gguf.server.protocols import media, shared
from sfi_gguf.server.routes import Body, Items, Route
from sfi_gguf.server.service import Ask, Plan, Service, Vectors

VERSION = "0.14.0"  # the first Ollama with both Responses and Messages; clients look at it to know what the API has
_FILE_TYPES = {int(kind): kind.name.partition("_")[2] for kind in LlamaFileType}


class ModelOptions(shared.Sampling):
    num_predict: int | None = Field(None, description="0, -1 or -2 for no limit.")

    @model_validator(mode="before")
    @classmethod
    def _log_others(cls, given: object) -> object:
        if isinstance(given, dict):
            others = [name for name, value in given.items() if value is not None and name not in cls.model_fields]
            log_ignored("option", others, cls.model_fields)
        return given


class _Request(shared.Thinking):
    model: str | None = None
    stream: bool = True
    format: Literal["", "json"] | Json | None = None
    options: ModelOptions = ModelOptions.model_construct()
    logprobs: bool = False
    top_logprobs: int = 0

    def chosen(self, defaults: Json) -> Json:
        limit = self.options.num_predict
        options = self.options.sampling(defaults, -1 if limit in (0, -2) else limit)
        if self.format:
            options["json_schema"] = {"type": "object"} if self.format == "json" else self.format
        return options | {"logprobs": self.top_logprobs if self.logprobs else None}


class OllamaMessage(BaseModel):
    role: str
    content: str | None = None
    thinking: str | None = None
    tool_calls: Items[Json] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    images: Items[object] | None = None

    def message(self, *, is_last: bool) -> Message:
        role, content = self.role.lower(), self.content
        if self.images:
            content = f"{content or ''}\n{media.noted(media.UNSEEN, is_new=is_last and role != 'tool')}"
        same = {"content": content, "tool_calls": self.tool_calls, "tool_call_id": self.tool_call_id}
        return {"role": role, "reasoning_content": self.thinking, "name": self.tool_name, **same}


class OllamaChatRequest(_Request):
    messages: Items[OllamaMessage] = []
    tools: Items[Json] = []


class GenerateRequest(_Request):
    lacking = {"images": ([],), "context": ([],), "template": ("",)}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False


class EmbedRequest(Body):
    input: str | Items[str] = []
    truncate: bool = True
    dimensions: int | None = None


class PromptRequest(Body):
    prompt: str = ""


class ShowRequest(Body):
    model: str | None = None


class OllamaAnswer(Answer):
    media_type = "application/x-ndjson"

    def __init__(self, model_name: str, *, is_chat: bool) -> None:
        self._model_name, self._is_chat, self._began = model_name, is_chat, time.monotonic()
        self._call_indices = itertools.count()

    def whole(self, results: list[Result]) -> Json:
        (result,) = results
        return self.line(result.text, result.reasoning, result.tool_calls, result.logprobs) | self._ending(result)

    def event(self, index: int, event: Event) -> list[Json]:
        line = self.line(
            event.text if isinstance(event, Text) else "",
            event.text if isinstance(event, Reasoning) else "",
            (event,) if isinstance(event, ToolCall) else (),
            (event,) if isinstance(event, Logprob) else (),
        )
        return [line | self._ending(event) if isinstance(event, Result) else line]

    def heartbeat(self) -> Json:
        return self.line()

    def failure(self, error: ApiError) -> Json:
        return error.ollama()

    def frame(self, value: Json) -> str:
        return compact(value) + "\n"

    def line(
        self, text: str = "", thought: str = "", calls: tuple[ToolCall, ...] = (), logprobs: tuple[Logprob, ...] = ()
    ) -> Json:
        said: Json = {"thinking": thought} if thought else {}
        if calls:
            said["tool_calls"] = [self._call(call) for call in calls]
        said = (
            {"message": {"role": "assistant", "content": text, **said}} if self._is_chat else {"response": text, **said}
        )
        said |= {"logprobs": [logprob_entry(entry) for entry in logprobs]} if logprobs else {}
        return {"model": self._model_name, "created_at": _date(time.time()), **said, "done": False}

    def _call(self, call: ToolCall) -> Json:
        function = {"index": next(self._call_indices), "name": call.name, "arguments": json.loads(call.arguments)}
        return {"id": call.id, "function": function}

    def _ending(self, result: Result) -> Json:
        return {
            "done": True,
            "done_reason": "length" if result.finish_reason in ("length", "context") else "stop",
            "total_duration": int(1e9 * (time.monotonic() - self._began)),
            "load_duration": 0,
            "prompt_eval_count": result.prompt_tokens,
            "prompt_eval_duration": int(1e9 * result.prompt_seconds),
            "eval_count": result.reply_tokens,
            "eval_duration": int(1e9 * result.reply_seconds),
            **extras(result),
        }


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat().replace("+00:00", "Z")


def _described(name: str, path: Path, n_ctx: int, capabilities: list[str]) -> tuple[Json, Json]:
    """A model's entry in a list, and what /api/show says of it."""
    header = check_model(path)
    family = header.metadata["general.architecture"]
    facts = {key: value for key, value in header.metadata.items() if key.startswith(("general.", f"{family}."))}
    facts[f"{family}.context_length"] = n_ctx  # clients size their prompts by it
    details = {"parent_model": "", "format": "gguf", "family": family, "families": [family]}
    details["parameter_size"] = str(facts.get("general.size_label", ""))
    details["quantization_level"] = _FILE_TYPES.get(facts.get("general.file_type", -1), "unknown")
    common = {"modified_at": _date(path.stat().st_mtime), "details": details}
    entry = {"name": name, "model": name, "size": header.n_bytes, "digest": hashlib.sha256(name.encode()).hexdigest()}
    shown = {"modelfile": "", "parameters": f"num_ctx {n_ctx}", "model_info": facts, "capabilities": capabilities}
    return entry | common | {"context_length": n_ctx}, shown | common


def routes(service: Service) -> list[Route]:
    defaults = dict(service.settings.defaults)
    able = ["completion", "tools"] + ["thinking"] * service.template.can_reason + ["insert"] * service.can_infill
    embedder = service.embedder

    @functools.cache
    def models() -> dict[str, tuple[Json, Json]]:
        found = {service.name: _described(service.name, service.model.path, service.model.n_ctx, able)}
        if embedder:
            name = embedder.path.stem
            found.setdefault(name, _described(name, embedder.path, embedder.n_ctx, ["embedding"]))
        return found

    def reply(ask: Ask | None, body: _Request, *, is_chat: bool) -> Plan | Json:
        answer = OllamaAnswer(service.name, is_chat=is_chat)
        if ask is None:  # an empty request loads the model
            return answer.line() | {"done": True, "done_reason": "load"}
        return service.reply(ask, answer, stream=body.stream)

    def chat(body: OllamaChatRequest) -> Plan | Json:
        options = body.with_thinking(body.chosen(defaults)) | shared.tool_options(body.tools, "auto", parallel=True)
        messages = [each.message(is_last=each is body.messages[-1]) for each in body.messages]
        if messages[1:] and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
            options["continue_final_message"] = True
        return reply(Ask(options=options, messages=messages) if messages else None, body, is_chat=True)

    def generate(body: GenerateRequest) -> Plan | Json:
        if body.suffix or body.raw:
            prompt = service.infill(body.prompt, body.suffix) if body.suffix else body.prompt
            ask = Ask(options=body.chosen(shared.plain_defaults(defaults)), prompts=[prompt])
        else:
            said = [{"role": "system", "content": body.system}, {"role": "user", "content": body.prompt}]
            ask = Ask(options=body.with_thinking(body.chosen(defaults)), messages=said[not body.system :])
        return reply(ask if body.prompt or body.suffix else None, body, is_chat=False)

    def embed(body: EmbedRequest) -> Plan:
        def whole(vectors: Vectors, n_tokens: int) -> Json:
            lists = [vector.tolist() for vector in vectors]
            return {"model": embedder and embedder.path.stem, "embeddings": lists, "prompt_eval_count": n_tokens}

        texts = [body.input] if isinstance(body.input, str) else body.input
        return service.embed(texts, body.dimensions, whole, truncate=body.truncate)

    def embed_one(body: PromptRequest) -> Plan:
        return service.embed([body.prompt], None, lambda vectors, _: {"embedding": vectors[0].tolist()}, truncate=True)

    def show(body: ShowRequest) -> Json:
        return models().get(body.model or "", models()[service.name])[1] | {"template": service.template.source}

    def listed(**more: object) -> Json:
        return {"models": [entry | more for entry, _ in models().values()]}

    return [
        Route("POST", "/api/chat", chat, OllamaChatRequest),
        Route("POST", "/api/generate", generate, GenerateRequest),
        Route("POST", "/api/embed", embed, EmbedRequest),
        Route("POST", "/api/embeddings", embed_one, PromptRequest),
        Route("POST", "/api/show", show, ShowRequest),
        Route("GET", "/api/tags", listed),
        Route("GET", "/api/ps", lambda: listed(expires_at="9999-01-01T00:00:00Z", size_vram=0)),
        Route("GET", "/api/version", lambda: {"version": VERSION}),
    ]
