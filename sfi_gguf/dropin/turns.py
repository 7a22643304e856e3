"""Lets threads take turns at one `Llama`, in the order that they came."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple, TypeVar

PATIENCE = 2.0  # seconds that a stream keeps its turn while nobody reads from it
_POLL = 0.1  # seconds; on Windows, Ctrl-C does not interrupt a wait

Item = TypeVar("Item")
Sent = TypeVar("Sent")


class _Paused(NamedTuple):
    stream: object
    thread: int  # that read from it last
    until: float


class Turns:
    """A stream's turn outlasts its pauses, but not for ever: its reader may have left without closing it."""

    def __init__(self) -> None:
        self.n_taken_over = 0  # times that a paused stream lost its turn to another thread
        self._changed = threading.Condition()
        self._queue: deque[object] = deque()
        self._running: int | None = None  # a thread
        self._paused: _Paused | None = None
        self._put_off: list[Callable[[], None]] = []  # until the running call ends

    @contextmanager
    def take(self, stream: object = None, *, urgent: bool = False) -> Iterator[None]:
        """An `urgent` caller waits only for the call that is running."""
        me = threading.get_ident()
        if self._running == me:
            yield
            return
        try:
            self._wait(me, stream, urgent)
            try:
                yield
            finally:
                while self._put_off:
                    self._put_off.pop()()
        finally:
            with self._changed:
                if self._running == me:
                    self._running = None
                    if stream is not None:
                        self._paused = _Paused(stream, me, time.monotonic() + PATIENCE)
                self._changed.notify_all()

    def between_calls(self, action: Callable[[], None]) -> None:
        """From inside the running call, as in a callback or a signal handler, it is put off until that call ends."""
        with self.take(urgent=True):
            self._put_off.append(action)

    def through(self, stream: Generator[Item, Sent | None, None]) -> Generator[Item, Sent | None, None]:
        """Any thread may ask for the next item."""
        sent = None
        try:
            with closing(stream):
                while True:
                    with self.take(stream):
                        try:
                            item = stream.send(sent)
                        except StopIteration:
                            return
                    sent = yield item
        finally:
            with self._changed:
                if self._paused and self._paused.stream is stream:
                    self._paused = None
                    self._changed.notify_all()

    def _wait(self, me: int, stream: object, urgent: bool) -> None:
        with self._changed:
            self._queue.append(ticket := object())
            try:
                while True:
                    paused = self._paused
                    goes_on = paused is not None and (paused.stream is stream or paused.thread == me)
                    is_next = self._queue[0] is ticket and not (paused and time.monotonic() < paused.until)
                    if self._running is None and (urgent or goes_on or is_next):
                        break
                    self._changed.wait(_POLL)
            finally:
                self._queue.remove(ticket)
            self._running = me
            if paused and not goes_on:
                self._paused = None
                self.n_taken_over += 1
