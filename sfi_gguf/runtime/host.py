"""What this process may use of the machine: memory and cores."""

import ctypes
import sys
from typing import NamedTuple

import psutil

from sfi_gguf.runtime import cgroups, cores


class Ram(NamedTuple):
    total: int
    available: int


def ram() -> Ram:
    """The machine's memory, or what the tightest limit above this process leaves of it."""
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for limit, used in cgroups.memory_limits():
        total, available = min(total, limit), min(available, max(limit - used, 0))
    return Ram(total, available)


def free_addresses() -> int:
    """What `ulimit -v` leaves this process, in bytes. Only Linux holds it to that."""
    if sys.platform != "linux":
        return sys.maxsize
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    return sys.maxsize if limit == psutil.RLIM_INFINITY else max(limit - process.memory_info().vms, 0)


def default_threads() -> int:
    """One for each performance core that this process may use, within its container's quota.

    A second thread on a core only waits for the same memory, and all threads wait for one on a slow core.
    """
    return max(min([cores.count_fast(), *cgroups.cpu_quotas()]), 1)


def give_back_freed_memory() -> None:
    """glibc keeps what is freed in the middle of its heaps, so a server would grow with the largest requests."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
