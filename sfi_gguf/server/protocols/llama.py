"""llama-server's own routes."""

# ruff: noqa: RUF012  pydantic copies defaults

from __future__ import annotations

from pydantic import BaseModel, Field, StrictInt

from sfi_gguf import __version__
from sfi_gguf.chat.events import Event, Result, Text
from sfi_gguf.server import fields
from sfi_gguf.server.answers import Answer, Json, extras, timings
from sfi_gguf.server.errors import ApiError
from sfi_gguf.server.models import Models
from sfi_gguf.server.protocols import shared
from sfi_gguf.server.protocols.openai import ChatRequest
from sfi_gguf.server.routes import Body, Items, Route
from sfi_gguf.server.service import Ask, Plan, Service


class _Request(shared.Constrained):
    lacking = fields.NEUTRAL

    stream: bool = False
    max_tokens: int | None = None
    n_predict: int | None = Field(None, description="-1 for no limit. 0, which warms the cache, gives one token.")


class NativeRequest(_Request):
    prompt: str | Items[StrictInt]


class ExtraFile(BaseModel):
    filename: str = "other"
    text: str


class InfillRequest(_Request):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: Items[ExtraFile] = []
    prompt: str = ""


class TokenizeRequest(Body):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(Body):
    tokens: Items[StrictInt] = []


class NativeAnswer(Answer):
    def __init__(self, model_name: str) -> None:
        self._model_name = model_name

    def whole(self, results: list[Result]) -> Json:
        (result,) = results
        return {
            "index": 0,
            "content": result.text,
            "stop": True,
            "model": self._model_name,
            "stop_type": "word" if result.stop else "eos" if result.finish_reason == "stop" else "limit",
            "stopping_word": result.stop or "",
            "truncated": result.finish_reason == "context",
            "tokens_evaluated": result.prompt_tokens,
            "tokens_cached": result.cached_tokens,
            "tokens_predicted": result.reply_tokens,
            **timings(result),
            **extras(result),
        }

    def event(self, index: int, event: Event) -> list[Json]:
        if isinstance(event, Result):
            return [self.whole([event]) | {"content": ""}]
        return [self.heartbeat() | {"content": event.text}] if isinstance(event, Text) else []

    def heartbeat(self) -> Json:
        return {"index": 0, "content": "", "stop": False}

    def failure(self, error: ApiError) -> Json:
        return error.openai()


def _spelled(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def routes(models: Models) -> list[Route]:
    def complete(service: Service, body: _Request, prompt: str | list[int]) -> Plan:
        limit = 1 if body.n_predict == 0 else body.n_predict
        options = body.sampling(shared.plain_defaults(service.settings.defaults), body.max_tokens, limit)
        ask = Ask(options=options | body.constraints(), prompts=[prompt])
        return service.reply(ask, NativeAnswer(service.name), stream=body.stream)

    def infill(service: Service, body: InfillRequest) -> Plan:
        files = [(file.filename, file.text) for file in body.input_extra]
        return complete(service, body, service.infill(body.input_prefix, body.input_suffix, body.prompt, files))

    def tokenize(service: Service, body: TokenizeRequest) -> Json:
        tokens = service.tokenize(body.content, special=body.parse_special, add_bos=body.add_special)
        if not body.with_pieces:
            return {"tokens": tokens}
        pieces = map(_spelled, service.pieces(tokens))
        return {"tokens": [{"id": token, "piece": piece} for token, piece in zip(tokens, pieces, strict=True)]}

    def detokenize(service: Service, body: DetokenizeRequest) -> Json:
        return {"content": b"".join(service.pieces(body.tokens)).decode(errors="replace")}

    def apply_template(service: Service, body: ChatRequest) -> Json:
        return {"prompt": service.prompt(body.ask(service)).text}

    def properties(service: Service) -> Json:
        return {
            "default_generation_settings": {"n_ctx": service.model.n_ctx, "params": dict(service.settings.defaults)},
            "total_slots": 1,
            "model_alias": service.name,
            "model_path": service.model.path.name,
            "chat_template": service.template.source,
            "modalities": {"vision": service.model.can_see, "audio": False},
            "build_info": f"sfi-gguf {__version__}",
        }

    return [
        Route("POST", "/completion", lambda service, body: complete(service, body, body.prompt), NativeRequest),
        Route("POST", "/infill", infill, InfillRequest),
        Route("POST", "/tokenize", tokenize, TokenizeRequest),
        Route("POST", "/detokenize", detokenize, DetokenizeRequest),
        Route("POST", "/apply-template", apply_template, ChatRequest),
        Route("GET", "/props", properties),
    ]
