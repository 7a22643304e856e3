"""anydoc's blocks as text. Its own Markdown has addresses, emphasis and escapes, and leaves merged cells empty."""

import itertools
import re
from collections.abc import Iterator

from anydoc import Block, Document, Inline, Table

from sfi_gguf.files import layout, looks
from sfi_gguf.files.office import binary
from sfi_gguf.files.reading import Reading

_NUMERALS = {"lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}
_MARK = r"--- (?:Slide|Sheet) .* ---"


class Writer:
    def __init__(self, document: Document, kind: str, reading: Reading) -> None:
        self._document, self._kind, self._reading = document, kind, reading
        self._is_book, self._is_talk = kind in ("xlsx", "ods"), kind in ("pptx", "odp")
        self._gap = "\n" if self._is_book or self._is_talk else "\n\n"
        self._notes = {note.id: number for number, note in enumerate(document.notes, 1)}

    def text(self) -> str:
        notes = (layout.item(f"[^{self._notes[note.id]}]:", self._blocks(note.blocks)) for note in self._document.notes)
        text = self._reading.joined(itertools.chain([self._blocks(self._document.blocks)], notes), self._gap)
        if self._is_talk:
            text = re.sub(rf"(?m)^{_MARK}(?:\n(?={_MARK})|\Z)", "", text)  # of slides without text
            return layout.PAGE.sub(r"\n\g<0>", text).lstrip()
        return text

    def _blocks(self, blocks: list[Block] | None, in_cell: bool = False) -> str:
        if blocks and len(blocks) == 1:  # as in most cells
            return self._block(blocks[0], in_cell)
        return self._reading.joined((self._block(block, in_cell) for block in blocks or ()), self._gap)

    def _block(self, block: Block, in_cell: bool) -> str:
        if (kind := block.kind) in ("paragraph", "heading"):
            text = looks.settled(self._inlines(block.content)).strip()
            if kind == "paragraph" or not text or in_cell or self._is_talk:
                return text
            return layout.mark("Sheet", text) if self._is_book else f"{'#' * min(block.level or 1, 6)} {text}"
        if block.table:
            return self._table(block.table, in_cell)
        if listed := block.list:
            items = []
            for number, item in enumerate(listed.items, listed.start):
                numeral = layout.numeral(number, _NUMERALS.get(listed.marker, "1"))
                label = "-" if listed.marker == "bullet" else item.marker_label or f"{numeral}."
                items.append(layout.item(label, self._blocks(item.blocks, in_cell)))
            return self._reading.joined(items, "\n")
        if kind == "block_quote":
            return layout.item("Notes:" if self._is_talk or self._kind == "ppt" else ">", self._blocks(block.blocks))
        text = looks.settled(block.text or "")
        return text and (f"$${text}$$" if kind == "math" else f"```{block.lang or ''}\n{text}\n```")

    def _inlines(self, inlines: list[Inline] | None) -> str:
        if self._kind == "doc":
            return binary.doc_text(inlines or [], self._inline, self._reading)
        parts = []
        for is_struck, run in itertools.groupby(inlines or (), lambda each: bool(each.style and each.style.strike)):
            text = "".join(map(self._inline, run))
            parts.append(text.replace(text.strip(), f"~~{text.strip()}~~", 1) if is_struck and text.strip() else text)
        return "".join(parts)

    def _inline(self, inline: Inline) -> str:
        match inline.kind:
            case "link":
                return self._inlines(inline.content)
            case "line_break":
                return "\n"
            case "math":
                return f"${inline.text}$"
            case "checkbox":
                return layout.TICKS[bool(inline.checked)]
            case "image":
                return f"[{' '.join(inline.alt.split())}]" if inline.alt and inline.alt.strip() else ""
            case "note_ref":
                return f"[^{self._notes[inline.note_id]}]" if inline.note_id in self._notes else ""
        return inline.text or ""

    def _table(self, table: Table, in_cell: bool) -> str:
        if not self._is_book and all(len(row) == 1 for row in table.grid):  # a box round some text
            return self._blocks([block for (slot,) in table.grid if slot.cell for block in slot.cell.blocks], in_cell)
        return self._reading.joined(layout.table(self._rows(table), is_sheet=self._is_book, is_nested=in_cell), "\n")

    def _rows(self, table: Table) -> Iterator[list[layout.Cell]]:
        empty = layout.Cell("", None)
        filled: dict[tuple[int | None, int | None], layout.Cell] = {}
        for y, row in enumerate(table.grid):
            for x, slot in enumerate(row):
                if slot.cell and slot.cell.blocks:
                    filled[y, x] = layout.Cell(self._blocks(slot.cell.blocks, in_cell=True), (y, x))
            yield [filled.get((y, x) if at.cell else (at.origin_row, at.origin_col), empty) for x, at in enumerate(row)]
