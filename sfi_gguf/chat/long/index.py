"""Finds passages by their words, with SQLite's FTS5. The index is only in memory."""

from __future__ import annotations

import math
import re
import sqlite3
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from sfi_gguf.chat.document import Document
from sfi_gguf.chat.long.passages import Passage, cut
from sfi_gguf.errors import SfiError

_MOST_TERMS = 200  # of a query
_MOST_HITS = 400
_MOST_ALIKE = 10  # words with one meaning
_NEAR = 5  # words between two
_TABLE = """CREATE VIRTUAL TABLE passages USING fts5(
    words, content='', tokenize="porter unicode61 remove_diacritics 2 categories 'L* N* M* Co'")"""
# Thai, Lao, Tibetan, Myanmar, Khmer, kana, Han and Hangul: their words have no spaces, or have particles joined on.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff]+")
_CAMEL = re.compile(r"\b(?=[A-Za-z0-9]*(?:[a-z0-9][A-Z]|[A-Z]{2}[a-z]{2}))[A-Za-z0-9]{3,80}\b")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_WORD = re.compile(r"[^\s\x00-/:-@\[-^`{-\xbf\u2000-\u206f\u3000-\u303f\uff00-\uff0f\uff1a-\uff1f]+")  # \w lacks marks


class Index:
    """Any thread may use it. `check` is called while it is built, and may raise to stop that."""

    def __init__(self, documents: Sequence[Document], check: Callable[[], None] = lambda: None) -> None:
        self.documents = documents
        self.passages: list[Passage] = []
        self._lock = threading.Lock()
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.execute("PRAGMA temp_store = MEMORY")
        try:
            self._database.execute(_TABLE)
        except sqlite3.OperationalError as error:
            raise SfiError(f"skimming needs a Python whose SQLite has FTS5 ({error}); use --whole") from error
        with self._database:
            self._database.executemany("INSERT INTO passages (rowid, words) VALUES (?, ?)", self._rows(check))

    def text(self, number: int) -> str:
        passage = self.passages[number]
        return self.documents[passage.document].text[passage.start : passage.end]

    def search(self, text: str) -> Counter[int]:
        """The BM25 scores of the best passages that have any of its words, by their numbers."""
        return self._matches(terms(text))

    def search_any(self, words: str) -> Counter[int]:
        """For words that mean the same: a passage has the score of its best, since more of them say nothing new."""
        scores: Counter[int] = Counter()
        for term in terms(words)[:_MOST_ALIKE]:
            scores |= self._matches([term])
        return scores

    def search_near(self, some: str, others: str) -> Counter[int]:
        """Of those in which one of `some` words stands near one of the `others`."""
        pairs = product(terms(some)[:_MOST_ALIKE], terms(others)[:_MOST_ALIKE])
        return self._matches([f"NEAR({one} {other}, {_NEAR})" for one, other in pairs if one != other])

    def rarity(self, term: str) -> float:
        with self._lock:
            (n,) = self._database.execute("SELECT count(*) FROM passages WHERE passages MATCH ?", (term,)).fetchone()
        return math.log((len(self.passages) + 1) / (n + 1))

    def _matches(self, any_of: list[str]) -> Counter[int]:
        if not any_of:
            return Counter()
        select = "SELECT rowid, -rank FROM passages WHERE passages MATCH ? ORDER BY rank LIMIT ?"
        with self._lock:
            return Counter(dict(self._database.execute(select, (" OR ".join(any_of), _MOST_HITS))))

    def _rows(self, check: Callable[[], None]) -> Iterator[tuple[int, str]]:
        for number, passage in enumerate(cut(self.documents)):
            check()
            self.passages.append(passage)
            name = self.documents[passage.document].name if len(self.documents) > 1 else ""
            yield number, _spaced(f"{name}\n{self.text(number)}")


def terms(text: str) -> list[str]:
    """In FTS5's syntax, and quoted, so that no word is an operator. A long text keeps its end, where it asks."""
    found: dict[str, None] = {}
    for word in _WORD.findall(_spaced(text[-20 * _MOST_TERMS :]).lower()):
        # Porter's stems are English. Elsewhere a word's start stands for its other forms.
        found[f'"{word[:-2]}"*' if len(word) > 5 and not word.isascii() else f'"{word}"'] = None
        found |= dict.fromkeys(f'"{part}"' for part in word.split("_") if part)  # beside all of them in a row
    return list(found)[-_MOST_TERMS:]


def _spaced(text: str) -> str:
    """Adds the words of `camelCase`, and spells text without spaces as its characters and their pairs."""
    text = _CAMEL.sub(lambda found: f"{found[0]} {_HUMP.sub(' ', found[0])}", text)
    return text if text.isascii() else _UNSPACED.sub(_pairs, text.encode(errors="replace").decode())


def _pairs(run: re.Match[str]) -> str:
    return f" {' '.join([*run[0], *map(str.__add__, run[0], run[0][1:])])} "
