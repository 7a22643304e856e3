"""Who may use the server."""

from __future__ import annotations

import hmac
import ipaddress
import re
import socket

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from sfi_gguf.server.errors import ApiError
from sfi_gguf.server.journal import log_refusal
from sfi_gguf.server.settings import Settings

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d+)?")


class BrowserGuard:
    """Keeps web pages out. One that calls us sends its Origin; one that points its own name at us sends that Host."""

    def __init__(self, app: ASGIApp, settings: Settings, loopback: bool) -> None:
        self._app, self._origins, self._loopback = app, settings.origins, loopback
        names = ["localhost", settings.host, *settings.hosts]
        if not loopback:
            machine = socket.gethostname()
            names += [machine, machine.partition(".")[0] + ".local"]
        self._names = {name.lower() for name in names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        if refusal is None:
            await self._app(scope, receive, send)
        else:
            log_refusal(scope, refusal)
            await refusal.response(scope)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        host = headers.get("host", "")
        if not self._is_ours(host.lower()):
            message = f"The host {host!a:.100} is not a name of this server. Add it with --allow-host."
            return ApiError(403, "host_not_allowed", message, cause=message)
        origin = headers.get("origin")
        if origin is not None and origin not in self._origins and "*" not in self._origins:
            message = f"The origin {origin!a:.100} may not use this server. Add it with --allow-origin."
            return ApiError(403, "origin_not_allowed", message, cause=message)
        return None

    def _is_ours(self, host: str) -> bool:
        match = _HOST.fullmatch(host)
        if not match:
            return False
        name = match[1] or match[2]
        if name in self._names:
            return True
        try:  # unlike a name, an address cannot be pointed elsewhere
            return ipaddress.ip_address(name).is_loopback or not self._loopback
        except ValueError:
            return False


def check_key(headers: Headers, key: str | None) -> None:
    if key is None:
        return
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    if not any(hmac.compare_digest(given.strip().encode(), key.encode()) for given in offered):
        message = "The API key is missing or wrong. Send the server's key as Authorization: Bearer KEY, or x-api-key."
        raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})
