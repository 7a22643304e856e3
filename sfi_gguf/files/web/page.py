"""A web page as its reader sees it, in Markdown."""

import re
import warnings
from collections.abc import Iterator

from bs4 import BeautifulSoup, Tag
from markdownify import MarkdownConverter

from sfi_gguf.files import layout, looks
from sfi_gguf.files.reading import Reading
from sfi_gguf.files.web import mathml, styles

# Not the head: where its tags are left out, as HTML allows, lxml takes <main> or <article> for a part of it.
_UNSEEN = {"title", "script", "style", "template", "noscript", "svg", "iframe", "rt", "rp", "datalist"}
# markdownify would join the words of these to their neighbours'.
_BLOCKS = {"header", "footer", "main", "nav", "aside", "address", "figure", "center", "details", "summary", "dialog"}
_BLOCKS |= {"form", "fieldset", "legend"}
_CONTROLS = {"button", "label", "option", "textarea"}
_ONLY_TEXT = ["a", "img", "video", "b", "strong", "i", "em", "sub", "sup"]  # addresses and emphasis tell little
_NUMERALS = {"lower-alpha": "a", "lower-latin": "a", "upper-alpha": "A", "lower-roman": "i", "upper-roman": "I"}


def markdown(html: str | bytes, reading: Reading, rules: styles.Rules | None = None) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that XHTML is XML, or that a short page looks like a file's name
        page = BeautifulSoup(html, "lxml")
    own = styles.rules("".join(sheet.get_text() for sheet in page.find_all("style") if sheet.get("media") != "print"))
    _simplify(page, (rules or {}) | own, reading)
    return re.sub(r"\n{3,}", "\n\n", looks.settled(_Converter(reading).convert_soup(page))).strip()


def _simplify(tag: Tag, rules: styles.Rules, reading: Reading) -> None:
    style = styles.style_of(tag, rules) if tag.attrs else {}
    is_hidden = tag.get("hidden") not in (None, "until-found")  # which is a section that is folded up
    is_hidden |= style.get("display") == "none"
    if tag.name in _UNSEEN or "katex-html" in tag.get_attribute_list("class"):  # which repeats its MathML
        return tag.clear()
    if (is_hidden or style.get("visibility") == "hidden") and tag.name not in ("html", "body"):  # a script shows those
        looks.shown(tag.get_text(), {"hidden": looks.HIDDEN}, reading)
        tag.name = "span" if is_hidden else tag.name  # a cell that is only invisible keeps its column
        return tag.clear()
    if (text := _stands_for(tag)) is not None:
        tag.name, tag.string = "span", text
    elif tag.name in _BLOCKS:
        tag.name = "div"
    elif tag.name in _CONTROLS:
        tag.append(" ")
    elif tag.name == "table" and _lays_out(tag):
        for part in (tag, *_within(tag, "tr"), *_within(tag, "td", "th")):
            part.name = "div"
    for child in [child for child in tag.children if isinstance(child, Tag)]:
        _simplify(child, rules, reading)
    _apply(tag, style)
    return None


def _stands_for(tag: Tag) -> str | None:
    """The text of what is drawn, or is a control."""
    if tag.name.rpartition(":")[2] == "math":
        return f"${mathml.latex(tag).strip()}$"
    if tag.name == "img":
        return f"[{alt}]" if (alt := str(tag.get("alt", "")).strip()) else ""
    if tag.name == "input" and (kind := str(tag.get("type", "")).lower()) not in ("hidden", "password"):
        value = layout.TICKS[tag.has_attr("checked")] if kind in ("checkbox", "radio") else tag.get("value")
        return f" {value} " if value else ""
    if tag.name == "select" and (chosen := tag.find_all("option", selected=True)):
        return f" {', '.join(option.get_text().strip() for option in chosen)} "
    if tag.name == "a" and "#" in str(tag.get("href", "")) and (number := tag.get_text()).isdigit():
        return f"[{number}]"  # a footnote's, which must not join the number before it
    return None


def _apply(tag: Tag, style: dict[str, str]) -> None:
    if table := looks.symbols(style.get("font-family", "").partition(",")[0]):
        tag.string = tag.get_text().translate(table)
    start, end = looks.brackets(looks.shift_of(styles.height_of(tag, style)))
    if tag.name == "strike" or ("line-through" in style.get("text-decoration", "") and tag.name not in ("s", "del")):
        start = end = "~~"
    if start and tag.get_text().strip():
        tag.insert(0, start)
        tag.append(end)
    if tag.name == "ol":
        items, step = tag.find_all("li", recursive=False), -1 if tag.has_attr("reversed") else 1
        kind = _NUMERALS.get(style.get("list-style-type", ""), str(tag.get("type", "1")))
        number = _number(tag, "start", 1 if step > 0 else len(items)) - step
        for item in items:
            item["data-label"] = layout.numeral(number := _number(item, "value", number + step), kind) + "."


def _number(tag: Tag, name: str, default: int) -> int:
    given = str(tag.get(name, "")).strip()
    return int(given) if given.isdecimal() and len(given) < 10 else default


def _within(part: Tag, *names: str) -> Iterator[Tag]:
    """A table's own rows or cells, whatever they are wrapped in."""
    for child in part.children:
        if isinstance(child, Tag) and child.name != "table":
            yield from [child] if child.name in names else _within(child, *names)


def _rows(table: Tag) -> list[list[Tag]]:
    return [list(_within(row, "td", "th")) for row in _within(table, "tr")]


def _lays_out(table: Tag) -> bool:
    """Whether it only places the parts of a page, and is no grid of values."""
    rows = _rows(table)
    if table.get("role") == "presentation" or table.find(["h1", "h2", "pre"]):
        return True
    is_grid = any(cell.name == "th" for row in rows for cell in row) or (len(rows) > 1 and min(map(len, rows)) > 1)
    return not is_grid and bool(table.find("table"))


class _Converter(MarkdownConverter):
    """markdownify's own lists and tables ignore spans and kinds of numeral, and take quadratic time."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(
            strip=[*_ONLY_TEXT, "tr"], heading_style="atx", escape_asterisks=False, escape_underscores=False
        )
        self._reading = reading
        self._texts: dict[int, str] = {}  # by the id of a cell

    def convert_li(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        return layout.item(str(el.get("data-label", "-")), text) + "\n"

    def convert_td(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        if not {"table", "tr"} <= parent_tags:
            return f" {text} "
        self._texts[id(el)] = text.strip()
        return ""

    convert_th = convert_td

    def convert_table(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        """`text` is what is in no cell, such as a caption."""
        lines = layout.table(self._grid(el), is_nested="table" in parent_tags)
        return "\n\n".join(["", text.strip(), self._reading.joined(lines, "\n"), ""])

    def _grid(self, table: Tag) -> list[list[layout.Cell]]:
        rows = _rows(table)
        places: list[dict[int, layout.Cell]] = [{} for _ in rows]
        for y, cells in enumerate(rows):
            x = 0
            for tag in cells:
                while x in places[y]:
                    x += 1
                width, below = (
                    min(_number(tag, "colspan", 1) or 1, 1000),
                    places[y : y + (_number(tag, "rowspan", 1) or 1)],
                )
                self._reading.count_cells(width * len(below), 1)
                for row in below:
                    row.update(dict.fromkeys(range(x, x + width), layout.Cell(self._texts.get(id(tag), ""), id(tag))))
        return [[row.get(x, layout.Cell("", None)) for x in range(max(row, default=0) + 1)] for row in places]
