"""The message that documents and a question make, and the way back from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sfi_gguf.chat.document import Document
from sfi_gguf.chat.events import Message
from sfi_gguf.chat.messages import plain
from sfi_gguf.files.read import STDIN

_GAP = "\n\n"
_TAIL = "\n--- End of file ---"


class Placed(NamedTuple):
    document: Document
    start: int  # of its text, in the message's content


def attach(documents: Sequence[Document], words: str) -> str:
    """A user message: the documents, then `words`, so that another question about them reuses what was read."""
    blocks = [_alone(documents[0])] if len(documents) == 1 else [_head(d) + d.text + _TAIL for d in documents]
    return _GAP.join(filter(None, [*blocks, words]))


def _alone(document: Document) -> str:
    """Its name follows it, so the prompt cache also knows a copy of it, or the same text from a pipe."""
    return document.text + ("" if document.name in ("", STDIN) else f"{_GAP}--- End of {document.name} ---")


def _head(document: Document) -> str:
    return f"--- File: {document.name} ---\n"


class Attachments:
    """The documents that a conversation has seen. They are found by their text, since its messages may be edited."""

    def __init__(self, documents: Iterable[Document] = ()) -> None:
        self._by_head: dict[str, dict[Document, None]] = defaultdict(dict)  # by the first line of that
        self.add(documents)

    def add(self, documents: Iterable[Document]) -> None:
        for document in documents:
            self._by_head[_head(document).partition("\n")[0]][document] = None

    def split(self, message: Message) -> tuple[list[Placed], str]:
        """What `attach` was given."""
        content = message.get("content")
        if message.get("role") != "user" or not isinstance(content, str):
            return [], plain(message)["content"]
        placed, at = [], 0
        while document := self._at(content, at):
            placed.append(Placed(document, at + len(_head(document))))
            at = placed[-1].start + len(document.text) + len(_TAIL) + len(_GAP)
        if len(placed) < 2 and (document := self._starting(content)):
            placed, at = [Placed(document, 0)], len(_alone(document)) + len(_GAP)
        return placed, content[at:]

    def within(self, messages: Iterable[Message]) -> list[Document]:
        return [placed.document for message in messages for placed in self.split(message)[0]]

    def _at(self, content: str, at: int) -> Document | None:
        named = self._by_head.get(content[at : content.find("\n", at)], ())
        return next((each for each in named if _is_at(_head(each) + each.text + _TAIL, content, at)), None)

    def _starting(self, content: str) -> Document | None:
        found = [each for each in self._all() if content.startswith(each.text) and _is_at(_alone(each), content, 0)]
        return max(found, key=lambda each: len(_alone(each)), default=None)

    def _all(self) -> Iterator[Document]:
        for named in list(self._by_head.values()):
            yield from list(named)


def _is_at(block: str, content: str, at: int) -> bool:
    return content.startswith(block, at) and content[at + len(block) : at + len(block) + len(_GAP)] in ("", _GAP)
