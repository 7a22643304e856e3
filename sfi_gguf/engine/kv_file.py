"""A context's KV on disk. It is only a cache: whatever is wrong with one, it is a miss. See docs/formats.md."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sfi_gguf.atomic import replacing
from sfi_gguf.engine.checkpoints import Checkpoints
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.runner import Cancel
from sfi_gguf.models.names import parts_of

FORMAT_VERSION = 3  # a file has the lowest that can hold it: 2 has sparsely read rows, and 3 pictures
KEEP_FREE = 2 << 30  # bytes of the disk that a cache never takes

_MAGIC = b"SFI-KV\r\n"
_FOOTER = struct.Struct("<II8s")  # the index's length, a CRC-32 of all that comes before the footer, the magic
_MAX_INDEX = 64 << 20
_CHUNK = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 1024, 4096


@dataclass(frozen=True)
class KvFile:
    path: Path
    stat: os.stat_result
    key: str  # stands for the weights and the settings that the KV depends on
    model: str
    tokens: list[int]
    n_prompt: int  # the rest is a reply
    state_bytes: int
    checkpoints: list[tuple[int, int]]  # tokens and bytes
    pins: dict[str, int]
    first_sparse: int | None = None  # as `Context.first_sparse`
    marks: frozenset[str] | None = None  # stand for the texts that it holds; None if that is not known

    def is_current(self) -> bool:
        """Whether `path` is still this file."""
        try:
            now = self.path.stat()
        except OSError:
            return False
        return os.path.samestat(self.stat, now) and self.stat.st_size == now.st_size

    def most_kept(self, n: int, *, dense: bool = False) -> int:
        """As `Context.most_kept`, once loaded."""
        if dense and self.first_sparse is not None:
            n = min(n, self.first_sparse)
        if not self.checkpoints or n == len(self.tokens):
            return n
        return max((at for at, _ in self.checkpoints if at <= n), default=0)


def fingerprint(model: Path) -> str:
    """Hashes samples from all over the weights: all of them would take longer than the cache saves."""
    digest = hashlib.sha256()
    for part in parts_of(model.name):
        with (model.parent / part).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(f"{size}".encode() + file.read(_CHUNK))
            for i in range(1, _SAMPLES + 1):
                file.seek(max(size - _SAMPLE_BYTES, 0) * i // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def version_of(context: Context) -> int:
    return 3 if min(context.tokens, default=0) < 0 else 1 if context.first_sparse is None else 2


def size_of(context: Context) -> int:
    """The bytes that `write` takes at most, unless there are hundreds of marks."""
    checkpoints = sum(map(len, context.checkpoints.states.values()))
    return context.file_size() + checkpoints + 12 * len(context.tokens) + 8192


def write(
    path: Path,
    context: Context,
    *,
    key: str,
    model: str,
    n_prompt: int,
    marks: frozenset[str] | None = None,
    cancel: Cancel | None = None,
) -> None:
    """Raises OSError, also if it is cancelled."""
    cancel = Cancel() if cancel is None else cancel
    with replacing(path, durable=False) as temporary:  # a sync cannot be cancelled, and the checksum finds damage
        _check_room(temporary, size_of(context))
        n_bytes = context.save(temporary, cancel)
        if not n_bytes or n_bytes != temporary.stat().st_size:
            raise OSError(errno.EIO, "the write was cut short")
        states = context.checkpoints.states
        index = {
            "format_version": version_of(context),
            "key": key,
            "model": model,
            "tokens": context.tokens,
            "n_prompt": n_prompt,
            "pins": context.checkpoints.pins,
            "first_sparse": context.first_sparse,
            "marks": None if marks is None else sorted(marks),
            "state_bytes": n_bytes,
            "checkpoints": [(n_tokens, len(state)) for n_tokens, state in states.items()],
        }
        with temporary.open("r+b") as file:
            file.seek(n_bytes)
            file.writelines(state.data for state in states.values())
            n_index = file.write(json.dumps(index, separators=(",", ":")).encode())
            if (crc := _crc(file, file.tell(), cancel)) is None:
                raise OSError(errno.EIO, "the write was cut short")
            file.write(_FOOTER.pack(n_index, crc, _MAGIC))


def copy(source: Path, path: Path) -> None:
    """Raises OSError."""
    with replacing(path) as temporary:
        _check_room(temporary, source.stat().st_size)
        shutil.copyfile(source, temporary)


def peek(path: Path) -> KvFile | None:
    """Reads only the index."""
    try:
        with path.open("rb") as file:
            n_index, _, magic = _footer(file)
            if magic != _MAGIC or n_index > _MAX_INDEX:
                return None
            file.seek(-_FOOTER.size - n_index, os.SEEK_END)
            index = json.loads(file.read(n_index))
            if index["format_version"] not in range(1, FORMAT_VERSION + 1):
                return None
            first_sparse = index["first_sparse"] if index["format_version"] > 1 else None
            return KvFile(
                path=path,
                stat=os.fstat(file.fileno()),
                key=str(index["key"]),
                model=str(index["model"]),
                tokens=list(map(int, index["tokens"])),
                n_prompt=int(index["n_prompt"]),
                state_bytes=int(index["state_bytes"]),
                checkpoints=[(int(n_tokens), int(size)) for n_tokens, size in index["checkpoints"]],
                pins={name: int(n_tokens) for name, n_tokens in dict(index["pins"]).items()},
                first_sparse=None if first_sparse is None else max(int(first_sparse), 0),
                marks=None if index.get("marks") is None else frozenset(map(str, index["marks"])),
            )
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None


def load(found: KvFile, context: Context, cancel: Cancel) -> bool:
    """Fills `context`, which is large enough. A file that fails its checksum leaves it as it was."""
    try:
        with found.path.open("rb") as file:
            _, crc, _ = _footer(file)
            if _crc(file, found.stat.st_size - _FOOTER.size, cancel) != crc:
                return False
            context.clear()  # its own checkpoints go before the file's come
            file.seek(found.state_bytes)
            states = {n_tokens: np.frombuffer(file.read(size), np.uint8) for n_tokens, size in found.checkpoints}
    except (OSError, ValueError):
        return False
    n_bytes = context.load(found.path, list(found.tokens), Checkpoints(states, found.pins), found.first_sparse, cancel)
    # llama.cpp opened the path for itself, and another process may have replaced the file since `peek`.
    if n_bytes != found.state_bytes or not found.is_current():
        context.clear()
    return bool(context.tokens)


def _check_room(temporary: Path, n_bytes: int) -> None:
    if shutil.disk_usage(temporary.parent).free < n_bytes + KEEP_FREE:
        raise OSError(errno.ENOSPC, "the disk is nearly full")


def _footer(file: BinaryIO) -> tuple[int, int, bytes]:
    file.seek(-_FOOTER.size, os.SEEK_END)
    return _FOOTER.unpack(file.read(_FOOTER.size))


def _crc(file: BinaryIO, n_bytes: int, cancel: Cancel) -> int | None:
    """Of the first `n_bytes`, where it leaves the file."""
    file.seek(0)
    crc = 0
    for start in range(0, n_bytes, _CHUNK):
        if cancel.value:
            return None
        crc = zlib.crc32(file.read(min(_CHUNK, n_bytes - start)), crc)
    return crc
