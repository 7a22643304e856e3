"""How pages and tables are written in a document's text."""

import re
from collections.abc import Iterable

PAGE = re.compile(r"^--- (?:Page|Slide) (\d{1,9}) ---$", re.MULTILINE)


def mark(kind: str, name: object) -> str:
    return f"--- {kind} {name} ---"


def row(cells: Iterable[str]) -> str:
    """Empty for a row of empty cells."""
    shown = [" ".join(cell.split()) for cell in cells]
    while shown and not shown[-1]:
        shown.pop()
    return f"| {' | '.join(shown)} |" if shown else ""
