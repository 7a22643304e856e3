"""The text of a PDF, through the `pdf` extra."""

import io
import logging
import re
import unicodedata

from sfi_gguf.errors import InputError

MAX_PAGES = 10_000

_log = logging.getLogger("sfi_gguf")
_START = re.compile(rb"(?:\xef\xbb\xbf)?\s{0,1024}%PDF-\d")
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_UNPRINTED = re.compile(r"[\x00-\x08\x0e-\x1f\ud800-\udfff]")  # what glyphs with no known character come out as

logging.getLogger("pypdf").addHandler(logging.NullHandler())  # it reports every flaw that it works round


def is_pdf(data: bytes) -> bool:
    return bool(_START.match(data))


def extract(data: bytes, name: str, max_chars: int) -> str:
    """The pages' text, with a blank line between pages."""
    pages = _pages(data, name, max_chars)
    n_blank = sum(not any(map(str.isalnum, page)) for page in pages)
    if n_blank == len(pages):
        raise InputError(f"{name} has no text, so it is probably a scan; run OCR on it first, as ocrmypdf does")
    if n_blank > len(pages) // 10:  # a book has a few blank pages
        _log.warning("%s has no text on %d of its %d pages; if they are scans, run OCR", name, n_blank, len(pages))
    return _UNPRINTED.sub("", "\n\n".join(filter(None, pages))).translate(_LIGATURES)


def _pages(data: bytes, name: str, max_chars: int) -> list[str]:
    try:
        import pypdf
    except ImportError:
        raise InputError(f'{name} is a PDF; to read those, pip install "sfi-gguf[pdf]"') from None
    pages: list[str] = []
    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
        for page in reader.pages:
            pages.append(page.extract_text().strip())
            max_chars -= len(pages[-1])
            if max_chars < 0 or len(reader.pages) > MAX_PAGES:
                raise InputError(f"{name} has {len(reader.pages):,} pages, more than a context holds; give a part")
    except (InputError, MemoryError):
        raise
    except pypdf.errors.FileNotDecryptedError:
        raise InputError(f"{name} needs a password; save a copy without one") from None
    except pypdf.errors.DependencyError:
        raise InputError(f'{name} is encrypted; to read it, pip install "sfi-gguf[pdf]"') from None
    except Exception as error:  # a damaged file can raise nearly anything in a parser
        raise InputError(f"{name} is a damaged PDF ({error!s:.80}); get another copy, or save it as text") from error
    return pages
