"""A page's characters in reading order, and where each is."""

import ctypes
import functools
import itertools
import math
import re
import statistics
import string
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pypdfium2 as pdfium
from pypdfium2 import raw

from sfi_gguf.files import looks

UNKNOWN = "\ufffd"
Box = tuple[float, float, float, float]  # left, bottom, right and top

_HYPHEN = 2  # pdfium's code for one at the end of a line
# Ligatures, Arabic's joined forms, and the radicals that fonts share with common Chinese characters.
_SHAPES = [*range(0x2E80, 0x2FD6), *range(0xFB00, 0xFDF0), *range(0xFE70, 0xFEFD)]
_LETTERS = {code: unicodedata.normalize("NFKC", chr(code)) for code in _SHAPES} | str.maketrans(
    "⺠⻁⻄⻅⻆⻉⻋⻑⻓⻔⻘⻙⻚⻛⻜⻝⻢⻣⻤⻥⻦⻧⻨⻩⻫⻬⻭⻮⻯⻰⻲",
    "民虎西见角贝车長长门青韦页风飞食马骨鬼鱼鸟卤麦黄斉齐歯齿竜龙亀",
)
_LIGATURES = set(_LETTERS.values())


# pypdfium2's own binding checks its arguments, which is most of the time of a call that is made for every glyph.
_get_box = ctypes.PYFUNCTYPE(ctypes.c_int)(ctypes.cast(raw.FPDFText_GetLooseCharBox, ctypes.c_void_p).value or 0)
_get_box.argtypes = None  # type: ignore[assignment]
_BATCH = (raw.FS_RECTF * 1024)()  # pdfium's lock guards it too
_SLOTS = [ctypes.byref(box) for box in _BATCH]


class Glyphs(NamedTuple):
    codes: np.ndarray  # of the page's characters, with pdfium's spaces and line ends
    at: np.ndarray  # the index in those of each glyph that is printed
    boxes: np.ndarray  # [glyph, 4]: left, top, right and bottom, turned so that most lines run to the right
    place: Callable[[int], tuple[float, float]]  # a glyph's baseline, and its font's size, or 0 if it is at an angle
    has_unmapped: bool
    n_turns: int  # the quarters by which most lines are turned, clockwise


def read(page: pdfium.PdfTextPage) -> Glyphs:
    codes = _codes(page)
    at = np.flatnonzero((codes != 32) & (codes != 13) & (codes != 10) & (codes != 9) & (codes != 160))
    boxes = _boxes(page, at)

    def turns(index: int) -> int:
        return round(max(0, raw.FPDFText_GetCharAngle(page, index)) / (math.pi / 2)) % 4

    n_turns = statistics.mode([turns(index) for index in at[:: len(at) // 9 + 1].tolist()] or [0])
    for _ in range(n_turns):
        boxes = np.stack([-boxes[:, 1], boxes[:, 2], -boxes[:, 3], boxes[:, 0]], 1)

    def place(glyph: int) -> tuple[float, float]:
        x, y, matrix = ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX()
        raw.FPDFText_GetCharOrigin(page, index := int(at[glyph]), x, y)
        raw.FPDFText_GetMatrix(page, index, matrix)
        size = raw.FPDFText_GetFontSize(page, index) * (matrix.c if n_turns % 2 else matrix.d)
        return (y.value, x.value, -y.value, -x.value)[n_turns], abs(size)

    unmapped = _unmapped(page, codes, at, boxes)
    codes[codes == _HYPHEN] = ord("\xad")
    codes[unmapped] = codes[at[codes[at] < 32]] = ord(UNKNOWN)
    if is_right_to_left(codes).any():
        _order_ligatures(codes, at, boxes)
    for index in np.flatnonzero(codes >> 8 == looks.PRIVATE >> 8).tolist():
        raw.FPDFText_GetFontInfo(page, index, font := ctypes.create_string_buffer(128), 128, None)
        name = font.value.decode(errors="replace").rpartition("+")[2]
        codes[index] = ord(chr(codes[index]).translate(looks.symbols(name)))
    return Glyphs(codes, at, boxes, place, len(unmapped) > 0, n_turns)


def _boxes(page: pdfium.PdfTextPage, at: np.ndarray) -> np.ndarray:
    boxes, handle = np.zeros((len(at), 4)), itertools.repeat(ctypes.byref(page.raw.contents))
    for start in range(0, len(at), len(_SLOTS)):
        n_read = len(list(map(_get_box, handle, at[start : start + len(_SLOTS)].tolist(), _SLOTS)))
        boxes[start : start + n_read] = np.frombuffer(_BATCH, np.float32).reshape(-1, 4)[:n_read]
    boxes[~np.isfinite(boxes)] = 0
    return boxes


def _codes(page: pdfium.PdfTextPage) -> np.ndarray:
    n_characters = page.count_chars()
    buffer = (ctypes.c_ushort * (2 * n_characters + 1))()
    if raw.FPDFText_GetText(page, 0, n_characters, buffer) == n_characters + 1:
        codes = np.frombuffer(buffer, np.uint16, n_characters).astype("<u4")
    else:  # it has dropped some, or split some in two
        codes = np.array([min(raw.FPDFText_GetUnicode(page, n), 0x10FFFF) for n in range(n_characters)], "<u4")
    codes[codes == 0xFFFE] = _HYPHEN
    return codes


def _unmapped(page: pdfium.PdfTextPage, codes: np.ndarray, at: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The characters that are only numbers in a font. Some fonts have no map because those numbers are ASCII."""
    # Another font has another height, so a few glyphs tell whether to ask about them all.
    asked = (np.abs(np.diff(boxes[:, 1] - boxes[:, 3], prepend=0)) > 0.01) | (codes[at] < 32)
    asked[::64] = True
    lacks_map = functools.partial(raw.FPDFText_HasUnicodeMapError, page.raw)
    if not any(map(lacks_map, at[asked].tolist())):
        return at[:0]
    found = np.flatnonzero(list(map(lacks_map, range(len(codes)))))

    def share(characters: str) -> float:
        return float(np.isin(codes[found], list(characters.encode())).mean())

    font = raw.FPDFTextObj_GetFont(raw.FPDFText_GetTextObject(page, int(found[0])))
    raw.FPDFFont_GetFontData(font, None, 0, size := ctypes.c_size_t())
    if not size.value:  # it is drawn in the file, as by matplotlib and old TeX
        return at[:0] if share(string.ascii_letters + string.digits + " .,-") > 0.7 else found
    return at[:0] if len(found) > 20 and share(string.ascii_lowercase) > 0.6 and share("aeiou") > 0.2 else found


def is_right_to_left(codes: np.ndarray) -> np.ndarray:
    return (codes >= 0x590) & (codes < 0x900)


def _order_ligatures(codes: np.ndarray, at: np.ndarray, boxes: np.ndarray) -> None:
    """pdfium turns a right-to-left line round letter by letter, also within a glyph that stands for several."""
    is_joined = is_right_to_left(codes[at[1:]]) & (boxes[1:] == boxes[:-1]).all(1)
    for first, last in np.flatnonzero(np.diff(is_joined, prepend=False, append=False)).reshape(-1, 2):
        letters = at[first : last + 1]
        if "".join(map(chr, codes[letters])) not in _LIGATURES:  # those it spells out itself, in the right order
            codes[letters] = codes[letters[::-1]]


def cleaned(text: str) -> str:
    if text.isascii():
        return text
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").translate(_LETTERS)
    return re.sub(rf"{UNKNOWN}(?:\s*{UNKNOWN})+", UNKNOWN, text.replace("\xad", "-"))
