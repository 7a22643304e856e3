"""llama.cpp's process-wide state: its back ends, their devices and its log."""

from __future__ import annotations

import ctypes
import functools
import itertools
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sfi_gguf._llama_cpp import _logger, llama_cpp
from sfi_gguf._llama_cpp._ggml import libggml, libggml_base_path
from sfi_gguf.errors import InputError, ModelError
from sfi_gguf.runtime import native

NO_MEMORY = "out of memory"

_log = logging.getLogger("sfi_gguf.native")
_thread = threading.local()
_ERROR = 4  # ggml_log_level
_ALLOCATION = re.compile(r"bad.alloc|out of memory|(failed|unable) to allocate|allocate memory|mem_buffer != NULL")
_VARIABLE = "SFI_GGUF_CPU_VARIANT"
_get_variant = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int32)(("sfi_get_cpu_variant", libggml))


class Gpu(NamedTuple):
    name: str
    free: int  # bytes
    integrated: bool = False  # its memory is the host's
    backend: str = ""
    problem: str | None = None  # why no model will use it
    driver: int = 0  # its version, where it does not come with the system


@functools.cache
def start() -> None:
    llama_cpp.llama_log_set(on_log, None)
    with logged():
        llama_cpp.llama_backend_init()
        _log.debug("CPU variant: %s", cpu_variant())


def cpu_variant() -> str:
    """The name of the CPU back end in use. Raises if there is none, or if it is not the one that was asked for."""
    names: list[str] = [name.decode() for name in itertools.takewhile(bool, map(_get_variant, itertools.count()))]
    if not names:
        raise ModelError(f"{libggml_base_path} has no CPU back end that this machine can run; install sfi-gguf again")
    forced = os.environ.get(_VARIABLE) or names[0]
    if forced not in names:
        raise InputError(f"{_VARIABLE} must be one of {', '.join(names)} for this install and CPU, not {forced!r:.60}")
    if forced != names[0]:
        raise InputError(f"{names[0]} is in use already; set {_VARIABLE}={forced} before the first model is loaded")
    return forced


def built() -> list[str]:
    """The back ends in this install, whether or not they can start here."""
    names = {path.stem.split("-")[2] for path in libggml_base_path.glob("*sfi-ggml-*")}
    return sorted(names - {"base"})


def gpus() -> list[Gpu]:
    """The GPUs that a model would use. Asking wakes them, and may take some of their memory."""
    return [gpu for gpu in all_gpus() if not gpu.problem]


def all_gpus() -> list[Gpu]:
    """With those on which this build cannot run."""
    start()
    found: list[Gpu] = []
    with logged():
        while native.get_gpu(len(found), gpu := native.Gpu()):
            name, problem = gpu.name.decode(errors="replace"), gpu.problem and gpu.problem.decode()
            found.append(Gpu(name, gpu.free_bytes, bool(gpu.integrated), gpu.backend.decode(), problem, gpu.driver))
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
    if any(map(_ALLOCATION.search, errors)):
        return NO_MEMORY
    return errors[0][:200] if errors else "it gave no reason"


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def on_log(level: int, text: bytes, data: int | None) -> None:
    errors = getattr(_thread, "errors", None)
    if errors is None:
        if not sys.is_finalizing():
            _logger.llama_log_callback(level, text, data)  # a drop-in `Llama` prints as its `verbose` says
    elif (line := text.decode(errors="replace").strip()) not in ("", "."):
        _log.debug("%s", line)
        if level == _ERROR:
            errors.append(line)
