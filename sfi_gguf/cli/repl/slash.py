"""The commands of a chat, under the names that they have in llama-cli and in Ollama."""

import difflib
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sfi_gguf.chat import storage
from sfi_gguf.chat.document import Document, as_document
from sfi_gguf.chat.options import NUMBERS, checked
from sfi_gguf.cli.repl import paths
from sfi_gguf.cli.repl.recent import saved_path
from sfi_gguf.cli.repl.session import Session
from sfi_gguf.cli.terminal import note, shortened, tell
from sfi_gguf.errors import InputError, StateError

_ALIASES = {"/bye": "/exit", "/quit": "/exit", "/help": "/?"}
_SETTING_ALIASES = {"temp": "temperature", "num_predict": "max_tokens", "n": "max_tokens"}
_KEYS = '''\
""" starts and ends a message of several lines, and Alt-Enter adds a line.
Up and Ctrl-R recall a message, and Tab completes. A file dragged here is attached.
Ctrl-C stops a reply, and Ctrl-D leaves.'''


class Leave(Exception):
    """The user ends the chat."""


class Command(NamedTuple):
    arguments: str  # in brackets if optional
    summary: str
    run: Callable[[Session, str], None]


def run(session: Session, entry: str) -> bool:
    """False if `entry` is a message, as one that starts with a path or a comment is."""
    match = re.fullmatch(r"(/(?:[A-Za-z]+|\?))(?:\s+(.*))?", entry, re.DOTALL)
    if not match:
        return False
    name, argument = _ALIASES.get(match[1].lower(), match[1].lower()), match[2] or ""
    if not (command := COMMANDS.get(name)):
        close = difflib.get_close_matches(name, COMMANDS, n=1, cutoff=0.7)
        way_out = f"did you mean {close[0]}?" if close else '/? lists them, and """ makes it a message'
        raise InputError(f"there is no command {name:.40}; {way_out}")
    if (argument and not command.arguments) or (not argument and command.arguments.startswith("FILE")):
        raise InputError(f"write {name} {command.arguments or 'by itself'}")
    if "\0" in argument:
        raise InputError(f"there is a NUL character after {name}; leave it out")
    command.run(session, argument)
    return True


def attach_dropped(session: Session, entry: str) -> bool:
    """A terminal types the path of a file that is dragged into it. False if `entry` is anything else."""
    if dropped := paths.dropped(entry):
        _attach(session, dropped)
    return bool(dropped)


def announce(documents: Iterable[Document]) -> None:
    for document in documents:
        note(f"{document.name} goes with your next message ({len(document.text):,} characters)")


def recap(session: Session) -> None:
    """Shows where a reopened chat had got to."""
    messages = [message for message in session.conversation.messages if message["role"] in ("user", "assistant")]
    if messages:
        note(f"reopened a chat of {len(messages):,} messages, which ended:")
    for message in messages[-2:]:
        text = str(message.get("content") or "")
        note(f"> {last_question(text)}" if message["role"] == "user" else shortened(text, 600))


def last_question(content: str) -> str:
    """Files come first in a message."""
    return shortened(content.strip().rpartition("\n\n")[2], 200)


def _attach(session: Session, names: list[str]) -> None:
    documents = [document for document in map(as_document, names) if document not in session.documents]
    session.documents += documents
    announce(documents)


def _save(session: Session, argument: str) -> None:
    path = saved_path(paths.one(argument))
    if path.exists():
        try:
            storage.read(path)
        except StateError:
            raise InputError(f"{path} exists and is not a saved chat; choose another name") from None
    session.conversation.save(path)
    note(f"saved {path}")


def _load(session: Session, argument: str) -> None:
    session.load(saved_path(paths.one(argument)))
    session.keep()
    recap(session)


def _clear(session: Session, _: str) -> None:
    session.clear()
    note("a new chat" + ", with the same system message" * bool(session.system))


def _undo(session: Session, _: str) -> None:
    session.undo()
    note("the last message and its reply are taken back")


def _system(session: Session, argument: str) -> None:
    if argument:
        quoted = re.fullmatch(r'"""(.*)"""|"([^"]*)"', argument, re.DOTALL)
        session.set_system((quoted[1] or quoted[2] or "").strip() if quoted else argument)
        if any(message["role"] == "user" for message in session.conversation.messages):
            session.keep()
    note(f"system message: {shortened(session.system, 600)}" if session.system else "there is no system message")


def _switch(argument: str, is_on: bool, on: str, off: str) -> bool:
    if argument.lower() not in ("", on, off):
        raise InputError(f"the choices are {on} and {off}")
    return argument.lower() == on if argument else not is_on


def _think(session: Session, argument: str) -> None:
    on = session.options["reasoning"] = _switch(argument, session.options.get("reasoning") is not False, "on", "off")
    note("reasoning is on, if the model has it" if on else "reasoning is off")


def _attention(session: Session, argument: str) -> None:
    if session.stock:
        raise InputError("--attention stock cannot be switched; start without it")
    dense = session.options["dense"] = _switch(argument, bool(session.options.get("dense")), "dense", "sfi")
    note(f"attention is {'dense' if dense else 'SFI'}; /regen writes the last reply again with it")
    if dense:
        note("what was read sparsely, as most of a long document is, will first be read again")


def _set(session: Session, argument: str) -> None:
    name, _, value = argument.removeprefix("parameter").strip().partition(" ")
    name, value = name.lstrip("-").replace("-", "_"), value.strip()
    name = _SETTING_ALIASES.get(name, name)
    if name == "system":
        return _system(session, value)
    if name in ("think", "nothink"):
        return _think(session, "on" if name == "think" else "off")
    if name and (name not in NUMBERS or not value):
        raise InputError(f"write /set NAME VALUE, or /set NAME default, with one of {', '.join(NUMBERS)}")
    options: Any = session.options
    if value == "default" or (value == "-1" and NUMBERS[name][0] is int):
        options.pop(name, None)
    elif name:
        try:
            number = NUMBERS[name][0](value)
        except ValueError:
            number = value  # for `checked` to say what it should be
        options.update(checked({name: number}))
    given = [f"{name} {options[name]}" for name in NUMBERS if options.get(name) is not None]
    return note(", ".join(given) or "every setting is the model's default")


def _help(_session: Session, _: str) -> None:
    for line in help_text().splitlines():
        tell(line)


def help_text() -> str:
    rows = [f"{f'{name} {command.arguments}':<24}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join([*rows, "", _KEYS])


def _exit(_session: Session, _: str) -> None:
    raise Leave


COMMANDS = {
    "/read": Command("FILE ...", "attach text or PDFs to the next message", lambda s, a: _attach(s, paths.several(a))),
    "/regen": Command("", "write the last reply again", lambda session, _: session.regenerate()),
    "/undo": Command("", "take back the last message and its reply", _undo),
    "/clear": Command("", "start a new chat", _clear),
    "/think": Command("[on|off]", "turn reasoning on or off", _think),
    "/attention": Command("[sfi|dense]", "switch attention, so that /regen compares them", _attention),
    "/system": Command("[TEXT]", 'show or set the system message; "" removes it', _system),
    "/set": Command("[NAME VALUE]", "show or set temperature, seed, max_tokens and so on", _set),
    "/save": Command("FILE", "save the chat and its KV", _save),
    "/load": Command("FILE", "reopen a saved chat", _load),
    "/exit": Command("", "leave; also /bye", _exit),
    "/?": Command("", "show this list; also /help", _help),
}
