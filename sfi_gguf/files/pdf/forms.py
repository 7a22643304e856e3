"""What is filled in on a PDF's forms, which is no part of a page's text."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pypdfium2 as pdfium
from pypdfium2 import raw


@contextmanager
def opened(document: pdfium.PdfDocument) -> Iterator[object]:
    """Unlike `init_forms`, this also finds the fields of pages that were taken from another file."""
    settings = raw.FPDF_FORMFILLINFO(version=1)
    form = raw.FPDFDOC_InitFormFillEnvironment(document, settings)
    try:
        yield form
    finally:
        raw.FPDFDOC_ExitFormFillEnvironment(form)


def values(form: object, page: pdfium.PdfPage) -> list[str]:
    found = []
    raw.FORM_OnAfterLoadPage(page, form)
    try:
        for index in range(raw.FPDFPage_GetAnnotCount(page)):
            annotation = raw.FPDFPage_GetAnnot(page, index)
            if (kind := raw.FPDFAnnot_GetSubtype(annotation)) == raw.FPDF_ANNOT_FREETEXT:  # typed on a plain page
                found.append(_string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents"))
            elif kind == raw.FPDF_ANNOT_WIDGET:
                found.append(_field(form, annotation))
            raw.FPDFPage_CloseAnnot(annotation)
    finally:
        raw.FORM_OnBeforeClosePage(page, form)
    return found


def _field(*widget: object) -> str:
    options = range(raw.FPDFAnnot_GetOptionCount(*widget))
    chosen = [
        _string(raw.FPDFAnnot_GetOptionLabel, *widget, n) for n in options if raw.FPDFAnnot_IsOptionSelected(*widget, n)
    ]
    value = ", ".join(chosen) or _string(raw.FPDFAnnot_GetFormFieldValue, *widget)
    name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, *widget) or _string(raw.FPDFAnnot_GetFormFieldName, *widget)
    return value and f"{name or 'Field'}: {value}"


def _string(getter: Callable[..., int], *arguments: object) -> str:
    size = getter(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    getter(*arguments, buffer, size)
    return bytes(buffer)[:-2].decode("utf-16-le", "replace")
