"""An Office file gives what its page shows."""

import io
import zipfile

import pytest
import xlsxwriter
from sample_files import from_markdown, make_docx, make_odf, saved_as, with_members, zipped

from sfi_gguf import InputError, read_files
from sfi_gguf.chat.document import from_bytes


def read(data):
    return from_bytes("a", data).text


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(*runs, properties=""):
    return f"<w:p><w:pPr>{properties}</w:pPr>{''.join(each if '<w:' in each else run(each) for each in runs)}</w:p>"


def cell(content, properties=""):
    return f"<w:tc><w:tcPr>{properties}</w:tcPr>{content if '<w:' in content else paragraph(content)}</w:tc>"


def table(*rows):
    lines = ("".join(each if each.startswith("<w:tc>") else cell(each) for each in row) for row in rows)
    columns = '<w:gridCol w:w="2000"/>' * len(rows[0])
    return f"<w:tbl><w:tblGrid>{columns}</w:tblGrid>{''.join(f'<w:tr>{line}</w:tr>' for line in lines)}</w:tbl>"


def clause(text, level=0, more=""):
    return paragraph(text, properties=f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="1"/></w:numPr>{more}')


def old_field(settings):
    start = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{settings}</w:ffData></w:fldChar></w:r>'
    return start + '<w:r><w:fldChar w:fldCharType="end"/></w:r>'


UP = '<w:vertAlign w:val="superscript"/>'
DELETED = "<w:del><w:r><w:delText>60</w:delText></w:r></w:del>"
STYLES = """
<w:style w:type="character" w:styleId="Base"><w:name w:val="Base"/><w:rPr><w:vanish/></w:rPr></w:style>
<w:style w:type="character" w:styleId="Old"><w:name w:val="Old"/><w:basedOn w:val="Base"/></w:style>
<w:style w:type="paragraph" w:styleId="Hint"><w:name w:val="Hint"/><w:rPr><w:vanish/></w:rPr></w:style>"""
NUMBERING = """<w:abstractNum w:abstractNumId="0">
<w:lvl w:ilvl="0"><w:start w:val="7"/><w:numFmt w:val="decimal"/><w:lvlText w:val="%1."/></w:lvl>
<w:lvl w:ilvl="1"><w:start w:val="1"/><w:numFmt w:val="lowerLetter"/><w:lvlText w:val="%2."/></w:lvl>
</w:abstractNum><w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>"""
RUBY = f"<w:r><w:ruby><w:rubyPr/><w:rt>{run('とうきょう')}</w:rt><w:rubyBase>{run('東京')}</w:rubyBase></w:ruby></w:r>"

EVERY_FORMAT = {
    "hidden": (paragraph("Pay in ", run("60", "<w:vanish/>"), "30 days"), "Pay in 30 days"),
    "hidden by a style": (paragraph("Due in ", run("60", '<w:rStyle w:val="Old"/>'), "30 days"), "Due in 30 days"),
    "deleted": (paragraph("Notice is ", DELETED, "30 days"), "Notice is 30 days"),
    "ruby": (paragraph("私は", RUBY, "へ"), "私は東京へ"),
    "raised": (paragraph("10", run("6", UP), " or 10", run("-", UP), run("3", UP)), "10^6 or 10^{-3}"),
    "clauses": (clause("Pay") + paragraph("Text") + clause("End"), "7. Pay\n\nText\n\n8. End"),
    "merged": (
        table(
            ["Room", "Rate"],
            ["38|40", cell("80", '<w:vMerge w:val="restart"/>')],
            ["Double", cell("", "<w:vMerge/>")],
        ),
        "| Room | Rate |\n| --- | --- |\n| 38\\|40 | 80 |\n| Double | 80 |",
    ),
}
SYMBOLS = {
    "font": (paragraph("50 ", run("m", '<w:rFonts w:ascii="Symbol" w:hAnsi="Symbol"/>'), "g a day"), "50 μg a day"),
    "character": (paragraph("5 ", '<w:r><w:sym w:font="Symbol" w:char="F06D"/></w:r>', "g"), "5 μg"),
    "tick": (paragraph("Paid ", '<w:r><w:sym w:font="Wingdings" w:char="F0FC"/></w:r>'), "Paid ✓"),
    "struck": (paragraph(run("60", "<w:strike/>"), "30"), "~~60~~30"),
    "lowered": (paragraph("CO", run("2", '<w:vertAlign w:val="subscript"/>'), " 1", run("st", UP)), "CO_2 1st"),
}
WORD = {
    "hidden paragraph": (paragraph("Fill in", properties='<w:pStyle w:val="Hint"/>') + paragraph("Name"), "Name"),
    "shown again": (paragraph(run("Yes", '<w:rStyle w:val="Old"/><w:vanish w:val="0"/>')), "Yes"),
    "deleted clause": (
        clause(DELETED, more="<w:rPr><w:del/></w:rPr>") + clause("A") + clause("B", 1),
        "7. A\n\n   a. B",
    ),
    "field": (paragraph("Table ", f'<w:fldSimple w:instr="SEQ Table">{run("3")}</w:fldSimple>'), "Table 3"),
    "equation": (f"<w:p>{run('So ')}<m:oMath><m:r><m:t>x=42</m:t></m:r></m:oMath></w:p>", "So $x=42$"),
    "hyphen": (paragraph("10", "<w:r><w:noBreakHyphen/></w:r>", "20"), "10-20"),
    "box": (paragraph(f"<w:sdt><w:sdtPr/><w:sdtContent>{run('☒')}</w:sdtContent></w:sdt>", " Yes"), "☒ Yes"),
    "old boxes": (
        paragraph(old_field("<w:checkBox><w:checked/></w:checkBox>"), "Yes ", old_field("<w:checkBox/>"), "No"),
        "☒Yes ☐No",
    ),
    "old list": (
        paragraph(
            old_field('<w:ddList><w:result w:val="1"/><w:listEntry w:val="A"/><w:listEntry w:val="B"/></w:ddList>')
        ),
        "B",
    ),
    "nested table": (
        table(["Item", "Paid", "Owed"], [table(["May", "5"], ["June", "6"]) + "<w:p/>", "", "700"]),
        "| Item | Paid | Owed |\n| --- | --- | --- |\n| May / 5; June / 6; |  | 700 |",
    ),
    "row in a control": (
        f"<w:tbl><w:sdt><w:sdtContent><w:tr>{cell('a')}{cell('b')}</w:tr></w:sdtContent></w:sdt></w:tbl>",
        "| a | b |\n| --- | --- |",
    ),
}
ALL = EVERY_FORMAT | SYMBOLS | WORD


@pytest.mark.parametrize("case", ALL)
def test_word(caplog, case):
    body, text = ALL[case]
    assert read(make_docx(body, STYLES, NUMBERING)) == text
    kind = case.split()[0]
    assert caplog.messages == ([f"left out of a ({kind} text)"] if kind in ("hidden", "deleted") else [])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["doc", "odt", "rtf"])
def test_the_same_document_in_other_formats(tmp_path, caplog, suffix):
    cases = {"a.docx": EVERY_FORMAT, "b.docx": SYMBOLS}
    for name, each in cases.items():
        (tmp_path / name).write_bytes(make_docx("".join(body for body, _ in each.values()), STYLES, NUMBERING))
    first, second = saved_as(suffix, *(tmp_path / name for name in cases))
    assert read_files(first)[0].text == "\n\n".join(text for _, text in EVERY_FORMAT.values())
    assert "hidden" in caplog.text and "deleted" in caplog.text
    if suffix == "doc":
        with pytest.raises(InputError, match="symbols that cannot be read"):
            read_files(second)
    else:
        assert read_files(second)[0].text == "\n\n".join(text for _, text in SYMBOLS.values())


def test_an_embedded_page_or_document_is_read_in_its_place(caplog):
    files = {"a": ("a.html", "<p>The roof leaks."), "b": ("b.docx", make_docx(paragraph("Mend it.")))}
    body = paragraph("Findings") + "".join(f'<w:altChunk r:id="{key}"/>' for key in "abc") + paragraph("End")
    assert read(make_docx(body, **files, c=("c.bin", bytes(99)))) == "Findings\n\nThe roof leaks.\n\nMend it.\n\nEnd"
    assert caplog.messages == ["left out of a (c.bin (binary))"]


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (r"Notice is {\deleted\revauthdel1 60}{\revised 30} days", "Notice is 30 days"),
        (r"a\v b\'e9\u233?\v0 c\v d\plain e", "ace"),
        (r"10\super 6\nosupersub  m\up6 2\up0 , {\f1 m\'b3}", "10^6 m^2, μ≥"),
        (r'5 {\field{\*\fldinst SYMBOL 109 \\f "Symbol" \\s 12}{\fldrslt\f1}}g', "5 μg"),
        (r'{\field{\*\fldinst HYPERLINK "a.html"}{\fldrslt Menu}}', "Menu"),
        (r"a{\pict\bin3 }{\}b \u-10179?\u-8704?", "ab 😀"),
    ],
)
def test_rtf(body, text):
    assert read(rb"{\rtf1\ansi{\fonttbl{\f0 Arial;}{\f1\fcharset2 Symbol;}}\f0 %b\par}" % body.encode()) == text


def odf_table(content="x", row="", cell=""):
    cells = f"<table:table-cell {cell}><text:p>{content}</text:p></table:table-cell>"
    return f"<table:table><table:table-row {row}>{cells * 2}</table:table-row></table:table>"


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (odf_table(row='table:number-rows-repeated="3"'), "| x | x |\n| --- | --- |\n| x | x |\n| x | x |"),
        ('<text:p>a<text:s text:c="2000000000"/>b</text:p>', "a" + " " * 20 + "b"),
        ('<text:section text:display="none"><text:p>a</text:p></text:section><text:p>b</text:p>', "b"),
        ("<text:p>5<office:annotation><text:p>Sure?</text:p></office:annotation>.</text:p>", "5 [Sure?]."),
        ("<draw:frame><draw:text-box><text:p>On the page</text:p></draw:text-box></draw:frame>", "On the page"),
        ("<text:p>5<draw:rect><text:p>6</text:p></draw:rect>7</text:p>", "5 6 7"),
    ],
)
def test_odt(body, text):
    assert read(make_odf(body)) == text


def book(fill):
    with xlsxwriter.Workbook(data := io.BytesIO()) as made:
        fill(made, made.add_worksheet("Plan"))
    return data.getvalue()


def prices(made, sheet):
    formats = [(19, r"0\%"), (0.125, "0.0%;(0.0%)"), (900, '"$"0'), (900, "[$¥-411]0"), (2134, "00000")]
    for column, (value, code) in enumerate(formats):
        sheet.write(0, column, value, made.add_format({"num_format": code}))
    sheet.write_column("A2", ["38|40", "Double", "Old"])
    sheet.merge_range("B2:B3", 80, made.add_format())
    sheet.write("F1", "Cost")
    sheet.set_row(3, options={"hidden": True})
    sheet.set_column("F:F", options={"hidden": True})
    (hidden := made.add_worksheet("Salaries")).write("A1", 5000)
    hidden.hide()


PRICES = "| 19% | 12.5% | $900 | ¥900 | 02134 |\n| 38\\|40 | 80 |\n| Double | 80 |"


def test_a_sheet_has_its_formats_and_merged_cells_and_names_what_is_hidden(caplog):
    assert read(book(prices)) == f"--- Sheet Plan ---\n{PRICES}"
    assert caplog.messages == ["left out of a (hidden rows, hidden columns, the hidden sheet Salaries)"]


def powers(made, sheet):
    sheet.write_rich_string("A1", "10", made.add_format({"font_script": 1}), "6")
    sheet.write_rich_string("B1", "50 ", made.add_format({"font_name": "Symbol"}), "m", "g")


def test_a_sheet_has_its_powers_and_symbols():
    assert read(book(powers)).startswith("--- Sheet Plan ---\n| 10^6 | 50 μg |")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["ods", "xls"])
def test_the_same_sheet_in_other_formats(tmp_path, caplog, suffix):
    (tmp_path / "a.xlsx").write_bytes(book(prices))
    (tmp_path / "b.xlsx").write_bytes(book(powers))
    first, second = saved_as(suffix, tmp_path / "a.xlsx", tmp_path / "b.xlsx")
    assert read_files(first)[0].text.removeprefix("--- Sheet Plan ---\n") == PRICES
    assert [what for what in ("rows", "columns", "sheet") if f"hidden {what}" not in caplog.text] == []
    if suffix == "xls":
        with pytest.raises(InputError, match="raised digits"):
            read_files(second)
    else:
        assert "| 10^6 | 50 μg |" in read_files(second)[0].text


def test_a_formula_with_no_stored_result_stands_for_itself():
    def fill(_, sheet):
        sheet.write("A1", "=1+2")  # it stores a 0
        sheet.write_formula("B1", "=A1*2", None, "")
        sheet.write_formula("C1", "=A1*3", None, 9)

    assert read(book(fill)).endswith("| =1+2 | =A1*2 | 9 |")


def test_cells_that_are_far_apart():
    def fill(made, sheet):
        sheet.write_row("A1", [1, 2])
        sheet.write_blank("XFD1", None, made.add_format({"bold": True}))
        sheet.write_blank("A500", None, made.add_format({"bold": True}))
        sheet.merge_range("A9000:A9001", 3, made.add_format())
        sheet.write("XFC1048576", 4)

    assert read(book(fill)) == "--- Sheet Plan ---\n| 1 | 2 |\n| 3 |\n| 3 |\n|  |  | 4 |"


@pytest.mark.parametrize("suffix", ["pptx", pytest.param("odp", marks=pytest.mark.slow)])
def test_slides(tmp_path, caplog, suffix):
    path = from_markdown(tmp_path / "a.pptx", "## One\n\n10^6^ cells\n\n## Two\n\nOld\n\n## Three\n\nNew")
    with zipfile.ZipFile(path) as archive:
        second = archive.read(name := "ppt/slides/slide2.xml").replace(b"<p:sld ", b'<p:sld show="0" ')
    path.write_bytes(with_members(path, {name: second}))
    (document,) = read_files(saved_as(suffix, path) if suffix == "odp" else path)
    assert document.text == "--- Slide 1 ---\nOne\n10^6 cells\n\n--- Slide 3 ---\nThree\nNew"
    assert "hidden slide" in caplog.text


@pytest.mark.slow
def test_an_old_presentation(tmp_path):
    (document,) = read_files(saved_as("ppt", from_markdown(tmp_path / "a.pptx", "## One\n\nCafé")))
    assert document.text.split()[-2:] == ["One", "Café"]


def repeated_string(_, sheet):
    sheet.write_column(0, 0, ["x" * 32_000] * 2000)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: make_odf(odf_table("x" * 3000, cell='table:number-columns-repeated="9000"')), "MiB of text"),
        (lambda: make_odf(odf_table(row='table:number-rows-repeated="1000000"')), "repeated or empty cells"),
        (lambda: make_odf(odf_table(cell='table:number-rows-spanned="1000000"')), "repeated or empty cells"),
        (lambda: make_docx(table(*[[cell("x", '<w:gridSpan w:val="999"/>')]] * 300)), "repeated or empty cells"),
        (lambda: book(repeated_string), "MiB of text"),
        (lambda: make_docx(f"{'<w:ins>' * 300}{paragraph('a')}{'</w:ins>' * 300}"), "nested"),
        (lambda: rb"{\rtf1" + b"{" * 300, "nested"),
        (lambda: rb"{\rtf1" + b"{" * 17_000_000, "RTF commands"),
        (lambda: make_docx("<w:p>"), "damaged"),
        (lambda: zipped({"a.txt": "text"}), "is a ZIP file"),
    ],
)
def test_files_that_are_refused(make, cause):
    with pytest.raises(InputError, match=cause):
        read(make())
