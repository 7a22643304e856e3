"""A folder of KV files for long prompts. Several processes may share it."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from sfi_gguf.atomic import remove_abandoned
from sfi_gguf.engine import kv_file
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.notes import Notes
from sfi_gguf.engine.prefix import common_length
from sfi_gguf.engine.runner import Cancel
from sfi_gguf.policy.reading import CHUNK

DEFAULT_BYTES = 10 * 10**9
MIN_TOKENS = 1024  # a shorter prompt is not stored

_log = logging.getLogger("sfi_gguf")
_SUFFIX = ".sfi-kv"
_QUESTION = 64  # tokens; an entry that differs from a new one only in these and its reply is replaced


class Entry(NamedTuple):
    path: Path
    model: str
    n_tokens: int
    n_bytes: int
    used: float  # as time.time()


class PromptCache:
    """With a `max_bytes` of 0 it is only read, and nothing shows that it was."""

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int = DEFAULT_BYTES) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._max_bytes = max_bytes
        self._indexes: dict[Path, kv_file.KvFile | None] = {}
        self._warned = False
        self.notes = Notes(self._folder, only_reads=not max_bytes)

    def entries(self) -> list[Entry]:
        """The most recently used first. One that cannot be read has no model and no tokens."""
        known, self._indexes = self._indexes, {}
        entries = []
        for path in self._folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(OSError):
                stat, found = path.stat(), known.get(path)
                if found is None or not found.is_current():
                    found = kv_file.peek(path)
                self._indexes[path] = found
                model, n_tokens = (found.model, len(found.tokens)) if found else ("", 0)
                entries.append(Entry(path, model, n_tokens, stat.st_size, stat.st_mtime))
        return sorted(entries, key=lambda entry: entry.used, reverse=True)

    def clear(self) -> int:
        """Returns the bytes freed."""
        self.tidy()
        self.notes.forget(None)
        return sum(entry.n_bytes for entry in self.entries() if self.remove(entry.path))

    def tidy(self) -> None:
        """Removes what killed processes left unfinished."""
        remove_abandoned(self._folder)

    def marks(self) -> frozenset[str]:
        """Of all entries."""
        self.entries()
        return self.notes.marks().union(*(found.marks or () for found in self._indexes.values() if found))

    def forget(self, marks: frozenset[str]) -> None:
        """Removes the entries that have one of these marks, and those that do not say what they hold."""
        if not marks:
            return
        self.notes.forget(marks)
        for entry in self.entries():
            found = self._indexes[entry.path]
            may_hold = found is None or found.marks is None or not marks.isdisjoint(found.marks)
            if may_hold and not self.remove(entry.path) and entry.path.exists():
                _log.warning("%s holds deleted text, and cannot be removed now; delete it yourself", entry.path)

    def files(self, key: str) -> list[kv_file.KvFile]:
        self.entries()
        return [found for found in self._indexes.values() if found and found.key == key]

    def touch(self, path: Path) -> None:
        if path in self._indexes and self._max_bytes:
            with contextlib.suppress(OSError):
                os.utime(path)

    def remove(self, path: Path) -> bool:
        """Only an entry of this folder. On Windows, one that another process is reading stays."""
        if path in self._indexes:
            with contextlib.suppress(OSError):
                path.unlink()
                return True
        return False

    def offer(
        self,
        context: Context,
        n_prompt: int,
        cancel: Cancel,
        *,
        key: str,
        model: str,
        marks: frozenset[str] | None = None,
    ) -> None:
        """Stores a context whose prompt has grown well past what is stored: an entry is large and slow to write."""
        if n_prompt < MIN_TOKENS or cancel.value or not self._max_bytes:
            return
        tokens = context.tokens
        shared = [(common_length(found.tokens, tokens), found) for found in self.files(key)]
        # A dense reading serves every kind of attention, so it takes the place of a sparse one.
        n_stored = max((found.most_kept(n, dense=context.first_sparse is None) for n, found in shared), default=0)
        if n_prompt - n_stored < max(MIN_TOKENS // 2, n_prompt // 8):
            return
        path = self._folder / (hashlib.sha256(f"{key}{tokens}".encode()).hexdigest()[:32] + _SUFFIX)
        n_dense = len(tokens) if context.first_sparse is None else context.first_sparse
        outgrown = {
            found.path
            for n, found in shared
            if n >= found.n_prompt - _QUESTION and found.most_kept(n, dense=True) <= n_dense + CHUNK
        }
        try:
            self._make_room(kv_file.size_of(context), outgrown)
            kv_file.write(path, context, key=key, model=model, n_prompt=n_prompt, marks=marks, cancel=cancel)
        except OSError as error:
            level = logging.INFO if self._warned or cancel.value else logging.WARNING
            _log.log(level, "this prompt is not cached in %s: %s", self._folder, error.strerror)
            self._warned = True
        else:
            for old in outgrown - {path}:
                self.remove(old)

    def _make_room(self, n_bytes: int, outgrown: set[Path]) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.tidy()
        entries = sorted(self.entries(), key=lambda entry: (entry.path not in outgrown, entry.used))
        held = sum(entry.n_bytes for entry in entries)
        if n_bytes > self._max_bytes:
            raise OSError(0, f"it takes {n_bytes / 1e9:.2f} GB, and the cache is capped at {self._max_bytes / 1e9:.2f}")
        room = min(self._max_bytes, held + shutil.disk_usage(self._folder).free - kv_file.KEEP_FREE)
        for entry in entries:
            if n_bytes <= room < held + n_bytes and self.remove(entry.path):
                held -= entry.n_bytes
        if held + n_bytes > room:
            raise OSError(0, "there is no room on the disk")
