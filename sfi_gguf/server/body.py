"""A request's body as a JSON object, within limits."""

from __future__ import annotations

import json
import math
from typing import Any

from starlette.requests import ClientDisconnect, Request

from sfi_gguf.server.errors import ApiError, client_gone

MAX_BYTES = 32 << 20  # about eight million tokens of English, or 24 MiB of pictures
MAX_DEPTH = 64
MAX_VALUES = 1_000_000


async def read_body(request: Request) -> bytes:
    """The Content-Type does not matter, so that a plain `curl -d` works. The Origin check is what stops a web form."""
    _check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async for part in request.stream():
            data += part
            _check_size(len(data))
    except ClientDisconnect:
        raise client_gone() from None
    return bytes(data)


def _check_size(n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise ApiError(413, "request_too_large", f"The body is larger than the limit of {MAX_BYTES >> 20} MiB.")


def parse_object(data: bytes) -> dict[str, Any]:
    _check_values(data)
    try:
        # Unlike pydantic's parser, this one lets half an emoji through, as JavaScript clients cut and resend them.
        body = json.loads(data, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    _check_depth(body)
    return body


def _finite(spelling: str) -> float:
    """Python reads NaN and Infinity, and 1e999 as infinite. An answer that echoed one would not be JSON."""
    if not math.isfinite(number := float(spelling)):
        raise ApiError(400, "invalid_value", "The body holds NaN or an infinite number. Send a finite one, or null.")
    return number


def _check_values(data: bytes) -> None:
    """Before parsing, which would hold up every other thread for seconds. Each value follows one of three signs."""

    def count(text: bytes) -> int:
        return sum(map(text.count, (b",", b"[", b"{")))

    if count(data) > MAX_VALUES:
        parts = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_VALUES)
        if count(b"".join(parts[::2])) > MAX_VALUES:
            raise ApiError(400, "too_many_values", f"The body holds more than the limit of {MAX_VALUES:,} JSON values.")


def _check_depth(body: dict[str, Any]) -> None:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, (dict, list))]
    if level:
        raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError(400, "request_too_deep", f"The body is nested deeper than the limit of {MAX_DEPTH} levels.")
