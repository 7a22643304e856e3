"""The notes of readings in parts, kept beside the prompt cache so that a reading can go on after a kill."""

from __future__ import annotations

import contextlib
import json
import logging
from pathlib import Path
from typing import Any

from sfi_gguf.atomic import write_atomic

FORMAT_VERSION = 1

_log = logging.getLogger("sfi_gguf")
_SUFFIX = ".sfi-notes"
_KEPT = 16  # readings


class Notes:
    """Those of this process are also in memory, which is all there is without a `folder` or with `only_reads`."""

    def __init__(self, folder: Path | None = None, *, only_reads: bool = False) -> None:
        self._folder, self._only_reads = folder, only_reads
        self._held: dict[str, list[Any]] = {}

    def read(self, key: str) -> list[Any]:
        stored = _content(self._folder / f"{key}{_SUFFIX}") if self._folder else {}
        return max(self._held.get(key, []), stored.get("notes", []), key=len)

    def write(self, key: str, marks: frozenset[str], notes: list[Any]) -> None:
        self._held = dict([*self._held.items(), (key, notes)][-_KEPT:])
        if not self._folder or self._only_reads:
            return
        content = {"format_version": FORMAT_VERSION, "marks": sorted(marks), "notes": notes}
        try:
            write_atomic(self._folder / f"{key}{_SUFFIX}", json.dumps(content).encode())
        except OSError as error:
            self._only_reads = True
            _log.warning("notes are not kept in %s: %s", self._folder, error.strerror)
        with contextlib.suppress(OSError):
            for old in sorted(self._files(), key=lambda path: path.stat().st_mtime)[:-_KEPT]:
                old.unlink()

    def marks(self) -> frozenset[str]:
        return frozenset(mark for path in self._files() for mark in _content(path).get("marks", ()))

    def forget(self, marks: frozenset[str] | None) -> None:
        """Removes the files that have one of these marks or do not say what they hold. With None, all."""
        for path in self._files():
            if marks is None or not (held := _content(path).get("marks")) or not marks.isdisjoint(held):
                try:
                    path.unlink(missing_ok=True)
                except OSError:
                    _log.warning("%s holds deleted text, and cannot be removed now; delete it yourself", path)

    def _files(self) -> list[Path]:
        return list(self._folder.glob(f"*{_SUFFIX}")) if self._folder else []


def _content(path: Path) -> dict[str, Any]:
    """Empty if it is missing, damaged or of another version."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        found = json.loads(path.read_bytes())
        if found["format_version"] == FORMAT_VERSION:
            return {"marks": [*map(str, found["marks"])], "notes": list(found["notes"])}
    return {}
