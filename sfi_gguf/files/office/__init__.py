"""What word processors, spreadsheets and slide programs save.

anydoc reads them all. It ignores some formatting that changes the meaning, so each format's module first rewrites
that in the file, as text which anydoc does read.
"""

import anydoc

from sfi_gguf.errors import InputError
from sfi_gguf.files import looks
from sfi_gguf.files.office import binary, blocks, docx, odf, pptx, rtf, xlsx
from sfi_gguf.files.package import Package
from sfi_gguf.files.reading import NoText, Reading

_MAIN_PARTS = {"docx": "word/document.xml", "xlsx": "xl/workbook.xml", "pptx": "ppt/presentation.xml"}
_MEND = {"docx": docx.mend, "xlsx": xlsx.mend, "pptx": pptx.mend}
_LOCKED = "EncryptedPackage".encode("utf-16-le")


def from_package(package: Package, data: bytes, reading: Reading) -> str:
    kind = anydoc.format_from_bytes(data)
    if kind not in (*_MEND, "odt", "ods", "odp") or "xl/workbook.bin" in package:
        raise NoText(
            f"{reading.name} is a ZIP file, but no DOCX, XLSX, PPTX, ODT or EPUB; unpack it, or save it as one"
        )
    package.check_size()
    if kind in _MEND:
        main = next(iter(package.related("", "officeDocument").values()), _MAIN_PARTS[kind])
        _MEND[kind](package, main, reading)
    else:
        odf.mend(package, reading)
    return _text(package.packed(), kind, reading)


def from_rtf(data: bytes, reading: Reading) -> str:
    return rtf.with_fields(_text(rtf.mended(data, reading), "rtf", reading))


def from_binary(data: bytes, reading: Reading) -> str:
    """The formats before 2007. Later ones are wrapped in the same way if they have a password."""
    if (kind := anydoc.format_from_bytes(data)) is None and _LOCKED in data:
        raise InputError(f"{reading.name} needs a password; save a copy without one")
    if kind is None:
        raise NoText(f"{reading.name} is no Office file that can be read; save it as DOCX, XLSX, PPTX or EML")
    if kind == "xlsx":
        binary.check_xls(data, reading)
    text = _text(binary.mended_doc(data, reading) if kind == "doc" else data, kind, reading)
    return rtf.with_fields(text).translate(looks.symbols("OpenSymbol"))  # their own fonts are not known


def _text(data: bytes, kind: anydoc.Format | None, reading: Reading) -> str:
    try:
        document = anydoc.to_document(data, kind)  # unlike `to_markdown`, it has no way to the hosted OCR
    except anydoc.EncryptedError:
        raise InputError(f"{reading.name} needs a password; save a copy without one") from None
    except anydoc.ResourceLimitError as error:
        raise InputError(f"{reading.name} is too large or too deeply nested ({error.limit}); give a part") from None
    return blocks.Writer(document, str(kind), reading).text()
