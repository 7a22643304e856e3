"""No turn is lost, and no text stays on disk that the user has deleted or has not wanted there."""

import errno
import io
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from test_cli import GREEDY, cache, chat, hello, n_read  # noqa: F401
from tiny_models import CHAT_TEMPLATE
from wired_models import write_script_model

from sfi_gguf import Conversation, Model
from sfi_gguf.chat import storage
from sfi_gguf.cli.main import build_parser, main
from sfi_gguf.cli.repl import recent
from sfi_gguf.engine import kv_file
from sfi_gguf.engine.kv_store import KvStore

# ruff: noqa: F811  the fixtures are imported

PHRASE = "quince7"
FILLER = "It rained. " * 110  # long enough for the prompt cache


@pytest.fixture(autouse=True)
def documents(cache, monkeypatch):
    monkeypatch.setattr(kv_file, "KEEP_FREE", 0)
    Path("diary").write_text(f"{PHRASE} {FILLER}")
    Path("manual").write_text(f"A manual. {FILLER}")


@pytest.fixture
def holders(cache, data_folder):
    """The kinds of file that hold the phrase, as text or as tokens. A script model has a token for each byte."""
    tokens = [5 + byte for byte in PHRASE.encode()]
    forms = [PHRASE.encode(), ",".join(map(str, tokens)).encode(), np.array(tokens, np.int32).tobytes()]

    def find():
        files = [path for folder in (cache, data_folder) for path in folder.rglob("*") if path.is_file()]
        return {path.suffix or path.name for path in files if any(form in path.read_bytes() for form in forms)}

    return find


@pytest.fixture
def keys(hello, capfd, monkeypatch):
    """A chat at the keyboard, so that there is a typed history."""

    def run(*lines, options=(hello,)):
        monkeypatch.setattr(sys, "stdin", io.StringIO())
        monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
        with create_pipe_input() as pipe, create_app_session(input=pipe):
            pipe.send_text("".join(f"{line}\r" for line in (*lines, "/exit")))
            assert main(["chat", *GREEDY, *map(str, options)]) == 0
        return capfd.readouterr().err

    return run


def names():
    return [path.parent.name for path in recent.chats()]


def questions():
    return sorted([each["content"] for each in storage.read(path).messages[::2]] for path in recent.chats())


def open_session(models):
    from sfi_gguf.cli.repl.keeper import Keeper
    from sfi_gguf.cli.repl.session import Session

    keeper = Keeper(build_parser().parse_args(["chat"]), once=False)
    session = Session(models, {"temperature": 0}, keeper, plain=True, stock=False, encoding=None, exclude=[])
    session.load(recent.last())
    return session


@pytest.fixture
def models(chat, hello):
    from sfi_gguf.cli.repl.models import Models

    chat(hello, typed="One")
    with closing(Models(build_parser().parse_args(["chat", "-t", "1"]), str(hello))) as models:
        yield models


@pytest.mark.slow
def test_three_runs_that_save_at_the_same_moment_keep_every_turn(models):
    together = threading.Barrier(3)

    def send(text):
        with closing(open_session(models)) as session:
            session.conversation.messages += [{"role": "user", "content": text}, {"role": "assistant", "content": ""}]
            together.wait(60)
            session.keep()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(send, sent := [f"Try {n // 3}, run {n % 3}" for n in range(90)]))
    assert {text for each in questions() for text in each} == {"One", *sent}


def test_a_turn_that_is_saved_while_another_run_loads_the_chat_is_kept(models, chat, monkeypatch):
    def load_and_be_overtaken(*args, load=Conversation.load, **options):
        conversation = load(*args, **options)
        monkeypatch.setattr(Conversation, "load", load)
        chat("--continue", "-p", "Two")
        return conversation

    monkeypatch.setattr(Conversation, "load", load_and_be_overtaken)
    chat("--continue", "-p", "Three")
    assert questions() == [["One", "Three"], ["One", "Two"]]


def test_a_suspended_run_costs_no_turn_and_hangs_nothing(models, capfd, monkeypatch):
    monkeypatch.setattr(recent, "_PATIENCE", 0.01)
    with closing(open_session(models)) as session, recent.lock(), ThreadPoolExecutor(1) as pool:
        pool.submit(session.ask, "Two").result()
        assert pool.submit(main, ["rm", *names()]).result() == 1
    assert "another run of sfi-gguf is changing the chats" in capfd.readouterr().err
    assert questions() == [["One"], ["One", "Two"]]


@pytest.mark.parametrize("meanwhile", ["rm", "undo", "turn"])
def test_what_another_run_does_while_the_kv_is_saved_stands(chat, hello, holders, monkeypatch, meanwhile):
    def be_overtaken(*args, save=KvStore.save):
        monkeypatch.setattr(KvStore, "save", save)
        if meanwhile == "rm":
            main(["rm", *names()])
        else:
            with Model(hello, n_threads=1) as model, Conversation.load(recent.last(), model) as other:
                other.messages.clear() if meanwhile == "undo" else other.ask("Two", temperature=0)
                other.save(recent.last(), kv=False)
        save(*args)

    monkeypatch.setattr(KvStore, "save", be_overtaken)
    chat(hello, typed=PHRASE)
    expected = {"rm": ([], set()), "undo": ([[]], set()), "turn": ([[PHRASE, "Two"]], {".json", ".kv"})}
    assert (questions(), holders()) == expected[meanwhile]


def test_no_history_writes_nothing_and_still_reads_the_prompt_cache(chat, keys, hello, cache, data_folder):
    def state():
        return {path: path.stat().st_mtime_ns for folder in (cache, data_folder) for path in folder.rglob("*")}

    chat(hello, "-f", "manual", "Why?")
    before = state()
    keys(PHRASE, "/regen", f"/model '{hello}'", "Two", "/undo", options=[hello, "--no-history", "-f", "diary"])
    assert n_read(chat(hello, "--no-history", "-f", "manual", "-p", PHRASE).err)[0] < 60
    assert state() == before


@pytest.mark.parametrize(
    "lines",
    [
        ["/read diary", "Why?"],
        ["/read manual", f"Is {PHRASE} ripe?"],
        [f'"""{PHRASE}\r{FILLER}"""'],
        [f"/system {PHRASE}", "See @manual"],
        ["/read diary", "Why?", f"/chats {PHRASE}", f"/sytem {PHRASE}"],
    ],
)
def test_rm_leaves_nothing_of_a_chat(keys, holders, lines):
    keys(*lines)
    assert {".sfi-kv", ".json", ".kv"} <= holders()
    assert main(["rm", *names()]) == 0
    assert holders() == set()


@pytest.mark.parametrize("reopened", [False, True])
@pytest.mark.parametrize(
    ("lines", "deleting"),
    [
        (["/read diary", "Why?"], "/undo"),
        (["One", f'Is {PHRASE} in @"manual"?'], "/undo"),
        (["/read manual", "Why?", f"/edit {PHRASE}"], "/undo"),
        (["/read manual", PHRASE], "/edit Why?"),
        ([f'/set system """{PHRASE}\rBe brief."""', "See @manual"], '/system ""'),
        ([f"/system {PHRASE}"], "/system Be brief."),
    ],
)
def test_what_is_taken_back_or_replaced_is_gone(keys, holders, lines, deleting, reopened):
    if reopened:
        keys(*lines, *["One"] * (len(lines) == 1))
        assert holders()
        keys(deleting, options=["--continue", "--no-cache"])
    else:
        keys(*lines, deleting)
    assert holders() == set()


def test_so_is_a_system_message_that_a_flag_replaces_or_that_no_turn_follows(keys, holders):
    keys(f"/system {PHRASE}", "See @manual")
    keys("Two", options=["--continue", "-sys", "Be brief."])
    assert holders() == set()
    keys(f"/system {PHRASE}", "One", "/undo", '/system ""')
    assert holders() == set()


@pytest.mark.parametrize("again", [["/regen"], ["/continue", "/regen"]])
def test_so_is_a_reply_that_is_written_again(chat, hello, tmp_path, holders, again):
    """The phrase is a token of its own here, and the second model's reply replaces it."""
    model = write_script_model(tmp_path / "m.gguf", [PHRASE, "一", "二"], CHAT_TEMPLATE)
    chat(model, "-f", "manual", "-n", "2", typed="\n".join(["Why?", *again[:-1]]))
    (entry,) = tmp_path.rglob("*.sfi-kv")
    assert 261 in kv_file.peek(entry).tokens
    chat(hello, "--continue", typed=again[-1])
    assert (holders(), entry.exists()) == (set(), False)


def test_so_is_a_chat_that_is_saved_over(chat, hello, holders):
    chat(hello, "-f", "diary", typed="Why?")
    chat(hello, typed=f"One\n/save {names()[0]}")
    assert holders() == set()


def test_so_is_a_file_that_is_dropped_after_its_reading_was_stopped(keys, holders, monkeypatch):
    def read_only(self, _, *, files, **__):
        return self.read_ahead(files)

    monkeypatch.setattr(Conversation, "stream", read_only)
    keys("/read diary", "Why?", "/files clear")
    assert holders() == set()
    keys("/read diary", "Why?")
    assert holders() == {".sfi-kv"}


def test_a_second_deletion_does_not_bring_the_first_back(keys, holders):
    keys("/read diary", "Why?", "/undo", "/read manual", "/files clear")
    assert holders() == set()


def test_nor_a_chat_that_another_run_has_deleted(keys, holders, monkeypatch):
    from sfi_gguf.cli.repl.session import Session

    def clear_and_remove(session, clear=Session.clear):
        clear(session)
        session.conversation.model.count_tokens("Once the entry is written.")
        assert main(["rm", *names()]) == 0

    monkeypatch.setattr(Session, "clear", clear_and_remove)
    keys("/read diary", "Why?", "/clear", "/read manual", "/files clear")
    assert holders() == set()


@pytest.mark.parametrize("command", ["/regen", "/edit How?", "/continue", "Two\n/undo"])
def test_a_document_that_stays_in_the_chat_stays_in_the_prompt_cache(chat, tmp_path, command):
    model = write_script_model(tmp_path / "m.gguf", list("一二三"), CHAT_TEMPLATE)
    chat(model, "-f", "manual", "-n", "1", typed=f"Why?\n/set n 2\n{command}")
    assert n_read(chat(model, "-f", "manual", "Who?").err)[0] < 60


def test_what_another_chat_holds_stays_until_that_goes_too(keys, chat, hello, holders):
    chat(hello, "-f", "manual", "What else?")
    keys("/read diary", PHRASE)
    first = names()[0]
    keys("/read diary", PHRASE, "Two")
    assert main(["rm", first]) == 0
    assert holders() == {".sfi-kv", ".json", ".kv", "typed"}
    assert main(["rm", names()[0]]) == 0
    assert holders() == set()
    assert n_read(chat(hello, "-f", "manual", "Who?").err)[0] < 60


@pytest.mark.parametrize("trouble", ["earlier answer", "grown file", "other model", "damaged", "no marks", "old typed"])
def test_rm_finds_the_text_wherever_it_came_from(chat, hello, holders, data_folder, monkeypatch, trouble):
    if trouble == "no marks":  # as an earlier release wrote it
        monkeypatch.setattr(kv_file, "write", lambda *a, write=kv_file.write, **k: write(*a, **k | {"marks": None}))
    if trouble in ("earlier answer", "grown file"):
        chat(hello, "-f", "diary", "When?")
        chat(hello, "Two")
    if trouble == "grown file":
        Path("diary").write_text(Path("diary").read_text() + "Then it cleared.")
    other = write_script_model(Path("other.gguf"), ["Hej"], CHAT_TEMPLATE)
    chat(hello, "-f", "diary", typed=f"{PHRASE}?" + "\n/model other.gguf\nTwo" * (trouble == "other model"))
    other.unlink()
    if trouble == "damaged":
        recent.last().write_text("{")
    if trouble == "old typed":
        (data_folder / "chats-v1/typed").write_text(f"\n# 2026-12-27 11:44:19.5\n+{PHRASE}?\n\n# 2026-12-27\n+a\n+b\n")
    assert main(["rm", names()[0]]) == 0
    assert holders() == set()
    assert trouble != "old typed" or (data_folder / "chats-v1/typed").read_text().endswith("\n+a\n+b\n")


WRITER = """
import pathlib, sys
from contextlib import ExitStack
from sfi_gguf.atomic import replacing
with ExitStack() as stack:
    for name in sys.argv[2:]:
        stack.enter_context(replacing(pathlib.Path(name))).write_text(sys.argv[1])
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("command", ["clear", "rm", "start"])
def test_unfinished_files_go_unless_their_writer_lives(chat, capfd, hello, cache, holders, command):
    def start_writing(text, name):
        folders = [cache / "prompts", cache / "prompts/eval", cache / "converted-v1/user", recent.chats()[-1].parent]
        paths = [folder / name for folder in folders]
        process = subprocess.Popen([sys.executable, "-c", WRITER, text, *paths], stdin=-1, stdout=-1)
        process.stdout.readline()
        return process, paths

    chat(hello, typed="One\n/clear\nTwo")
    (killed, _), (living, paths) = start_writing(PHRASE, "a.kv"), start_writing("whole", "b.kv")
    with killed, living:
        killed.kill()
        killed.wait()
        for draft in cache.rglob(".b.kv.*"):
            os.utime(draft, (0, 0))  # a writer may be suspended for long
        assert main(["cache"]) == 0
        assert ("Unfinished files of killed runs: 4, " in capfd.readouterr().out, holders()) == (True, {".sfi-part"})
        if command == "start":
            chat(hello, "--no-cache", "Three")
        else:
            assert main(["cache", "clear"] if command == "clear" else ["rm", names()[0]]) == 0
        assert holders() == set()
    assert (living.returncode, [path.read_text() for path in paths]) == (0, ["whole"] * 4)
    assert list(cache.rglob(".*")) + list(recent.folder().rglob(".*")) == []


def test_an_app_that_opens_its_prompt_cache_removes_them_too(hello, cache):
    cache.mkdir()
    (cache / ".a.sfi-kv.1234.sfi-part").write_text(PHRASE)
    Model(hello, n_threads=1, cache_dir=cache).close()
    assert list(cache.iterdir()) == []


def test_without_locks_chats_are_kept_and_only_old_unfinished_files_go(chat, hello, cache, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("sfi_gguf.atomic.FileLock", refuse)
    (cache / "prompts").mkdir(parents=True)
    for name in ("new", "old"):
        (cache / f"prompts/.{name}.sfi-part").touch()
    os.utime(cache / "prompts/.old.sfi-part", (0, 0))
    chat(hello, typed="One\nTwo")
    assert (questions(), [path.name for path in (cache / "prompts").iterdir()]) == ([["One", "Two"]], [".new.sfi-part"])
