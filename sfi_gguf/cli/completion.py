"""`sfi-gguf completion`: Tab in a shell, for commands, flags and the names of models."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from sfi_gguf.cli import options, settings
from sfi_gguf.errors import SfiError

_SHELLS = ("bash", "zsh", "fish", "powershell")
_MODELS = ("model", "model_flag", "draft_model", "embedding_model", "name", "names")  # by their `dest`


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "completion",
        help="print the code that makes Tab work in a shell",
        description='Print the code that makes Tab complete commands, flags and models. Put eval "$(sfi-gguf '
        'completion bash)" in ~/.bashrc, or the same with zsh in ~/.zshrc.',
    )
    parser.add_argument("shell", type=options.one_of(*_SHELLS), metavar="SHELL", help=", ".join(_SHELLS))
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from argcomplete.shell_integration import shellcode

    sys.stdout.write(shellcode(["sfi-gguf"], shell=args.shell))


def answer(parser: argparse.ArgumentParser, commands: Mapping[str, argparse.ArgumentParser]) -> None:
    """For a process that a shell's Tab has started. It ends that process."""
    import argcomplete
    from argcomplete.completers import FilesCompleter

    def names(prefix: str, **_: Any) -> Iterator[str]:
        from sfi_gguf.models import local_models

        with suppress(SfiError, OSError):
            yield from (model.name for model in local_models())
            yield from settings.read(commands).presets
        yield from FilesCompleter(["gguf"])(prefix) if prefix else ()

    for command in commands.values():
        for action in command._actions:  # noqa: SLF001
            if action.dest in _MODELS:
                vars(action)["completer"] = names
            elif choices := getattr(action.type, "choices", None):
                vars(action)["completer"] = lambda choices=choices, **_: choices
    argcomplete.autocomplete(parser, always_complete_options=False)
