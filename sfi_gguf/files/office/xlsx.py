"""What anydoc misses in an Excel file."""

import itertools
import re

from sfi_gguf.files import looks
from sfi_gguf.files.package import Element, Package, add, attributes
from sfi_gguf.files.reading import Reading

_ON = ("1", "true")
_LINKS = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}"
_REFERENCE = re.compile(r"([A-Z]{1,3})(\d+)")
_WIDE, _TALL = 50, 1000  # empty columns or rows in a gap that is closed


def mend(package: Package, main: str, reading: Reading) -> None:
    book, paths = package.root(main), package.related(main, "worksheet")
    # A program that computes nothing, such as XlsxWriter, stores zeros and asks for them to be worked out.
    no_results = ("", "0") if attributes(book.find("{*}calcPr")).get("fullCalcOnLoad") in _ON else ("",)
    strings = [item for path in package.related(main, "sharedStrings").values() for item in package.root(path)]
    for string in strings:
        _mend_runs(string, reading)
    lengths = {str(index): sum(map(len, string.itertext())) for index, string in enumerate(strings)}
    size = 0
    for entry in book.findall("{*}sheets/{*}sheet"):
        if entry.get("state") in ("hidden", "veryHidden"):
            reading.leave_out(f"the hidden sheet {entry.get('name')}")
        elif path := paths.get(attributes(entry).get("id", "")):
            sheet = package.root(path)
            size += sum(lengths.get(value.text, 0) for value in sheet.iterfind(".//{*}c[@t='s']/{*}v"))
            reading.check_text(size)  # before anydoc copies a long string to each of its cells
            for kind, what in (("row", "hidden rows"), ("col", "hidden columns")):
                if any(each.get("hidden") in _ON for each in sheet.iter("{*}" + kind)):
                    reading.leave_out(what)
            if package.related(path, "comments"):
                reading.leave_out("comments")
            _mend_runs(sheet, reading)
            _show_formulas(sheet, no_results)
            _close_gaps(sheet, reading)
    # anydoc names a sheet only if there are several, and passes over one that is missing.
    add(book.find("{*}sheets"), "sheet", None, **{_LINKS + "id": "missing"})
    add(package.links(main), "Relationship", Id="missing", Type="worksheet", Target="missing")


def _mend_runs(root: Element, reading: Reading) -> None:
    for properties in root.iter("{*}rPr"):
        if (text := properties.getparent().find("{*}t")) is not None:
            font, shift = (attributes(properties.find(name)).get("val", "") for name in ("{*}rFont", "{*}vertAlign"))
            shown = looks.shown(text.text or "", {"font": font, "shift": looks.shift_of(shift)}, reading)
            strike = properties.find("{*}strike")
            text.text = f"~~{shown}~~" if strike is not None and strike.get("val", "1") in _ON else shown


def _show_formulas(sheet: Element, no_results: tuple[str, ...]) -> None:
    """A formula with no stored result stands for itself."""
    shared: dict[str, str] = {}
    for formula in sheet.findall("{*}sheetData/{*}row/{*}c/{*}f"):
        cell = formula.getparent()
        if formula.text and formula.get("si"):
            shared[formula.get("si")] = f"the formula of {cell.get('r')}, filled to here"
        value = cell.find("{*}v")
        if value is None or ((value.text or "") in no_results and cell.get("t") != "str"):
            cell.set("t", "str")
            (add(cell, "v") if value is None else value).text = f"={formula.text or shared.get(formula.get('si'), '')}"


def _close_gaps(sheet: Element, reading: Reading) -> None:
    """anydoc makes a cell for every place between the outermost two, which may be a million rows apart."""
    cells, merges = list(sheet.iter("{*}c")), list(sheet.iter("{*}mergeCell"))
    written = [cell.get("r", "") for cell in cells if len(cell)]
    places = _REFERENCE.findall(" ".join([*written, *(merge.get("ref", "") for merge in merges)]))
    rows = sorted({int(row) for _, row in places})
    columns = sorted(sum(26**k * (ord(c) - 64) for k, c in enumerate(name[::-1])) for name in {x for x, _ in places})
    width = height = 1
    for left, right in itertools.pairwise(columns):
        if right - left > _WIDE:
            add(sheet, "cols/col", min=str(left + 1), max=str(right - 1), hidden="1")
        width += 1 if right - left > _WIDE else right - left
    if rows and (height := rows[-1] - rows[0] + 1) > len(rows) + _TALL:
        moved, height = {str(row): str(index) for index, row in enumerate(rows, 1)}, len(rows)
        for each in (*sheet.iter("{*}row"), *cells, *merges):
            key = "ref" if "ref" in each.attrib else "r"  # what has no text goes below the rest
            each.set(key, re.sub(r"\d+", lambda row: moved.get(row[0], str(height + 1)), each.get(key, "")))
    reading.count_cells(width * height, len(written))
