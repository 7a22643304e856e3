"""A schema's `pattern` as GBNF for the JSON string that spells a match. Escapes mean what they do in ECMAScript."""

from __future__ import annotations

import hashlib
import math
import re
from typing import NamedTuple

MAX_COUNT = 2_000  # upstream's, for repetitions
_MAX_DEPTH = 50

Ranges = list[tuple[int, int]]  # of code points, with both ends

_LAST = 0x10FFFF
_BARE: Ranges = [(0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, _LAST)]  # JSON needs no escape for these
_ESCAPED = {0x22: "\\x22", 0x5C: "\\x5C", 0x08: "b", 0x0C: "f", 0x0A: "n", 0x0D: "r", 0x09: "t"}
_LINE_ENDS: Ranges = [(0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029)]
_CLASSES: dict[str, Ranges] = {
    "d": [(0x30, 0x39)],
    "w": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "s": [(0x09, 0x0D), (0x20, 0x20), (0xA0, 0xA0), (0x2000, 0x200A), (0x2028, 0x2029), (0x3000, 0x3000)],
}
_CONTROLS = {"n": 0x0A, "r": 0x0D, "t": 0x09, "f": 0x0C, "v": 0x0B, "0": 0}
_COUNT = re.compile(r"(?:([*+?])|\{(\d{1,18})(?:(,)(\d{0,18}))?\})\??", re.ASCII)
_GROUP = re.compile(r"\((?:\?:|\?P?<\w+>|(?!\?))")
_HEX = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})")


class Unsupported(Exception):
    """The pattern is valid, but no grammar is made for it."""


class _Part(NamedTuple):
    """`rule` matches from `shortest` to `longest` characters. `unit` is set if it only repeats that one character."""

    rule: str
    shortest: int = 0
    longest: float = 0
    unit: str | None = None


class StringRule(NamedTuple):
    gbnf: str  # the rule's body, and then on further lines the rules that it names
    keeps_length: bool
    keeps_counts: bool
    size: int  # repetitions


def string_rule(pattern: str | None, shortest: int, longest: float) -> StringRule:
    """Raises Unsupported, or ValueError for a bad pattern."""
    reader = _Reader(pattern or "")
    whole = reader.whole() if pattern else reader.anything()
    low, high = max(whole.shortest, shortest), min(whole.longest, longest)
    if whole.unit and low <= high:
        whole = reader.repeated(_Part(whole.unit, 1, 1, whole.unit), low, high)
    rules = "".join(f"\n{name} ::= {body}" for body, name in reader.names.items())
    keeps_length = (whole.shortest, whole.longest) == (low, high)
    return StringRule(rf'"\"" {whole.rule} "\""{rules}', keeps_length, reader.keeps_counts, reader.size)


class _Reader:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._at = 0
        self.names: dict[str, str] = {}
        self.size = 0
        self.keeps_counts = True

    def whole(self) -> _Part:
        part = self._either(0)
        if self._at < len(self._pattern):
            raise ValueError("unbalanced parentheses")
        return part

    def anything(self) -> _Part:
        return self.repeated(self._character([(0, _LAST)]), 0, math.inf)

    def repeated(self, part: _Part, low: int, high: float) -> _Part:
        if low > min(high, MAX_COUNT):
            raise ValueError(f"a count is above its maximum, or beyond {MAX_COUNT:,}")
        if MAX_COUNT < high < math.inf:
            high, self.keeps_counts = math.inf, False
        self.size += low if high == math.inf else int(high)
        rule = f"{self._named(part.rule)}{{{low},{'' if high == math.inf else high}}}"
        unit = part.rule if part.rule == part.unit else None
        return _Part(rule, part.shortest * low, part.longest * high if part.longest and high else 0, unit)

    def _take(self, text: str) -> bool:
        found = self._pattern.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._pattern, self._at):
            self._at = match.end()
        return match

    def _either(self, depth: int) -> _Part:
        if depth > _MAX_DEPTH:
            raise Unsupported
        options = [self._sequence(depth)]
        while self._take("|"):
            options.append(self._sequence(depth))
        if len(options) == 1:
            return options[0]
        rule = self._named(" | ".join(option.rule for option in options))
        return _Part(rule, min(option.shortest for option in options), max(option.longest for option in options))

    def _sequence(self, depth: int) -> _Part:
        """Without an anchor, a pattern may match anywhere in the string."""
        parts = [] if depth or self._take("^") else [self.anything()]
        open_ended = not depth
        while self._pattern[self._at : self._at + 1] not in ("", "|", ")"):
            if open_ended and self._pattern[self._at : self._at + 2] in ("$", "$|"):
                self._at, open_ended = self._at + 1, False
                break
            part = self._atom(depth)
            if count := self._match(_COUNT):
                sign, low, comma, high = count.groups()
                low, high = (int(sign == "+"), "1" * (sign == "?")) if sign else (low, high if comma else low)
                part = self.repeated(part, int(low), int(high) if high else math.inf)
            parts.append(part)
        parts += [self.anything()] if open_ended else []
        if len(parts) == 1:
            return parts[0]
        rule = " ".join(part.rule for part in parts) or '""'
        return _Part(rule, sum(part.shortest for part in parts), sum(part.longest for part in parts))

    def _atom(self, depth: int) -> _Part:
        if self._match(_GROUP):
            part = self._either(depth + 1)
            if not self._take(")"):
                raise ValueError("unbalanced parentheses")
            return part
        if self._match(_COUNT):
            raise ValueError("nothing to repeat")
        if self._pattern[self._at] in "(^$" or self._take("\\b") or self._take("{,"):
            raise Unsupported
        if self._take("."):
            return self._character(_without(_LINE_ENDS))
        return self._character(self._class() if self._take("[") else self._one())

    def _class(self) -> Ranges:
        negated, ranges = self._take("^"), []
        while not self._take("]"):
            first = self._one()
            if not self._pattern.startswith("-]", self._at) and self._take("-"):
                last = self._one()
                # In [\w-.], the hyphen is itself.
                is_range = len(first) == len(last) == 1 and first[0][0] == first[0][1] and last[0][0] == last[0][1]
                first = [(first[0][0], last[0][0])] if is_range else [*first, (0x2D, 0x2D), *last]
            ranges += first
        if any(low > high for low, high in ranges):
            raise ValueError("a range is out of order")
        return _without(ranges) if negated else ranges

    def _one(self) -> Ranges:
        escaped = self._take("\\")
        if escaped and (digits := self._match(_HEX)):
            return [(code := int(digits[1] or digits[2], 16), code)]
        if self._at == len(self._pattern):
            raise ValueError("it ends in a class or an escape")
        letter, self._at = self._pattern[self._at], self._at + 1
        if escaped and letter in "dwsDWS":
            return _CLASSES[letter] if letter.islower() else _without(_CLASSES[letter.lower()])
        if escaped and letter.isalnum() and letter not in _CONTROLS:
            raise Unsupported
        return [(code := _CONTROLS.get(letter, ord(letter)) if escaped else ord(letter), code)]

    def _character(self, ranges: Ranges) -> _Part:
        bare = _without(_without(ranges) + _without(_BARE))
        letters = "".join(text for code, text in _ESCAPED.items() if any(low <= code <= high for low, high in ranges))
        options = ["[" + "".join(f"\\U{low:08X}-\\U{high:08X}" for low, high in bare) + "]"] if bare else []
        options += [rf'"\\" [{letters}]'] if letters else []
        if not options:
            raise Unsupported
        rule = self._named(" | ".join(options))
        return _Part(rule, 1, 1, rule)

    def _named(self, body: str) -> str:
        """By its content, since one grammar may hold the rules of many patterns."""
        if re.fullmatch(r"[\w-]+", body):
            return body
        return self.names.setdefault(body, "pattern-" + hashlib.sha256(body.encode()).hexdigest()[:16])


def _without(ranges: Ranges) -> Ranges:
    """All other code points."""
    rest, start = [], 0
    for low, high in sorted(ranges):
        if low > start:
            rest.append((start, low - 1))
        start = max(start, high + 1)
    return rest + [(start, _LAST)] * (start <= _LAST)
