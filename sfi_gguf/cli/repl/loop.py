"""The chat's loop: read a message or a command, and act on it."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable

from sfi_gguf.cli.repl import chats, files, slash
from sfi_gguf.cli.repl.keyboard import piped_entries, typed_entries
from sfi_gguf.cli.repl.session import Session
from sfi_gguf.cli.terminal import note, warn
from sfi_gguf.errors import ContextError, SfiError


def converse(session: Session, question: str) -> None:
    """`question`, unless empty, is the first message."""
    if not sys.stdin.isatty():
        _follow_script(session, question, piped_entries())
        return
    note(f"{session.describe_model()} | /? for help")
    chats.recap(session)
    files.announce(session.documents)
    print(file=sys.stderr)
    if question:
        _attempt(session, question, is_message=True)
    can_draw = sys.platform != "win32" or sys.stderr.isatty()  # there, a prompt needs a console
    try:
        entries = typed_entries(session.keeper) if can_draw else piped_entries()
        while True:
            with session.waiting():
                if not (typed := next(entries, None)):
                    break
            print(file=sys.stderr)
            _attempt(session, typed[0], is_message=typed[1])
    except slash.Leave:
        pass
    if session.keeper and session.keeper.has_saved:
        note("saving; `sfi-gguf chat --continue` reopens this chat")


def _attempt(session: Session, entry: str, *, is_message: bool) -> None:
    had_documents = bool(session.documents)
    try:
        if is_message or not (files.attach_dropped(session, entry) or slash.run(session, entry)):
            message = entry if is_message else files.attach_typed(session, entry)
            had_documents = bool(session.documents)
            session.ask(message)
    except ContextError as error:
        warn(f"{error}{'. No file is attached now' * had_documents}")
    except SfiError as error:
        warn(str(error))
    except OSError as error:
        if not error.filename:
            raise
        warn(f"{error.filename}: {error.strerror}")
    except KeyboardInterrupt:  # in a slow command, such as reading a PDF
        note("stopped")
    print(file=sys.stderr)


def _follow_script(session: Session, question: str, entries: Iterable[tuple[str, bool]]) -> None:
    """Nobody is there to correct a line, so an error or Ctrl-C ends the program."""
    is_empty, n_lines = True, 0
    for entry, is_quoted in itertools.chain([(question, True)] if question else [], entries):
        is_empty = False
        try:
            if is_quoted or not slash.run(session, entry):
                n_lines += not is_quoted
                if n_lines == 2 and not is_quoted:  # Ollama takes all of a pipe as one prompt
                    note("each piped line is a message of its own; --once sends them all as one, or give a QUESTION")
                session.ask(entry if is_quoted else files.attach_mentioned(session, entry))
        except slash.Leave:
            return
        _end_if_stopped(session)
    if is_empty and session.documents:
        session.ask("")
        _end_if_stopped(session)


def _end_if_stopped(session: Session) -> None:
    if session.was_stopped:
        raise KeyboardInterrupt
