"""The text of a PDF, page by page, with what is filled in on its forms."""

from __future__ import annotations

import io
import itertools
import logging
import re
import unicodedata
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from sfi_gguf.errors import InputError
from sfi_gguf.files import layout

if TYPE_CHECKING:
    from pypdf import PageObject

MAX_PAGES = 10_000

_log = logging.getLogger("sfi_gguf")
_START = re.compile(rb"(?:\xef\xbb\xbf)?\s{0,1024}%PDF-\d")
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_UNPRINTED = re.compile(r"[\x00-\x08\x0e-\x1f\ud800-\udfff]")  # what glyphs with no known character come out as
_STAMP = 100  # letters and digits: a scanner's or a court's line on a page that is otherwise a picture
_SCANNED = 0.5  # the share of a page that its pictures cover

logging.getLogger("pypdf").addHandler(logging.NullHandler())  # it reports every flaw that it works round


def is_pdf(data: bytes) -> bool:
    return bool(_START.match(data))


def extract(data: bytes, name: str) -> Iterator[str]:
    import pypdf

    try:
        pages = pypdf.PdfReader(io.BytesIO(data)).pages
        if len(pages) > MAX_PAGES:
            raise InputError(f"{name} has {len(pages):,} pages, and the limit is {MAX_PAGES:,}; give a part")
        scans, has_text = [], False
        for number, page in enumerate(pages, 1):
            text, pictured = _read_page(page)
            n_letters = sum(map(str.isalnum, text))
            if n_letters < _STAMP and pictured > (_SCANNED if n_letters else 0):
                scans.append(number)
            else:
                has_text |= n_letters > 0
            if text:
                yield f"{layout.mark('Page', number)}\n{text}"
    except pypdf.errors.FileNotDecryptedError:
        raise InputError(f"{name} needs a password; save a copy without one") from None
    except pypdf.errors.DependencyError:
        raise InputError(f'{name} is encrypted; to read it, pip install "sfi-gguf[pdf]"') from None
    if not has_text:
        where = f" on {_pages(scans)}" if scans else ""
        raise InputError(f"{name} has no text{where}, so it is probably a scan; run OCR on it first, as ocrmypdf does")
    if scans:
        _log.warning("%s has a picture and no text on %s; if that is a scan, run OCR on it", name, _pages(scans))


def _read_page(page: PageObject) -> tuple[str, float]:
    """Its text, and the share of its area that pictures and other drawn objects cover."""
    areas = []

    def note_picture(operator: bytes, _operands: Any, matrix: list[float], _text_matrix: Any) -> None:
        if operator in (b"Do", b"INLINE IMAGE"):  # a picture fills the unit square
            areas.append(abs(matrix[0] * matrix[3] - matrix[1] * matrix[2]))

    lines = [page.extract_text(visitor_operand_before=note_picture).strip(), *dict.fromkeys(_fields(page))]
    text = _UNPRINTED.sub("", "\n".join(filter(None, lines))).translate(_LIGATURES)
    return text, sum(areas) / max(abs(page.mediabox.width * page.mediabox.height), 1) if areas else 0


def _fields(page: PageObject) -> Iterator[str]:
    """A value is no part of the page's text. It belongs to a widget, or to the field above that."""
    for annotation in page.annotations or ():
        widget = annotation.get_object()
        if not isinstance(widget, dict):
            continue
        if widget.get("/Subtype") == "/FreeText" and "/Contents" in widget:  # typed on a form that has no fields
            yield str(widget["/Contents"])
        elif widget.get("/Subtype") == "/Widget":
            field = widget if "/T" in widget or "/Parent" not in widget else widget["/Parent"]
            value = field["/V"] if "/V" in field else ""  # noqa: SIM401  only [] follows a reference
            if field.get("/FT") == "/Btn":
                value = str(value).removeprefix("/")
            shown = ", ".join(map(str, value)) if isinstance(value, list) else value
            if isinstance(shown, str) and shown:  # a signature is neither
                yield f"{next((field[key] for key in ('/TU', '/T') if key in field), 'Field')}: {shown}"


def _pages(numbers: list[int]) -> str:
    """As in "pages 2, 5-9"."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:20])
    return f"page{'s' * (len(numbers) > 1)} {listed}{' and more' * (len(runs) > 20)}"
