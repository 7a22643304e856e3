"""Web pages, and books, which are web pages in a ZIP file."""

from __future__ import annotations

import posixpath
import re
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import unquote
from xml.etree import ElementTree
from zipfile import ZipFile

from sfi_gguf.errors import InputError

if TYPE_CHECKING:
    from bs4 import Tag

_START = re.compile(r"\s*(?:<\?xml[^>]*>\s*)?<(?:!doctype\s+html|html[\s>])", re.IGNORECASE)
# Not the head: where its tags are left out, as HTML allows, lxml takes <main> or <article> for a part of it.
_UNSEEN = ["title", "script", "style", "template", "noscript", "svg", "iframe"]
# markdownify would join the words of these to their neighbours'.
_BLOCKS = {"header", "footer", "main", "nav", "aside", "address", "figure", "center", "details", "summary", "dialog"}
_BLOCKS |= {"form", "fieldset", "legend"}
_CONTROLS = {"button", "label", "option"}
_HIDDEN = re.compile(r"display\s*:\s*none", re.IGNORECASE)
_LONG_LIST = 200  # items
_MAX_FILLED = 10  # cells that a table may gain for each that it has
_ONLY_TEXT = ["a", "img", "video", "b", "strong", "i", "em"]  # addresses and emphasis cost tokens, and tell little


def is_html(text: str) -> bool:
    return bool(_START.match(text))


def markdown(html: str | bytes) -> str:
    """What a reader sees, with its headings, lists, tables and code."""
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that XHTML is XML, or that a short page looks like a file's name
        page = BeautifulSoup(html, "lxml")
    for tag in page.find_all():
        _simplify(tag)
    converter = MarkdownConverter(
        strip=_ONLY_TEXT,
        heading_style="atx",
        bullets="-",
        sup_symbol="<sup>",
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
    )
    return re.sub(r"\n{3,}", "\n\n", converter.convert_soup(page)).strip()


def _simplify(tag: Tag) -> None:
    is_hidden = tag.get("hidden") not in (None, "until-found")  # which is a section that is folded up
    if tag.name in _UNSEEN or is_hidden or _HIDDEN.search(str(tag.get("style", ""))):
        tag.clear()
    elif tag.name in _BLOCKS:
        tag.name = "div"
    elif tag.name in _CONTROLS:
        tag.append(" ")
    elif tag.name == "a" and "#" in str(tag.get("href", "")) and (number := tag.get_text()).isdigit():
        tag.string = f"[{number}]"  # a footnote's, which must not join the number before it
    elif tag.name == "table" and tag.find(["table", "h1", "h2", "pre"]):  # it lays out the page, and is no grid
        _dissolve(tag)
    elif tag.name == "table":
        _fill_merged(tag)
    # markdownify takes quadratic time over these two.
    elif tag.name == "thead":
        tag.name = "tbody"
    elif tag.name == "ol" and len(items := tag.find_all("li", recursive=False)) > _LONG_LIST:
        tag.name = "ul"
        for index, item in enumerate(items, 1):
            item.insert(0, f"{index}. ")


def _dissolve(part: Tag) -> None:
    is_cell, part.name = part.name in ("td", "th"), "div"
    for child in () if is_cell else part.find_all(["thead", "tbody", "tfoot", "tr", "td", "th"], recursive=False):
        _dissolve(child)


def _fill_merged(table: Tag) -> None:
    """Puts empty cells under one that spans rows, so that the others stay in their columns."""
    from bs4 import Tag

    rows = [row.find_all(["td", "th"], recursive=False) for row in table.find_all("tr")]
    n_left = _MAX_FILLED * sum(map(len, rows))
    above: dict[int, tuple[int, int]] = {}  # by a cell's column: the row after its last, and its width
    for index, cells in enumerate(rows):
        column = 0
        for cell in cells:
            while column in above and index < above[column][0] and n_left:
                cell.insert_before(Tag(name="td", attrs={"colspan": str(width := above[column][1])}))
                column, n_left = column + width, n_left - 1
            above[column] = index + _span(cell, "rowspan"), _span(cell, "colspan")
            column += above[column][1]


def _span(cell: Tag, name: str) -> int:
    given = str(cell.get(name, ""))
    return max(int(given), 1) if given.isdecimal() and len(given) < 6 else 1


def epub(archive: ZipFile, name: str) -> Iterator[str]:
    """The chapters, in the order in which they are read."""
    (root, *_) = ElementTree.fromstring(archive.read("META-INF/container.xml")).iterfind(".//{*}rootfile")
    path = root.attrib["full-path"]
    package = ElementTree.fromstring(archive.read(path))
    files = {item.get("id"): unquote(item.get("href", "")) for item in package.iterfind(".//{*}item")}
    locked = _encrypted(archive)
    for chapter in dict.fromkeys(item.get("idref") for item in package.iterfind(".//{*}itemref")):
        member = posixpath.normpath(posixpath.join(posixpath.dirname(path), files[chapter]))
        if member in locked:
            raise InputError(f"{name} is locked with DRM; give a copy without it")
        yield markdown(archive.read(member))


def _encrypted(archive: ZipFile) -> set[str]:
    """In a book that anyone may read, these are only fonts."""
    if "META-INF/encryption.xml" not in archive.namelist():
        return set()
    listed = ElementTree.fromstring(archive.read("META-INF/encryption.xml"))
    return {unquote(item.get("URI", "")) for item in listed.iterfind(".//{*}CipherReference")}
