"""What this process may use of the machine: memory and cores."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil

# The limit, and the counter of memory that is not page cache, in cgroups 2 and 1.
_CGROUPS = (("/sys/fs/cgroup", "memory.max", "anon"), ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"))


class Ram(NamedTuple):
    total: int
    available: int


def ram() -> Ram:
    """The machine's memory, or the container's if that is less."""
    memory = psutil.virtual_memory()
    for folder, limit_file, counter in _CGROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):
            limit = int(Path(folder, limit_file).read_text())
            if limit < memory.total:
                used = dict(line.split() for line in Path(folder, "memory.stat").read_text().splitlines())[counter]
                return Ram(limit, min(memory.available, limit - int(used)))
    return Ram(memory.total, memory.available)


def default_threads() -> int:
    """The physical cores that this process may use: a second thread on a core only waits for the same memory."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else _windows_affinity() or logical
    return min(allowed, int(psutil.cpu_count(logical=False) or logical))


def _windows_affinity() -> int:
    return len(psutil.Process().cpu_affinity()) if psutil.WINDOWS else 0
