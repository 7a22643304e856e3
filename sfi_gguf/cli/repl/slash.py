"""The commands of a chat, under the names that they have in llama-cli and in Ollama."""

import difflib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from sfi_gguf.chat.options import NUMBERS, checked
from sfi_gguf.cli.repl import chats, files, paths
from sfi_gguf.cli.repl.session import Session
from sfi_gguf.cli.terminal import note, shortened, tell
from sfi_gguf.errors import InputError

_ALIASES = {"/bye": "/exit", "/quit": "/exit", "/help": "/?"}
_SETTING_ALIASES = {"temp": "temperature", "num_predict": "max_tokens", "n": "max_tokens"}
_KEYS = '''\
""" starts and ends a message of several lines, and Alt-Enter adds a line.
Up and Ctrl-R recall a message, and Tab completes.
@path in a message attaches a file or a folder, and so does dragging a file here.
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


def _clear(session: Session, _: str) -> None:
    session.clear()
    note("a new chat" + ", with the same system message" * bool(session.system))


def _undo(session: Session, _: str) -> None:
    session.undo()
    note("the last message and its reply are taken back")


def _model(session: Session, argument: str) -> None:
    if argument:
        session.switch_model(paths.one(argument))
    note(session.describe_model())


def _system(session: Session, argument: str) -> None:
    if argument:
        quoted = re.fullmatch(r'"""(.*)"""|"([^"]*)"', argument, re.DOTALL)
        session.change_system((quoted[1] or quoted[2] or "").strip() if quoted else argument)
    note(f"system message: {shortened(session.system, 600)}" if session.system else "there is no system message")


def _switch(argument: str, is_on: bool, on: str, off: str) -> bool:
    if argument.lower() not in ("", on, off):
        raise InputError(f"the choices are {on} and {off}")
    return argument.lower() == on if argument else not is_on


def _think(session: Session, argument: str) -> None:
    session.change_reasoning(_switch(argument, session.options.get("reasoning") is not False, "on", "off"))
    note("reasoning is off" if session.options.get("reasoning") is False else "reasoning is on, if the model has it")


def _attention(session: Session, argument: str) -> None:
    if session.stock:
        raise InputError("--attention stock cannot be switched; start without it")
    dense = session.options["dense"] = _switch(argument, bool(session.options.get("dense")), "dense", "sfi")
    note(f"attention is {'dense' if dense else 'SFI'}; /regen writes the last reply again with it")
    if dense:
        note("what was read or written sparsely, as most of a long chat is, will first be read again")


def _skim(session: Session, argument: str) -> None:
    on = _switch(argument, session.options.get("overflow") == "skim", "on", "off")
    session.set_way("skim" if on else "drop")
    note("long files are skimmed: answers come from the passages that a search finds" if on else "skimming is off")


def _whole(session: Session, argument: str) -> None:
    on = _switch(argument, session.options.get("overflow") == "parts", "on", "off")
    if (way := session.options.get("overflow")) != "parts":
        session.way_before_parts = "skim" if way == "skim" else "drop"
    session.set_way("parts" if on else session.way_before_parts)
    note("files that do not fit are read in parts, for each question" if on else "reading in parts is off")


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
        session.set_option(name, None)
    elif name:
        try:
            number = NUMBERS[name][0](value)
        except ValueError:
            number = value  # for `checked` to say what it should be
        checked({name: number})
        session.set_option(name, number)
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
    "/read": Command("FILE ...", "attach files, folders or patterns to the next message", files.read),
    "/files": Command(
        "[drop NAME]", "list the files, or remove one; `clear` removes those not yet sent", files.list_files
    ),
    "/reload": Command("", "take the new text of the files that have changed on disk", files.reload),
    "/sources": Command("", "show the passages where the model looked for its last reply", files.show_sources),
    "/skim": Command("[on|off]", "answer from the passages of long files that a search finds", _skim),
    "/whole": Command("[on|off]", "read files that do not fit in parts, and answer from notes", _whole),
    "/regen": Command("", "write the last reply again", lambda session, _: session.regenerate()),
    "/continue": Command("", "go on with a reply that was stopped", lambda session, _: session.resume()),
    "/edit": Command("[TEXT]", "change the last message, in your editor or to TEXT, and ask again", chats.edit),
    "/copy": Command("", "copy the last reply", chats.copy),
    "/history": Command("", "show this chat", chats.history),
    "/undo": Command("", "take back the last message and its reply", _undo),
    "/clear": Command("", "start a new chat", _clear),
    "/chats": Command("[NUMBER|WORDS]", "list the earlier chats, or reopen one", chats.choose),
    "/model": Command("[MODEL]", "show the model, or go on with another", _model),
    "/think": Command("[on|off]", "turn reasoning on or off", _think),
    "/attention": Command("[sfi|dense]", "switch attention, so that /regen compares them", _attention),
    "/system": Command("[TEXT]", 'show or set the system message; "" removes it', _system),
    "/set": Command("[NAME VALUE]", "show or set temperature, seed, max_tokens and so on", _set),
    "/save": Command("FILE", "save the chat and its KV, or to a .md file as Markdown", chats.save),
    "/load": Command("FILE", "reopen a saved chat", chats.load),
    "/exit": Command("", "leave; also /bye", _exit),
    "/?": Command("", "show this list; also /help", _help),
}
