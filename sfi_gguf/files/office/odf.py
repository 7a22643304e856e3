"""What anydoc misses in a text, a spreadsheet or a presentation of LibreOffice."""

from lxml import etree

from sfi_gguf.errors import InputError
from sfi_gguf.files import layout, looks
from sfi_gguf.files.package import Element, Package, add, attributes, local
from sfi_gguf.files.reading import Reading

_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_DRAW = "{urn:oasis:names:tc:opendocument:xmlns:drawing:1.0}"
_CLASS = "{urn:oasis:names:tc:opendocument:xmlns:presentation:1.0}class"
_SKIPPED = [_TEXT + name for name in ("numbered-paragraph", "table-index", "object-index", "user-index")]
_MAX_BASES = 32  # of a style, which may be based on itself


def mend(package: Package, reading: Reading) -> None:
    manifest = "META-INF/manifest.xml"
    if manifest in package and package.root(manifest).find(".//{*}encryption-data") is not None:
        raise InputError(f"{reading.name} needs a password; save a copy without one")
    roots = [package.root(path) for path in ("styles.xml", "content.xml") if path in package]
    body = package.root("content.xml").find("{*}body/*")
    etree.strip_elements(body, "{*}ruby-text", with_tail=False)
    if body.find(".//{*}deletion") is not None:
        reading.leave_out(looks.DELETED)
    for margin in roots[0].iter("{*}header", "{*}footer") if local(body) == "text" else ():
        if any(letter.isalpha() for text in margin.itertext() for letter in text):
            reading.leave_out(local(margin) + "s")
    for number, page in enumerate(body.findall(_DRAW + "page"), 1):
        page.insert(0, frame := add(page, "frame", None, **{_CLASS: "title"}))
        etree.SubElement(add(frame, "text-box"), _TEXT + "p").text = layout.mark("Slide", number)
    _apply(body, {}, _styles(roots), reading)
    for table in list(body.iter(_TABLE + "table")):
        _mend_table(table, reading)
    if local(body) == "spreadsheet":
        body.append(body.makeelement(_TABLE + "table"))  # anydoc names a sheet only if there are several
    _bring_into_view(body)


def _styles(roots: list[Element]) -> dict[str, looks.Look]:
    by_name = {attributes(style).get("name", ""): style for root in roots for style in root.iter("{*}style")}
    faces = [attributes(face) for root in roots for face in root.iter("{*}font-face")]
    families = {face.get("name"): face.get("font-family", "") for face in faces}

    def resolved(name: str | None, depth: int = 0) -> looks.Look:
        if name not in by_name or depth > _MAX_BASES:
            return {}
        look = resolved(attributes(by_name[name]).get("parent-style-name"), depth + 1)
        values = {key: value for properties in by_name[name] for key, value in attributes(properties).items()}
        if shown := values.get("display") or values.get("visibility"):
            look["hidden"] = looks.HIDDEN if shown in ("none", "false", "hidden") else ""
        if "text-position" in values:
            look["shift"] = looks.shift_of(values["text-position"])
        if font := values.get("font-family") or families.get(values.get("font-name")) or values.get("font-name"):
            look["font"] = font
        return look

    return {name: resolved(name) for name in by_name}


def _apply(element: Element, look: looks.Look, styles: dict[str, looks.Look], reading: Reading) -> None:
    name, values = local(element), attributes(element)
    look = look | styles.get(values.get("style-name", ""), {})
    if values.get("display") == "none" or values.get("is-hidden") == "true":
        look["hidden"] = looks.HIDDEN
    if look.get("hidden") and name in ("table", "page"):
        reading.leave_out(f"the hidden {'sheet' if name == 'table' else 'slide'} {values.get('name', '')}".strip())
        element.clear()
    if name == "note":  # its text is not raised with its number
        look.pop("shift", None)
    if look and element.text:
        element.text = looks.shown(element.text, look, reading)
    for child in element:
        _apply(child, look, styles, reading)
        if look and child.tail:
            child.tail = looks.shown(child.tail, look, reading)


def _mend_table(table: Element, reading: Reading) -> None:
    def count(element: Element, key: str) -> int:
        return int(element.get(_TABLE + "number-" + key, 1))

    def own(kind: str) -> list[Element]:
        return [each for each in table.iter(_TABLE + kind) if next(each.iterancestors(table.tag)) is table]

    hidden, end = set[int](), 0
    for column in own("table-column"):
        start, end = end, min(end + count(column, "columns-repeated"), 1 << 14)
        hidden.update(range(start, end) if column.get(_TABLE + "visibility", "visible") != "visible" else ())
    for row in own("table-row"):
        is_hidden = row.get(_TABLE + "visibility", "visible") != "visible"
        end = width = size = 0
        for cell in row:
            start, end = end, end + count(cell, "columns-repeated")
            if len(cell) and (is_hidden or (start in hidden and end - 1 in hidden)):
                reading.leave_out("hidden rows" if is_hidden else "hidden columns")
                cell[:] = []
                cell.attrib.pop(next((key for key in cell.attrib if key.endswith("}value-type")), ""), None)
            if len(cell) or "value-type" in attributes(cell):
                width, size = end, size + (end - start) * sum(map(len, cell.itertext()))
                reading.count_cells(count(cell, "columns-spanned") * count(cell, "rows-spanned") - 1, 0)
        if not width and row.find("{*}covered-table-cell") is None:
            row.attrib.pop(_TABLE + "number-rows-repeated", None)
        reading.count_cells(max(width, 1) * count(row, "rows-repeated"), len(row))
        reading.check_text(size * count(row, "rows-repeated"))


def _bring_into_view(body: Element) -> None:
    """Text that anydoc would skip, or join to the words round it."""
    for index in list(body.iter(*_SKIPPED)):
        index.tag = _TEXT + "section"
    for comment in list(body.iter("{*}annotation")):
        words = " ".join("".join(line.itertext()) for line in comment.iter(_TEXT + "p"))
        comment.clear(keep_tail=True)
        comment.text = f" [{words}]" if words else None
    if local(body) == "text":
        for line in body.iter(_TEXT + "p"):
            if line.getparent().tag.startswith(_DRAW) and local(line.getparent()) != "text-box":
                line.text, line.tail = " " + (line.text or ""), " "
        for shape in body.findall(_DRAW + "*"):  # anchored to a page
            shape.addprevious(paragraph := body.makeelement(_TEXT + "p"))
            paragraph.append(shape)
