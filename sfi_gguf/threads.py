"""Starting threads. Python raises a bare RuntimeError where there is no room for a stack."""

from __future__ import annotations

import asyncio
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from sfi_gguf.errors import ModelError

T = TypeVar("T")

_HEADROOM = 24 << 20  # bytes: a stack, and room to begin
_NO_THREAD = "there is no memory for another thread, or there are too many; close other programs, or raise the limit"


@contextmanager
def starting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if str(error) != "can't start new thread":
            raise
        raise ModelError(_NO_THREAD) from error


def check_process(process: int) -> None:
    """A fork copies only the thread that calls it, so a model's would never answer."""
    if os.getpid() != process:
        raise ModelError("the model was loaded before this process was forked; load it in the child, or use spawn")


def start_daemon(target: Callable[[], object], name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    try:  # glibc ends the process if a new thread finds no page for a library's thread-local data
        mmap.mmap(-1, _HEADROOM).close()
    except OSError as error:
        raise ModelError(_NO_THREAD) from error
    with starting():
        thread.start()
    return thread


async def to_thread(function: Callable[..., T], *args: object, **keywords: object) -> T:
    with starting():
        return await asyncio.to_thread(function, *args, **keywords)
