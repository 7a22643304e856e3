"""The text of a PDF, page by page, with what is filled in on its forms."""

import ctypes
import functools
import itertools
import logging
import re
import threading
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import pypdfium2 as pdfium
from pypdfium2 import raw

from sfi_gguf.errors import InputError
from sfi_gguf.files import layout, pictures
from sfi_gguf.files.pdf import forms, glyphs, lines, tables
from sfi_gguf.files.reading import Reading

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PAGES = 10_000
PAGE_SIDE = 1600  # pixels of a scanned page's longer side, or about 140 dpi
MAX_STREAM = 64 << 20  # unpacked, of anything but a picture
MAX_GLYPHS = 1_000_000  # on a page

_log = logging.getLogger("sfi_gguf")
_pdfium = threading.Lock()  # it is not thread-safe, even across documents, so its objects also close under this
_STREAM = re.compile(rb">>\s*stream\r?\n")
_NOT_UNPACKED = re.compile(rb"/Subtype\s*/Image|/EmbeddedFile")
_STAMP = 100  # letters and digits: a scanner's or a court's line on a page that is otherwise a picture
_SCANNED = 0.5  # the share of a page that its pictures cover
_THIN = 2.5  # points
_MANY_RULES = 500
_NO_MAP = "a font with no Unicode map on"


def extract(data: bytes, reading: Reading) -> str:
    _check_streams(data, reading.name)
    with _pdfium:
        try:
            document = pdfium.PdfDocument(data)
        except pdfium.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                raise InputError(f"{reading.name} needs a password; save a copy without one") from None
            raise
        with closing(document), forms.opened(document) as form:
            return reading.joined(_read(document, data, form, reading), "\n\n")


def render(data: bytes, number: int) -> "Image":
    """A page of a file that `extract` has taken."""
    with (
        Reading("a scan").parsing("PDF"),
        _pdfium,
        closing(pdfium.PdfDocument(data)) as document,
        closing(document[number - 1]) as page,
        closing(page.render(PAGE_SIDE / max(page.get_size()))) as bitmap,
    ):
        image: Image = bitmap.to_pil().copy()
    return image


def _size_of(page: pdfium.PdfPage) -> tuple[int, int]:
    sides = [max(side, 1) for side in page.get_size()]
    width, height = (max(round(side * PAGE_SIDE / max(sides)), PAGE_SIDE // pictures.MAX_RATIO) for side in sides)
    return width, height


def _check_streams(data: bytes, name: str) -> None:
    """pdfium would unpack a gigabyte, and end the process if memory ran out."""
    for start, after in itertools.pairwise([*(match.end() for match in _STREAM.finditer(data)), len(data)]):
        head = data[max(start - 1000, 0) : start].rpartition(b" obj")[2]
        if after - start > MAX_STREAM >> 11 and not _NOT_UNPACKED.search(head):  # deflate packs 1,032 to 1 at most
            with suppress(zlib.error):
                if len(zlib.decompressobj().decompress(memoryview(data)[start:after], MAX_STREAM)) == MAX_STREAM:
                    raise InputError(f"{name} has a part that unpacks to over {MAX_STREAM >> 20} MiB; leave that out")


def _read(document: pdfium.PdfDocument, data: bytes, form: object, reading: Reading) -> Iterator[str]:
    name = reading.name
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        raise InputError(f"{name} is an XFA form, whose pages are a stand-in; print it to a PDF in Adobe Reader")
    if len(document) > MAX_PAGES:
        raise InputError(f"{name} has {len(document):,} pages, and the limit is {MAX_PAGES:,}; give a part")
    scans, unmapped, has_text = [], [], False
    digest = functools.cache(functools.partial(pictures.digest_of, data))
    for number in range(1, len(document) + 1):
        with closing(document[number - 1]) as page:
            found, size = glyphs.read(_text_page(page, number, name)), _size_of(page)
            if abs((upright := -found.n_turns % 4 * 90) - page.get_rotation()) == 180:
                page.set_rotation(upright)  # pdfium orders a line by how it is shown
                found = glyphs.read(_text_page(page, number, name))
            parts = [*tables.write(lines.split(found, _rules(page))), *dict.fromkeys(forms.values(form, page))]
            text = "\n".join(filter(None, parts))
            n_letters = sum(1 for _ in itertools.islice(filter(str.isalnum, text), _STAMP))
            if found.has_unmapped:
                unmapped.append(number)
            if n_letters < _STAMP and _pictured(page) > (_SCANNED if n_letters else 0):
                scans.append(number)
                if reading.pictures is not None:
                    reading.pictures.append(
                        pictures.Picture(pictures.page_digest(digest(), number), size, data, number)
                    )
                    text = "\n".join(filter(None, [reading.pictures[-1].mark, text]))
            else:
                has_text |= n_letters > 0
        if text:
            yield f"{layout.mark('Page', number)}\n{text}"
    has_text |= bool(reading.pictures)
    if unmapped and not has_text:
        raise InputError(f"{name} has {_NO_MAP} {layout.pages(unmapped)}; run OCR on it, as ocrmypdf --force-ocr does")
    if not has_text:
        where = f" on {layout.pages(scans)}" if scans else ""
        raise InputError(f"{name} has no text{where}, so it is probably a scan; run OCR on it first, as ocrmypdf does")
    if unmapped:
        reading.leave_out(f"text in {_NO_MAP} {layout.pages(unmapped)}")
    if scans and not reading.pictures:
        _log.warning("%s has a picture and no text on %s; if that is a scan, run OCR on it", name, layout.pages(scans))


def _text_page(page: pdfium.PdfPage, number: int, name: str) -> pdfium.PdfTextPage:
    """It closes with its page."""
    if (text_page := page.get_textpage()).count_chars() > MAX_GLYPHS:
        raise InputError(f"{name} has over {MAX_GLYPHS:,} characters on page {number}; leave that out")
    return text_page


def _rules(page: pdfium.PdfPage) -> list[glyphs.Box]:
    """Its thin, level strokes. A page with very many is a drawing."""
    found, sides = [], [ctypes.c_float() for _ in range(4)]
    for index in range(raw.FPDFPage_CountObjects(page)):
        if raw.FPDFPageObj_GetType(drawn := raw.FPDFPage_GetObject(page, index)) == raw.FPDF_PAGEOBJ_PATH:
            raw.FPDFPageObj_GetBounds(drawn, *sides)
            left, bottom, right, top = (side.value for side in sides)
            if top - bottom < _THIN < right - left:
                found.append((left, bottom, right, top))
    return found if len(found) < _MANY_RULES else []


def _pictured(page: pdfium.PdfPage) -> float:
    """The share of its area."""
    boxes = [picture.get_bounds() for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])]
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return float(area / max(page.get_width() * page.get_height(), 1))
