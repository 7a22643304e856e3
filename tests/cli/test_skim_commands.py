"""--skim, --whole and --exclude."""

import argparse
import io
import json
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest
from chat_tools import book
from test_cli import GREEDY, cache, chat, failure, hello, n_read  # noqa: F401

from sfi_gguf import InputError, read_files
from sfi_gguf.cli.main import build_parser, main
from sfi_gguf.cli.repl import background, turn
from sfi_gguf.cli.repl.models import Models
from sfi_gguf.cli.repl.session import Session

# ruff: noqa: F811  the fixtures are imported

SMALL = ["-c", "4096", "--skim-tokens", "1100", "-f", "book.txt"]


@pytest.fixture(autouse=True)
def text(cache):
    Path("book.txt").write_text(book(12))


def test_a_skimmed_chat_says_so_and_reopens_as_it_was(chat, hello):
    assert "--skim" in chat(hello, *SMALL, "Why?", status=1).err
    assert "from 2 of 10 passages" in chat(hello, *SMALL, "--skim", typed="p5x?").err
    again = chat("--continue", "--skim-tokens", "1100", typed="p3x?").err
    assert "from 3 of 10 passages" in again and n_read(again)[0] < 600


def test_a_skimmed_file_is_never_dropped_in_silence_and_its_answers_stay_labelled(chat, hello):
    other = shutil.copy(hello, "other.gguf")
    typed = "p5x?\n/whole\n/whole off\np6x?\n/save a.md\n/skim off\np7x?"
    told = chat(hello, *SMALL, "--skim", typed=typed, status=1).err
    assert told.count(" of 10 passages") == 2 and "--whole (overflow" in told and "no longer sees" not in told
    assert Path("a.md").read_text().count(" of 10 passages)") == 2
    chat("--continue", typed=f"/model {other}\n/exit")
    assert " of 10 passages)" in "".join(chat("--continue", typed="/history\n/exit"))


@pytest.mark.parametrize(("answer", "told"), [("s", "of 10 passages"), ("w", "from notes on 4 parts"), ("", "--whole")])
def test_a_terminal_asks_which_way(hello, capfd, monkeypatch, answer, told):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{answer}\n"))
    for stream in (sys.stdin, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True, raising=False)
    assert main(["chat", *GREEDY, str(hello), *SMALL, "Why?"]) == (answer == "")
    assert told in capfd.readouterr().err.partition("Which?")[2]


def test_a_long_reading_mentions_skim_once(chat, hello, monkeypatch):
    assert "--skim" not in chat(hello, "--no-cache", "-f", "book.txt", "Why?").err
    monkeypatch.setattr(turn, "_WORTH_A_SKIM", 0)
    assert chat(hello, "--no-cache", "-f", "book.txt", "Why?").err.count("--skim") == 1


def test_a_file_that_fits_is_skimmed_until_it_has_been_read_between_questions(hello, monkeypatch):
    replies, start = [], background.Background._start
    monkeypatch.setattr(background.Background, "_start", lambda *given: replies.append(start(*given)) or replies[-1])
    args: argparse.Namespace = build_parser().parse_args(["chat", *GREEDY, "--no-cache"])
    options = {"overflow": "skim", "skim_tokens": 1100, "temperature": 0}
    Path("book.txt").write_text(book(30))
    settings = {"plain": True, "stock": False, "encoding": None, "exclude": []}
    with closing(Models(args, str(hello))) as models, closing(Session(models, options, None, **settings)) as session:
        session.attach(read_files("book.txt"))
        assert session.ask("p5x?").coverage
        with session.waiting():
            pass
        assert replies[-1].result().finish_reason == "cancelled"
        assert session.ask("p6x?").coverage
        with session.waiting():
            replies[-1].result()
        whole = session.ask("p7x?")
        assert whole.coverage is None and whole.prompt_tokens - whole.cached_tokens < 200 < 12_000 < whole.cached_tokens


def test_notes_go_with_their_question_and_no_history_writes_none(chat, hello, cache):
    chat(hello, *SMALL, "--whole", "--no-history", "Why?")
    assert not [path for path in cache.rglob("*") if path.is_file()]
    chat(hello, *SMALL, "--whole", typed="Why?")
    assert len(list(cache.rglob("*.sfi-notes"))) == 1
    chat("--continue", typed="/undo")
    assert not list(cache.rglob("*.sfi-*"))


@pytest.mark.parametrize(
    ("named", "patterns", "left"),
    [
        ("p", "*.lock", "a.py a_test.py docs.md"),
        ("p", ["tests/"], "a.py b.lock docs.md"),
        ("p", ["/a.py", "p/tests/*.py"], "b.lock docs.md"),
        ("p/**/*.py", ["*.py", "!a_*"], "a_test.py"),
        ("p/a.py", ["*.py"], "a.py"),
    ],
)
def test_exclude(named, patterns, left):
    Path("p/tests").mkdir(parents=True)
    for name in ("a.py", "b.lock", "docs.md", "tests/a_test.py"):
        Path("p", name).write_text(name)
    assert sorted(Path(each.name).name for each in read_files(named, exclude=patterns)) == left.split()
    with pytest.raises(InputError, match="no pattern"):
        read_files(named, exclude=[3])


def test_exclude_holds_for_all_ways_to_attach(chat, hello):
    Path("p").mkdir()
    for name in ("a.md", "b.lock"):
        Path("p", name).write_text(name)
    for options, typed in [(["-f", "p"], ""), (["-f", "p/a.md", "p/b.lock"], ""), ([], "/read p\n")]:
        told = chat(hello, "--exclude", "*.lock", *options, typed=f"{typed}/files\n/exit").err
        assert "excluded" in told and told.count(" tokens  ") == 1


def test_eval_finds_planted_and_labelled_facts(hello, capfd):
    labels = [{"question": "p7x?", "evidence": ["Paragraph p7x."], "answer": "Hello"}]
    Path("labels.json").write_text(json.dumps([*labels, labels[0] | {"evidence": ["Not there."]}]))
    Path("book.txt").write_text(book(60))
    flags = ["eval", hello, "-t", "1", "--text", "book.txt", "--depth", "24000", "--cases", "2", "--tasks", "book"]
    assert main([*map(str, flags), "--questions", "labels.json", "--json"]) == 0
    found = {each["measure"]: each["policies"]["skim"] for each in json.loads(capfd.readouterr().out)["results"]}
    assert [(found[f"found: {kind}"]["value"], found[f"found: {kind}"]["n"]) for kind in ("own words", "content")] == [
        (1, 2),
        (1, 1),
    ]
    assert found["found: other words"]["value"] < 1  # this model writes no synonyms
    assert "must be JSON such as" in failure(capfd, *flags, "--questions", "book.txt")
