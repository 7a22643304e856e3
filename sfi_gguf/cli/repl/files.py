"""The chat's commands about attachments and sources."""

from collections.abc import Sequence
from pathlib import PurePath

from sfi_gguf.chat.document import Document, read_files
from sfi_gguf.cli.repl import paths, transcript
from sfi_gguf.cli.repl.changes import places
from sfi_gguf.cli.repl.session import Session
from sfi_gguf.cli.repl.turn import counted_pictures
from sfi_gguf.cli.terminal import note, printable, tell
from sfi_gguf.errors import InputError

_WORTH_SAYING = 100  # tokens to read


def read(session: Session, argument: str) -> None:
    _attach(session, paths.several(argument))


def attach_dropped(session: Session, entry: str) -> bool:
    """A terminal types the path of a file that is dragged into it. False if `entry` is anything else."""
    if dropped := paths.dropped(entry):
        _attach(session, dropped)
    return bool(dropped)


def attach_typed(session: Session, entry: str) -> str:
    """`attach_mentioned`, for a terminal, where a file may be dragged into the message."""
    message, dragged, named = paths.dropped_into(entry)
    if named:
        note(f"{named[0]:.200} is sent as a name only; /read attaches it")
    return attach_mentioned(session, message, dragged)


def attach_mentioned(session: Session, entry: str, dragged: Sequence[str] = ()) -> str:
    """Attaches each @path, and returns the message with plain names in their place."""
    message, found, missing = paths.mentioned(entry)
    if missing:
        note(f"there is no file {missing[0]:.80}, so it is sent as it is")
    had = set(session.conversation_documents())
    named = _read(session, [*dragged, *found])
    if documents := session.attach([each for each in named if each not in had]):
        note(f"attached {transcript.names(documents)}")
    return message


def announce(documents: Sequence[Document]) -> None:
    if documents:
        n_characters = sum(len(each.without_pictures().text) for each in documents)
        n_pictures = sum(len(each.pictures) for each in documents)
        sizes = [f"{n_characters:,} characters"] * bool(n_characters or not n_pictures)
        sizes += [counted_pictures(n_pictures)] * bool(n_pictures)
        verb = "goes" if len(documents) == 1 else "go"
        note(f"{transcript.names(documents)} {verb} with your next message ({', '.join(sizes)})")


def list_files(session: Session, argument: str) -> None:
    if argument.lower() == "clear":
        session.drop_documents()
        return note("no file goes with your next message")
    verb, _, name = argument.partition(" ")
    if verb.lower() == "drop" and name:
        return _drop(session, paths.one(name.strip()))
    if argument:
        raise InputError("write /files, /files drop NAME, or /files clear")
    listed = [(each, "") for each in session.conversation_documents()]
    listed += [(each, " (with your next message)") for each in session.documents]
    for document, remark in listed:
        tell(f"{_count(session, document):>9,} tokens  {document.name}{remark}")
    return None if listed else note("there are no files; /read or @path attaches one")


def reload(session: Session, _: str) -> None:
    if not (changed := session.reload()):
        return note("no attached file has changed on disk")
    return note(f"took the new text of {places(changed)}{_to_read(session)}; /regen answers again")


def show_sources(session: Session, _: str) -> None:
    if not session.sources:
        raise InputError("there are no sources; a reply about a file has them, where SFI runs")
    note("where the model looked, which is no proof that it is right")
    for source in session.sources:
        tell("")
        note(str(source), "bold")
        for line in printable(source.text).splitlines():
            tell(f"  {line}")


def _read(session: Session, names: list[str]) -> list[Document]:
    return session.readable(read_files(names, encoding=session.encoding, exclude=session.exclude))


def _attach(session: Session, names: list[str]) -> None:
    named = _read(session, names)
    had = {each.origin.path: each for each in session.conversation_documents() if each.origin}
    again = {each: had[each.origin.path] for each in named if each.origin and each.origin.path in had}
    for is_same, remark in (
        (True, "in the chat already, and unchanged"),
        (False, "changed, so the chat gets the new text"),
    ):
        if some := [new for new, old in again.items() if (new.text == old.text) == is_same]:
            note(f"{transcript.names(some)}: {remark}")
    announce([each for each in session.attach(named) if each not in again])


def _count(session: Session, document: Document) -> int:
    count = session.conversation.model.count_tokens
    if not (document.pictures and session.conversation.model.can_see):
        return count(document.text)
    whole, empty = ([{"role": "user", "content": text}] for text in (document.text, ""))
    return count(whole, documents=[document]) - count(empty)


def _drop(session: Session, name: str) -> None:
    """By the name that /files shows, or by its end, or all of a folder's."""
    every, wanted = [*session.conversation_documents(), *session.documents], PurePath(name).parts
    found = [each for each in every if each.name == name]
    found = found or [each for each in every if wanted and PurePath(each.name).parts[: len(wanted)] == wanted]
    by_end = [each for each in every if wanted and PurePath(each.name).parts[-len(wanted) :] == wanted]
    if not found and len({each.name for each in by_end}) > 1:
        raise InputError(f"{name:.80} could be {transcript.names(by_end)}; give its whole name")
    if not (found := found or by_end):
        raise InputError(f"no file {name:.80} is attached; /files lists them")
    session.remove_documents(found)
    note(f"removed {transcript.names(found)}{_to_read(session)}")


def _to_read(session: Session) -> str:
    left = session.backlog()
    return f"; the next reply first reads {left}" if left and left.n_tokens >= _WORTH_SAYING else ""
