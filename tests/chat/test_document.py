"""Attached files."""

import io
import sys

import pypdf
import pytest
from matplotlib import rc_context
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from sfi_gguf.chat.document import Document, attach
from sfi_gguf.chat.inputs import pdf
from sfi_gguf.chat.inputs.read import read_document
from sfi_gguf.errors import InputError

TEXT = "Café “Größe” costs 5 €.\n\n\tSecond line"


def read(tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    return read_document(str(tmp_path / "a.txt"))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    assert read(tmp_path, (TEXT + "\n").replace("\n", newline).encode(encoding)) == TEXT


def test_noise_is_dropped(tmp_path):
    assert (
        read(tmp_path, "\x1b[32mCafe\u0301\x1b[0m au\x00 lait, and more text\n  \n".encode())
        == "Café au lait, and more text"
    )


def test_utf8_cut_inside_a_character(tmp_path):
    assert read(tmp_path, "Größe 大".encode()[:-1]) == "Größe \ufffd"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR", "binary"),
        (bytes(range(1, 256)), "binary"),
        (b"%PDF-1.7", "damaged PDF"),
        (b"PK\x03\x04", "Office"),
        ("Привет, это текст".encode("cp1251"), "save it as UTF-8"),
        (b"a" * 301, "is over"),
    ],
)
def test_files_that_are_refused(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr("sfi_gguf.chat.inputs.read.MAX_BYTES", 300)
    with pytest.raises(InputError, match=cause):
        read(tmp_path, data)


def test_folder_and_missing_file(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        read_document(str(tmp_path))
    with pytest.raises(InputError, match="No such file"):
        read_document(str(tmp_path / "none"))


def test_files_go_before_the_question(tmp_path):
    path = tmp_path / "my nötes.txt"
    path.write_text("one")
    assert attach([], "Why?") == "Why?"
    assert (
        attach([path], "Why?") == attach([str(path)], "Why?") == attach([Document("a", "one")], "Why?") == "one\n\nWhy?"
    )
    assert attach([path, Document("b", "two")], "Why?") == (
        f"--- File: {path} ---\none\n--- End of file ---\n\n--- File: b ---\ntwo\n--- End of file ---\n\nWhy?"
    )
    with pytest.raises(InputError, match="a path or a Document"):
        attach([3], "Why?")


def make_pdf(*pages):
    """None is a page with only a picture."""
    data = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}), PdfPages(data) as file:
        for text in pages:
            figure = Figure((4, 1))
            figure.figimage([[0, 1]]) if text is None else figure.text(0, 0.5, text)
            file.savefig(figure)
    return data.getvalue()


def encrypted(data, password):
    writer, out = pypdf.PdfWriter(io.BytesIO(data)), io.BytesIO()
    writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(out)
    return out.getvalue()


def test_pdf(tmp_path, caplog):
    data = make_pdf("Café costs 5 €", "A \ufb01ne end")
    assert read(tmp_path, data) == read(tmp_path, encrypted(data, "")) == "Café costs 5 €\n\nA fine end"
    assert caplog.text == ""
    assert read(tmp_path, make_pdf("Cover", None, None)) == "Cover"
    assert "no text on 2 of its 3 pages" in caplog.text


def test_pdfs_that_are_refused(tmp_path, monkeypatch):
    data = make_pdf("one", "two")
    for bad, cause in [(make_pdf(None), "a scan"), (encrypted(data, "x"), "password"), (data[:900], "damaged")]:
        with pytest.raises(InputError, match=cause):
            read(tmp_path, bad)
    monkeypatch.setattr(pdf, "MAX_PAGES", 1)
    with pytest.raises(InputError, match="has 2 pages"):
        read(tmp_path, data)
    monkeypatch.setitem(sys.modules, "pypdf", None)
    with pytest.raises(InputError, match=r"sfi-gguf\[pdf\]"):
        read(tmp_path, data)


def test_a_pdf_may_be_larger_than_text(tmp_path, monkeypatch):
    monkeypatch.setattr("sfi_gguf.chat.inputs.read.MAX_BYTES", 300)
    assert read(tmp_path, make_pdf("one")) == "one"
