"""What anydoc misses in a PowerPoint file."""

from sfi_gguf.files import layout, looks
from sfi_gguf.files.package import Element, Package, add, attributes
from sfi_gguf.files.reading import Reading

_DRAWING = "{http://schemas.openxmlformats.org/drawingml/2006/main}"


def mend(package: Package, main: str, reading: Reading) -> None:
    paths = package.related(main, "slide")
    for number, entry in enumerate(package.root(main).findall("{*}sldIdLst/{*}sldId"), 1):
        path = paths[next(value for name, value in entry.items() if name.endswith("}id"))]
        slide, notes = package.root(path), [*map(package.root, package.related(path, "notesSlide").values())]
        if slide.get("show") in ("0", "false"):
            reading.leave_out(f"hidden slide {number}")
            entry.getparent().remove(entry)
            continue
        for root in (slide, *notes):
            _mend_shapes(root, reading)
        if package.related(path, "comments"):
            reading.leave_out("comments")
        shapes = slide.find("{*}cSld/{*}spTree")
        shapes.insert(0, (body := add(shapes, "sp/txBody")).getparent())
        body.append(paragraph := body.makeelement(_DRAWING + "p"))
        add(paragraph, "pPr/buNone")
        add(paragraph, "r/t", layout.mark("Slide", number))


def _mend_shapes(root: Element, reading: Reading) -> None:
    for properties in root.findall(".//{*}cNvPr[@hidden]"):
        if properties.get("hidden") in ("1", "true"):
            shape = properties.getparent().getparent()
            looks.shown("".join(shape.itertext("{*}t")), {"hidden": looks.HIDDEN}, reading)
            shape.clear()
    for properties in root.iterfind(".//{*}r/{*}rPr"):
        if (text := properties.getparent().find("{*}t")) is not None and text.text:
            # The font for symbols applies only to private codes.
            kind = "{*}sym" if looks.PRIVATE <= ord(text.text.strip()[:1] or " ") < looks.PRIVATE + 256 else "{*}latin"
            font = attributes(properties.find(kind)).get("typeface", "")
            look = {"font": font, "shift": looks.shift_of(properties.get("baseline", ""))}
            text.text = looks.shown(text.text, look, reading)
