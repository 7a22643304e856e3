"""Errors, in the shape of the protocol that was called."""

from __future__ import annotations

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from sfi_gguf.errors import ContextError, InputError, SfiError

log = logging.getLogger("sfi_gguf.server")

RETRY_AFTER = {"Retry-After": "5"}

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


class ApiError(Exception):
    """`message` may quote the request, so the log gets only its start, or else `cause`."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
        cause: str | None = None,
        **numbers: int,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers, self.cause = status, code, param, headers, cause
        self._numbers = numbers
        self._kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")

    def openai(self) -> dict[str, Any]:
        details = {"message": str(self), "type": self._kind, "param": self.param, "code": self.code}
        return {"error": details | self._numbers}

    def anthropic(self) -> dict[str, Any]:
        message = str(self)
        if self._numbers:  # its agents know by these words that they should shorten their history
            message = (
                "prompt is too long: {n_prompt_tokens} tokens > {n_ctx} maximum. ".format(**self._numbers) + message
            )
        return {"type": "error", "error": {"type": _ANTHROPIC_TYPES.get(self.status, self._kind), "message": message}}

    def ollama(self) -> dict[str, Any]:
        return {"error": str(self)}

    def body(self, scope: Scope) -> dict[str, Any]:
        path: str = scope["path"]
        if path.startswith("/api/"):
            return self.ollama()
        is_anthropic = path.removeprefix("/v1").startswith("/messages") or "anthropic-version" in Headers(scope=scope)
        return self.anthropic() if is_anthropic else self.openai()

    def response(self, scope: Scope) -> Response:
        return Response(json.dumps(self.body(scope)), self.status, self.headers, "application/json")


def invalid(param: str, problem: str) -> ApiError:
    """`problem` must not quote a prompt."""
    return ApiError(400, "invalid_value", message := f"Invalid {param!r}: {problem}.", param=param, cause=message)


def shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "The server is shutting down.", headers=RETRY_AFTER)


def client_gone() -> ApiError:
    """Only the log sees this one. 499 is nginx's number for it."""
    return ApiError(499, "client_disconnected", "The client closed the connection.")


def translate(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextError):
        # Agents know by the first words that they should shorten their history and try again.
        message = f"This model's maximum context length is {error.limit} tokens: {error}"
        return ApiError(
            400,
            "context_length_exceeded",
            message,
            cause=str(error).partition(";")[0],
            n_prompt_tokens=error.n_tokens,
            n_ctx=error.limit,
        )
    if isinstance(error, InputError):
        return ApiError(400, "invalid_value", str(error))
    if isinstance(error, SfiError):
        return ApiError(500, "model_error", str(error))
    if isinstance(error, MemoryError):
        return ApiError(503, "out_of_memory", "The server is out of memory. Send a shorter prompt.")
    if isinstance(error, HTTPException):
        if error.status_code == 404:
            return ApiError(404, "unknown_url", "There is no such route. GET / lists those of this server.")
        return ApiError(error.status_code, error.detail.lower().replace(" ", "_"), error.detail, headers=error.headers)
    # Without the exception's own text, which may hold a prompt.
    places = (f"{frame.filename}:{frame.lineno}" for frame in reversed(traceback.extract_tb(error.__traceback__, -5)))
    log.error("%s at %s", type(error).__name__, ", from ".join(places))
    return ApiError(500, "internal_error", f"The server failed with {type(error).__name__}. Its log says where.")
