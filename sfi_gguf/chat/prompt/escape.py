"""Keeps a caller's text from becoming a special token, while the template's own text may.

A mark goes into each such spelling before the template sees it, and the prompt is cut there when it is tokenized.
A prompt without such a spelling is tokenized in one piece, as the model was trained.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

from sfi_gguf.runtime.weights import Weights

MARK = "\ufdd0"  # a noncharacter; native/chat/format.cpp takes it out of grammars

# Some vocabularies add runs of spaces, words or HTML tags as tokens, and their models expect them in ordinary text.
_MARKUP = re.compile(r"[<\[].+[>\]]")
_HTML = re.compile(
    r"</?(a|b|i|u|s|p|em|h[1-6]|t[rhd]|[uo]l|li|su[bp]|div|img|code|html|body|span|table|thead|tbody|tfoot"
    r"|strong|footer|iframe|caption|blockquote)>"
)
_PREFIX = 64  # characters of a spelling that are enough to tell it


class Escaper:
    def __init__(self, weights: Weights, controls: Sequence[str], added: Sequence[str], source: str) -> None:
        """`controls` and `added` spell the vocabulary's special tokens, and `source` is the template."""
        self._weights = weights
        markup = [text for text in added if _MARKUP.fullmatch(text) and not _HTML.fullmatch(text)]
        named = [text for text in added if text in source and text.strip() and not text.isalnum()]
        spellings = sorted({text[:_PREFIX] for text in (*controls, *markup, *named) if len(text) > 1})
        starts = (f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first(spellings))
        self._starts = re.compile("|".join(starts) or "(?!)")
        self._adds_space = weights.text(weights.tokenize("a", special=False)).startswith(b" ")

    def cover(self, value: Any) -> Any:
        """A copy of a JSON value, with every string escaped."""
        if isinstance(value, str):
            return self.mark(value.replace(MARK, "\ufffd"))
        if isinstance(value, list):
            return [self.cover(item) for item in value]
        if isinstance(value, dict):
            return {self.cover(key): self.cover(item) for key, item in value.items()}
        return value

    def is_one_token(self, text: str) -> bool:
        tokens = self._weights.tokenize(text, special=True)
        return len(tokens) == 1 and self._weights.is_special(tokens[0])

    def mark(self, text: str) -> str:
        return self._starts.sub(rf"\g<0>{MARK}", text)

    def tokenize(self, prompt: str, *, add_bos: bool = True) -> list[int]:
        first, *others = prompt.split(MARK)
        tokens = self._weights.tokenize(first, special=True, add_bos=add_bos)
        for more in map(functools.cache(self._continued), others):
            tokens += more
        return tokens

    def _continued(self, text: str) -> list[int]:
        if self._adds_space:
            # SentencePiece starts each text with a space. Let a line break take it.
            lead = self._weights.tokenize("\n", special=False)
            tokens = self._weights.tokenize("\n" + text, special=True)
            if tokens[: len(lead)] == lead:
                return tokens[len(lead) :]
        return self._weights.tokenize(text, special=True)


def _by_first(texts: Sequence[str]) -> list[tuple[str, list[str]]]:
    return [(first, [text[1:] for text in group]) for first, group in itertools.groupby(texts, lambda text: text[0])]


def _any_of(texts: Sequence[str]) -> str:
    """A pattern for sorted texts, shaped as a trie: a vocabulary may have thousands that start alike."""
    if not texts[0]:
        return ""
    return "(?:" + "|".join(re.escape(first) + _any_of(rests) for first, rests in _by_first(texts)) + ")"
