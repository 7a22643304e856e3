"""The files that a folder or a pattern stands for."""

# pathlib raises for a name that is too long, and would rewrite the names that the user gave.
# ruff: noqa: PTH110, PTH112, PTH113

from __future__ import annotations

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from sfi_gguf.errors import InputError

MAX_FILES = 10_000
MAX_DEPTH = 64

_WILD = re.compile(r"[*?[]")
_Pattern = tuple[str, ...]  # a part for each level of folders. With none left, everything below matches


class _Rules(NamedTuple):
    """One .gitignore."""

    folder: Path
    patterns: Any


def files_of(name: str, skipped: Counter[str]) -> list[str] | None:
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
    real = Path(os.path.realpath(folder))
    found = _walk(str(Path(folder)), real, {pattern}, _rules_above(real), skipped, 0)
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
    name: str, real: Path, patterns: set[_Pattern], rules: list[_Rules], skipped: Counter[str], depth: int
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
    rules = rules + _rules_in(real, ".gitignore")
    for entry in entries:
        path, shown = real / entry.name, entry.name if name == "." and entry.name != "-" else entry.path
        is_folder = entry.is_dir(follow_symlinks=False)
        rests = {rest for pattern in patterns for rest in _after(entry.name, pattern)}
        if () not in rests and not (rests and os.path.isdir(path)):
            continue
        if entry.name.startswith("."):
            skipped["hidden"] += 1
        elif _is_ignored(path, is_folder, rules):
            skipped["in .gitignore"] += 1
        elif entry.is_symlink() or (is_folder and Path(os.path.realpath(path)) != path):  # or a junction
            skipped["linked"] += 1
        elif is_folder:
            yield from _walk(shown, path, rests, rules, skipped, depth + 1)
        elif entry.is_file():
            yield shown
        else:
            skipped["binary"] += 1  # a pipe, a socket or a device


def _rules_above(folder: Path) -> list[_Rules]:
    """Those of its repository, unless they ignore the folder itself, which the user has asked for."""
    line = [folder, *folder.parents]
    top = next((i for i, each in enumerate(line) if os.path.exists(each / ".git")), 0)
    rules = _rules_in(line[top], ".git/info/exclude")
    for parent in reversed(line[1 : top + 1]):
        rules += _rules_in(parent, ".gitignore")
    return [] if top and _is_ignored(folder, True, rules) else rules


def _rules_in(folder: Path, file: str) -> list[_Rules]:
    from pathspec import GitIgnoreSpec

    lines: list[str] = []
    with suppress(OSError):
        if os.path.isfile(folder / file):
            lines = (folder / file).read_text(encoding="utf-8-sig", errors="replace").splitlines()
    patterns = GitIgnoreSpec([])
    for line in lines:
        with suppress(ValueError, re.error):  # git passes over a pattern that it cannot parse
            patterns += GitIgnoreSpec.from_lines([line])
    return [_Rules(folder, patterns)] if lines else []


def _is_ignored(path: Path, is_folder: bool, rules: list[_Rules]) -> bool:
    """The nearest file that has a word on it decides."""
    for folder, patterns in reversed(rules):
        verdict = patterns.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return bool(verdict)
    return False
