"""Writes files so that a kill or a full disk leaves the old one whole, and only the user can read them."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_SUFFIX = ".sfi-part"
_ABANDONED_AFTER = 600  # seconds since a draft was last written to


def write_atomic(path: str | os.PathLike[str], data: bytes) -> None:
    with replacing(Path(path)) as draft:
        draft.write_bytes(data)


@contextlib.contextmanager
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
    prefix = f".{path.name[:40]}."
    remove_drafts(path.parent, prefix)
    descriptor, name = tempfile.mkstemp(_SUFFIX, prefix, path.parent)
    os.close(descriptor)
    draft = Path(name)
    try:
        yield draft
        if durable:
            with draft.open("ab") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path, prefix: str = ".") -> None:
    """Those that a killed process left."""
    for draft in folder.glob(f"{glob.escape(prefix)}*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                draft.unlink()
