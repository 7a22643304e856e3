"""The socket, and uvicorn on it."""

from __future__ import annotations

import ipaddress
import os
import socket

import uvicorn

from sfi_gguf.errors import InputError
from sfi_gguf.server.app import create_app
from sfi_gguf.server.jobs import Jobs
from sfi_gguf.server.models import Models
from sfi_gguf.server.settings import Settings

# Left alone, the system would buffer megabytes: ten minutes of a reply that its client has stopped reading.
_SEND_BUFFER = 32 << 10


def listen(settings: Settings) -> socket.socket:
    """Apart from Server, so that a port in use is known before a model is loaded."""
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"{settings.host!r} is not an address or a known name; check --host") from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if settings.api_key is None and not _is_loopback(str(address[0])):
        raise InputError(f"other machines can reach {settings.host}, so it needs --api-key or SFI_GGUF_API_KEY")
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno else error
        place = f"{settings.host} port {settings.port}"
        raise InputError(f"cannot listen on {place}: {why}; choose another --port or --host") from None
    # Connections inherit both. asyncio sets the first only on sockets of its own making.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    return listener


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


class Server:
    """Serves `models` on a socket from `listen`. They stay the caller's to close."""

    def __init__(self, models: Models, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._listener = listener
        jobs = Jobs(lambda: models.n_parallel + models.settings.queue)
        config = uvicorn.Config(
            create_app(models, jobs, _is_loopback(host)),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            log_level="critical",  # it would print an exception's text, which may hold a prompt
            access_log=False,
            timeout_keep_alive=120,  # longer than clients keep an idle connection, so that they close it first
            timeout_graceful_shutdown=2,
        )
        self._uvicorn = _Uvicorn(config, jobs, models)

    def run(self) -> None:
        """Until `stop`. On the main thread also until SIGINT or SIGTERM, which is raised again once it has stopped."""
        self._uvicorn.run([self._listener])

    def stop(self) -> None:
        """From any thread. Open requests end with a 503."""
        self._uvicorn.should_exit = True


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, jobs: Jobs, models: Models) -> None:
        super().__init__(config)
        self._jobs, self._models = jobs, models

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._jobs.close()  # or uvicorn would wait for replies that may take minutes
        self._models.refuse_more()
        await super().shutdown(sockets)
