"""What the process may use of the machine."""

import os
import struct
from types import SimpleNamespace

import psutil
import pytest

from sfi_gguf.runtime import cgroups, cores, host

GB = 1 << 30


def lay_out(monkeypatch, root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "_ROOT", root)


def limited(group, limit, used, file="memory.max"):
    stats = f"anon {used * GB}\nfile {5 * GB}" if "bytes" not in file else f"total_cache 9\ntotal_rss {used * GB}"
    folder = f"sys/fs/cgroup/{group}"
    return {f"{folder}/{file}": str(limit * GB) if limit else "max", f"{folder}/memory.stat": stats}


IN_APP = {"proc/self/cgroup": "0::/user/app"}
IN_VERSION_1 = {"proc/self/cgroup": "5:cpu:/other\n4:memory:/job"}


@pytest.mark.parametrize(
    ("files", "total", "available"),
    [
        ({}, 64, 60),
        (limited("", None, 1), 64, 60),
        (limited("", 8, 1), 8, 7),
        (IN_APP | limited("", 8, 1), 8, 7),
        (IN_APP | limited("user/app", 4, 1), 4, 3),
        (IN_APP | limited("user/app", 4, 1, "memory.high"), 4, 3),
        (IN_APP | limited("user/app", 4, 1) | limited("user", 16, 14), 4, 2),
        (IN_APP | limited("user/app", 4, 5), 4, 0),
        (IN_APP | limited("user/other", 4, 1), 64, 60),
        (IN_VERSION_1 | limited("memory/job", 4, 1, "memory.limit_in_bytes"), 4, 3),
        (IN_VERSION_1 | limited("memory/other", 4, 1, "memory.limit_in_bytes"), 64, 60),
    ],
)
def test_the_tightest_limit_on_memory_counts(monkeypatch, tmp_path, files, total, available):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=60 * GB))
    lay_out(monkeypatch, tmp_path, files)
    assert host.ram() == (total * GB, available * GB)


def topology(siblings, capacities=()):
    files = {f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": text for i, text in enumerate(siblings)}
    return files | {f"sys/devices/system/cpu/cpu{i}/cpu_capacity": str(n) for i, n in enumerate(capacities)}


EIGHT = topology([f"{i % 8},{i % 8 + 8}" for i in range(16)])
HYBRID = topology([*(str(i // 2) for i in range(12)), *"abcdefgh"]) | {"sys/devices/cpu_core/cpus": "0-11"}
NESTED = {"proc/self/cgroup": "0::/user/app", "sys/fs/cgroup/user/app/cpu.max": "max 100000"}


def version_1(quota):
    return {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": quota, "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (EIGHT, range(16), 8),
        (EIGHT, [0, 1, 2], 3),
        (EIGHT, [0, 8, 1, 9], 2),
        ({}, range(6), 6),
        (HYBRID, range(20), 6),
        (HYBRID, range(8, 20), 4),
        (HYBRID, range(12, 20), 8),
        (topology("01234567", [446] * 3 + [871] * 4 + [1024]), range(8), 5),
        (EIGHT | {"sys/fs/cgroup/cpu.max": "250000 100000"}, range(16), 2),
        (EIGHT | {"sys/fs/cgroup/cpu.max": "50000 100000"}, range(16), 1),
        (EIGHT | NESTED, range(16), 8),
        (EIGHT | NESTED | {"sys/fs/cgroup/user/cpu.max": "300000 100000"}, range(16), 3),
        (EIGHT | version_1("400000"), range(16), 4),
        (EIGHT | version_1("-1"), range(16), 8),
    ],
)
def test_threads_on_linux(monkeypatch, tmp_path, files, allowed, expected):
    lay_out(monkeypatch, tmp_path, files)
    monkeypatch.setattr(cores, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert host.default_threads() == expected


def test_windows_names_each_cpus_core_and_class():
    rows = [(0, 0, 1), (1, 0, 1), (2, 2, 1), (3, 3, 0)]
    records = b"".join(struct.pack("<IIIHBBBBB13x", 32, 0, 256 + i, 0, i, core, 0, 0, kind) for i, core, kind in rows)
    assert cores.parse_cpu_sets(records, [0, 1, 3]) == [((0, 0), 1), ((0, 0), 1), ((0, 3), 0)]
