"""What each operating system says about the cores that this process may use."""

import ctypes
import os
import struct
import sys
from collections.abc import Hashable
from typing import NamedTuple

import psutil

from sfi_gguf.runtime.cgroups import read

_FAST = 0.8  # of the best core's speed. Arm's prime and big cores are both within it.
_LEAST = 4  # a thin laptop may have two fast cores and eight slow ones, and reading needs more than the two


class Cpu(NamedTuple):
    """A logical one."""

    core: Hashable
    speed: int


def count_fast() -> int:
    """The physical cores of the fastest kind among those in the affinity mask, and others up to four in all."""
    if sys.platform == "darwin":
        cpus = [Cpu(core, 1) for core in range(_apple_fast_cores())]
    elif sys.platform == "win32":
        cpus = parse_cpu_sets(_windows_cpu_sets(), psutil.Process().cpu_affinity())
    else:
        cpus = list(map(_linux_cpu, os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else []
    best = max((cpu.speed for cpu in cpus), default=0)
    n_fast = len({cpu.core for cpu in cpus if cpu.speed >= _FAST * best})
    return max(n_fast, min(len({cpu.core for cpu in cpus}), _LEAST)) or psutil.cpu_count(logical=False) or 1


def parse_cpu_sets(records: bytes, allowed: list[int]) -> list[Cpu]:
    """From Windows's SYSTEM_CPU_SET_INFORMATION. A mask covers one group of 64 CPUs, so larger machines ignore it."""
    cpus, at = {}, 0
    while at < len(records):
        size, group, index, core, efficiency_class = struct.unpack_from("<I8xHBB2xB", records, at)
        cpus[group, index] = Cpu((group, core), efficiency_class)
        at += size
    return [cpu for (_, index), cpu in cpus.items() if index in allowed or len(cpus) > 64]


def _linux_cpu(index: int) -> Cpu:
    folder = f"sys/devices/system/cpu/cpu{index}"
    core = read(f"{folder}/topology/thread_siblings_list") or index
    if intel_fast := read("sys/devices/cpu_core/cpus"):  # as "0-7,12"
        spans = [span.split("-") for span in intel_fast.split(",")]
        return Cpu(core, any(int(span[0]) <= index <= int(span[-1]) for span in spans))
    return Cpu(core, int(read(f"{folder}/cpu_capacity") or 1))


def _apple_fast_cores() -> int:
    """0 on a Mac whose cores are all alike."""
    count, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    nothing = None, ctypes.c_size_t(0)
    ctypes.CDLL(None).sysctlbyname(b"hw.perflevel0.physicalcpu", ctypes.byref(count), ctypes.byref(size), *nothing)
    return count.value


def _windows_cpu_sets() -> bytes:
    records, size = ctypes.create_string_buffer(1 << 16), ctypes.c_ulong()
    call = ctypes.CDLL("kernel32").GetSystemCpuSetInformation
    return records.raw[: size.value] if call(records, len(records), ctypes.byref(size), None, 0) else b""
