"""The `sfi-gguf` program. Commands import their heavy parts inside `run`, so that `--help` answers at once."""

import argparse
import errno
import io
import itertools
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from sfi_gguf import __version__
from sfi_gguf.cli import (
    bench,
    cache,
    chat,
    check,
    completion,
    eval,
    file_flags,
    info,
    list_models,
    pull,
    remove,
    serve,
    settings,
    windows,
)
from sfi_gguf.cli.terminal import notices_shown, tell
from sfi_gguf.errors import SfiError

COMMANDS = (chat, serve, pull, list_models, remove, info, cache, check, bench, eval, completion)
_OLLAMA_NAMES = {"run": "chat", "ls": "list", "show": "info", "help": "--help"}


class _Formatter(argparse.HelpFormatter):
    """Shorter than argparse's own, and the same in every version of Python."""

    def __init__(self, prog: str, **_: Any) -> None:
        super().__init__(prog, max_help_position=32)

    def add_usage(self, usage: str | None, actions: Any, groups: Any, prefix: str | None = None) -> None:
        if usage is None and prefix is None:
            operands = [action for action in actions if not action.option_strings]
            forms = {"+": "{} ...", "?": "[{}]", "*": "[{} ...]"}
            usage = " ".join(["%(prog)s [options]", *(forms.get(a.nargs, "{}").format(a.metavar) for a in operands)])
        super().add_usage(usage, actions, groups, prefix)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        if not action.option_strings or action.nargs == 0:
            return super()._format_action_invocation(action)
        return f"{', '.join(action.option_strings)} {self._format_args(action, action.dest.upper())}"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=_Formatter, **options)
        self._given: set[str] = set()

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        """Notes what the command line gives, since a flag that repeats its default still beats the settings."""
        if action.option_strings:
            self._given.add(action.dest)
        return super()._get_values(action, arg_strings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Before Python 3.12, words that follow an option are left over."""
        is_command = self.get_default("run") is not None
        if is_command:
            self._refuse_clusters(args)
        if "--file" in self._option_string_actions:
            args = file_flags.repeated(args)
        self._given = set()
        parsed, rest = super().parse_known_args(args, namespace)
        if is_command:
            parsed.given = self._given
        if hasattr(parsed, "words"):
            n_checked = rest.index("--") if "--" in rest else len(rest)
            if not any(word.startswith("-") and " " not in word for word in rest[:n_checked]):
                parsed.words, rest = [*parsed.words, *rest[:n_checked], *rest[n_checked + 1 :]], []
        if rest and is_command:  # here, so that the error names the command's own help
            self.error(f"unrecognized arguments: {' '.join(rest)}")
        return parsed, rest

    def _refuse_clusters(self, args: Sequence[str]) -> None:
        """argparse would read llama.cpp's -mli as -m li, and -fit as -f it."""
        for word in itertools.takewhile("--".__ne__, args):
            if re.fullmatch(r"-[A-Za-z][A-Za-z-]+", word) and word not in self._option_string_actions:
                self.error(f"unrecognized arguments: {word}")

    def error(self, message: str) -> NoReturn:
        tell(f"{self.prog}: {message}; see `{self.prog} --help`")
        self.exit(2)


def build_parser() -> argparse.ArgumentParser:
    """What it parses has `command`, and the `commands`' parsers by name."""
    parser = _Parser(prog="sfi-gguf", description="Run GGUF models with Slow-Fast Inference, for long contexts.")
    parser.add_argument("--version", action="version", version=f"sfi-gguf {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_parser(subparsers)
    for name, each in subparsers.choices.items():
        each.add_argument("--no-settings", action="store_true", help="do not read the settings file")
        each.set_defaults(command=name, preset=None)
    parser.set_defaults(commands=subparsers.choices)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    if "_ARGCOMPLETE" in os.environ:
        completion.answer(parser, parser.get_default("commands"))
    _prepare_streams()
    first, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        args = parser.parse_args([_OLLAMA_NAMES.get(first, first), *rest])
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with notices_shown():
            is_plain = args.no_settings or args.command == "completion"  # which runs as a shell starts
            (settings.UserSettings() if is_plain else settings.read(args.commands)).fill(args)
            status = args.run(args)
        sys.stdout.flush()
        return int(status or 0)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except (SfiError, OSError, MemoryError) as error:
        if _is_closed_pipe(error):
            _discard_stdout()
            return 141
        if os.environ.get("SFI_GGUF_TRACEBACK"):
            raise
        tell(f"sfi-gguf: {_describe(error)}")
        try:
            sys.stdout.flush()
        except OSError:
            _discard_stdout()
        return 1


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # it is closed, as a service's may be
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: PTH123, SIM115
    if sys.platform == "win32":
        windows.prepare_streams()
    # A legacy code page lacks most of what a model can write.
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "replace")):
        if isinstance(stream, io.TextIOWrapper) and stream.errors != errors:
            stream.reconfigure(errors=errors)


def _is_closed_pipe(error: Exception) -> bool:
    on_windows = os.name == "nt" and isinstance(error, OSError) and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or on_windows


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory; use a smaller context or model"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def _discard_stdout() -> None:
    """Python flushes stdout on exit, and would report the same failure again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
