"""Puts the protocols' routes behind the same rules."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from sfi_gguf import __version__
from sfi_gguf.errors import SfiError
from sfi_gguf.server.answers import Json, compact
from sfi_gguf.server.body import parse_object, read_body
from sfi_gguf.server.delivery import Streamed, Whole
from sfi_gguf.server.errors import ApiError, translate
from sfi_gguf.server.guard import BrowserGuard, check_key
from sfi_gguf.server.jobs import Jobs
from sfi_gguf.server.journal import log_refusal
from sfi_gguf.server.models import Models
from sfi_gguf.server.protocols import anthropic, llama, ollama, openai, responses
from sfi_gguf.server.routes import Body, Route, parse
from sfi_gguf.server.service import Plan
from sfi_gguf.threads import to_thread

_SCHEMAS = "#/components/schemas/{model}"
_PROTOCOLS = {"OpenAI": (openai, responses), "Anthropic": (anthropic,), "Ollama": (ollama,), "llama-server": (llama,)}


def create_app(models: Models, jobs: Jobs, loopback: bool) -> FastAPI:
    settings = models.settings
    # No documentation pages: they load scripts from elsewhere.
    app = FastAPI(title="sfi-gguf", version=__version__, docs_url=None, redoc_url=None)
    routes: dict[str, list[Route]] = {
        name: [route for module in modules for route in module.routes(models)] for name, modules in _PROTOCOLS.items()
    }

    @app.get("/health")
    @app.get("/v1/health", include_in_schema=False)
    async def health() -> Json:
        return {"status": "ok", "requests": len(jobs) + models.n_waiting}

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def front_page(request: Request) -> Response:
        check_key(request.headers, settings.api_key)
        return Response(
            await to_thread(_front_page, models, routes, f"http://{request.headers['host']}"), media_type="text/plain"
        )

    every = [route for some in routes.values() for route in some]
    for route in every:
        endpoint, extra = _endpoint(route, models, jobs), _described(route)
        for path in dict.fromkeys([route.path, route.path.removeprefix("/v1")]):
            options: dict[str, Any] = {
                "include_in_schema": path == route.path,
                "operation_id": f"{route.method} {path}",
            }
            app.add_api_route(path, endpoint, methods=[route.method], openapi_extra=extra, **options)
    for kind in (ApiError, SfiError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    if settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=list(settings.origins),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
            allow_private_network=True,
        )
    app.add_middleware(BrowserGuard, settings=settings, loopback=loopback)  # the last one added runs first

    _, schemas = models_json_schema([(r.takes, "validation") for r in every if r.takes], ref_template=_SCHEMAS)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def _endpoint(route: Route, models: Models, jobs: Jobs) -> Callable[[Request], Awaitable[Response]]:
    """It reads its own body, because FastAPI would do so before the key is checked, and without limits."""
    settings = models.settings

    def parsed(data: bytes) -> Body:
        return parse(route.takes, parse_object(data), settings.ignored) if route.takes else Body(model=None)

    def whole(made: Json) -> Response:
        return Response(compact(made), media_type="application/json")

    def handle(*arguments: object, **parameters: object) -> Plan | Response:
        made = route.handle(*arguments, **parameters)
        return made if isinstance(made, Plan) else whole(made)

    async def endpoint(request: Request) -> Response:
        check_key(request.headers, settings.api_key)
        body = await to_thread(parsed, await read_body(request) if route.takes else b"")
        arguments: list[object] = [body] if route.takes else []
        with ExitStack() as held:
            if route.needs:
                name, keep_alive = body.model or request.query_params.get("model"), body.seconds_to_keep()
                farewell = body.only_unloads()
                offer = await to_thread(models.find, name, embeds=None if farewell else route.needs == "embedding")
                if farewell:
                    await to_thread(models.unload, offer)
                    return whole(farewell | {"model": offer.name})
                loaded = await models.acquire(offer, request.is_disconnected)
                held.callback(models.release, loaded, keep_alive)
                arguments.insert(0, loaded.service)
            made = await to_thread(handle, *arguments, **request.path_params)
            if isinstance(made, Plan):
                return (Streamed if made.stream else Whole)(jobs.add(made.work), made, settings, held.pop_all().close)
            return made

    return endpoint


def _described(route: Route) -> Json:
    if route.takes:
        schema = {"$ref": _SCHEMAS.format(model=route.takes.__name__)}
        return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
    parameter = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    return {"parameters": [parameter]} if "{name" in route.path else {}


def _front_page(models: Models, routes: dict[str, list[Route]], url: str) -> str:
    lines = [f"sfi-gguf {__version__} serves {', '.join(offer.name for offer in models.offers()) or 'no model yet'}."]
    lines += [
        f"{each.offer.name} is loaded, with a context of {each.service.model.n_ctx:,} tokens."
        for each in models.loaded()
    ]
    lines += [f"Any other model name means {models.chat.name}."] if models.chat else []
    lines += [f"Embeddings come from {models.embedding.name}."] if models.embedding else []
    lines += [] if models.settings.api_key else ["Any API key will do."]
    for name, some in routes.items():
        lines += ["", f"{name}'s clients: the base URL is {url}" + "/v1" * (name == "OpenAI")]
        lines += [f"  {route.method} {route.path.replace(':path', '')}" for route in some]
    return "\n".join([*lines, ""])


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = translate(error)
    log_refusal(request.scope, refusal)
    return refusal.response(request.scope)
