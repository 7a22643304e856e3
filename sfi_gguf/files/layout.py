"""How pages, lists and tables are written in a document's text."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

PAGE = re.compile(r"^--- (?:Page|Slide) (\d{1,9}) ---$", re.MULTILINE)
TICKS = "☐☒"

_LONG = 100  # characters: a cell that spans columns with more is a remark, and no value
_ROMAN = "m cm d cd c xc l xl x ix v iv i".split()  # noqa: SIM905
_ROMAN_VALUES = (1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1)


class Cell(NamedTuple):
    """It stands in a grid at each place that it spans. `origin` tells it from a neighbour with the same text."""

    text: str
    origin: object


def mark(kind: str, name: object) -> str:
    return f"--- {kind} {name} ---"


def pages(numbers: list[int]) -> str:
    """As in "pages 2, 5-9"."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:20])
    return f"page{'s' * (len(numbers) > 1)} {listed}{' and more' * (len(runs) > 20)}"


def numeral(number: int, kind: str) -> str:
    """`kind` is the first of its series, as in HTML: 1, a, A, i or I."""
    if kind not in ("a", "A", "i", "I") or not 0 < number < 4000:
        return str(number)
    text = ""
    if kind in "aA":
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        for letters, value in zip(_ROMAN, _ROMAN_VALUES, strict=True):
            count, number = divmod(number, value)
            text += letters * count
    return text.upper() if kind.isupper() else text


def item(label: str, text: str) -> str:
    return f"{label} " + re.sub(r"\n(?=.)", "\n" + " " * (len(label) + 1), text.strip()) if text.strip() else ""


def row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def table(grid: Iterable[Sequence[Cell]], *, is_sheet: bool = False, is_nested: bool = False) -> Iterator[str]:
    """A line for each row that has text. A table in a cell does without bars, which would be the outer one's."""
    for index, texts in enumerate(filter(any, map(_texts, grid))):
        while is_sheet and not texts[-1]:
            texts.pop()
        yield " / ".join(texts) + ";" if is_nested else row(texts)
        if not (index or is_sheet or is_nested):
            yield row(["---"] * len(texts))


def _texts(cells: Sequence[Cell]) -> list[str]:
    """A merged value holds for each of its rows and columns. A title, which is alone in its row, is given once."""
    is_title = len({cell.origin for cell in cells if cell.text}) == 1
    return [
        "" if index and cell.origin == cells[index - 1].origin and (is_title or len(cell.text) > _LONG) else cell.text
        for index, cell in enumerate(cells)
    ]
