"""Lines whose pieces stand in columns, as a table: without bars, an empty cell would leave no trace."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from sfi_gguf.files import layout

_MAX_COLUMNS = 60
_MAX_WRAPPED = 6  # lines in one piece between two rows, such as the rest of a cell
_WIDE = 1.6  # heights of a line
_FAR = 8  # lines by which the text may move up or down within a table


class Piece(NamedTuple):
    text: str
    left: float
    top: float
    right: float
    bottom: float


Line = list[Piece]


def write(lines: list[Line]) -> Iterator[str]:
    start = 0
    while start < len(lines):
        block = lines[start : (start := _end_of_block(lines, start))]
        columns = _columns(block) if len(block) > 1 and sum(map(_is_spaced_out, block)) > 1 else []
        if len(columns) > 2 and (rows := _rows(block, columns)):
            step = -1 if block[0][0].left > block[0][-1].left else 1  # as Arabic and Hebrew are read
            yield from (layout.row(cells[::step]) for cells in rows)
        else:
            yield from (" ".join(piece.text for piece in line) for line in block)


def _is_spaced_out(line: Line) -> bool:
    """More than justified prose is."""
    gaps = (max(b.left - a.right, a.left - b.right) / (a.top - a.bottom or 1) for a, b in itertools.pairwise(line))
    return len(line) > 4 or any(gap > _WIDE for gap in gaps)


def _end_of_block(lines: list[Line], start: int) -> int:
    """A block starts and ends with a line of several pieces, and has no prose between."""
    end = start + 1
    if len(lines[start]) == 1:
        return end
    left, right = min(piece.left for piece in lines[start]), max(piece.right for piece in lines[start])
    for index in range(end, len(lines)):
        first, above = lines[index][0], lines[index - 1][-1]
        is_far = abs(first.top - above.top) > _FAR * (above.top - above.bottom)
        is_prose = len(lines[index]) == 1 and first.right - first.left > 0.7 * (right - left)
        if is_far or is_prose or index - end > _MAX_WRAPPED:
            break
        if len(lines[index]) > 1:
            end = index + 1
            left, right = min(left, first.left), max(right, lines[index][-1].right)
    return end


def _under(piece: Piece, columns: list[tuple[float, float]]) -> list[int]:
    return [index for index, (left, right) in enumerate(columns) if piece.left < right and left < piece.right]


def _columns(block: list[Line]) -> list[tuple[float, float]]:
    """The fullest lines set them, so that a heading over two does not join those. Empty if there are too many."""
    columns: list[tuple[float, float]] = []
    for piece in (piece for line in sorted(block, key=len, reverse=True) for piece in line):
        if not (under := _under(piece, columns)):
            columns.append((piece.left, piece.right))
        elif len(under) == 1:
            left, right = columns[under[0]]
            columns[under[0]] = min(left, piece.left), max(right, piece.right)
        if len(columns) > _MAX_COLUMNS:
            return []
    columns.sort()
    # A heading at the left of its cell may not reach over numbers that are at the right of theirs.
    lines: list[dict[int, bool]] = [{} for _ in columns]  # for each column: its lines, and whether they have a digit
    for number, line in enumerate(block):
        for piece in line:
            for index in _under(piece, columns):
                lines[index][number] = any(map(str.isdigit, piece.text))
    for index in reversed(range(len(columns) - 1)):
        heads, values = lines[index], lines[index + 1]
        if not any(heads.values()) and all(values.values()) and heads.keys().isdisjoint(values):
            columns[index : index + 2] = [(columns[index][0], columns[index + 1][1])]
    return columns


def _rows(block: list[Line], columns: list[tuple[float, float]]) -> list[list[str]]:
    """Empty unless there are two columns that several rows share."""

    def column(piece: Piece) -> int:
        return (_under(piece, columns) or [0])[0]

    rows: list[Line] = []
    for line in block:
        # Many files have a cell's lines together, and then go back up to the next cell.
        first, middle = len(rows), (line[0].top + line[0].bottom) / 2
        while first > max(len(rows) - _FAR, 0) and min(each.bottom for each in rows[first - 1][-99:]) < middle:
            first -= 1
        beside = rows[first:]
        if all(len(row) == 1 for row in beside[1:]) and all(column(row[-1]) <= column(line[0]) for row in beside):
            rows[first:] = [[*itertools.chain(*beside), *line]]
        else:
            rows.append(line)
    grid: list[list[list[str]]] = [[[] for _ in columns] for _ in rows]
    for cells, row in zip(grid, rows, strict=True):
        for piece in row:
            cells[column(piece)].append(piece.text)
    n_shared = sum(sum(map(bool, cells)) > 1 for cells in zip(*grid, strict=True))
    return [[" ".join(cell) for cell in cells] for cells in grid] if n_shared > 1 else []
