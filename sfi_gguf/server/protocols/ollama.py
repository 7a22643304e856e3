"""Ollama's API, but for pulling, making and deleting models."""

# ruff: noqa: RUF012  pydantic copies defaults

from __future__ import annotations

import hashlib
import itertools
import json
import re
import time
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from sfi_gguf.chat.events import Event, Logprob, Message, Reasoning, Result, Text, ToolCall
from sfi_gguf.durations import seconds_of
from sfi_gguf.server.answers import Answer, Json, compact, extras, logprob_entry
from sfi_gguf.server.errors import ApiError, invalid
from sfi_gguf.server.journal import log_ignored
from sfi_gguf.server.models import Loaded, Models
from sfi_gguf.server.offers import Offer
from sfi_gguf.server.protocols import media, shared
from sfi_gguf.server.routes import Body, Items, Route
from sfi_gguf.server.service import Ask, Plan, Service, Vectors

VERSION = "0.14.0"  # the first Ollama with both Responses and Messages; clients look at it to know what the API has
_NEVER = 32e9  # as time.time(): the year 2984, since Windows knows none past 3000


class ModelOptions(shared.Sampling):
    num_predict: int | None = Field(None, description="0, -1 or -2 for no limit.")

    @model_validator(mode="before")
    @classmethod
    def _log_others(cls, given: object) -> object:
        if isinstance(given, dict):
            others = [name for name, value in given.items() if value is not None and name not in cls.model_fields]
            log_ignored("option", others, cls.model_fields)
        return given


class _Kept(Body):
    keep_alive: float | str | None = Field(None, description="Seconds, or a time such as 10m. Negative for ever.")

    def seconds_to_keep(self) -> float | None:
        try:
            return None if self.keep_alive in (None, "") else seconds_of(str(self.keep_alive))
        except ValueError:
            raise invalid("keep_alive", 'it must be seconds, or a time such as "10m" or "1h30m"') from None


class _Request(_Kept, shared.Thinking):
    stream: bool = True
    format: Literal["", "json"] | Json | None = None
    options: ModelOptions = ModelOptions.model_construct()
    logprobs: bool = False
    top_logprobs: int = 0

    def chosen(self, defaults: Mapping[str, Any]) -> Json:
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

    def message(self, files: media.Files, *, is_last: bool) -> Message:
        role, content = self.role.lower(), self.content
        if self.images:
            content = _with_images(content or "", self.images, files, is_new=is_last and role != "tool")
        same = {"content": content, "tool_calls": self.tool_calls, "tool_call_id": self.tool_call_id}
        return {"role": role, "reasoning_content": self.thinking, "name": self.tool_name, **same}


def _with_images(text: str, images: list[object], files: media.Files, *, is_new: bool) -> str:
    return media.content_of([*(files.image(image, is_new=is_new) for image in images), text])


class OllamaChatRequest(_Request):
    messages: Items[OllamaMessage] = []
    tools: Items[Json] = []

    def only_unloads(self) -> Json | None:
        return _farewell(is_chat=True) if self.seconds_to_keep() == 0 and not self.messages else None


class GenerateRequest(_Request):
    lacking = {"context": ([],), "template": ("",)}

    prompt: str = ""
    images: Items[object] | None = None
    suffix: str = ""
    system: str = ""
    raw: bool = False

    def only_unloads(self) -> Json | None:
        return _farewell(is_chat=False) if self.seconds_to_keep() == 0 and not (self.prompt or self.suffix) else None


class EmbedRequest(_Kept):
    input: str | Items[str] = []
    truncate: bool = True
    dimensions: int | None = None


class PromptRequest(_Kept):
    prompt: str = ""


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


def _farewell(*, is_chat: bool) -> Json:
    return OllamaAnswer("", is_chat=is_chat).line() | {"done": True, "done_reason": "unload"}


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat().replace("+00:00", "Z")


def _described(offer: Offer, models: Models) -> tuple[Json, Json]:
    """A model's entry in a list, and what /api/show says of it. Neither loads it."""
    header, service, n_ctx = offer.header(), models.service_of(offer), models.context_of(offer)
    template = service.template.source if service else str(header.metadata.get("tokenizer.chat_template", ""))
    can_reason = service.template.can_reason if service else bool(re.search(r"think|reasoning", template, re.I))
    can_infill = service.can_infill if service else "tokenizer.ggml.fim_mid_token_id" in header.metadata
    able = ["completion", "tools"] + ["thinking"] * can_reason + ["insert"] * can_infill + ["vision"] * offer.can_see
    able = ["embedding"] if header.embeds and offer is not models.chat else able

    family = header.metadata["general.architecture"]
    facts = {key: value for key, value in header.metadata.items() if key.startswith(("general.", f"{family}."))}
    facts[f"{family}.context_length"] = n_ctx  # clients size their prompts by it
    details = {"parent_model": "", "format": "gguf", "family": family, "families": [family]}
    details["parameter_size"] = str(facts.get("general.size_label", ""))
    details["quantization_level"] = header.quantization or "unknown"
    name, common = offer.name, {"modified_at": _date(offer.path.stat().st_mtime), "details": details}
    entry = {"name": name, "model": name, "size": header.n_bytes, "digest": hashlib.sha256(name.encode()).hexdigest()}
    shown = {"modelfile": "", "parameters": f"num_ctx {n_ctx}", "model_info": facts, "capabilities": able}
    return entry | common | {"context_length": n_ctx}, shown | common | {"template": template}


def routes(models: Models) -> list[Route]:
    def reply(service: Service, ask: Ask | None, body: _Request, *, is_chat: bool) -> Plan | Json:
        answer = OllamaAnswer(service.name, is_chat=is_chat)
        if ask is None:  # an empty request loads the model
            return answer.line() | {"done": True, "done_reason": "load"}
        return service.reply(ask, answer, stream=body.stream)

    def chat(service: Service, body: OllamaChatRequest) -> Plan | Json:
        options = body.with_thinking(body.chosen(service.settings.defaults)) | shared.tool_options(
            body.tools, "auto", parallel=True
        )
        files = media.Files(service.sight)
        messages = [each.message(files, is_last=each is body.messages[-1]) for each in body.messages]
        if messages[1:] and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
            options["continue_final_message"] = True
        return reply(
            service,
            Ask(options=options, messages=messages, documents=files.documents) if messages else None,
            body,
            is_chat=True,
        )

    def generate(service: Service, body: GenerateRequest) -> Plan | Json:
        defaults = service.settings.defaults
        if body.suffix or body.raw:
            if body.images:
                raise invalid("images", "they cannot go with raw or a suffix")
            prompt = service.infill(body.prompt, body.suffix) if body.suffix else body.prompt
            ask = Ask(options=body.chosen(shared.plain_defaults(defaults)), prompts=[prompt])
        else:
            content = _with_images(body.prompt, body.images or [], files := media.Files(service.sight), is_new=True)
            said = [{"role": "system", "content": body.system}, {"role": "user", "content": content}]
            ask = Ask(
                options=body.with_thinking(body.chosen(defaults)),
                messages=said[not body.system :],
                documents=files.documents,
            )
        return reply(service, ask if body.prompt or body.suffix or body.images else None, body, is_chat=False)

    def embed(service: Service, body: EmbedRequest) -> Plan:
        def whole(vectors: Vectors, n_tokens: int) -> Json:
            lists = [vector.tolist() for vector in vectors]
            return {"model": service.name, "embeddings": lists, "prompt_eval_count": n_tokens}

        texts = [body.input] if isinstance(body.input, str) else body.input
        return service.embed(texts, body.dimensions, whole, truncate=body.truncate)

    def embed_one(service: Service, body: PromptRequest) -> Plan:
        return service.embed([body.prompt], None, lambda vectors, _: {"embedding": vectors[0].tolist()}, truncate=True)

    def show(body: Body) -> Json:
        return _described(models.find(body.model, embeds=None), models)[1]

    def listed() -> Json:
        return {"models": [_described(offer, models)[0] for offer in models.usable() if offer.is_sound]}

    def running(loaded: Loaded) -> Json:
        entry, model = _described(loaded.offer, models)[0], loaded.service.model
        share = model.n_gpu_layers / (loaded.offer.header().n_layers + 1)
        until = _date(min(time.time() + max(loaded.seconds_left, 0), _NEVER))
        return entry | {"expires_at": until, "size_vram": int(entry["size"] * share)}

    return [
        Route("POST", "/api/chat", chat, OllamaChatRequest),
        Route("POST", "/api/generate", generate, GenerateRequest),
        Route("POST", "/api/embed", embed, EmbedRequest, "embedding"),
        Route("POST", "/api/embeddings", embed_one, PromptRequest, "embedding"),
        Route("POST", "/api/show", show, Body, None),
        Route("GET", "/api/tags", listed, needs=None),
        Route(
            "GET",
            "/api/ps",
            lambda: {"models": [running(each) for each in models.loaded() if each.offer.is_sound]},
            needs=None,
        ),
        Route("GET", "/api/version", lambda: {"version": VERSION}, needs=None),
    ]
