"""The requests that run or wait, and the bound on them. Their order, and the buffer of a reply, are the model's."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from sfi_gguf.chat.events import Event
from sfi_gguf.server.errors import RETRY_AFTER, ApiError, shutting_down, translate


class Done(NamedTuple):
    outcome: Any


Updates: TypeAlias = AsyncGenerator[tuple[int, Event] | Done, None]
Work: TypeAlias = Callable[["Job"], Updates]
Update: TypeAlias = Literal["accepted"] | tuple[int, Event] | Done | ApiError


class Job:
    """Its updates are "accepted", and those of its work up to Done. An ApiError can end them at any point.

    The work says in `needs_model` when it has nothing left to run, so that a slow client keeps no place in the queue.
    """

    def __init__(self, work: Work) -> None:
        self.needs_model: Callable[[], bool] = lambda: True
        self._updates = work(self)
        self._next: asyncio.Task[Update] | None = None
        self._news: asyncio.Future[Update] = asyncio.Future()  # comes before any update of the work
        self._is_accepted = self._has_ended = False

    @property
    def is_open(self) -> bool:
        return not self._has_ended and self.needs_model()

    def accept(self, *_: object) -> None:
        """The prompt has passed the model's checks."""
        if not (self._is_accepted or self._has_ended):
            self._is_accepted = True
            self._tell("accepted")

    async def next(self, seconds: float) -> Update | None:
        """None if that time passes without one."""
        if not self._news.done():
            self._next = self._next or asyncio.create_task(self._pull())
            await asyncio.wait([self._news, self._next], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if self._news.done():
            news, self._news = self._news, asyncio.Future()
            return news.result()
        if not (self._next and self._next.done()):
            return None
        pulled, self._next = self._next, None
        return pulled.result()

    def stop(self, why: ApiError) -> None:
        """Frees the model. Work that is complete is left as it is."""
        if self.is_open:
            self._has_ended = True
            self._tell(why)
            if self._next:
                self._next.cancel()
            self._next = asyncio.create_task(self._close(why, self._next))

    def _tell(self, news: Update) -> None:
        if self._news.done():
            self._news = asyncio.Future()
        self._news.set_result(news)

    async def _pull(self) -> Update:
        try:
            update: Update = await anext(self._updates)
        except Exception as error:
            update = translate(error)
        self._has_ended |= isinstance(update, Done | ApiError)
        return update

    async def _close(self, why: ApiError, pulling: asyncio.Task[Update] | None) -> Update:
        if pulling:  # if it was cancelled before it began, the work has heard nothing
            await asyncio.wait([pulling])
        await self._updates.aclose()
        return why


class Jobs:
    """For the event loop's thread only."""

    def __init__(self, capacity: Callable[[], int]) -> None:
        self._capacity = capacity
        self._all: list[Job] = []
        self._closed = False

    def __len__(self) -> int:
        self._all = [job for job in self._all if job.is_open]
        return len(self._all)

    def add(self, work: Work) -> Job:
        if self._closed:
            raise shutting_down()
        if len(self) >= self._capacity():
            message = "The server's queue is full. Try again later, or start it with a larger --queue."
            raise ApiError(429, "queue_full", message, headers=RETRY_AFTER)
        self._all.append(job := Job(work))
        return job

    def close(self) -> None:
        self._closed = True
        for job in reversed(self._all):  # the last first, so that the model does not start another
            job.stop(shutting_down())
