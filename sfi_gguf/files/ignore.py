"""What Git would not list: a file that a rule ignores, unless the repository tracks it."""

# pathlib raises where it may not look.
# ruff: noqa: PTH110, PTH111, PTH113, SLF001

from __future__ import annotations

import io
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dulwich.ignore import Pattern, default_user_ignore_filter_path, read_ignore_patterns
from dulwich.repo import Repo


@dataclass(frozen=True)
class Rules:
    """Those that hold in one folder."""

    patterns: tuple[tuple[int, Pattern], ...] = ()  # the strongest first, each with the depth of its folder
    tracked: frozenset[tuple[str, ...]] = frozenset()  # the parts of files' paths, and of the folders over them
    ignores_case: bool = False
    ignores_all: bool = False  # in an ignored folder that has tracked files

    @staticmethod
    def of(folder: Path) -> Rules:
        """Those above it count unless they ignore the folder itself, which the user has asked for."""
        line = [folder, *folder.parents]
        top = next((index for index, each in enumerate(line) if os.path.exists(each / ".git")), 0)
        rules = Rules()
        for each in reversed(line[: top + 1]):
            rules = (Rules() if rules._match(each, is_folder=True) else rules).inside(each)
        return rules

    def inside(self, folder: Path) -> Rules:
        if os.path.exists(folder / ".git"):
            return _of_repository(folder)._with(folder / ".gitignore", folder)
        return replace(self, ignores_all=self._match(folder, is_folder=True))._with(folder / ".gitignore", folder)

    def ignore(self, path: Path, is_folder: bool) -> bool:
        return self._match(path, is_folder) and path.parts not in self.tracked

    def _match(self, path: Path, is_folder: bool) -> bool:
        names = {depth: os.fsencode("/".join(path.parts[depth:])) for depth in {depth for depth, _ in self.patterns}}
        verdicts = (pattern.is_exclude for depth, pattern in self.patterns if pattern.matches(names[depth], is_folder))
        return self.ignores_all or next(verdicts, False)

    def _with(self, file: str | Path, folder: Path) -> Rules:
        found = []
        with suppress(OSError):
            data = Path(file).read_bytes() if os.path.isfile(file) else b""
            for line in read_ignore_patterns(io.BytesIO(data.removeprefix(b"\xef\xbb\xbf"))):
                with suppress(Exception):  # Git passes over a pattern that it cannot parse
                    found.append((len(folder.parts), Pattern(line, self.ignores_case)))
        return replace(self, patterns=(*reversed(found), *self.patterns))


def _of_repository(top: Path) -> Rules:
    rules = Rules()._with(top / ".git/info/exclude", top)
    with suppress(Exception), Repo(top) as repository:  # its rules still hold if dulwich cannot read the rest
        config = repository.get_config_stack()
        rules = Rules(ignores_case=bool(config.get_boolean("core", "ignorecase", False)))
        rules = rules._with(os.path.expanduser(default_user_ignore_filter_path(config)), top)
        rules = rules._with(Path(repository.commondir(), "info/exclude"), top)
        paths = (tuple(os.fsdecode(path).split("/")) for path in repository.open_index())
        rules = replace(rules, tracked=frozenset(top.parts + path[: n + 1] for path in paths for n in range(len(path))))
    return rules
