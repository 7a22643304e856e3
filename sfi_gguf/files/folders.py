"""The files that a folder or a pattern stands for."""

# pathlib raises for a name that is too long, and would rewrite the names that the user gave.
# ruff: noqa: PTH110, PTH112

from __future__ import annotations

import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sfi_gguf.errors import InputError

if TYPE_CHECKING:
    from sfi_gguf.files.ignore import Rules

MAX_FILES = 10_000
MAX_DEPTH = 64

_WILD = re.compile(r"[*?[]")
_Pattern = tuple[str, ...]  # a part for each level of folders. With none left, everything below matches


class Excluded:
    """Patterns as in a .gitignore. One with a slash counts from the folder that was named, or as the path was typed."""

    def __init__(self, patterns: str | Iterable[str] = ()) -> None:
        self._patterns = []
        for each in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
            from dulwich.ignore import Pattern

            try:
                self._patterns.append(Pattern(os.fsencode(each.replace(os.sep, "/").removeprefix("./"))))
            except Exception:
                raise InputError(
                    f"{each!r:.60} is no pattern to exclude; give one such as '*.lock' or tests/"
                ) from None

    def has(self, path: str, is_folder: bool, top: str = ".") -> bool:
        """Also if it has a folder on the way from `top`."""
        if not self._patterns:
            return False
        parts, n_top = Path(path).parts, len(Path(top).parts)
        for end in range(n_top + 1, len(parts) + 1):
            names = [os.fsencode("/".join(parts[start:end])) for start in {0, n_top}]
            found = (p for p in self._patterns[::-1] for n in names if p.matches(n, is_folder or end < len(parts)))
            if (last := next(found, None)) and last.is_exclude:
                return True
        return False


def files_of(name: str, skipped: Counter[str], excluded: Excluded | None = None) -> list[str] | None:
    """None if `name` is neither a folder nor a pattern. `skipped` counts what is left out, by its kind."""
    if os.path.isdir(name):
        folder, pattern = name, _Pattern()
    elif _WILD.search(name) and not os.path.exists(name):
        parts = Path(name).parts + ("**",) * name.endswith(("/", os.sep))
        first = next(index for index, part in enumerate(parts) if _WILD.search(part))
        if not os.path.isdir(folder := str(Path(*parts[:first]))):
            return []
        pattern = parts[first:]
    else:
        return None
    from sfi_gguf.files.ignore import Rules

    real = Path(os.path.realpath(folder))
    is_excluded = partial((excluded or Excluded()).has, top=folder)
    found = _walk(str(Path(folder)), real, {pattern}, Rules.of(real), is_excluded, skipped, 0)
    files = list(itertools.islice(found, MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise InputError(f"{name} has over {MAX_FILES:,} files; give a part of it, or a pattern such as docs/*.md")
    return sorted(files, key=lambda file: Path(file).parts)


def _after(name: str, pattern: _Pattern) -> Iterator[_Pattern]:
    """What can be left of `pattern` once `name` has matched its start."""
    while pattern[:1] == ("**",):
        yield pattern
        pattern = pattern[1:]
    if not pattern or fnmatch(name, pattern[0]):
        yield pattern[1:]


def _walk(
    name: str,
    real: Path,
    patterns: set[_Pattern],
    rules: Rules,
    is_excluded: Callable[[str, bool], bool],
    skipped: Counter[str],
    depth: int,
) -> Iterator[str]:
    """No link is followed. What one leads to is either outside, or is found under its own name."""
    if depth > MAX_DEPTH:
        raise InputError(f"{name:.80} lies over {MAX_DEPTH} folders deep; give a part of the folder")
    try:
        entries = list(os.scandir(name))
    except OSError as error:
        if not depth:
            raise InputError(f"cannot read {name}: {error.strerror}") from error
        skipped["unreadable"] += 1
        return
    for entry in entries:
        path, shown = real / entry.name, entry.name if name == "." and entry.name != "-" else entry.path
        is_folder = entry.is_dir(follow_symlinks=False)
        rests = {rest for pattern in patterns for rest in _after(entry.name, pattern)}
        if () not in rests and not (rests and os.path.isdir(path)):
            continue
        if entry.name.startswith("."):
            skipped["hidden"] += 1
        elif is_excluded(entry.path, is_folder):
            skipped["excluded"] += 1
        elif rules.ignore(path, is_folder):
            skipped["in .gitignore"] += 1
        elif entry.is_symlink() or (is_folder and Path(os.path.realpath(path)) != path):  # or a junction
            skipped["linked"] += 1
        elif is_folder:
            yield from _walk(shown, path, rests, rules.inside(path), is_excluded, skipped, depth + 1)
        elif entry.is_file():
            yield shown
        else:
            skipped["binary"] += 1  # a pipe, a socket or a device
