"""Runs work that cannot be interrupted, such as moving gigabytes of KV, so that a cancelled reply need not wait."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from sfi_gguf.engine import backend
from sfi_gguf.engine.context import Cancel
from sfi_gguf.threads import start_daemon

T = TypeVar("T")

_POLL = 0.1  # seconds


class Abandoned(Exception):
    """The reply was cancelled. The work goes on, and later replies get what it makes."""


class Aside:
    """For one thread, which must `wait` before it touches anything that the work does."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def run(self, work: Callable[[], T], cancel: Cancel) -> T:
        future: Future[T] = Future()

        def job() -> None:
            try:
                with backend.logged():
                    future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        self.wait()
        self._thread = start_daemon(job, "sfi-gguf-aside")
        while not wait([future], _POLL).done:
            if cancel.value:
                raise Abandoned
        return future.result()

    def wait(self) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
