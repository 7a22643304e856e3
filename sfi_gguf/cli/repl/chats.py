"""The chat's commands about its own history, and about other chats."""

import itertools
import os
from pathlib import Path

from sfi_gguf.chat import storage
from sfi_gguf.cli.repl import desktop, paths, recent, traces, transcript
from sfi_gguf.cli.repl.session import Session
from sfi_gguf.cli.terminal import note, printable, shortened, tell
from sfi_gguf.errors import InputError, StateError

_LISTED = 20


def recap(session: Session) -> None:
    """Shows where a reopened chat had got to."""
    turns = [turn for turn in transcript.turns(session.conversation) if turn[0] in ("user", "assistant")]
    if turns:
        note(f"reopened a chat of {len(turns):,} messages, which ended:")
    for role, documents, words in turns[-2:]:
        question = shortened(recent.last_paragraph(words), 200) or transcript.names(documents)
        note(f"> {question}" if role == "user" else shortened(words, 600))


def history(session: Session, _: str) -> None:
    if not session.conversation.messages:
        note("nothing has been said yet")
    for role, documents, words in transcript.turns(session.conversation, labelled=True):
        note(role + (f", with {transcript.names(documents)}" if documents else ""), "bold")
        for line in [*printable(words).splitlines(), ""]:
            tell(line)


def copy(session: Session, _: str) -> None:
    replies = [words for role, _, words in transcript.turns(session.conversation) if role == "assistant" and words]
    if not replies:
        raise InputError("there is no reply to copy yet")
    is_sure = desktop.copy(printable(replies[-1]))
    note("copied the last reply" if is_sure else "asked the terminal to copy the last reply")


def edit(session: Session, argument: str) -> None:
    asked = [words for role, _, words in transcript.turns(session.conversation) if role == "user"]
    old = asked[-1] if asked else ""
    if not (new := argument or desktop.edit(old)) or (not argument and new == old.strip()):
        note("the message is as it was")
    else:
        session.ask_instead(new)


def save(session: Session, argument: str) -> None:
    path = recent.saved_path(paths.one(argument))
    as_markdown = path.suffix.lower() in (".md", ".markdown")
    if os.path.exists(path) and not (_is_transcript(path) if as_markdown else _is_chat(path)):  # noqa: PTH110
        raise InputError(
            f"{path} exists and is not a saved {'transcript' if as_markdown else 'chat'}; choose another name"
        )
    if as_markdown:
        storage.write_text(path, transcript.markdown(session.conversation))
    else:
        replaced = traces.texts_in(path) or set()
        session.conversation.save(path)
        session.forget(replaced)
    note(f"saved {path}" + ", to read; under another name it is a chat that /load opens" * as_markdown)


def load(session: Session, argument: str) -> None:
    path = recent.saved_path(paths.one(argument))
    if _is_transcript(path):
        raise InputError(f"{path} is Markdown, which has no files or KV; /read attaches it, and /chats has the chat")
    _reopen(session, path)


def choose(session: Session, argument: str) -> None:
    """Lists the chats, or reopens one. Words that several titles have list those."""
    if argument.isdecimal():
        listed = session.listed_chats or recent.chats(with_once=False)
        if len(argument) > 9 or not 0 < int(argument) <= len(listed):
            raise InputError(f"there is no chat {argument:.20}; /chats lists them")
        return _reopen(session, listed[int(argument) - 1])
    titles = ((path, recent.title(path)) for path in recent.chats(with_once=False))
    found = dict(itertools.islice((each for each in titles if argument.casefold() in each[1].casefold()), _LISTED))
    if not found:
        raise InputError(f"no chat's title has {argument!r:.60}; /chats lists them" if argument else "no chat is kept")
    if argument and len(found) == 1:
        return _reopen(session, next(iter(found)))
    session.listed_chats = list(found)
    for number, (path, title) in enumerate(found.items(), 1):
        tell(f"{number:>3}  {recent.last_used(path)}  {title}")
    return note("/chats NUMBER reopens one, and /chats WORDS searches all titles")


def _reopen(session: Session, path: Path) -> None:
    session.load(path)
    session.keep()
    recap(session)


def _is_chat(path: Path) -> bool:
    try:
        storage.read(path)
    except StateError:
        return False
    return True


def _is_transcript(path: Path) -> bool:
    if not os.path.isfile(path):  # noqa: PTH113  pathlib raises for a name that is too long
        return False
    with path.open("rb") as file:
        return file.read(len(transcript.MARK)) == transcript.MARK.encode()
