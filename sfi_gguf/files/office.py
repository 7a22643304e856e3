"""What word processors, spreadsheets and slide programs save."""

from __future__ import annotations

import datetime
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from io import BytesIO
from typing import Any

from sfi_gguf.errors import InputError
from sfi_gguf.files import layout, web

_MAX_REPEATS = 1000  # of a table's cell


def docx(file: BytesIO, name: str) -> Iterator[str]:
    import mammoth

    html = mammoth.convert_to_html(file, convert_image=lambda _: [], include_embedded_style_map=False).value
    yield web.markdown(html)


def xlsx(file: BytesIO, name: str) -> Iterator[str]:
    """A formula gives its last result, or itself if the file was written by a program that computes none."""
    from openpyxl import load_workbook

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of styles and extensions that it drops
        values, formulas = (load_workbook(file, read_only=True, data_only=only) for only in (True, False))
    with closing(values), closing(formulas):
        for sheet, source in zip(values.worksheets, formulas.worksheets, strict=True):
            sheet.reset_dimensions()  # some programs state wrong ones
            source.reset_dimensions()
            heading = [layout.mark("Sheet", sheet.title)]
            for cells, written in zip(sheet.iter_rows(), source.iter_rows(values_only=True), strict=True):
                if row := layout.row(map(_cell, cells, written)):
                    yield from (*heading, row)
                    heading = []


def _cell(cell: Any, written: object) -> str:
    value = written if cell.value is None and cell.data_type == "n" else cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{100 * value:.15g}%" if cell.number_format.endswith("%") else f"{value:.15g}"
    return "" if value is None else str(getattr(value, "text", value))


def pptx(file: BytesIO, name: str) -> Iterator[str]:
    try:
        from pptx import Presentation
    except ImportError:
        raise InputError(f'{name} is a PowerPoint file; to read those, pip install "sfi-gguf[office]"') from None

    for number, slide in enumerate(Presentation(file).slides, 1):
        notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
        lines = [*_shapes(slide.shapes), f"Notes: {notes.text}" if notes and notes.text.strip() else ""]
        if text := "\n".join(filter(str.strip, lines)):
            yield layout.mark("Slide", number) + "\n" + text.replace("\v", "\n")


def _shapes(shapes: Iterable[Any]) -> Iterator[str]:
    for shape in shapes:
        if shape.has_text_frame:
            yield shape.text_frame.text
        elif getattr(shape, "has_table", False):
            yield from (layout.row(cell.text for cell in row.cells) for row in shape.table.rows)
        else:
            yield from _shapes(getattr(shape, "shapes", ()))  # a group


def odt(file: BytesIO, name: str) -> Iterator[str]:
    from odfdo import Document

    return _blocks(Document(file).body)


def _blocks(parent: Any) -> Iterator[str]:
    for element in parent.children:
        if element.tag in ("text:p", "text:h"):
            yield "# " * (element.tag == "text:h") + _inline(element).strip()
        elif element.tag == "table:table":
            yield "\n".join(_blocks(element))
        elif element.tag == "table:table-row":
            yield layout.row(text for cell in element.children for text in _repeated(cell))
        elif element.tag != "text:tracked-changes":  # what was deleted
            yield from _blocks(element)


def _inline(element: Any) -> str:
    if element.tag in ("text:note", "office:annotation", "draw:frame"):  # these hold paragraphs of their own
        aside = " ".join(filter(None, _blocks(element)))
        return f" [{aside}]" if aside else ""
    return (element.text or "") + "".join(_inline(child) + (child.tail or "") for child in element.children)


def _repeated(cell: Any) -> list[str]:
    return [" ".join(_blocks(cell))] * min(getattr(cell, "repeated", None) or 1, _MAX_REPEATS)


def rtf(data: bytes, name: str) -> Iterator[str]:
    from striprtf.striprtf import rtf_to_text

    text = rtf_to_text(data.decode("cp1252", errors="replace"), errors="replace")  # type: ignore[no-untyped-call]
    yield text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # it spells an emoji as a pair
