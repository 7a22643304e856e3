"""Refuses work that the disk has no room for, before it starts."""

import os
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sfi_gguf.errors import ModelError

_SPARE = 32_000_000  # bytes, for what a need leaves out: a GGUF file's header is mostly its vocabulary


class Need(NamedTuple):
    folder: Path  # it may not exist yet
    n_bytes: int
    variable: str  # of the environment, which moves the folder


def check_room(name: str, *needs: Need) -> None:
    """Needs on one disk add up. A disk that does not tell its size passes."""
    by_disk: dict[int, list[Need]] = defaultdict(list)
    free: dict[int, int] = {}
    for need in (need for need in needs if need.n_bytes):
        with suppress(OSError):
            folder = _nearest_existing(need.folder)
            usage, disk = shutil.disk_usage(folder), folder.stat().st_dev
            if usage.total:
                by_disk[disk].append(need)
                free[disk] = usage.free
    for disk, together in by_disk.items():
        if (n_bytes := sum(need.n_bytes for need in together) + _SPARE) > free[disk]:
            folders = " and ".join(str(need.folder) for need in together)
            variables = " or ".join(need.variable for need in together)
            raise ModelError(
                f"{name} needs {spoken_size(n_bytes)} in {folders}, and the disk has {spoken_size(free[disk])} free; "
                f"make room, or set {variables} to a folder on another disk"
            )


def _nearest_existing(folder: Path) -> Path:
    return next((path for path in (folder, *folder.parents) if os.path.exists(path)), folder)  # noqa: PTH110


def spoken_size(n_bytes: int) -> str:
    return f"{n_bytes / 1e9:,.2f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:.0f} MB"
