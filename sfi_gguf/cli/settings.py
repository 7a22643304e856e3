"""The user's settings file: defaults for flags, and presets. docs/settings.md describes it."""

from __future__ import annotations

import argparse
import difflib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from sfi_gguf.errors import InputError

VARIABLE = "SFI_GGUF_SETTINGS"
FORMAT_VERSION = 1
RUNNING = ("chat", "serve")  # the commands whose flags may stand at the top, and in a preset
_EXCLUSIVE = (("system_prompt", "system_prompt_file"), ("resume", "load"))
_PATHS = ("file", "schema", "system_prompt_file", "chat_template_file", "text", "questions")
_MODELS = ("model_flag", "draft_model", "embedding_model", "lora", "mmproj")

Flags = dict[str, Any]  # as argparse would give them, by their `dest`


@dataclass(frozen=True)
class UserSettings:
    path: Path | None = None  # None where none is read
    written: Mapping[str, Any] = field(default_factory=dict)  # as the file has them
    by_command: Mapping[str, Flags] = field(default_factory=dict)
    presets: Mapping[str, Flags] = field(default_factory=dict)

    def fill(self, args: argparse.Namespace) -> None:
        """Gives `args` the defaults for what it does not name, and then its model, if that is a preset."""
        args.settings = self
        defaults = dict(self.by_command.get(args.command, {}))
        args.default_model = defaults.pop("model_flag", None)  # the model of a reopened chat comes before it
        self._set(args, defaults, args.given)
        args.before_preset = vars(args).copy()
        holder = "model_flag" if getattr(args, "model_flag", None) else "name" if args.command == "pull" else "model"
        if (name := getattr(args, holder, None) or "") in self.presets:
            setattr(args, holder, self.take(name, args, args.given))

    def take(self, name: str, args: argparse.Namespace, kept: Collection[str] = ()) -> str:
        """The model that `name` stands for. A preset also gives `args` its flags, but for those to be `kept`."""
        args.preset = name if name in self.presets else None
        flags = dict(self.presets.get(name, {"model_flag": name}))
        model: str = flags.pop("model_flag")
        if args.command in RUNNING:
            self._set(args, flags, kept)
        return model

    def _set(self, args: argparse.Namespace, flags: Flags, kept: Collection[str]) -> None:
        for dest, value in flags.items():
            rivals = next((group for group in _EXCLUSIVE if dest in group), (dest,))
            if not any(each in kept for each in rivals):
                vars(args).update(dict.fromkeys(rivals) | {dest: value})


def path_of() -> Path:
    import platformdirs

    usual = platformdirs.user_config_path("sfi-gguf", appauthor=False, roaming=True) / "settings.toml"
    return Path(os.path.expanduser(os.environ.get(VARIABLE) or usual)).absolute()  # noqa: PTH111  pathlib may raise


def read(parsers: Mapping[str, argparse.ArgumentParser]) -> UserSettings:
    """`parsers` are the commands', by name. All of the file is checked, whichever command runs."""
    if not os.path.lexists(path := path_of()):
        return UserSettings(path)
    import tomli

    from sfi_gguf.files.read import extract, read_bytes
    from sfi_gguf.files.reading import NoText

    try:
        found = extract(read_bytes(str(path)), path.name)
        written = tomli.loads("\n" * (found.first_line - 1) + found.text)
    except InputError as error:
        if isinstance(error, NoText) and error.kind == "empty":
            return UserSettings(path)
        raise InputError(f"{error} (the settings are in {path.parent}; --no-settings leaves them out)") from None
    except (tomli.TOMLDecodeError, RecursionError) as error:
        hint = "; put a Windows path in 'single quotes'" * bool(re.search(r"nescaped|hex value", str(error)))
        hint += '; put text in "quotes"' * str(error).startswith("Invalid value")
        raise InputError(f"{path} is not valid TOML: {error}{hint}; correct it, or give --no-settings") from None
    return _Reader(path, parsers).settings(written)


class _Reader:
    def __init__(self, path: Path, parsers: Mapping[str, argparse.ArgumentParser]) -> None:
        self._path = path
        self._actions = {
            command: {
                name[2:]: action
                for action in parser._actions  # noqa: SLF001
                for name in action.option_strings
                if name.startswith("--") and action.dest not in ("help", "no_settings")
            }
            for command, parser in parsers.items()
        }

    def settings(self, written: dict[str, Any]) -> UserSettings:
        top = {key: value for key, value in written.items() if key not in (*self._actions, "presets", "format_version")}
        if written.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            self._refuse("format_version", f"this release reads {FORMAT_VERSION}; upgrade sfi-gguf")
        self._flags(top, "", RUNNING, [*self._actions, "presets"])
        by_command = {}
        for command, actions in self._actions.items():
            own = {key: value for key, value in top.items() if _flag(key) in actions and command in RUNNING}
            by_command[command] = self._flags(own, "", [command]) | self._flags(
                written.get(command, {}), f"{command}.", [command]
            )
        presets = {}
        for name, table in self._table(written.get("presets", {}), "presets").items():
            presets[name] = self._flags(table, f"presets.{name}.", RUNNING)
            if not re.fullmatch(r"[\w.:/-]+", name, re.ASCII):
                self._refuse(f"presets.{name}", "a preset's name has only ASCII letters, digits and . : / - _")
            if "model_flag" not in presets[name]:
                self._refuse(f"presets.{name}", 'it needs a line such as model = "qwen3:8b"')
        return UserSettings(self._path, written, by_command, presets)

    def _table(self, value: object, where: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            self._refuse(where, f"it must be a table, which starts with the line [{where}]")
        return value

    def _flags(self, table: object, where: str, commands: Iterable[str], also_known: Iterable[str] = ()) -> Flags:
        actions = {name: action for command in commands for name, action in self._actions[command].items()}
        flags: Flags = {}
        for key, value in self._table(table, where.rstrip(".")).items():
            if not (action := actions.get(_flag(key))):
                if owner := next((each for each, known in self._actions.items() if _flag(key) in known), None):
                    self._refuse(where + key, f"it is a flag of {owner}, so put it under [{owner}]")
                nearest = difflib.get_close_matches(_flag(key)[:100], [*actions, *also_known], n=1, cutoff=0)
                self._refuse(where + key, "there is no such setting" + "".join(f"; did you mean {n}?" for n in nearest))
            try:
                flags[action.dest] = _value(action, self._anchored(action.dest, value), flags.get(action.dest))
            except argparse.ArgumentTypeError as error:
                self._refuse(where + key, str(error))
        return flags

    def _anchored(self, dest: str, value: object) -> object:
        """A path starts from the settings' own folder, so that the current one has no say."""
        if isinstance(value, list):
            return [self._anchored(dest, each) if isinstance(each, str) else each for each in value]
        if not isinstance(value, str) or value.strip()[:1] in ("", "{", "-"):
            return value
        is_path = dest in _PATHS or (dest in _MODELS and re.search(r"^[.~]|^[^:]*\.gguf$", value, re.I))
        return str(self._path.parent / os.path.expanduser(value)) if is_path else value  # noqa: PTH111

    def _refuse(self, key: str, problem: str) -> NoReturn:
        raise InputError(f"{self._path}: {key:.100}: {problem}")


def _flag(key: str) -> str:
    return key.lstrip("-").replace("_", "-")


def _value(action: argparse.Action, value: object, earlier: object) -> object:
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise argparse.ArgumentTypeError("it must be true or false, without quotes")
        return action.const if value else earlier or action.default
    if isinstance(action.default, list):  # the flag may be repeated
        return [_single(action, each) for each in (value if isinstance(value, list) else [value])]
    is_joined = isinstance(value, list) and "," in str(action.metavar)
    return _single(action, ",".join(map(str, value)) if isinstance(value, list) and is_joined else value)


def _single(action: argparse.Action, value: object) -> object:
    if isinstance(value, bool) and "on" in (action.choices or ()):
        value = "on" if value else "off"
    if isinstance(value, bool) or not isinstance(value, str | int | float) or "\0" in str(value):
        raise argparse.ArgumentTypeError("it must be one number, or one text in quotes")
    if action.choices and value not in action.choices:
        raise argparse.ArgumentTypeError(f"{value!r:.60} is not one of {', '.join(action.choices)}")
    return action.type(str(value)) if callable(action.type) else str(value)
