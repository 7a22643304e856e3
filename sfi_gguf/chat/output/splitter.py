"""Splits a growing reply into text, reasoning and tool calls, with the parser that upstream made for its template."""

from __future__ import annotations

import secrets
import time
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from sfi_gguf.chat import native
from sfi_gguf.chat.events import Piece, Reasoning, Text, ToolCall
from sfi_gguf.chat.output.calls import Calls, Found, is_valid
from sfi_gguf.chat.output.text import Chunk

# Upstream's parser starts from the beginning each time. So the middle of a long text or reasoning is cut out of what it
# sees. A call's arguments cannot be: past SHORT bytes of those, it rests for REST times what it took.
KEPT = 256  # bytes at the end, which may yet turn out to be a marker
SHORT = 2_000
REST = 60
PATIENCE = 16  # chunks for which a reply may fail to parse, as it can in the middle of a marker


class _Parse(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: Found = ()
    end: int = 0  # the byte after the last text or reasoning
    reasoning_end: int = 0


class _Cut(NamedTuple):
    start: int
    stop: int
    mark: str  # what the parser sees in its place


class Splitter:
    """However often it parses, the pieces add up to the same. Where the format is broken, the rest is text."""

    def __init__(
        self, writer: native.Handle, reasoning_tags: Sequence[str], stops: Sequence[str], calls: Calls
    ) -> None:
        """It does not rest while the text may hold one of `stops`, so that a reply ends at the same token each time."""
        self._writer = writer
        self._reasoning_tags = [tag.strip() for tag in reasoning_tags if tag.strip()]
        self._stops = [stop.encode(errors="replace") for stop in stops]
        self._due = 0  # the byte up to which it has to parse before it rests
        self._calls = calls
        self._reply = bytearray()
        self._lengths = [0]  # of the reply, after each chunk
        self._unsent: list[Chunk] = []
        self._shown = _Parse()  # with the marks of `_cuts`
        self._cuts: list[_Cut] = []
        self._next_cut = 4 * KEPT
        self._n_parsed = 0  # chunks, when the reply last parsed
        self._next_parse = 0.0
        self._broken = False
        self.reasoning_end = 0  # the byte after the last reasoning
        self._before_break: list[ToolCall] = []

    @property
    def n_bytes(self) -> int:
        return len(self._reply)

    def skip_prefill(self) -> None:
        """What the prompt holds of a continued message is not given out again."""
        self._shown = self._parse("growing") or self._shown

    def feed(self, chunks: list[Chunk]) -> list[Piece]:
        if self._broken:
            return [Text("".join(chunk.text for chunk in chunks))]
        self._unsent += chunks
        n_old = len(self._reply)
        for chunk in chunks:
            self._reply += chunk.text.encode()
            self._lengths.append(len(self._reply))
        if any(self._reply.find(stop, max(n_old - len(stop) + 1, 0)) >= 0 for stop in self._stops):
            self._due = len(self._reply)
        n_seen = len(self._reply) - sum(cut.stop - cut.start for cut in self._cuts)
        if n_seen > SHORT and not self._due and time.monotonic() < self._next_parse:
            return []
        start = time.thread_time()
        parse = self._parse("growing")
        if self._cuts and not (parse and self._keeps_cuts(parse)):
            self._mend_cuts()
            parse = self._parse("growing")
        self._next_parse = time.monotonic() + REST * (time.thread_time() - start)
        if parse:
            self._n_parsed = len(self._lengths) - 1
            if parse.end >= self._due or parse.calls:
                self._due = 0
            pieces = [*self._show(parse), *self._calls.grow(parse.calls)]
            if len(self._reply) >= self._next_cut:
                self._cut(parse)
            return pieces
        earlier = self._lengths[max(self._n_parsed, len(self._lengths) - 1 - PATIENCE)]
        return [] if earlier == self._lengths[self._n_parsed] or self._parse("growing", earlier) else self._give_up()

    def finish(self, complete: bool) -> list[Piece]:
        if self._broken:
            return [*self._before_break]
        self._mend_cuts()
        parse = self._parse("ended")
        if not parse:
            return [*self._give_up(), *self._before_break]
        whole = self._parse("whole")
        # Read as a whole, reasoning that never ended would be text.
        is_same = whole and whole.text.startswith(parse.text) and whole.reasoning.startswith(parse.reasoning)
        if whole and is_same and (parse.text or self._untagged(whole.text) == whole.text):
            parse = whole
        pieces = self._show(parse)
        if complete and not (all(map(is_valid, parse.calls)) and (parse.calls or whole)):
            return pieces + self._rest(parse.end)
        parts, calls = self._calls.finish(parse.calls)
        return [*pieces, *parts, *calls]

    def _parse(self, mode: str, length: int | None = None) -> _Parse | None:
        add, self._unsent = [chunk._asdict() for chunk in self._unsent], []
        length = len(self._reply) if length is None else length
        request = {"add": add, "mode": mode, "length": length, "cuts": self._cuts}
        try:
            answer = native.parse(self._writer, request)
        except native.NativeError:  # nested too deep
            return None
        if not answer["ok"]:
            return None
        # Line breaks after the tags of reasoning are no part of what follows. The first may be the prompt's own.
        text = answer["text"].lstrip("\n") if self._reasoning_tags else answer["text"]
        return _Parse(text, answer["reasoning"].lstrip("\n"), answer["calls"], answer["end"], answer["reasoning_end"])

    def _cut(self, parse: _Parse) -> None:
        """Makes the last cut longer, or else a new one, if the reply then parses just as it did."""
        cuts, whole, n_bytes = self._cuts, self._uncut(parse), len(self._reply)
        start, stop = (self._lengths[bisect_left(self._lengths, n_bytes - n * KEPT)] for n in (3, 1))
        trials = [[*cuts[:-1], cut._replace(stop=stop)] for cut in cuts[-1:]]
        trials += [[*cuts, _Cut(start, stop, secrets.token_hex(12))]] * (stop - start > KEPT)
        for trial in trials if parse[:2] == self._shown[:2] and not parse.calls else ():
            self._cuts = trial
            shorter = self._parse("growing") or _Parse()
            if trial[-1].mark in shorter.text + shorter.reasoning and self._uncut(shorter) == whole:
                self._shown, self._next_cut = shorter, n_bytes + 2 * KEPT
                return
        self._cuts, self._next_cut = cuts, n_bytes + max(2 * KEPT, (n_bytes - (cuts[-1].stop if cuts else 0)) // 2)

    def _keeps_cuts(self, parse: _Parse) -> bool:
        """Whether each mark is still in what has been shown. What came after it may have made it part of a call."""
        return parse.text.startswith(self._shown.text) and parse.reasoning.startswith(self._shown.reasoning)

    def _uncut(self, parse: _Parse) -> _Parse:
        for start, stop, mark in self._cuts:
            part = self._reply[start:stop].decode()
            parse = parse._replace(text=parse.text.replace(mark, part), reasoning=parse.reasoning.replace(mark, part))
        return parse

    def _mend_cuts(self) -> None:
        self._shown, self._cuts = self._uncut(self._shown), []

    def _show(self, parse: _Parse) -> list[Piece]:
        """What `parse` adds to what has been shown."""
        pieces: list[Piece] = []
        if parse.reasoning:
            self.reasoning_end = parse.reasoning_end
        if more := _added(self._shown.reasoning, parse.reasoning):
            pieces.append(Reasoning(more))
            self._shown = self._shown._replace(reasoning=parse.reasoning)
        if more := _added(self._shown.text, parse.text):
            pieces.append(Text(more))
            self._shown = self._shown._replace(text=parse.text)
        return [*self._calls.interrupt(parse.calls), *pieces] if pieces else []

    def _give_up(self) -> list[Piece]:
        """Keeps the longest start of the reply that parses."""
        self._broken = True
        good, bad = self._n_parsed, len(self._lengths)
        best = self._parse("growing", self._lengths[good]) or _Parse()
        while bad - good > 1:
            middle = (good + bad) // 2
            if parse := self._parse("growing", self._lengths[middle]):
                best, good = parse, middle
            else:
                bad = middle
        pieces = self._show(best)
        parts, self._before_break = self._calls.finish(best.calls if all(map(is_valid, best.calls)) else ())
        return [*pieces, *parts, *self._rest(self._lengths[good] if self._before_break else best.end)]

    def _rest(self, start: int) -> list[Piece]:
        rest = self._reply[start:].decode(errors="ignore")
        rest = rest if self._shown.text else self._untagged(rest)
        return [Text(rest)] if rest else []

    def _untagged(self, text: str) -> str:
        for tag in self._reasoning_tags:
            if text.lstrip().startswith(tag):
                text = text.lstrip().removeprefix(tag).lstrip()
        return text


def _added(old: str, new: str) -> str:
    return new[len(old) :] if new.startswith(old) else ""
