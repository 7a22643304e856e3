"""Sends a job to its client, and keeps the connection alive while there is nothing to send.

The status line goes out as late as is safe, because an error after it can only be told in the body.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sfi_gguf.server.answers import Json, compact
from sfi_gguf.server.errors import ApiError, client_gone
from sfi_gguf.server.jobs import Done, Job
from sfi_gguf.server.journal import log_outcome, log_refusal
from sfi_gguf.server.service import Plan
from sfi_gguf.server.settings import Settings


class _Delivery(Response, ABC):
    def __init__(self, job: Job, plan: Plan, settings: Settings, on_end: Callable[[], object]) -> None:
        self._job, self._plan, self._settings, self._on_end = job, plan, settings, on_end
        # Not Response.__init__, which would promise an empty body. The second header keeps nginx from buffering.
        self.status_code, self.background = 200, None
        self.media_type = plan.stream.media_type if plan.stream else "application/json"
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher, began = asyncio.create_task(self._watch(receive)), time.monotonic()
        try:
            with contextlib.suppress(OSError):  # ASGI lets `send` raise it once the client has gone
                if isinstance(end := await self._deliver(scope, receive, send), Done):
                    log_outcome(scope, end.outcome, time.monotonic() - began)
                else:
                    log_refusal(scope, end)
        finally:
            watcher.cancel()
            self._job.stop(client_gone())
            self._on_end()

    @abstractmethod
    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> Done | ApiError: ...

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._job.stop(client_gone())

    async def _start(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})

    async def _write(self, send: Send, text: str, *, last: bool = False) -> None:
        timer = asyncio.get_running_loop().call_later(self._settings.stall_seconds, self._on_stall)
        try:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})
        finally:
            timer.cancel()

    def _on_stall(self) -> None:
        self._job.stop(ApiError(408, "client_stalled", "The reply was cancelled because the client stopped reading."))


class Streamed(_Delivery):
    """A protocol's events."""

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> Done | ApiError:
        answer = self._plan.stream
        assert answer

        def framed(events: Iterable[Json]) -> str:
            return "".join(map(answer.frame, events))

        update = await self._job.next(self._settings.status_seconds)
        if isinstance(update, ApiError):
            await update.response(scope)(scope, receive, send)
            return update
        await self._start(send)
        await self._write(send, framed(answer.start(Headers(scope=scope))))
        while not isinstance(update, Done | ApiError):
            if update != "accepted":
                await self._write(send, framed(answer.event(*update) if update else [answer.heartbeat()]))
            update = await self._job.next(self._settings.heartbeat_seconds)
        last = answer.end(update.outcome) if isinstance(update, Done) else [answer.failure(update)]
        await self._write(send, framed(last) + answer.last_line, last=True)
        return update


class Whole(_Delivery):
    """One JSON object. The heartbeat is white space before it."""

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> Done | ApiError:
        update = await self._job.next(self._settings.status_seconds)
        if update == "accepted":
            update = await self._job.next(self._settings.heartbeat_seconds)
        if isinstance(update, ApiError):
            await update.response(scope)(scope, receive, send)
            return update
        if isinstance(update, Done):
            await Response(compact(self._plan.whole(update.outcome)), 200, self.headers)(scope, receive, send)
            return update
        await self._start(send)
        while not isinstance(update, Done | ApiError):
            await self._write(send, " ")
            update = await self._job.next(self._settings.heartbeat_seconds)
        if isinstance(update, ApiError):
            # The body is left unfinished: a client would take a complete one under a 200 for an answer.
            await self._write(send, compact(update.body(scope)))
        else:
            await self._write(send, compact(self._plan.whole(update.outcome)), last=True)
        return update
