"""What the person who starts the server decides."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from sfi_gguf.chat.options import Options
from sfi_gguf.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Settings:
    """
    Attributes:
        host: The name or address to listen on.
        port: 0 lets the system pick one.
        hosts: Further names by which clients may call the server.
        origins: The web origins that may use it.
        ignored: Request fields to drop, where they would be refused.
        queue: The requests that may wait behind those that run.
        defaults: The options of a reply where its request gives none.
        keep_alive: Seconds after which an idle model is unloaded. By default that of the command line never is.
        status_seconds: How long the HTTP status is held back for a request whose prompt is not yet accepted.
            Proxies commonly give up after 60.
        heartbeat_seconds: The longest silence after that.
        stall_seconds: How long a write may be blocked before its reply is cancelled.
    """

    host: str = "127.0.0.1"
    port: int = 8080
    api_key: str | None = field(default=None, repr=False)
    hosts: Collection[str] = ()
    origins: Collection[str] = ()
    ignored: Collection[str] = ()
    queue: int = 16
    defaults: Options = field(default_factory=Options)
    keep_alive: float | None = None
    status_seconds: float = 45
    heartbeat_seconds: float = 10
    stall_seconds: float = 30

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InputError("an API key is one or more ASCII letters, digits or signs, without spaces")
        for origin in self.origins:
            if origin in ("*", "null"):  # any page can make its origin "null"
                if self.api_key is None:
                    raise InputError(f"--allow-origin {origin} lets every web page in, so it needs --api-key")
            elif not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^\s/*]*", origin):
                raise InputError(f"{origin!r} is not an origin; write it as scheme://host[:port], with no path")
        for name in self.hosts:
            if not re.fullmatch(r"[\w.-]+", name):
                raise InputError(f"{name!r} is not a host name; write it without a scheme or a port")
