"""What a benchmark needs to know about the machine."""

from __future__ import annotations

import platform
import re
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from sfi_gguf.errors import InputError
from sfi_gguf.runtime import backend, native
from sfi_gguf.threads import starting

_BUFFER_BYTES = 1 << 30  # well beyond any cache
_ROUNDS = 50_000  # some tens of milliseconds


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def read_bandwidth(threads: int) -> float:
    """Bytes a second that `threads` threads read from memory."""

    def stream(part: np.ndarray) -> int:
        native.stream(part.ctypes.data, part.nbytes)
        return part.nbytes

    return _best_pace(stream, np.array_split(np.ones(_BUFFER_BYTES // 4, np.float32), threads))


def peak_operations(threads: int) -> float:
    """Multiplications and additions of bytes that they do in a second."""
    return _best_pace(native.multiply, [_ROUNDS] * threads)


def _best_pace(work: Callable[[Any], int], parts: Sequence[Any]) -> float:
    """Of several passes, with a thread for each part."""
    backend.start()
    best = 0.0
    with starting(), ThreadPoolExecutor(len(parts)) as pool:
        for _ in range(8):
            start = time.perf_counter()
            best = max(best, sum(pool.map(work, parts)) / (time.perf_counter() - start))
    return best


def gpu_names() -> str:
    return ", ".join(f"{gpu.name} ({gpu.backend})" for gpu in backend.gpus())


def read_gpu_bandwidth(_threads: int) -> float:
    """The same for the first GPU and its own memory."""
    backend.start()
    with backend.logged():
        bandwidth: float = native.measure_gpu_bandwidth()
    if not bandwidth:
        raise InputError("the GPU has not the 0.6 GB free that measuring its bandwidth takes")
    return bandwidth


def peak_memory() -> int:
    """This process's largest resident size, in bytes."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    # Linux's ru_maxrss starts from the peak of the parent process.
    status = Path("/proc/self/status")
    if status.exists() and (own := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return 1024 * int(own[1])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
