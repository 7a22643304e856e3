"""The one thread that uses a model. It serves jobs in the order they come."""

from __future__ import annotations

import logging
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from sfi_gguf.chat.events import Result
from sfi_gguf.chat.reply import Channel, check_process
from sfi_gguf.engine import backend
from sfi_gguf.engine.context import Cancel
from sfi_gguf.errors import ModelError
from sfi_gguf.threads import start_daemon

T = TypeVar("T")

_log = logging.getLogger("sfi_gguf")


class Worker:
    """`tidy` runs after each reply has been delivered, and `finish` last of all. Ctrl-C at closing sets `hurry`."""

    def __init__(self, *, tidy: Callable[[], None], finish: Callable[[], None], hurry: Cancel) -> None:
        self._hurry = hurry
        self._ended = threading.Event()  # `join` cannot be called again after Ctrl-C
        self._tidy = tidy
        self._finish = finish
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._errands: deque[Callable[[], None]] = deque()
        self._channels: dict[Channel, None] = {}  # in order
        self._lock = threading.RLock()  # a finalizer may come in while it is held
        self._closed = False
        self._process = os.getpid()
        # A daemon, because Python waits for other threads before it runs the finalizer that ends this one.
        self._thread = start_daemon(self._serve, "sfi-gguf")

    def stream(self, write: Callable[[Channel], Result]) -> Channel:
        check_process(self._process)
        channel = Channel(write)

        def job() -> None:
            try:
                if claimed := channel.claim():
                    try:
                        channel.end(claimed(channel))
                    except BaseException as error:
                        channel.end(error)
                    self._tidy()
            finally:
                self._channels.pop(channel)

        with self._lock:
            self._put(job, channel)
        return channel

    def waiting(self) -> list[Channel]:
        """The replies that have not been started, the oldest first."""
        return [channel for channel in self._channels.copy() if channel.work]

    def call(self, function: Callable[[], T]) -> T:
        """An errand: it does not wait for replies to end, but runs between two of their steps."""
        check_process(self._process)
        future: Future[T] = Future()

        def job() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        with self._lock:
            self._put(self.run_errands)
            self._errands.append(job)
        return future.result()

    def run_errands(self) -> None:
        while True:
            with self._lock:
                if not self._errands:
                    return
                errand = self._errands.popleft()
            errand()

    def post(self, job: Callable[[], None]) -> None:
        """Does not wait, and does nothing once closed."""
        self._jobs.put(job)

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self._closed = True
            self._jobs.put(None)
        for channel in self._channels.copy():
            channel.cancel()
        if threading.current_thread() is self._thread:
            return
        self._hurry.value |= isinstance(sys.exc_info()[1], KeyboardInterrupt)
        try:
            self._wait()
        except KeyboardInterrupt:
            self._hurry.value = 1
            self._wait()
            raise

    def _wait(self) -> None:
        while self._thread.is_alive() and not self._ended.wait(0.2):  # on Windows, Ctrl-C does not interrupt a wait
            pass
        self._thread.join()

    def _put(self, job: Callable[[], None], channel: Channel | None = None) -> None:
        if self._closed:
            raise ModelError("the model is closed; open it again")
        if channel:
            self._channels[channel] = None
        self._jobs.put(job)

    def _serve(self) -> None:
        while self._serve_one():
            pass
        with backend.logged():
            self._finish()
        self._ended.set()

    def _serve_one(self) -> bool:
        """A function of its own, so that a finished job does not keep its model alive while this waits."""
        job = self._jobs.get()
        if job is None:
            return False
        try:
            with backend.logged():
                job()
        except Exception:
            _log.exception("a background job failed")
        return True
