"""A PDF gives what its page shows."""

import zlib

import pytest
from sample_files import make_pdf, raw_pdf

from sfi_gguf import InputError
from sfi_gguf.chat.document import from_bytes
from sfi_gguf.files import pdf


def read(data):
    return from_bytes("a", data).text.removeprefix("--- Page 1 ---\n")


def codes(numbers):
    return f"BT /C 11 Tf 72 700 Td <{''.join(f'{number:04X}' for number in numbers)}> Tj ET"


def drawn(glyphs):
    """From left to right."""
    return raw_pdf(codes(range(1, len(glyphs) + 1)), letters=glyphs)


@pytest.mark.parametrize(
    ("glyphs", "text"),
    [
        ([*"שקלים"[::-1], *" 250 ", *"המחיר הוא"[::-1]], "המחיר הוא 250 שקלים"),
        ([*"دينار"[::-1], *" 250 ", *"السعر هو"[::-1]], "السعر هو 250 دينار"),
        (["م", "لا", "س"], "سلام"),
        (["م", "\ufefc", "\ufeb3"], "سلام"),
        ("⼀⽉⼗⽇⽀付⾦额⻓⻄", "一月十日支付金额长西"),
        (["o", "\ufb03", "c", "e", " ", "𝐱"], "office 𝐱"),
    ],
)
def test_letters_come_in_reading_order_and_in_their_usual_form(glyphs, text):
    assert read(drawn(glyphs)) == text


@pytest.mark.parametrize("turn", ["1 0 0 1 72 700", "0 1 -1 0 300 72", "0 -1 1 0 300 700", "-1 0 0 -1 500 72"])
@pytest.mark.parametrize(
    ("operators", "text"),
    [
        ("(10) Tj /H 7 Tf 4 Ts (6) Tj /H 11 Tf 0 Ts ( cells, $250) Tj /H 7 Tf 4 Ts (1) Tj", "10^6 cells, $250^1"),
        ("(CO) Tj /H 7 Tf -2 Ts (2) Tj /H 11 Tf 0 Ts ( at 10) Tj /H 7 Tf 4 Ts (-3) Tj", "CO_2 at 10^{-3}"),
        ("/H 7 Tf 4 Ts (1) Tj /H 11 Tf 0 Ts (20 days) Tj", "^{1}20 days"),
        ("(10) Tj 4 Ts (6) Tj 0 Ts ( cells) Tj", "10^6 cells"),
        ("(S) Tj /H 7 Tf (MALL 12) Tj", "SMALL 12"),
    ],
)
def test_raised_digits_stay_apart(operators, text, turn):
    assert read(raw_pdf(f"BT /H 11 Tf {turn} Tm {operators} ET")) == text


STATEMENT = [["Date", "Details", "Out", "In"], ["3 May", "Transfer", "", "120.00"], ["4 May", "a|b", "5.00", ""]]


@pytest.mark.parametrize("is_right_aligned", [False, True])
@pytest.mark.parametrize("rows", [STATEMENT, STATEMENT[:2], STATEMENT[1:]])
def test_values_stay_under_their_columns(rows, is_right_aligned):
    def page(canvas):
        for y, row in enumerate(rows):
            for x, text in enumerate(row):
                is_amount = is_right_aligned and "." in text
                draw = canvas.drawRightString if is_amount else canvas.drawString
                draw(72 + 100 * x + 80 * is_amount, 700 - 16 * y, text)

    lines = ["| " + " | ".join(text.replace("|", "\\|") for text in row) + " |" for row in rows]
    assert read(make_pdf(page)) == "\n".join(lines)


def test_a_cell_keeps_its_lines_together():
    places = [(72, 700, "Item"), (200, 700, "Out"), (300, 700, "In")]
    places += [(72, 680, "Rent for"), (72, 666, "May"), (300, 680, "700"), (72, 646, "Fee"), (200, 646, "5")]
    page = "".join(f"BT /H 11 Tf {x} {y} Td ({text}) Tj ET\n" for x, y, text in places)
    assert read(raw_pdf(page)) == "| Item | Out | In |\n| Rent for May |  | 700 |\n| Fee | 5 |  |"


def test_prose_and_lists_are_no_tables():
    lines = ["1.      First rope", "2.      Second anchor", "A well-", "known    fact    is", "not    a     table"]
    assert read(make_pdf("\n".join(lines))) == "\n".join(" ".join(line.split()) for line in lines)


def test_struck_text_is_marked_but_not_by_an_underline_or_a_grid():
    words = "BT /H 10 Tf 72 700 Td (6030 days) Tj ET 0.5 w "
    assert read(raw_pdf(words + "72 703 m 83 703 l S")) == "~~60~~30 days"
    assert read(raw_pdf(words + "72 698 m 83 698 l S 10 703 m 400 703 l S")) == "6030 days"


@pytest.mark.parametrize("words", ["The invoice total is 480 euros", "INTRODUCTION"])
def test_a_font_with_no_unicode_map_gives_no_junk(caplog, words):
    junk = codes(ord(letter) - 29 for letter in words)  # the order of glyphs in most fonts
    with pytest.raises(InputError, match="no Unicode map on page 1"):
        read(raw_pdf(junk))
    assert read(raw_pdf("BT /H 11 Tf 72 700 Td (One) Tj ET", junk)) == "One\n\n--- Page 2 ---\n\ufffd"
    assert caplog.messages == ["left out of a (text in a font with no Unicode map on page 2)"]


def test_a_font_whose_codes_are_ascii_needs_no_map():
    words = "Plain words are read as they are, whatever their font."
    assert read(raw_pdf(codes(words.encode()))) == words


def test_an_xfa_form_is_refused_unless_its_pages_are_real():
    page, form = "BT /H 11 Tf 72 700 Td (Words) Tj ET", "/AcroForm << /Fields [] /XFA [(datasets) 5 0 R] >>"
    with pytest.raises(InputError, match="XFA form"):
        read(raw_pdf(page, catalog=f"/NeedsRendering true {form}"))
    assert read(raw_pdf(page, catalog=form)) == "Words"


def test_limits(monkeypatch):
    monkeypatch.setattr(pdf, "MAX_STREAM", 1 << 20)
    stream = b"\n9 0 obj\n<< /Filter /FlateDecode %b >>\nstream\n" + zlib.compress(bytes(2 << 20)).replace(b"%", b"%%")
    assert read(make_pdf("one") + stream % b"/Subtype /Image") == "one"
    with pytest.raises(InputError, match="unpacks to over 1 MiB"):
        read(make_pdf("one") + stream % b"")
    monkeypatch.setattr(pdf, "MAX_GLYPHS", 2)
    with pytest.raises(InputError, match="over 2 characters on page 1"):
        read(make_pdf("one"))
