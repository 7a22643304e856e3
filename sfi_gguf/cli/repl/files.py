"""The chat's commands about attachments and sources."""

from collections.abc import Sequence

from sfi_gguf.chat.document import Document, read_files
from sfi_gguf.cli.repl import paths, transcript
from sfi_gguf.cli.repl.session import Session
from sfi_gguf.cli.terminal import note, printable, tell
from sfi_gguf.errors import InputError


def read(session: Session, argument: str) -> None:
    _attach(session, paths.several(argument))


def attach_dropped(session: Session, entry: str) -> bool:
    """A terminal types the path of a file that is dragged into it. False if `entry` is anything else."""
    if dropped := paths.dropped(entry):
        _attach(session, dropped)
    return bool(dropped)


def attach_mentioned(session: Session, entry: str) -> str:
    """Attaches each @path, and returns the message with plain names in their place."""
    message, found, missing = paths.mentioned(entry)
    if missing:
        note(f"there is no file {missing[0]:.80}, so it is sent as it is")
    had = set(session.conversation_documents())
    named = read_files(found, encoding=session.encoding, exclude=session.exclude)
    if documents := session.attach([each for each in named if each not in had]):
        note(f"attached {transcript.names(documents)}")
    return message


def announce(documents: Sequence[Document]) -> None:
    if documents:
        n_characters = sum(len(document.text) for document in documents)
        verb = "goes" if len(documents) == 1 else "go"
        note(f"{transcript.names(documents)} {verb} with your next message ({n_characters:,} characters)")


def list_files(session: Session, argument: str) -> None:
    if argument.lower() == "clear":
        session.drop_documents()
        return note("no file goes with your next message")
    if argument:
        raise InputError("write /files, or /files clear")
    count = session.conversation.model.count_tokens
    listed = [(each, "") for each in session.conversation_documents()]
    listed += [(each, " (with your next message)") for each in session.documents]
    for document, remark in listed:
        tell(f"{count(document.text):>9,} tokens  {document.name}{remark}")
    return None if listed else note("there are no files; /read or @path attaches one")


def show_sources(session: Session, _: str) -> None:
    if not session.sources:
        raise InputError("there are no sources; a reply about a file has them, where SFI runs on the CPU")
    note("where the model looked, which is no proof that it is right")
    for source in session.sources:
        tell("")
        note(str(source), "bold")
        for line in printable(source.text).splitlines():
            tell(f"  {line}")


def _attach(session: Session, names: list[str]) -> None:
    announce(session.attach(read_files(names, encoding=session.encoding, exclude=session.exclude)))
