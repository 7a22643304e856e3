"""Reads what the user types or pipes in. An entry is its text, and whether it was in triple quotes."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from sfi_gguf.cli.repl.keeper import Keeper
from sfi_gguf.cli.repl.slash import COMMANDS
from sfi_gguf.cli.terminal import encodable, note, printable
from sfi_gguf.errors import InputError
from sfi_gguf.files.reading import MAX_BYTES

_QUOTES = '"""'
_SYSTEM = re.compile(r"^/(?:set +)?system +", re.I)  # a system message can have several lines too


def typed_entries(keeper: Keeper | None) -> Iterator[tuple[str, bool]]:
    session: PromptSession[str] = PromptSession(
        [("bold ansigreen", "> ")],
        multiline=True,
        prompt_continuation=lambda _width, _number, is_wrap: "" if is_wrap else [("ansigreen", ". ")],
        history=_KeptHistory(keeper) if keeper else InMemoryHistory(),
        completer=_Completer(),
        complete_while_typing=False,
        reserve_space_for_menu=4,
        key_bindings=_keys(),
        enable_suspend=True,
        output=create_output(sys.stderr),  # stdout may be a file that collects the replies
    )
    while True:
        try:
            text = session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                note("Ctrl-D or /exit leaves")
            continue
        if (entry := _entry(text))[0]:
            yield entry


def piped_entries() -> Iterator[tuple[str, bool]]:
    lines: list[str] = []
    n_chars = 0
    while line := sys.stdin.readline(MAX_BYTES + 1):
        lines.append(line.lstrip("\ufeff").rstrip("\r\n"))
        if (n_chars := n_chars + len(line)) > MAX_BYTES:
            raise InputError(f"a message on standard input is over {MAX_BYTES >> 20} MiB; give a part of it")
        if not _is_open(lines[0] if len(lines) == 1 else f"{lines[0][:80]}\n{lines[-1]}"):
            if (entry := _entry("\n".join(lines)))[0]:
                yield entry
            lines, n_chars = [], 0
    if (entry := _entry("\n".join(lines)))[0]:
        yield entry


def _is_open(text: str) -> bool:
    text = _SYSTEM.sub("", text.strip())
    return text.startswith(_QUOTES) and not text[len(_QUOTES) :].endswith(_QUOTES)


def _entry(text: str) -> tuple[str, bool]:
    text = encodable(text).strip()
    if text.startswith(_QUOTES):
        return text.removeprefix(_QUOTES).removesuffix(_QUOTES).lstrip("\n").rstrip(), True
    return text, False


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if _is_open(buffer.text):
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class _Completer(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        name, space, rest = document.text_before_cursor.partition(" ")
        if name.startswith("/") and not space:
            yield from (Completion(known, -len(name)) for known in COMMANDS if known.startswith(name))
        elif mention := re.search(r"(?<![^\s(])@((?:\\ |\S)*)$", document.text_before_cursor):
            yield from _paths(mention[1].replace("\\ ", " "), complete_event)
        elif name in COMMANDS and "FILE" in COMMANDS[name].arguments:
            yield from PathCompleter(expanduser=True).get_completions(Document(rest), complete_event)


def _paths(start: str, event: CompleteEvent) -> Iterator[Completion]:
    """As they are written after @. A folder gets its slash, so that Tab goes on into it."""
    for found in PathCompleter(expanduser=True).get_completions(Document(start), event):
        ending = "/" * found.display_text.endswith("/")
        yield Completion(found.text.replace(" ", "\\ ") + ending, display=printable(found.display_text))


class _KeptHistory(History):
    def __init__(self, keeper: Keeper) -> None:
        super().__init__()
        self._keeper = keeper

    def load_history_strings(self) -> Iterable[str]:
        return reversed(self._keeper.typed_before())

    def store_string(self, string: str) -> None:
        self._keeper.add_typed(encodable(string))
