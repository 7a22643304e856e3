"""The limits that Linux puts on this process: those of its own cgroup and of each one above it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
# Where memory is accounted, its limits, and the counters of what cannot be dropped like page cache. Versions 2 and 1.
_MEMORY = (
    ("sys/fs/cgroup", ("memory.max", "memory.high"), ("anon", "shmem")),
    ("sys/fs/cgroup/memory", ("memory.limit_in_bytes",), ("total_rss", "total_shmem")),
)


def read(path: str) -> str:
    """One of the kernel's files, or nothing."""
    try:
        return (_ROOT / path).read_text(errors="replace").strip()
    except OSError:
        return ""


def cpu_quotas() -> Iterator[int]:
    """In whole cores. Past one, all threads are stopped."""
    for group in _groups("cpu"):
        version_1 = [read(f"sys/fs/cgroup/cpu/{group}/cpu.cfs_{name}_us") for name in ("quota", "period")]
        with contextlib.suppress(ValueError):  # no file, or "max"
            quota, period = map(int, read(f"sys/fs/cgroup/{group}/cpu.max").split() or version_1)
            if quota > 0:
                yield quota // period


def memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit, and the bytes that are in use under it."""
    for group in _groups("memory"):
        for mount, files, counters in _MEMORY:
            for limit in filter(str.isdigit, (read(f"{mount}/{group}/{file}") for file in files)):
                stats = (line.partition(" ") for line in read(f"{mount}/{group}/memory.stat").splitlines())
                yield int(limit), sum(int(value) for name, _, value in stats if name in counters)


def _groups(controller: str) -> set[PurePosixPath]:
    """A container may see its own group as the root, whatever name it is told."""
    groups = {PurePosixPath()}
    for line in read("proc/self/cgroup").splitlines():
        *_, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(name.lstrip("/"))
            groups |= {own, *own.parents}
    return groups
