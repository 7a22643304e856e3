"""PDFs, Office files, books, web pages and notebooks."""

import datetime
import io
import json
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pypdf
import pytest
import xlsxwriter
from sample_files import from_markdown, make_pdf, make_xlsx, picture, with_members

from sfi_gguf import InputError, read_files
from sfi_gguf.chat.document import from_bytes
from sfi_gguf.files import package, pdf
from sfi_gguf.files.read import extract

MARKDOWN = """\
## Harbour notes

The *café* at Größe quay sells snake_case buns for 5 € & [more](https://example.org/menu).

- First rope
- Second anchor

## Prices

| Boat | Crew |
|------|------|
| Zoë  | 12   |
"""
LINES = [
    ["Harbour notes"],
    ["The café at Größe quay sells snake_case buns for 5 € & more."],
    *(["First rope"], ["Second anchor"], ["Prices"], ["Boat", "Crew"], ["Zoë", 12]),
]
TEXT = "\n".join(" ".join(map(str, line)) for line in LINES)
NO_SOCKETS = """
import ctypes, platform, socket, struct, sys
call = {"x86_64": 41, "aarch64": 198}[platform.machine()]
# Load the call's number; if it is socket(), kill the process; else allow it.
program = struct.pack("HBBI" * 4, 32, 0, 0, 0, 21, 0, 1, call, 6, 0, 0, 1 << 31, 6, 0, 0, 0x7FFF0000)
steps = ctypes.create_string_buffer(program)
prctl, L = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, L(1), L(0), L(0), L(0)) == prctl(22, L(2), struct.pack("HP", 4, ctypes.addressof(steps))) == 0
"""
SUFFIXES = ["docx", "epub", "html", "ipynb", "odt", "pdf", "pptx", "rtf", "xlsx"]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    (folder / "a.pdf").write_bytes(make_pdf(TEXT))
    make_xlsx(folder / "a.xlsx", {"One": LINES})
    for suffix in {*SUFFIXES} - {"pdf", "xlsx"}:
        from_markdown(folder / f"a.{suffix}", MARKDOWN)
    return folder


def read(data, name="a"):
    return from_bytes(name, data).text


def words(text):
    return re.findall(r"[\w€&]+", re.sub(r"(?m)^--- \w+ \w+ ---$|\(\"?https:.*?\)", "", text))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_one_text_in_each_format_gives_the_same_words(samples, caplog, suffix):
    (document,) = read_files(samples / f"a.{suffix}")
    assert words(document.text) == words(TEXT)
    assert not caplog.text
    if suffix != "ipynb":  # the others need no name
        assert read((samples / f"a.{suffix}").read_bytes()) == document.text


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_damaged_file_gives_text_or_a_cause(samples, suffix):
    data, rng = (samples / f"a.{suffix}").read_bytes(), random.Random(0)
    for _ in range(12):
        at = rng.randrange(len(data))
        try:
            assert read(data[:at] + rng.choice([b"", rng.randbytes(9) + data[at + 9 :]]), f"a.{suffix}")
        except InputError as error:
            assert str(error).startswith(f"a.{suffix} ")


@pytest.mark.parametrize("suffix", ["docx", "epub", "odt"])
def test_a_footnote_is_kept_and_does_not_join_a_number(tmp_path, suffix):
    (document,) = read_files(
        from_markdown(tmp_path / f"a.{suffix}", "It cost 20[^1] in all, a b\\\nc\n\n[^1]: Before tax.")
    )
    assert "Before tax." in document.text
    assert "a b\nc" in re.sub(" *\n", "\n", document.text)
    assert "20" in words(document.text)


def test_a_web_page_is_what_its_reader_sees():
    page = b"""<!DOCTYPE html><html><head><title>Shop</title><style>p {color: red}</style></head><body>
    <script>track()</script><svg><text>icon</text></svg><div hidden>menu</div><p style="display: none">ad</p>
    <!-- old --><p>Tea &amp; <a href="/c?id=1"><b>cake</b></a> are served.<img src="data:image/png;base64,AAAA"></p>"""
    assert read(page, "a.html") == read(page, "-") == "Tea & cake are served."
    assert read(page, "a.jinja") == page.decode()
    assert read(b"<script>run()</script>", "index.html") == "<script>run()</script>"


def test_a_table_that_lays_out_a_page_is_no_grid_and_a_long_list_keeps_its_numbers():
    page = b"<table><tr><td><p>One<p>Two<table><tr><th>a<th>b<tr><td>1<td>2</table></table>"
    assert read(page, "a.html") == "One\n\nTwo\n\n| a | b |\n| --- | --- |\n| 1 | 2 |"
    assert read(b"<ol>" + b"<li>x" * 300, "a.html").endswith("300. x")


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<!doctype html><meta charset=utf-8><title>T</title><article><p>One</article><p>Two", "One\n\nTwo"),
        ("<header>One</header><main>Two</main><details><summary>3</summary>4</details>", "One\n\nTwo\n\n3\n\n4"),
        ("<p><button>Yes</button><button>No</button>", "Yes No"),
        ('<p>One<div hidden="until-found">Two</div><div hidden>Three</div>', "One\n\nTwo"),
        (
            "<table><tr><th>A<th>B<th>C<tr><td rowspan=2>1<td>2<td>3<tr><td>4<td>5<tr><td>6<td>7<td>8</table>",
            "| A | B | C |\n| --- | --- | --- |\n| 1 | 2 | 3 |\n| 1 | 4 | 5 |\n| 6 | 7 | 8 |",
        ),
    ],
    ids=["no head", "blocks", "buttons", "folded", "merged"],
)
def test_a_page_loses_no_words_joins_none_and_keeps_its_columns(html, text):
    assert from_bytes("a.html", html.encode()).text == text


def test_a_notebooks_markdown_output_is_its_text():
    data = {"text/markdown": ["**42**"], "text/plain": ["<IPython.core.display.Markdown object>"]}
    cell = {"cell_type": "code", "outputs": [{"output_type": "display_data", "data": data}]}
    assert from_bytes("a.ipynb", json.dumps({"cells": [cell]}).encode()).text == "Output:\n**42**"


def test_tags_that_are_not_closed_lose_no_text():
    assert len(words(read(b"<p>word" * 3000, "a.htm"))) == 3000
    with pytest.raises(InputError, match="nested too deeply"):
        read(b"<div>word" * 3000, "a.htm")


def test_a_sheet_shows_values_as_its_user_sees_them(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        book.add_worksheet("Empty")
        sheet = book.add_worksheet("Plan")
        sheet.write("A1", datetime.date(2024, 2, 1), book.add_format({"num_format": "dd/mm/yy"}))
        sheet.write("C1", 0.125, book.add_format({"num_format": "0.0%"}))
        sheet.write("D1", 0.1 + 0.2)
        sheet.write_formula("A900", "=2*3", None, 6)
    assert read_files(tmp_path / "a.xlsx")[0].text == "--- Sheet Plan ---\n| 2024-02-01 |  | 12.5% | 0.3 |\n| 6 |"


def test_slides_keep_their_numbers_and_notes(tmp_path):
    slides = "## One\n\nAlpha\n\n## Two\n\nBeta\n\n::: notes\nSmile\n:::"
    (document,) = read_files(from_markdown(tmp_path / "a.pptx", slides))
    assert document.text == "--- Slide 1 ---\nOne\nAlpha\n\n--- Slide 2 ---\nTwo\nBeta\nNotes: Smile"


def test_a_notebook_has_its_code_and_output_but_no_pictures():
    outputs = [
        {"output_type": "stream", "text": ["\x1b[1m4\x1b[0m\n"]},
        {"output_type": "display_data", "data": {"image/png": "AAAA", "text/plain": "<Figure>"}},
        {"output_type": "error", "ename": "KeyError", "evalue": "'a'", "traceback": ["long"]},
    ]
    cells = [{"cell_type": "code", "source": ["x = 2\n", "x * x"], "outputs": outputs}]
    notebook = json.dumps({"metadata": {"language_info": {"name": "python"}}, "cells": cells})
    assert read(notebook.encode(), "a.ipynb") == "```python\nx = 2\nx * x\n```\n\nOutput:\n4\n<Figure>\nKeyError: 'a'"


@pytest.mark.skipif(sys.platform != "linux", reason="the kernel's filter of system calls is Linux's")
@pytest.mark.slow
def test_reading_opens_no_socket(samples, tmp_path):
    """Native code goes round Python's audit hooks, so the kernel ends the process at its first socket."""
    (tmp_path / "scan.pdf").write_bytes(make_pdf(picture()))  # which anydoc could send to its hosted OCR
    (tmp_path / "a.html").write_text('<link rel=stylesheet href="http://127.0.0.1:9/a.css"><p>One')
    code = f"{NO_SOCKETS}\nfrom sfi_gguf import read_files\nprint(len(read_files(sys.argv[1:])), flush=True)"
    done = subprocess.run([sys.executable, "-c", code + "\nsocket.socket()", samples, tmp_path], capture_output=True)
    assert (done.stdout, done.returncode) == (b"%d\n" % (len(SUFFIXES) + 2), -signal.SIGSYS), done.stderr


def test_threads_may_read_at_once(samples):
    files = [make_pdf(*[f"File {n}\n" * 30] * 5) for n in range(8)] + [(samples / "a.docx").read_bytes()]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read, files * 4)) == list(map(read, files)) * 4


def test_a_panic_in_native_code_is_a_short_error(samples, monkeypatch):
    def panic(*_):
        raise type("PanicException", (BaseException,), {})("index out of bounds")

    monkeypatch.setattr("anydoc.to_document", panic)
    with pytest.raises(InputError, match=r"damaged Office file or book \(index out of bounds\)"):
        read_files(samples / "a.docx")


def test_what_a_zip_file_unpacks_to_is_limited(samples, monkeypatch):
    monkeypatch.setattr(package, "MAX_MARKUP", 1 << 20)
    monkeypatch.setattr(package, "MAX_UNPACKED", 3 << 20)
    assert read(with_members(samples / "a.docx", {"word/media/a.bmp": b"BM" * (1 << 20)}))
    for content, limit in ((b"<p/>" * (1 << 18), "1 MiB of markup"), (b"BM" * (2 << 20), "3 MiB")):
        with pytest.raises(InputError, match=f"unpacks to over {limit}"):
            read(with_members(samples / "a.docx", {"word/media/a.bmp": content}))


def test_a_locked_book(samples):
    listed = '<encryption><CipherReference URI="EPUB/text/ch001.xhtml"/></encryption>'
    with pytest.raises(InputError, match="DRM"):
        read(with_members(samples / "a.epub", {"META-INF/encryption.xml": listed}))


def encrypted(data, password):
    writer, out = pypdf.PdfWriter(io.BytesIO(data)), io.BytesIO()
    writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(out)
    return out.getvalue()


def test_a_pdf_keeps_its_page_numbers(caplog):
    data = make_pdf("Café costs 5 €", "", picture("A chart", (200, 200)))
    assert read(data) == read(encrypted(data, "")) == "--- Page 1 ---\nCafé costs 5 €\n\n--- Page 3 ---\nA chart"
    assert not caplog.text


def test_a_filled_form_has_its_values():
    def form(canvas):
        canvas.drawString(40, 800, "Application")
        canvas.acroForm.textfield(name="f1", tooltip="Surname", value="Müller")
        canvas.acroForm.textfield(name="Phone")
        canvas.acroForm.checkbox(name="Married", checked=True)
        for value in ("Tea", "Milk"):
            canvas.acroForm.radio(name="Drink", value=value, selected=value == "Milk")

    assert read(make_pdf(form)) == "--- Page 1 ---\nApplication\nSurname: Müller\nMarried: Yes\nDrink: Milk"


def test_scanned_pages_are_named(caplog):
    extract(make_pdf(*(picture() if n in (4, 11) else "Some text" for n in range(1, 21))), "a.pdf")
    assert "no text on pages 4, 11;" in caplog.text
    with pytest.raises(InputError, match="no text on pages 1-3, so it is probably a scan"):
        extract(make_pdf(*[picture("Scanned at the front desk")] * 3), "a.pdf")
    assert "word" in read(make_pdf(picture("word " * 30)))  # after OCR


def test_pdfs_that_are_refused(monkeypatch):
    data = make_pdf("one", "two")
    for bad, cause in [(make_pdf(""), "no text"), (encrypted(data, "x"), "password"), (data[:900], "damaged")]:
        with pytest.raises(InputError, match=cause):
            read(bad)
    monkeypatch.setattr("sfi_gguf.files.reading.MAX_BYTES", 30)
    assert read(make_pdf("one"))  # the file may be larger than its text
    with pytest.raises(InputError, match="MiB of text"):
        read(data)
    monkeypatch.setattr(pdf, "MAX_PAGES", 1)
    with pytest.raises(InputError, match="has 2 pages"):
        read(data)
