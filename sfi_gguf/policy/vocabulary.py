"""What the policy needs to know about tokens, read from their own text, for any tokenizer and script."""

import re
from collections.abc import Callable, Sequence

_LINE_BREAK = re.compile(rb"[\n\r]|\xe2\x80[\xa8\xa9]")  # the last two are U+2028 and U+2029

# Latin, CJK, Devanagari, Arabic and Urdu, then Greek, Armenian, Ethiopic, Burmese, Khmer and Tibetan.
_END_MARKS = ".?!;…‼⁇⁈⁉" + "。？！；．｡" + "।॥" + "؟؛۔" + "\u037e։።፧။។།"
_CLOSERS = "\"'`)]}”’»›」』）】》*_ \t"  # may follow an end mark within one piece

_NOT_AN_END = re.compile(
    r"""(?:
        \d[.．]                 # a decimal point or a list number
      | \(\)\.                  # a chained call
      | [(\[{<=][.?!]           # an operator or a pattern: (!  <?  [.
      | [\s(\[{=]["'`][.?!;]["'`)]*  # a mark that starts a quoted string
    )\Z""",
    re.VERBOSE,
)


class Vocabulary:
    """Classifies tokens on first sight, so that loading a model costs nothing.

    `piece` gives a token's bytes, with control tokens spelled out.
    """

    def __init__(self, piece: Callable[[int], bytes]) -> None:
        self._read_piece = piece
        self._pieces: dict[int, bytes] = {}
        self._folded: dict[int, int] = {}
        self._folded_by_text: dict[str, int] = {}

    def fold(self, token: int) -> int:
        """An id shared by the pieces that are equal after lower-casing and trimming spaces.

        Ids are given out in order of first use, so they compare only within one Vocabulary. A picture's row, whose
        token is negative, is like no other.
        """
        if token < 0:
            return token
        folded = self._folded.get(token)
        if folded is None:
            text = _decode(self._piece(token)).lower().strip(" ")
            folded = self._folded[token] = self._folded_by_text.setdefault(text, len(self._folded_by_text))
        return folded

    def is_boundary(self, tokens: Sequence[int]) -> bool:
        """Whether the last of a few tokens ends a sentence, statement or line."""
        if len(tokens) == 0:
            return False
        last = self._piece(tokens[-1])
        if _LINE_BREAK.search(last):
            return True
        text = self._text(tokens)
        body = text.rstrip(_CLOSERS)
        # A mark counts once, for the token that holds its last byte.
        ends_in_last = len(text[len(body) :].encode()) < len(last)
        return ends_in_last and body[-1] in _END_MARKS and not _NOT_AN_END.search(text)

    def _text(self, tokens: Sequence[int]) -> str:
        # Joined before decoding, because a character may be split over byte tokens.
        return _decode(b"".join(map(self._piece, tokens)))

    def _piece(self, token: int) -> bytes:
        piece = self._pieces.get(token) if token >= 0 else b""
        if piece is None:
            piece = self._pieces[token] = self._read_piece(int(token))
        return piece


def _decode(data: bytes) -> str:
    # Each stray byte keeps a code point of its own, which has no case and matches no mark.
    return data.decode("utf-8", "surrogateescape")
