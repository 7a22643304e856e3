"""Reads files part after part, with notes for the question. The reply is written from the notes."""

from __future__ import annotations

import hashlib
import json
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from sfi_gguf.chat.events import Coverage, Source
from sfi_gguf.chat.long.aside import Aside
from sfi_gguf.chat.long.passages import SIZE, cut, excerpts
from sfi_gguf.chat.long.shelf import Shelf, quoted
from sfi_gguf.chat.marks import marks_of, texts_of
from sfi_gguf.chat.pace import PART_TOKENS
from sfi_gguf.chat.reply import Progress
from sfi_gguf.chat.responder import Responder
from sfi_gguf.chat.sources import Excerpt, Note
from sfi_gguf.chat.task import View
from sfi_gguf.errors import ContextError

_log = logging.getLogger("sfi_gguf")
_TAKE = (
    "--- End of this part ---\n\nThat is one part of a longer text. From this part alone, write short notes with all "
    "that helps to answer the request below. If nothing does, write only: None.\n\nRequest: {}"
)
_MERGE = (
    "--- End of notes ---\n\nMerge these notes into one shorter list. "
    "Keep every fact that helps to answer the request below.\n\nRequest: {}"
)
_HEAD = (
    "The attached text is long, so here are notes on all of its parts, in order. Answer from all the notes together."
)
_NOTHING = "No part has anything on this."
_NONE = re.compile(r"\W*none[.*]*(?:\n|$)|\W*none\.|\W*$", re.IGNORECASE)
_FRAME = 200  # tokens, for the texts above
_BATCH = 256  # passages that are counted at once

_Parts = Sequence[tuple[Sequence[Excerpt], int]]  # each with its tokens


class Parts:
    """One question's reading. `room` is the tokens that its notes may have in the end."""

    def __init__(self, aside: Aside, shelf: Shelf, room: int) -> None:
        self._aside, self._shelf, self._room = aside, shelf, room
        self._request = shelf.request or "Summarise the text."
        if exchange := shelf.exchange:
            self._request += "\n(It follows the question {!r}, whose answer began {!r}.)".format(*exchange)
        # The size has to be the same when a reading goes on, so it does not depend on the chat's other messages.
        self._size = min(PART_TOKENS, aside.responder.longest_prompt // 2)
        self._longest = min(self._size, room - _FRAME) // 4  # of a note, so that every round at least halves them
        if self._longest < 16:
            limit = aside.responder.pool.capacity.n_ctx
            raise ContextError(f"a context of {limit:,} tokens has no room for a part; raise -c (n_ctx)", limit, limit)
        self._n_cut = 0

    def view(self) -> View:
        parts = list(self._parts())
        key = key_of(self._aside.responder, self._shelf)
        notes = self._noted(key, parts, _TAKE)
        notes = self._merged(key, [note for note in map(sifted, notes) if note.text])
        if self._n_cut:
            _log.warning("%d notes were cut at %d tokens, so some facts may be missing", self._n_cut, self._longest)
        insert = "\n\n".join([_HEAD, quoted(notes) or _NOTHING, "--- End of notes ---"])
        messages = self._shelf.with_inserts({self._shelf.turns[-1].at: insert})
        cited = [*self._shelf.short, *notes]
        return View(messages, cited, Coverage("parts", len(parts), len(parts)))

    def _parts(self) -> Iterator[tuple[list[Excerpt], int]]:
        """Each with its tokens."""
        documents, passages = self._shelf.documents, list(cut(self._shelf.documents))
        sizes: list[int] = []
        for start in range(0, len(passages), _BATCH):
            batch = passages[start : start + _BATCH]
            sizes += self._aside.count([quoted(excerpts(documents, [each])) for each in batch])
        for group in _groups(sizes, self._size):
            part = excerpts(documents, passages[group])
            yield part, self._aside.count([quoted(part)])[0]

    def _noted(self, key: str, parts: _Parts, instruction: str) -> list[Note]:
        """A note on each part. They are kept under `key` as they come, and none is written twice."""
        kept, aside = self._aside.responder.notes, self._aside
        marks = marks_of(texts_of(aside.messages, aside.documents) | {self._shelf.request} - {""})
        notes = _loaded(kept.read(key))[: len(parts)]
        if 0 < len(notes) < len(parts):
            _log.warning("going on after part %d of %d, from the notes of an earlier reading", len(notes), len(parts))
        for note in self._read(parts[len(notes) :], instruction):
            notes.append(note)
            kept.write(key, marks, [*map(_stored, notes)])
        return notes

    def _read(self, parts: _Parts, instruction: str) -> Iterator[Note]:
        relay, began = self._aside.relay, time.perf_counter()
        before, total = 0, sum(n_tokens for _, n_tokens in parts)

        def report(done: int) -> None:
            if done:
                relay.seconds_left = (time.perf_counter() - began) * (total - done) / done
            relay.put(Progress(done, total))

        report(0)
        for part, size in parts:

            def within(done: int, n: int, before: int = before, size: int = size) -> None:
                if 0 < done < n:
                    report(before + size * done // n)

            yield self._note(part, instruction, within)
            report(before := before + size)

    def _merged(self, key: str, notes: list[Note]) -> list[Note]:
        """In rounds, until they fit."""
        while len(notes) > 1:
            sizes = self._aside.count([quoted([note]) for note in notes])
            if sum(sizes) + len(sizes) <= self._room - _FRAME:
                break
            _log.warning("the %d notes do not fit the context, so they are merged", len(notes))
            groups = [(notes[group], sum(sizes[group])) for group in _groups(sizes, self._size, least=2)]
            key = _digest(key, quoted(notes), self._longest)
            notes = self._noted(key, groups, _MERGE)
        return notes

    def _note(self, part: Sequence[Excerpt], instruction: str, on_progress: Callable[[int, int], None]) -> Note:
        content = f"{quoted(part)}\n\n{instruction.format(self._request)}"
        view = View([{"role": "user", "content": content}], part)
        result = self._aside.ask(view, {"max_tokens": self._longest}, on_progress)
        self._n_cut += result.finish_reason != "stop"
        first, last = part[0].place, part[-1].place
        text = "\n".join(dict.fromkeys(filter(None, map(str.strip, result.text.splitlines()))))
        name = first if first == last else f"{first.partition(' to ')[0]} to {last.rpartition(' to ')[2]}"
        merged = tuple(origin for each in part if isinstance(each, Note) for origin in each.origins)
        return Note(name, text, origins=merged or result.sources)


def sifted(note: Note) -> Note:
    """A small model often writes "None" while it looks at the very fact, and many such notes talk the reply out of
    the others. So the place where it looked most stands in for it."""
    if not _NONE.match(note.text):
        return note
    return replace(note, text="\n".join(" ".join(each.text.split()) for each in note.origins[:1]))


def key_of(responder: Responder, shelf: Shelf) -> str:
    """Names all that the notes depend on."""
    files = [(each.name, each.first_line, each.text) for each in shelf.documents]
    how = [responder.pool.store.fingerprint, min(responder.longest_prompt, 2 * PART_TOKENS), SIZE, _TAKE]
    return _digest(how, shelf.request, shelf.exchange, files)


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def _groups(sizes: Sequence[int], most: int, least: int = 1) -> Iterator[slice]:
    """Runs whose sizes add up to at most `most`, unless that would make one shorter than `least`."""
    start = total = 0
    for at, size in enumerate(sizes):
        if total + size > most and at - start >= least:
            yield slice(start, at)
            start, total = at, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


def _stored(note: Note) -> dict[str, Any]:
    return {"place": note.name, "text": note.text, "sources": [*map(asdict, note.origins)]}


def _loaded(stored: list[Any]) -> list[Note]:
    """None of them if the file is damaged."""
    try:
        origins = [tuple(Source(**s | {"lines": tuple(s["lines"])}) for s in each["sources"]) for each in stored]
        return [Note(str(e["place"]), str(e["text"]), origins=s) for e, s in zip(stored, origins, strict=True)]
    except (LookupError, TypeError):
        return []
