"""The requests that run or wait, and the bound on them. The order and the worker are the model's."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import anyio

from sfi_gguf.chat.events import Event
from sfi_gguf.server.errors import RETRY_AFTER, ApiError, shutting_down, translate

Emit: TypeAlias = Callable[[tuple[int, Event] | None], None]  # None: the prompt has passed the model's checks
Work: TypeAlias = Callable[[Emit], Awaitable[Any]]


class Done(NamedTuple):
    outcome: Any


Update: TypeAlias = Literal["accepted"] | tuple[int, Event] | Done | ApiError


class Job:
    """Work that runs as fast as it can, so that a slow client does not keep its place in the queue.

    Its updates are "accepted", what it emits, and Done. An ApiError can end them at any point.
    """

    def __init__(self, work: Work) -> None:
        self._updates: asyncio.Queue[Update] = asyncio.Queue()
        self._accepted = False
        self.task = asyncio.create_task(self._run(work))

    async def next(self, seconds: float) -> Update | None:
        """None if that time passes without one."""
        with anyio.move_on_after(seconds):
            return await self._updates.get()
        return None

    def stop(self, why: ApiError) -> None:
        """Frees the model, since a reply whose reader leaves is cancelled. Work that is complete is left as it is."""
        if self.task.cancel():
            self._updates.put_nowait(why)

    def _emit(self, event: tuple[int, Event] | None) -> None:
        if event or not self._accepted:
            self._accepted = True
            self._updates.put_nowait(event or "accepted")

    async def _run(self, work: Work) -> None:
        try:
            self._updates.put_nowait(Done(await work(self._emit)))
        except Exception as error:
            self._updates.put_nowait(translate(error))


class Jobs:
    """For the event loop's thread only."""

    def __init__(self, most_waiting: int) -> None:
        self._capacity = 1 + most_waiting
        self._open: dict[asyncio.Task[None], Job] = {}
        self._closed = False

    def __len__(self) -> int:
        return len(self._open)

    def add(self, work: Work) -> Job:
        if self._closed:
            raise shutting_down()
        if len(self) >= self._capacity:
            message = "The server's queue is full. Try again later, or start it with a larger --queue."
            raise ApiError(429, "queue_full", message, headers=RETRY_AFTER)
        job = Job(work)
        self._open[job.task] = job
        job.task.add_done_callback(self._open.pop)
        return job

    def close(self) -> None:
        self._closed = True
        for job in reversed(self._open.values()):  # the last first, so that the worker does not start another
            job.stop(shutting_down())
