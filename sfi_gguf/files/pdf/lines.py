"""A page's glyphs as lines of text, with raised digits kept apart and cells told from words."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterator

import numpy as np

from sfi_gguf.files import looks
from sfi_gguf.files.pdf.glyphs import Box, Glyphs, cleaned, is_right_to_left
from sfi_gguf.files.pdf.tables import Line, Piece

# In heights of a glyph's box, or sizes of its font.
_OVERLAP = 0.25  # the least between neighbours on one line
_CELL_GAP, _NUMBER_GAP, _WORD_GAP = 0.9, 0.6, 0.15
_RAISED, _LOWERED = 0.2, 0.08
_SMALLER = 0.9
_LONGEST_SHIFT = 24  # glyphs


def split(glyphs: Glyphs, rules: list[Box]) -> list[Line]:
    """`rules` are the boxes of the page's thin, level strokes."""
    if not len(at := glyphs.at):
        return []
    left, top, right, bottom = glyphs.boxes.T.copy()
    codes = glyphs.codes[at]
    # These have an entry for each glyph but the last: how it lies to the next.
    height = np.maximum((top - bottom)[:-1], (top - bottom)[1:])
    overlap = np.minimum(top[:-1], top[1:]) - np.maximum(bottom[:-1], bottom[1:])
    gap = np.maximum(left[1:] - right[:-1], left[:-1] - right[1:])
    has_break = np.diff(np.cumsum(glyphs.codes == ord("\n"))[at]) > 0  # pdfium also puts one after a raised digit
    may_end = has_break | (codes[:-1] == ord("\xad"))
    ends_line = may_end & ((overlap < _OVERLAP * height) | (left[:-1] - right[1:] > height))
    is_digit = (codes >= ord("0")) & (codes <= ord("9"))
    is_apart = (gap > np.where(is_digit[:-1] & is_digit[1:], _NUMBER_GAP, _CELL_GAP) * height) & (overlap > 0)
    ends_piece = ends_line | is_apart
    moves = (np.abs(np.diff(bottom)) > 0.03 * height) | (np.abs(np.diff(top)) > 0.1 * height)

    text = list(glyphs.codes.tobytes().decode("utf-32-le", "surrogatepass"))
    for glyph in np.flatnonzero(has_break & ~ends_piece):
        text[at[glyph] + 1 : at[glyph + 1]] = [""] * (at[glyph + 1] - at[glyph] - 1)
    is_stacked = (np.diff(at) == 1) & (overlap < -0.05 * height)  # short labels that pdfium runs together
    for glyph in np.flatnonzero(~ends_piece & (is_stacked | (has_break & (gap > _WORD_GAP * height)))):
        text[at[glyph]] += " "
    is_struck = _struck(glyphs.boxes, rules)
    for glyph in np.flatnonzero(is_struck & np.append(True, ends_piece | ~is_struck[:-1])):
        text[at[glyph]] = "~~" + text[at[glyph]]
    for glyph in np.flatnonzero(is_struck & np.append(ends_piece | ~is_struck[1:], True)):
        text[at[glyph]] += "~~"
    for first, last, shift in _shifts(glyphs, np.flatnonzero(moves | ends_piece).tolist(), ends_piece):
        start, end = looks.brackets(shift)
        text[at[first]] = start + text[at[first]]
        text[at[last]] += end

    starts = np.flatnonzero(np.append(True, ends_piece))
    least, most = (outer.reduceat(glyphs.boxes, starts).tolist() for outer in (np.minimum, np.maximum))
    lines: list[Line] = []
    for (first, after), low, high in zip(itertools.pairwise([*starts.tolist(), len(at)]), least, most, strict=True):
        if not first or ends_line[first - 1]:
            lines.append([])
        words = looks.settled(cleaned("".join(text[at[first] : at[after - 1] + 1])))
        lines[-1].append(Piece(words, low[0], high[1], high[2], low[3]))
    return list(map(_in_reading_order, lines)) if is_right_to_left(codes).any() else lines


def _in_reading_order(line: Line) -> Line:
    """Where directions mix, a jump is no gap between cells, and pdfium may give the left part first."""
    bidi = Counter(unicodedata.bidirectional(letter) for piece in line for letter in piece.text)
    if bidi["R"] + bidi["AL"] > bidi["L"]:
        line = sorted(line, key=lambda piece: -piece.right)
    joined = line[:1]
    for piece in line[1:]:
        text, left, top, right, bottom = joined[-1]
        if max(piece.left - right, left - piece.right) > _CELL_GAP * (top - bottom):
            joined.append(piece)
        else:
            joined[-1] = Piece(f"{text} {piece.text}", min(left, piece.left), top, max(right, piece.right), bottom)
    return joined


def _struck(boxes: np.ndarray, rules: list[Box]) -> np.ndarray:
    """A stroke through the middle of some glyphs, which ends where they do, unlike a chart's grid."""
    is_struck = np.zeros(len(boxes), bool)
    left, top, right, bottom = boxes.T
    height, x = top - bottom, (left + right) / 2
    for start, low, end, high in rules:
        y = (low + high) / 2
        if (hit := (start < x) & (x < end) & (bottom + 0.35 * height < y) & (y < top - 0.35 * height)).any():
            is_struck |= hit & (max(left[hit].min() - start, end - right[hit].max()) < height[hit].max() / 2)
    return is_struck


def _shifts(glyphs: Glyphs, ends: list[int], ends_piece: np.ndarray) -> Iterator[tuple[int, int, str]]:
    """The first and last glyph of each short run that is off the line of the text before it, or else after it."""
    base = (0.0, 0.0)
    for first, after in itertools.pairwise([0, *(end + 1 for end in ends), len(glyphs.at)]):
        is_first, is_last = not first or ends_piece[first - 1], after == len(glyphs.at) or ends_piece[after - 1]
        if is_first and is_last:
            continue
        line, size = glyphs.place(first)
        base_line, base_size = base = glyphs.place(after) if is_first else base
        rise, is_small = (line - base_line) / (base_size or np.inf), 0 < size < _SMALLER * base_size
        is_number = not is_first and size == base_size and chr(glyphs.codes[glyphs.at[after - 1]]).isdigit()
        if after - first <= _LONGEST_SHIFT and rise > _RAISED and (is_small or (is_number and after - first < 4)):
            yield first, after - 1, "^"
        elif after - first <= _LONGEST_SHIFT and rise < -_LOWERED and is_small:
            yield first, after - 1, "_"
        else:
            base = line, size
