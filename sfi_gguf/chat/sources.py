"""Where a reply looked: from the peaks of its steps to passages of the documents in its prompt."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sfi_gguf.chat.document import Document
from sfi_gguf.chat.events import Message, Source
from sfi_gguf.chat.messages import plain
from sfi_gguf.engine.context import Peaks
from sfi_gguf.engine.prefix import Pieces
from sfi_gguf.files import layout
from sfi_gguf.files.pictures import MARK, Picture

MAX_SOURCES = 3

_SINK = 4  # rows that draw attention whatever they hold
_POWER = 2  # one head that is sure of a row tells more than many that glance at one
_COPIED = 8  # times as much: a peak on the very token that the reply writes next
_WINDOW = 24  # rows whose scores are added up
_CORE = 0.1  # of a window's best row: what another needs to be in the passage
_WEAKEST = 0.1  # of the first source's score
_REACH = 200  # characters by which a passage may grow at each end
_BREAKS = [re.compile(pattern) for pattern in (r"\n\n|[.!?][\"”’)]*\s|[。！？]", r"\n", r"\s")]
_WORD = re.compile(r"[\u2e80-\ud7af]|\d+|[^\W\d\u2e80-\ud7af]{3,}")  # or a character of East Asia
_PASTED, _QUESTION = 1000, 500  # characters: the least for a message to count as a document, and the most for its end


@dataclass(frozen=True, kw_only=True)
class Excerpt(Document):
    """Some lines of a file, or of one of its pages."""

    page: int | None = None

    @property
    def place(self) -> str:
        return str(Source(self.name, self.page, (self.first_line, self.first_line + self.text.count("\n")), "-"))


@dataclass(frozen=True, kw_only=True)
class Note(Excerpt):
    """What the model wrote about the place that is its `name`. `origins` are where it looked as it did."""

    origins: tuple[Source, ...] = ()

    @property
    def place(self) -> str:
        return self.name

    def origin_of(self, words: str) -> Source | None:
        """The one that has most of some of its words. None rather than a place that says something else."""
        wanted = set(_WORD.findall(words.lower()))

        def n_shared(source: Source) -> int:
            return len(wanted.intersection(_WORD.findall(source.text.lower())))

        best = max(self.origins, key=n_shared, default=None)
        return best if best and 2 * n_shared(best) > len(wanted) else None


class _Place(NamedTuple):
    start: int  # in the prompt's bytes
    end: int
    document: Document
    offset: int  # characters of its text that come before `start`, since a template may trim it


class SourceFinder:
    """Scores the rows of `prompt` that hold `documents` or their `pictures`. A context has to watch `rows`."""

    def __init__(
        self,
        prompt: Sequence[int],
        pieces: Pieces,
        documents: Sequence[Document],
        pictures: Sequence[tuple[Picture, range]] = (),
    ) -> None:
        spelled = [pieces.piece(token) for token in prompt] if documents else []
        self._pictures = _picture_sources(documents, pictures)
        for picture, span in pictures if spelled else ():
            spelled[span.start : span.stop] = [picture.mark.encode(), *[b""] * (len(span) - 1)]
        self._prompt = np.array(prompt[: len(spelled)], np.int32)
        self._text = b"".join(spelled)
        self._starts = np.cumsum([0, *map(len, spelled)])
        self._places = sorted(_find(documents, self._text), key=lambda place: place.start)
        self._scores = np.zeros(len(spelled))
        rows = [self._rows_of(place.start, place.end) for place in self._places]
        self._counts = np.zeros(len(spelled), bool)
        for each in rows:
            self._counts[max(each.start, _SINK) : each.stop] = True
        for span in self._pictures:
            self._counts[span.start : span.stop] = self._prompt[span.start : span.stop] < 0
        rows += self._pictures
        first = max(min((each.start for each in rows), default=0), _SINK)
        self.rows = range(first, max(each.stop for each in rows)) if rows else range(0)

    def add(self, peaks: Peaks, written: int) -> None:
        """The peaks of one step, and the token that was then written."""
        if self.rows:
            rows = peaks["row"]  # where it is -1, the share is 0
            weights = peaks["share"] ** _POWER * np.where(self._prompt[rows] == written, _COPIED, 1)
            np.add.at(self._scores, rows, weights)

    def sources(self) -> tuple[Source, ...]:
        """The best first."""
        scores = np.where(self._counts, np.nan_to_num(self._scores), 0)
        found: list[Source | None] = []
        best = 0.0
        while scores.any() and len(found) < MAX_SOURCES:
            sums = np.convolve(scores, np.ones(_WINDOW))
            last = int(sums.argmax())
            if sums[last] < _WEAKEST * (best := max(best, sums[last])):
                break
            source, rows = self._passage(scores, range(max(last + 1 - _WINDOW, 0), min(last + 1, len(scores))))
            scores[rows.start : rows.stop] = 0
            found.append(source)
        return tuple(dict.fromkeys(filter(None, found)))

    def _passage(self, scores: np.ndarray, window: range) -> tuple[Source | None, range]:
        top = window.start + int(scores[window.start : window.stop].argmax())
        for span in (span for span in self._pictures if top in span):
            return self._pictures[span], span
        core = [row for row in window if scores[row] >= _CORE * scores[top]]
        place = self._places[bisect.bisect_left(self._places, self._starts[top + 1], key=lambda each: each.start) - 1]
        text = place.document.text

        def character_at(row: int) -> int:
            at = min(max(self._starts[row], place.start), place.end)
            return place.offset + len(self._text[place.start : at].decode(errors="ignore"))

        def byte_at(character: int) -> int:
            return place.start + len(text[place.offset : character].encode())

        page, low, high = _page_round(text, character_at(top))
        start, end = _widened(text, character_at(core[0]), character_at(core[-1] + 1), low, high)
        line = place.document.first_line + text.count("\n", 0, start)
        page = place.document.page if isinstance(place.document, Excerpt) else page
        source = Source(
            place.document.name,
            page,
            (line, line + text.count("\n", start, end)),
            MARK.sub("", text[start:end]).strip(),
        )
        origin = place.document.origin_of(source.text) if isinstance(place.document, Note) else source
        rows = self._rows_of(byte_at(start), byte_at(end))
        return origin, range(min(rows.start, top), max(rows.stop, top + 1))

    def _rows_of(self, start: int, end: int) -> range:
        return range(int(np.searchsorted(self._starts, start, "right")) - 1, int(np.searchsorted(self._starts, end)))


def pasted(messages: Sequence[Message]) -> list[Document]:
    """What stands for documents where none is attached: long messages that the model did not write."""
    documents = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant" and len(text := plain(message)["content"]) >= _PASTED:
            body, _, question = text.rstrip().rpartition("\n")
            asks = message["role"] == "user" and len(question) <= _QUESTION
            documents.append(Document(f"messages[{index}]", body if asks else text))
    return documents


def _picture_sources(documents: Sequence[Document], pictures: Sequence[tuple[Picture, range]]) -> dict[range, Source]:
    sources = {}
    for document in documents if pictures else ():
        for picture in document.pictures:
            line = document.first_line + document.text.count("\n", 0, document.text.find(picture.mark))
            sources[picture] = Source(document.name, picture.page, (line, line), "")
    return {span: sources[picture] for picture, span in pictures if picture in sources}


def _find(documents: Sequence[Document], prompt: bytes) -> Iterator[_Place]:
    """Those that are in the prompt, which a full context may have dropped."""
    at = 0
    for document in documents:
        text = document.text.strip().encode(errors="replace")
        if text and ((start := prompt.find(text, at)) >= 0 or (start := prompt.find(text)) >= 0):
            at = start + len(text)
            yield _Place(start, at, document, len(document.text) - len(document.text.lstrip()))


def _page_round(text: str, at: int) -> tuple[int | None, int, int]:
    """The number of the page, and where its text starts and ends."""
    page, start = None, 0
    for mark in layout.PAGE.finditer(text):
        if mark.start() > at:
            return page, start, mark.start()
        page, start = int(mark[1]), mark.end()
    return page, start, len(text)


def _widened(text: str, start: int, end: int, low: int, high: int) -> tuple[int, int]:
    """To whole sentences if they end near, or else lines, or else words. It stays between `low` and `high`."""
    start = min(max(start, low), high)
    start += len(text[start:high][:_REACH]) - len(text[start:high][:_REACH].lstrip())
    end = min(max(end, start + 1), high)
    first, last = max(start - _REACH, low), min(end + _REACH, high)
    starts = ([mark.end() for mark in kind.finditer(text, first, start)] for kind in _BREAKS)
    ends = ([mark.end() for mark in kind.finditer(text, max(end - 2, start), last)] for kind in _BREAKS)
    start = (next(starts) or [low] * (first == low) or next(filter(None, starts), [first]))[-1]
    end = (next(ends) or [high] * (last == high) or next(filter(None, ends), [last]))[0]
    passage = text[start:end]
    return end - len(passage.lstrip()), start + len(passage.rstrip())
