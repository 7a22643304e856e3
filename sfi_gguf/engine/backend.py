"""llama.cpp's process-wide state: its back ends, their devices and its log."""

from __future__ import annotations

import ctypes
import functools
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sfi_gguf._llama_cpp import _logger, llama_cpp
from sfi_gguf.engine import cpu, native

_log = logging.getLogger("sfi_gguf.native")
_thread = threading.local()
_ERROR = 4  # ggml_log_level


class Gpu(NamedTuple):
    name: str
    free: int  # bytes


@functools.cache
def start() -> None:
    llama_cpp.llama_log_set(_on_log, None)
    with logged():
        llama_cpp.llama_backend_init()
        _log.debug("CPU variant: %s", cpu.variant())


def gpus() -> list[Gpu]:
    """The GPUs that this build can use."""
    start()
    found: list[Gpu] = []
    free = ctypes.c_int64()
    with logged():
        while (name := native.get_gpu(len(found), free)) is not None:
            found.append(Gpu(name.decode(errors="replace"), free.value))
    return found


@contextmanager
def logged(*, quiet: bool = True) -> Iterator[list[str]]:
    """Sends what llama.cpp says on this thread to `logging` instead of stderr, and yields a list of its errors.

    Unless `quiet`, it changes nothing.
    """
    outer = getattr(_thread, "errors", None)
    errors: list[str] = []
    _thread.errors = errors if quiet else outer
    try:
        yield errors
    finally:
        _thread.errors = outer


def cause(errors: list[str]) -> str:
    """The first error is the cause, and the others follow from it."""
    return errors[0][:200] if errors else "it gave no reason"


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _on_log(level: int, text: bytes, data: int | None) -> None:
    errors = getattr(_thread, "errors", None)
    if errors is None:
        if not sys.is_finalizing():
            _logger.llama_log_callback(level, text, data)  # a drop-in `Llama` prints as its `verbose` says
    elif (line := text.decode(errors="replace").strip()) not in ("", "."):
        _log.debug("%s", line)
        if level == _ERROR:
            errors.append(line)
