"""What anydoc misses in a Word file."""

from lxml import etree

from sfi_gguf.files import layout, looks
from sfi_gguf.files.package import Element, Package, add, attributes, local
from sfi_gguf.files.reading import Reading

_OFF = ("0", "false", "off")
_MAX_BASES = 32  # of a style, which may be based on itself


def mend(package: Package, main: str, reading: Reading) -> None:
    styles = _styles([package.root(path) for path in package.related(main, "styles").values()])
    for path in dict.fromkeys([main, *package.related(main, "footnotes", "endnotes").values()]):
        root = package.root(path)
        etree.strip_elements(root, "{*}rt", "{*}sdtPr")  # a ruby's reading, and a control's settings
        etree.strip_tags(root, "{*}sdt", "{*}sdtContent")  # anydoc skips rows that are in a control
        for ruby in list(root.iter("{*}ruby")):
            ruby.getparent().extend(ruby.findall("{*}rubyBase//{*}t"))
        marks = root.iter("{*}pPr", "{*}rPr", "{*}sym", "{*}noBreakHyphen", "{*}fldChar")  # without one, it is plain
        for paragraph in dict.fromkeys(each for mark in marks for each in mark.iterancestors("{*}p")):
            _mend_paragraph(paragraph, styles, reading)
        if root.find(".//{*}delText") is not None:
            reading.leave_out(looks.DELETED)
        spans = [attributes(each).get("val", "") for each in root.iter("{*}gridSpan", "{*}gridBefore", "{*}gridAfter")]
        reading.count_cells(sum(min(int(span), 1000) for span in spans if span.isdecimal()), len(spans))
    _add_embedded(package, main, reading)
    for kind, what in (("comments", "comments"), ("header", "headers"), ("footer", "footers")):
        texts = (text for path in package.related(main, kind).values() for text in package.root(path).iter("{*}t"))
        if any(letter.isalpha() for text in texts for letter in text.text or ""):
            reading.leave_out(what)


def _look(properties: Element | None, styles: dict[str, looks.Look]) -> looks.Look:
    look: looks.Look = {}
    for each in () if properties is None else properties:
        name, values = local(each), attributes(each)
        if name == "rStyle":
            look = styles.get(values.get("val", ""), {}) | look
        elif name == "vanish":
            look["hidden"] = "" if values.get("val") in _OFF else looks.HIDDEN
        elif name in ("del", "moveFrom"):  # of a paragraph's end
            look["hidden"] = looks.DELETED
        elif name == "vertAlign":
            look["shift"] = looks.shift_of(values.get("val", "")) or look.get("shift", "") * ("position" in look)
        elif name == "position" and values.get("val", "").lstrip("-").isdecimal() and abs(int(values["val"])) >= 5:
            look["shift"] = look["position"] = looks.shift_of(values["val"])  # in half points
        elif name == "rFonts" and (font := values.get("asciiTheme") or values.get("ascii") or values.get("hAnsi")):
            look["font"] = font
    return look


def _styles(roots: list[Element]) -> dict[str, looks.Look]:
    by_id = {attributes(style).get("styleId", ""): style for root in roots for style in root.iterfind("{*}style")}

    def resolved(name: str | None, depth: int = 0) -> looks.Look:
        if name not in by_id or depth > _MAX_BASES:
            return {}
        base = attributes(by_id[name].find("{*}basedOn")).get("val")
        return resolved(base, depth + 1) | _look(by_id[name].find("{*}rPr"), {})

    return {name: resolved(name) for name in by_id}


def _mend_paragraph(paragraph: Element, styles: dict[str, looks.Look], reading: Reading) -> None:
    base: looks.Look = {}
    if (properties := next(paragraph.iterchildren("{*}pPr"), None)) is not None:
        base = styles.get(attributes(properties.find("{*}pStyle")).get("val", ""), {})
    for run in list(paragraph.iter("{*}r")):
        if next(run.iterancestors("{*}p", "{*}oMath"), None) is paragraph:  # not in a text box or a formula
            _mend_run(run, base | _look(next(run.iterchildren("{*}rPr"), None), styles), reading)
    is_gone = properties is not None and (base | _look(properties.find("{*}rPr"), styles)).get("hidden")
    if is_gone and not any(text.text for text in paragraph.iter("{*}t")):
        paragraph.remove(properties)  # or it would take a number from the clauses after it


def _mend_run(run: Element, look: looks.Look, reading: Reading) -> None:
    for child in list(run):
        name, text, font = local(child), child.text, {}
        if name == "sym":
            text, font = chr(int(attributes(child)["char"], 16)), {"font": attributes(child).get("font", "")}
        elif name == "noBreakHyphen":
            text = "-"
        elif name == "fldChar" and (text := _choice(child)):
            child.addprevious(child := add(run, "t"))
        elif name != "t":
            if look.get("hidden") and name not in ("fldChar", "instrText"):
                run.remove(child)
            continue
        if look or name != "t":
            child.tag = child.tag.removesuffix(local(child)) + "t"
            child.text = looks.shown(text or "", look | font, reading)


def _choice(field: Element) -> str:
    """What a check box or a drop-down list of the older kind shows."""
    if (box := field.find(".//{*}checkBox")) is not None:
        states = [*box.iterfind("{*}checked"), *box.iterfind("{*}default")]
        return layout.TICKS[bool(states) and attributes(states[0]).get("val") not in _OFF]
    entries = [attributes(entry).get("val", "") for entry in field.iterfind(".//{*}listEntry")]
    return "".join(entries[int(attributes(field.find(".//{*}result")).get("val", 0)) :][:1])


def _add_embedded(package: Package, main: str, reading: Reading) -> None:
    """A page or a document that Word merges in when it opens the file."""
    paths = package.related(main, "aFChunk")
    for chunk in list(package.root(main).iter("{*}altChunk")):
        if path := paths.pop(attributes(chunk).get("id", ""), None):
            chunk.addprevious(paragraph := add(chunk, "p"))
            for line in reading.embedded(package.read(path), path.rpartition("/")[2]).splitlines():
                add(add(paragraph, "r/t", "".join(filter(str.isprintable, " ".join(line.split())))).getparent(), "br")
