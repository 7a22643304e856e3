"""Cuts documents into passages along their own structure."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sfi_gguf.chat.document import Document
from sfi_gguf.chat.sources import Excerpt
from sfi_gguf.files import layout

SIZE = 600  # bytes, about 140 tokens in any script. A passage has up to twice that, to keep a paragraph whole

_DEFINITION = r"(?:#{1,6} |--- |@\w|(?:async |export |pub |static |public |private )*(?:def|class|fn|func|function) )"
# The best first. A passage ends where a match does.
_BREAKS = [
    re.compile(pattern)
    for pattern in (rf"\n\n(?=[ \t]{{0,4}}{_DEFINITION})", r"\n[ \t]*\n", r"[.!?][\"”’)]*\s|[。！？।]", r"\n", r"\s")
]


class Passage(NamedTuple):
    document: int
    start: int  # characters
    end: int
    line: int  # of `start`
    page: int | None


def cut(documents: Sequence[Document]) -> Iterator[Passage]:
    """All of their text but the marks of pages, in order. No passage crosses a page."""
    for index, document in enumerate(documents):
        text, line, counted = document.text, document.first_line, 0
        sample = text[:: len(text) // 4096 + 1]
        size = SIZE * len(sample) // max(len(sample.encode(errors="replace")), 1)
        for page, start, page_end in _pages(text):
            while start < page_end:
                end = _end(text, start, page_end, size)
                if not text[start:end].isspace():
                    line, counted = line + text.count("\n", counted, start), start
                    yield Passage(index, start, end, line, page)
                start = end


def excerpts(documents: Sequence[Document], passages: Iterable[Passage]) -> list[Excerpt]:
    """Passages that follow one another are joined."""
    runs: list[Passage] = []
    for passage in passages:
        if runs and (runs[-1].document, runs[-1].end) == (passage.document, passage.start):
            runs[-1] = runs[-1]._replace(end=passage.end)
        else:
            runs.append(passage)

    def excerpt(run: Passage) -> Excerpt:
        document = documents[run.document]
        text = document.text[run.start : run.end].rstrip()
        body = text.lstrip("\n")
        return Excerpt(document.name, body, first_line=run.line + len(text) - len(body), page=run.page)

    return [*map(excerpt, runs)]


def _pages(text: str) -> Iterator[tuple[int | None, int, int]]:
    page, start = None, 0
    for mark in layout.PAGE.finditer(text):
        yield page, start, mark.start()
        page, start = int(mark[1]), mark.end()
    yield page, start, len(text)


def _end(text: str, start: int, limit: int, size: int) -> int:
    """At the best kind of break that is near: the last within `size`, or else the first after that."""
    if limit - start <= size:
        return limit
    for kind in _BREAKS:
        ends = [found.end() for found in kind.finditer(text, start + size // 3, min(start + 2 * size, limit))]
        if ends or limit - start <= 2 * size:
            return max((end for end in ends if end <= start + size), default=[*ends, limit][0])
    return start + size
