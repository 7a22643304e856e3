"""A chat's messages with their long files taken out, so that something shorter can stand in their place."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sfi_gguf.chat.attachments import Attachments, attach
from sfi_gguf.chat.document import Document
from sfi_gguf.chat.events import Message
from sfi_gguf.chat.messages import plain
from sfi_gguf.chat.sources import Excerpt

_SHORT = 2000  # characters: a message with no more in its files keeps them


class Asked(NamedTuple):
    """A message of the user's."""

    at: int  # among the messages
    words: str
    rest: str  # its words, and its files if they are short
    files: list[Document]  # those that were taken out
    key: str  # stands for the chat up to here


class Shelf:
    def __init__(self, messages: Sequence[Message], documents: Iterable[Document]) -> None:
        self.messages = messages
        self.turns: list[Asked] = []
        self.short: list[Document] = []
        self.with_scans: list[str] = []  # the files whose scanned pages are left out
        known, digest = Attachments(documents), hashlib.sha256()
        for at, message in enumerate(map(plain, messages)):
            if message["role"] in ("user", "assistant"):
                digest.update(f"{message['role']}\0{message['content']}\0".encode(errors="replace"))
            if message["role"] == "user":
                placed, words = known.split(message)
                files, rest = [each.document for each in placed], words
                has_scans = any(each.pictures and each.has_text for each in files)
                if sum(len(each.text) for each in files) <= _SHORT and not has_scans:
                    self.short += files
                    files, rest = [], message["content"]
                elif any(each.pictures for each in files):  # no search finds them, so only whole ones can stay
                    rest = attach([each for each in files if not each.has_text], words)
                    self.with_scans += [each.name for each in files if each.pictures and each.has_text]
                    files = [each.without_pictures() for each in files if each.has_text]
                self.turns.append(Asked(at, words, rest, files, digest.hexdigest()[:32]))
        self.documents = tuple(dict.fromkeys(each for turn in self.turns for each in turn.files))

    @property
    def request(self) -> str:
        """What the last message asks of the files. Without words of its own, that is the system message."""
        system = (plain(each)["content"] for each in self.messages if each["role"] in ("system", "developer"))
        return self.turns[-1].words.strip() or next(system, "")

    @property
    def exchange(self) -> tuple[str, str] | None:
        """The question and the reply before it, which its pronouns may refer to."""
        if len(self.turns) < 2:
            return None
        between = self.messages[self.turns[-2].at : self.turns[-1].at]
        replies = [plain(each)["content"] for each in between if each["role"] == "assistant"]
        return self.turns[-2].words[-300:], "".join(replies[-1:])[:400]

    def with_inserts(self, inserts: Mapping[int, str]) -> list[Message]:
        """Each goes before the words of the message with its index."""
        messages = list(self.messages)
        for turn in self.turns:
            content = "\n\n".join(filter(None, [inserts.get(turn.at), turn.rest]))
            messages[turn.at] = messages[turn.at] | {"content": content or "(Files were attached.)" * bool(turn.files)}
        return messages


def quoted(excerpts: Iterable[Excerpt]) -> str:
    return "\n\n".join(f"--- {each.place} ---\n{each.text}" for each in excerpts)
