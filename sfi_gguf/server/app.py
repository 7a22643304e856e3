"""Puts the protocols' routes behind the same rules."""

from collections.abc import Awaitable, Callable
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
from sfi_gguf.server.protocols import anthropic, llama, ollama, openai, responses
from sfi_gguf.server.routes import Route, parse
from sfi_gguf.server.service import Plan, Service
from sfi_gguf.threads import to_thread

_SCHEMAS = "#/components/schemas/{model}"
_PROTOCOLS = {"OpenAI": (openai, responses), "Anthropic": (anthropic,), "Ollama": (ollama,), "llama-server": (llama,)}


def create_app(service: Service, jobs: Jobs, loopback: bool) -> FastAPI:
    settings = service.settings
    # No documentation pages: they load scripts from elsewhere.
    app = FastAPI(title="sfi-gguf", version=__version__, docs_url=None, redoc_url=None)
    routes: dict[str, list[Route]] = {
        name: [route for module in modules for route in module.routes(service)] for name, modules in _PROTOCOLS.items()
    }

    @app.get("/health")
    @app.get("/v1/health", include_in_schema=False)
    async def health() -> Json:
        return {"status": "ok", "requests": len(jobs)}

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def front_page(request: Request) -> Response:
        check_key(request.headers, settings.api_key)
        return Response(_front_page(service, routes, f"http://{request.headers['host']}"), media_type="text/plain")

    every = [route for some in routes.values() for route in some]
    for route in every:
        endpoint, extra = _endpoint(route, service, jobs), _described(route)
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


def _endpoint(route: Route, service: Service, jobs: Jobs) -> Callable[[Request], Awaitable[Response]]:
    """It reads its own body, because FastAPI would do so before the key is checked, and without limits."""
    settings = service.settings

    def handle(data: bytes, parameters: Json) -> Plan | Response:
        if route.takes:
            made = route.handle(parse(route.takes, parse_object(data), settings.ignored))
        else:
            made = route.handle(**parameters)
        return made if isinstance(made, Plan) else Response(compact(made), media_type="application/json")

    async def endpoint(request: Request) -> Response:
        check_key(request.headers, settings.api_key)
        made = await to_thread(handle, await read_body(request) if route.takes else b"", request.path_params)
        if isinstance(made, Plan):
            return (Streamed if made.stream else Whole)(jobs.add(made.work), made, settings)
        return made

    return endpoint


def _described(route: Route) -> Json:
    if route.takes:
        schema = {"$ref": _SCHEMAS.format(model=route.takes.__name__)}
        return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
    parameter = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    return {"parameters": [parameter]} if "{name" in route.path else {}


def _front_page(service: Service, routes: dict[str, list[Route]], url: str) -> str:
    lines = [f"sfi-gguf {__version__} serves {service.name}, with a context of {service.model.n_ctx:,} tokens."]
    lines += [f"Embeddings come from {service.embedder.path.stem}."] if service.embedder else []
    lines += ["Any model name will do" + ("." if service.settings.api_key else ", and any API key.")]
    for name, some in routes.items():
        lines += ["", f"{name}'s clients: the base URL is {url}" + "/v1" * (name == "OpenAI")]
        lines += [f"  {route.method} {route.path.replace(':path', '')}" for route in some]
    return "\n".join([*lines, ""])


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = translate(error)
    log_refusal(request.scope, refusal)
    return refusal.response(request.scope)
