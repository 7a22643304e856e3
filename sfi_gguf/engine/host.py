"""What this process may use of the machine: memory and cores."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import psutil

from sfi_gguf.engine import cores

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
    """One for each performance core that this process may use, within its container's quota.

    A second thread on a core only waits for the same memory, and all threads wait for one on a slow core.
    """
    return max(min([cores.count_fast(), *cores.quotas()]), 1)
