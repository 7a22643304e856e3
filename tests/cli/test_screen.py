"""Streamed Markdown, as an emulated terminal shows it."""

import io
import re

import pyte
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from sfi_gguf.cli.repl import screen

REPLY = """\
# Plan

Use **bold** and `List<T>` in __init__, or <div> and [the manual](https://example.org).
Roses are red


- a bullet that is long enough to be wrapped over two rows
  1. nested
> quoted

```python
def f(a, b):
    return a * b * 2  # **kept**
```
| Name | Size |
|---|--:|
| 大 | 12 |
---
The end"""

SHOWN = """\
Plan

Use bold and List<T> in __init__, or
<div> and the manual
(https://example.org).
Roses are red

• a bullet that is long enough to be
  wrapped over two rows
  1. nested
│ quoted

def f(a, b):
    return a * b * 2  # **kept**

Name   Size
───────────
大       12
───────────────────────────────────────
The end"""


@pytest.fixture(autouse=True)
def every_piece_is_drawn(monkeypatch):
    monkeypatch.setattr(screen, "_FRAME_SECONDS", 0)


def stream(text, step, *, height=10, **options):
    console = Console(file=io.StringIO(), force_terminal=True, color_system="standard", width=40, height=height,
                      no_color=False, legacy_windows=False)  # fmt: skip
    writer = screen.StyledText(console, **options)
    for start in range(0, len(text), step):
        writer.write(text[start : start + step])
    writer.close()
    return console.file.getvalue()


def rows_of(terminal):
    """With those that have scrolled away."""
    lines = [*terminal.history.top, *(terminal.buffer[y] for y in range(terminal.lines))]
    return ["".join(line[x].data for x in range(terminal.columns)).rstrip() for line in lines]


def shown(output, height=10):
    terminal = pyte.HistoryScreen(40, height, history=100_000)
    pyte.Stream(terminal).feed(output.replace("\n", "\r\n"))
    return "\n".join(rows_of(terminal)).rstrip()


@pytest.mark.parametrize("step", [1, 5, 1000])
def test_markdown_ends_the_same_however_it_is_split(step):
    assert shown(stream(REPLY, step)) == SHOWN


def test_styles():
    assert stream("**a** b", 99).endswith("\x1b[1ma\x1b[0m b\n")
    assert stream("**a**", 99, dim=True) == "\x1b[2m**a**\x1b[0m\n"
    assert "\x1b[33mdef\x1b[0m" in stream('```python\n"""\ndef\n"""\n```', 99)  # inside a string


@pytest.mark.parametrize(
    "text", ["2*3*4 = 24", "2**10 + 2**20", "(a+b)*c*(d)", "src/*/b/*/c", r"\(x\) and \[y \\ z\]", r"C:\.git \\host"]
)
def test_sums_and_paths_keep_their_signs(text):
    assert shown(stream(text, 3)) == text


def test_emphasis_and_escapes_beside_them():
    assert shown(stream(r"**2*3*4** is *it*, **/etc**, a\_b \*", 3)) == "2*3*4 is it, /etc, a_b *"
    assert stream("大**小**", 99).endswith("大\x1b[1m小\x1b[0m\n")


def test_words_show_before_their_line_ends():
    console = Console(file=io.StringIO(), force_terminal=True, width=40, height=10)
    screen.StyledText(console).write("Once upon")
    assert shown(console.file.getvalue()) == "Once upon"


@pytest.mark.parametrize("form", ["{} ", "{}", "{}\n", "- {} ", "| {} |\n", "```\n{}\n```\n", "```\n{} "])
@pytest.mark.parametrize("height", [3, 10])
def test_a_reply_taller_than_the_screen_shows_each_word_once(form, height):
    words = [f"w{i}" for i in range(150)]
    text = shown(stream("".join(map(form.format, words)), 7, height=height), height)
    assert re.findall(r"w\d+", text.replace("\n", "")) == words


@pytest.mark.parametrize(
    ("start", "unit"), [("", "word "), ("", "大"), ("", "- a\n"), ("```c\n", "a;\n"), ("", "|a|\n")]
)
def test_work_grows_with_the_length_and_not_its_square(monkeypatch, start, unit):
    monkeypatch.setattr(screen, "_CODE_CONTEXT", 10)

    def work(n):
        counts = []
        with monkeypatch.context() as patch:
            wrapped, code = screen.markdown.wrapped, screen.markdown.code
            patch.setattr(screen.markdown, "wrapped", lambda c, t, w: counts.append(len(t)) or wrapped(c, t, w))
            patch.setattr(screen.markdown, "code", lambda lines, name: counts.append(len(lines)) or code(lines, name))
            stream(start + unit * n, 4 * len(unit))
        return sum(counts)

    assert work(800) < 6 * work(200)


PIECES = ["\x1b]0;x\x07", "\x1b[2J", "\x9b", "\r", "\x08", "&#27;", "&#13;", "&#155;", "<http://a/%1b>", "[a](b%1b)"]
PIECES += [*"[)*`|\n \t#大\u200ba", "](", "__", "```", "|-|", "> ", "- ", "1. ", "[red]"]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES), max_size=40), st.integers(1, 9))
def test_no_control_sequence_but_our_own_is_written(pieces, step):
    rest = re.sub(r"\x1b\[(?:[\d;]*m|\d+A\x1b\[J)", "", stream("".join(pieces), step))
    assert re.findall(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", rest) == []
