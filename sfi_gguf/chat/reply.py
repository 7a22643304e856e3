"""A reply as its readers see it, on any thread or event loop."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import os
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, NamedTuple, TypeAlias

from sfi_gguf.chat.events import Event, Piece, Result
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.threads import check_process

OnProgress: TypeAlias = Callable[[int, int], object]

_POLL = 0.2  # seconds; on Windows, Ctrl-C does not interrupt a wait

UNSTARTED = Result(
    text="",
    reasoning="",
    tool_calls=(),
    finish_reason="cancelled",
    prompt_tokens=0,
    cached_tokens=0,
    reply_tokens=0,
    prompt_seconds=0.0,
    reply_seconds=0.0,
    dropped_messages=0,
    sfi=SfiStats(),
)


class Progress(NamedTuple):
    done: int
    total: int


Item: TypeAlias = Event | Progress | BaseException


class Channel:
    """The model's end of a reply. It keeps every item, so that the model never waits for a reader.

    While it `waits` for the model, a cancel ends it at once.
    """

    def __init__(self, *, waits: bool) -> None:
        self.cancelled = ctypes.c_int32()  # llama.cpp reads it between nodes
        self.ended = threading.Event()
        self.items: list[Item] = []
        self.seconds_left: float | None = None
        self.n_pictures = 0
        self.wakers: set[Callable[[], object]] = set()
        self._unclaimed = [True] * waits
        self.process = os.getpid()

    def claim(self) -> bool:
        """True for the first who asks: the model, or whoever cancels it in the queue."""
        try:
            return self._unclaimed.pop()
        except IndexError:
            return False

    def put(self, item: Piece | Progress) -> None:
        self.items.append(item)
        self._wake()

    def end(self, outcome: Result | BaseException) -> None:
        self.items.append(outcome)
        self.ended.set()
        self._wake()

    def cancel(self) -> None:
        self.cancelled.value = 1
        if self.claim():
            self.end(UNSTARTED)

    def _wake(self) -> None:
        for wake in self.wakers.copy():
            with contextlib.suppress(RuntimeError):  # its event loop was closed
                wake()


class Reply:
    """A reply that is queued, being written or done.

    `for` and `async for` give its `Text`, `Reasoning` and `ToolCall` pieces from the first, then its `Result`.
    Leaving such a loop early cancels it. `await reply` is `reply.result()` for asyncio.
    """

    def __init__(self, channel: Channel, on_progress: OnProgress | None, model: object) -> None:
        self._channel = channel
        self._on_progress = on_progress
        self._model = model  # a model that nothing refers to closes itself
        self._n_reported = 0

    @property
    def done(self) -> bool:
        """Whether it has ended, so that reading it will not wait."""
        return self._channel.ended.is_set()

    @property
    def seconds_left(self) -> float | None:
        """An estimate of the time until the prompt has been read. None before its first batch."""
        return self._channel.seconds_left

    @property
    def pictures_to_read(self) -> int:
        """The pictures and scanned pages that are not cached. It is known from the first call of `on_progress`."""
        return self._channel.n_pictures

    def cancel(self) -> None:
        """Ends the reply within about a second, with what was written so far. Any thread may call it."""
        self._channel.cancel()

    def result(self) -> Result:
        """Waits for the end."""
        *_, result = self
        assert isinstance(result, Result)
        return result

    def __await__(self) -> Generator[Any, None, Result]:
        async def last() -> Result:
            *_, result = [event async for event in self]
            assert isinstance(result, Result)
            return result

        return last().__await__()

    def __iter__(self) -> Iterator[Event]:
        changed = threading.Event()
        with contextlib.closing(self._follow(changed.set)) as events:
            for event in events:
                if event is not None:
                    yield event
                elif changed.wait(_POLL):
                    changed.clear()

    def __aiter__(self) -> AsyncIterator[Event]:
        changed, loop = asyncio.Event(), asyncio.get_running_loop()
        return _AsyncEvents(self._follow(lambda: loop.call_soon_threadsafe(changed.set)), changed)

    def _follow(self, wake: Callable[[], object]) -> Generator[Event | None, None, None]:
        """Yields None where the reader has to wait for `wake`."""
        items, at = self._channel.items, 0
        self._channel.wakers.add(wake)
        try:
            while not (at and isinstance(items[at - 1], Result)):
                if at == len(items):
                    check_process(self._channel.process)
                    yield None
                    continue
                item, at = items[at], at + 1
                if isinstance(item, BaseException):
                    raise item
                if not isinstance(item, Progress):
                    yield item
                elif self._on_progress and at > self._n_reported:
                    self._n_reported = at
                    self._on_progress(*item)
        finally:
            self._channel.wakers.discard(wake)
            self._on_progress = None  # it may be what raised
            self._channel.cancel()


class _AsyncEvents(AsyncIterator[Event]):
    """Not an async generator, which after a `break` would go on until its loop next runs."""

    def __init__(self, events: Generator[Event | None, None, None], changed: asyncio.Event) -> None:
        self._events = events
        self._changed = changed

    async def __anext__(self) -> Event:
        try:
            for event in self._events:
                if event is not None:
                    return event
                await self._changed.wait()
                self._changed.clear()
        except BaseException:
            self._events.close()
            raise
        raise StopAsyncIteration
