"""What this process may use of the machine: memory and cores."""

import ctypes
import sys
from typing import NamedTuple

import psutil

from sfi_gguf.runtime import cgroups, cores

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as in malloc.h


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


def map_large_blocks() -> None:
    """For a process of our own that makes many contexts, each with 20 MB that it hardly touches.

    Once it has freed such a block, glibc takes the next from its heap, where the pages are resident already.
    """
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(_MMAP_THRESHOLD, 4 << 20)
        set_option(_TRIM_THRESHOLD, 8 << 20)  # which no longer follows the other
