"""Writes files so that a kill or a full disk leaves the old one whole, and only the user can read them.

A file is first written under a temporary name. Its writer holds a lock beside it, which the system frees when
the writer dies.
"""

from __future__ import annotations

import errno
import glob
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_SUFFIX, _LOCK_SUFFIX = ".sfi-part", ".sfi-lock"
_ABANDONED_AFTER = 600  # seconds since its last write, where the file system has no locks


def write_atomic(path: str | os.PathLike[str], data: bytes) -> None:
    with replacing(Path(path)) as temporary:
        temporary.write_bytes(data)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields an empty file, which takes the place of `path` if the body does not raise.

    Unless `durable`, it does not wait for the disk, so a power cut may leave the new file damaged.
    """
    path = Path(os.path.realpath(path))  # a link stays a link
    if path.is_symlink():
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
    if path.exists() and not path.is_file():
        raise OSError(0, "it is not a regular file", str(path))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with temporary_for(path) as temporary:
        temporary.touch(0o600, exist_ok=False)
        yield temporary
        if durable:
            with temporary.open("ab") as file:
                os.fsync(file.fileno())
        temporary.replace(path)


@contextmanager
def temporary_for(path: Path) -> Iterator[Path]:
    """Yields an unused name beside `path`, for a file or a folder. What is left under that name is removed."""
    remove_abandoned(path.parent, path.name)
    temporary = path.with_name(f"{_prefix(path.name)}{secrets.token_hex(6)}{_SUFFIX}")
    with _owning(temporary):
        try:
            yield temporary
        finally:
            _remove(temporary)


def abandoned(folder: Path, name: str = "") -> Iterator[Path]:
    """The temporaries that killed processes left in `folder`: all, or those of the file `name`."""
    temporaries: list[Path] = []
    with suppress(OSError):
        temporaries += folder.glob(f"{glob.escape(_prefix(name)) if name else ''}*{_SUFFIX}")
    for temporary in temporaries:
        with suppress(Timeout, FileNotFoundError), _owning(temporary) as has_lock:
            age = time.time() - temporary.lstat().st_mtime  # raises if its writer has just finished
            if has_lock or age > _ABANDONED_AFTER:
                yield temporary


def remove_abandoned(folder: Path, name: str = "") -> None:
    for temporary in abandoned(folder, name):
        _remove(temporary)


@contextmanager
def locked(path: Path, timeout: float) -> Iterator[bool]:
    """Keeps out other processes and threads, or yields False where no lock can be made. Raises Timeout (in seconds)."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, timeout, mode=0o600))
            has_lock = True
        except Timeout:
            raise
        except (OSError, NotImplementedError):
            has_lock = False  # if the folder cannot be written to, the body finds that out
        yield has_lock


@contextmanager
def _owning(temporary: Path) -> Iterator[bool]:
    """A temporary file's name is never used again, so its lock's file can go with it."""
    lock, is_ours = temporary.with_suffix(_LOCK_SUFFIX), False
    try:
        with locked(lock, timeout=0) as has_lock:
            is_ours = True
            yield has_lock
    finally:
        if is_ours:
            _remove(lock)  # Windows cannot while it is held


def _prefix(name: str) -> str:
    return f".{name[:40]}."


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
