"""A web page or a book gives what its page shows."""

import pytest
from sample_files import from_markdown, with_members

from sfi_gguf import InputError
from sfi_gguf.chat.document import from_bytes

PAGES = {
    "<math><mfrac><mn>1</mn><mn>2</mn></mfrac></math>": r"$\frac{1}{2}$",
    "<math><msup><mn>10</mn><mn>6</mn></msup><mo>+</mo><msqrt><mi>x</mi></msqrt></math>": r"${10}^{6}+\sqrt{x}$",
    '<math><semantics><mi>x</mi><annotation encoding="application/x-tex">y</annotation></semantics></math>': "$y$",
    '<img alt="E=mc2" src="a"><img src="b">': "[E=mc2]",
    "<p><input type=checkbox checked>Yes<input type=radio>No<input type=hidden value=1>": "☒ Yes ☐ No",
    "<p>Name:<input value=Zoë>,<select><option>A<option selected>B</select>": "Name: Zoë , B",
    "10<sup>6</sup>, CO<sub>2</sub>, 1<sup>st</sup>, 2<sup>n</sup>, 5<sup>[1]</sup>": "10^6, CO_2, 1st, 2^{n}, 5[1]",
    "<style>.c{vertical-align:super}</style>10<span class=c>6</span>": "10^6",
    '10<span style="position:relative;top:-0.33em">6</span>': "10^6",
    "<style>span.old, #x {display:none}</style><span class=old>60</span>30<i id=x>1</i>": "30",
    "<style>.tab{display:none} .tab.on{display:block}</style><p class=tab>Terms": "Terms",
    "<style>@media print {.a{display:none}}</style><p class=a>Menu": "Menu",
    '<del>60</del>30 <span style="text-decoration:line-through">5</span>4': "~~60~~30 ~~5~~4",
    "<ruby>東京<rp>(</rp><rt>とうきょう</rt><rp>)</rp></ruby>へ": "東京へ",
    "50 <font face=Symbol>m</font>g": "50 μg",
    "<ol start=7><li>A<li value=9>B<ol type=i start=4><li>C</ol></ol>": "7. A\n9. B\n   iv. C",
    "<table><caption>Sizes</caption><tr><td>38|40<td>7</table>": "Sizes\n\n| 38\\|40 | 7 |\n| --- | --- |",
    "<table><tr><th colspan=3>Rates<tr><td>A<td colspan=2>80<td hidden>1</table>": (
        "| Rates |  |  |\n| --- | --- | --- |\n| A | 80 | 80 |"
    ),
    "<table><tr><th>Paid<th>Owed<tr><td><table><tr><td>May<td>5</table><td>700</table>": (
        "| Paid | Owed |\n| --- | --- |\n| May / 5; | 700 |"
    ),
    '<table><tr><td style="visibility:hidden">a<td>b</table>': "|  | b |\n| --- | --- |",
    "<table><tr><form><td>a</td><td>b</td></form></tr></table>": "| a | b |\n| --- | --- |",
}


@pytest.mark.parametrize("html", PAGES)
def test_a_page(html):
    assert from_bytes("a.html", html.encode()).text == PAGES[html]


def test_spans_are_limited():
    with pytest.raises(InputError, match="repeated or empty cells"):
        from_bytes("a.html", b"<table>" + b"<tr><td colspan=1000 rowspan=999>x" * 999)


def test_a_book_has_its_style_sheets(tmp_path, caplog):
    path = from_markdown(tmp_path / "a.epub", "# One\n\n[60]{.old}30 days, 10[6]{.up}")
    data = with_members(path, {"EPUB/more.css": ".old { display: none } .up { vertical-align: super }"})
    assert from_bytes("a", data).text.endswith("30 days, 10^6")
    assert caplog.messages == ["left out of a (hidden text)"]
