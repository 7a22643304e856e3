"""The message that documents and a question make, and the way back from it."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sfi_gguf.chat.document import Document
from sfi_gguf.chat.events import Message
from sfi_gguf.chat.messages import plain
from sfi_gguf.files.pictures import MARK
from sfi_gguf.files.read import STDIN

_GAP = "\n\n"
_TAIL = "\n--- End of file ---"
_REMOVED = "(A file was attached, and has been removed.)"


class Placed(NamedTuple):
    document: Document
    start: int  # of its text, in the message's content


def attach(documents: Sequence[Document], words: str) -> str:
    """A user message: the documents, then `words`, so that another question about them reuses what was read.

    So does one about more documents, since the first has the same form whether or not others follow.
    One picture stands right before the words, as in llama.cpp.
    """
    if len(documents) == 1 and documents[0].is_picture:
        return documents[0].text + words
    blocks = [*map(_first, documents[:1]), *(_head(each) + each.text + _TAIL for each in documents[1:])]
    return _GAP.join(filter(None, [*blocks, words]))


def _first(document: Document) -> str:
    """Its name follows it, so the prompt cache also knows a copy of it, or the same text from a pipe."""
    return document.text + ("" if document.name in ("", STDIN) else f"{_GAP}--- End of {document.name} ---")


def _head(document: Document) -> str:
    return f"--- File: {document.name} ---\n"


def is_shown(document: Document, prompt: str) -> bool:
    """By its name and the text next to that, since a template may trim a message."""
    if document.is_picture:
        return document.text in prompt
    return _first(document).strip()[-200:] in prompt or (_head(document) + document.text)[:200] in prompt


class Attachments:
    """The documents that a conversation has seen. They are found by their text, since its messages may be edited."""

    def __init__(self, documents: Iterable[Document] = ()) -> None:
        self._by_head: dict[str, dict[Document, Document]] = defaultdict(dict)  # by the first line of that
        self.add(documents)

    def add(self, documents: Iterable[Document]) -> None:
        for document in documents:
            named = self._by_head[_head(document).partition("\n")[0]]
            named[document] = document if document.origin else named.get(document, document)

    def split(self, message: Message) -> tuple[list[Placed], str]:
        """What `attach` was given."""
        content = message.get("content")
        if message.get("role") != "user" or not isinstance(content, str):
            return [], plain(message)["content"]
        placed, at = self._from(content, 0)  # in a chat that 0.1.0 saved, the first of several has a head too
        if len(placed) < 2 and (first := self._starting(content)):
            others, at = self._from(content, len(_first(first)) + len(_GAP))
            placed = [Placed(first, 0), *others]
        elif not placed and (mark := MARK.match(content)) and (alone := self._picture(mark[0])):
            placed, at = [Placed(alone, 0)], mark.end()
        return placed, content[at:]

    def replaced(self, messages: Sequence[Message], changes: Mapping[Document, Document | None]) -> list[Message]:
        """With other texts for some documents, or without them. Messages that have none of these stay as they are."""
        self.add(filter(None, changes.values()))

        def rewritten(message: Message) -> Message:
            placed, words = self.split(message)
            if not any(each.document in changes for each in placed):
                return message
            kept = filter(None, (changes.get(each.document, each.document) for each in placed))
            return message | {"content": attach(list(dict.fromkeys(kept)), words) or _REMOVED}

        return list(map(rewritten, messages)) if changes else list(messages)

    def sent(
        self, messages: Sequence[Message], documents: Sequence[Document], words: str, unseen: Collection[Document] = ()
    ) -> list[Message]:
        """`messages`, and one more. A file that they have already stays in its place, with its new text.

        One that would there be `unseen` moves to the new message.
        """
        held, changes, new = self.within(messages) if documents else [], dict[Document, Document | None](), []
        by_file = {key: each for each in held for key in (each, _file_of(each))}
        for document in dict.fromkeys(documents):
            old = by_file.get(_file_of(document)) or by_file.get(document)
            moves = old is not None and replace(document, name=old.name) in unseen
            if old is None or moves:
                new.append(document)
            if old is not None and (moves or old.text != document.text):
                changes[old] = None if moves else replace(document, name=old.name)
        content = attach(new, words) or ", ".join(each.name for each in documents)
        return [*self.replaced(messages, changes), {"role": "user", "content": content}]

    def _from(self, content: str, at: int) -> tuple[list[Placed], int]:
        """The documents with a head that follow each other there, and where they end."""
        placed = []
        while document := self._at(content, at):
            placed.append(Placed(document, at + len(_head(document))))
            at = placed[-1].start + len(document.text) + len(_TAIL) + len(_GAP)
        return placed, at

    def within(self, messages: Iterable[Message]) -> list[Document]:
        return [placed.document for message in messages for placed in self.split(message)[0]]

    def with_pictures(self, messages: Sequence[Message]) -> list[Document]:
        """`within`, and those whose pictures are still in a message that has been edited."""
        within, pictured = self.within(messages), [each for each in self._all() if each.pictures]
        texts = [plain(message)["content"] for message in messages] if pictured else []
        loose = {digest for text in texts for digest in MARK.findall(text)}
        loose -= {picture.digest for each in within for picture in each.pictures}
        found = {one.digest: (each.name, one) for each in pictured for one in each.pictures if one.digest in loose}
        return [*within, *(Document(name, one.mark, pictures=(one,)) for name, one in found.values())]

    def _picture(self, mark: str) -> Document | None:
        return next((each for each in reversed(list(self._all())) if each.text == mark), None)

    def _at(self, content: str, at: int) -> Document | None:
        named = self._by_head.get(content[at : content.find("\n", at)], {}).values()
        return next((each for each in named if _is_at(_head(each) + each.text + _TAIL, content, at)), None)

    def _starting(self, content: str) -> Document | None:
        found = [each for each in self._all() if content.startswith(each.text) and _is_at(_first(each), content, 0)]
        return max(found, key=lambda each: len(_first(each)), default=None)

    def _all(self) -> Iterator[Document]:
        for named in list(self._by_head.values()):
            yield from list(named.values())


def _file_of(document: Document) -> object:
    """The same for two texts of one file."""
    return os.path.normcase(os.path.realpath(document.origin.path)) if document.origin else document


def _is_at(block: str, content: str, at: int) -> bool:
    return content.startswith(block, at) and content[at + len(block) : at + len(block) + len(_GAP)] in ("", _GAP)
