"""The chat's files, its history and its other models."""

import errno
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pyperclip
import pytest
from huggingface_hub import constants
from model_files import write_model
from test_cli import cache, chat, failure, hello, last_chat, n_read  # noqa: F401
from tiny_models import CHAT_TEMPLATE
from wired_models import write_script_model

from sfi_gguf.chat import pace, storage
from sfi_gguf.cli.main import build_parser, main
from sfi_gguf.cli.repl import recent, session, slash
from sfi_gguf.cli.settings import UserSettings
from sfi_gguf.models import local_models

# ruff: noqa: F811  the fixtures are imported


@pytest.fixture
def notes():
    Path("notes").mkdir()
    for name in "ab":
        Path(f"notes/{name}.md").write_text(f"Note {name}.")


def attached():
    return [Path(each.name).as_posix() for each in storage.read(recent.chats()[0]).documents]


def asked():
    """Of each chat that is kept, the last first."""
    return ["".join(each["content"] for each in storage.read(path).messages[::2]) for path in recent.chats()]


@pytest.mark.parametrize(
    "form",
    [
        "MODEL -f notes/a.md notes/b.md Why?",
        "-f notes/a.md notes/b.md MODEL Why?",
        "MODEL -f notes/a.md notes/b.md -p Why?",
        "MODEL -f notes/*.md Why?",
        "MODEL -f notes -f notes/a.md Why?",
    ],
)
def test_several_files_however_they_are_given(chat, hello, notes, form):
    chat(*(hello if word == "MODEL" else word for word in form.split()))
    assert attached() == ["notes/a.md", "notes/b.md"]
    assert last_chat()[0].endswith("--- End of file ---\n\nWhy?")


def test_what_a_shell_made_of_a_pattern_may_have_files_without_text(chat, hello, notes):
    Path("notes/__init__.py").touch()
    Path("notes/logo.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    Path("notes/old").mkdir()
    err = chat(hello, "-f", *sorted(Path("notes").iterdir()), "Why?").err.replace(os.sep, "/")
    assert attached() == ["notes/a.md", "notes/b.md"]
    assert "skipped notes/__init__.py (empty), notes/logo.png (unreadable image), notes/old (no text)" in err
    assert "is empty" in chat(hello, "-f", "notes/__init__.py", "notes/logo.png", "Why?", status=1).err
    assert "is empty" in chat(hello, "-f", "notes/a.md", "-f", "notes/__init__.py", "Why?", status=1).err


def test_a_folders_name_may_start_a_question(capfd, notes):
    args = build_parser().parse_args(["chat", "m", "-f", "notes/a.md", "notes", "are", "good?"])
    assert (args.file, args.words) == ([["notes/a.md"]], ["notes", "are", "good?"])
    assert "-f notes attaches the folder" in capfd.readouterr().err


def test_the_encoding_flag_also_serves_read(chat, hello):
    for name in "ab":
        Path(name).write_bytes(f"{name}ą".encode("iso8859-2"))
    chat(hello, "--encoding", "iso8859-2", "-f", "a", typed="/read b\nWhy?")
    assert [each.text for each in storage.read(recent.last()).documents] == ["aą", "bą"]


def test_mentions(chat, hello, notes):
    err = chat(hello, typed='Is @notes/a.md, or (@"notes/b.md") by me@notes or @bob in @notes/c.md?').err
    assert attached() == ["notes/a.md", "notes/b.md"]
    assert last_chat()[0].endswith("\nIs notes/a.md, or (notes/b.md) by me@notes or @bob in @notes/c.md?")
    assert "no file @notes/c.md" in err
    chat(hello, typed='See @notes/a.*\nAnd @notes/a.md?\n"""@notes"""')
    assert attached() == ["notes/a.md"]


def test_gits_name_for_a_parent_is_not_the_home_folder(chat, hello, notes, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(Path("notes").absolute()))
    chat(hello, typed="Is git reset @~ safe, or @~? Or @.")
    assert last_chat()[0] == "Is git reset @~ safe, or @~? Or @."
    chat(hello, typed="And @~/a.md?")
    assert [Path(name).name for name in attached()] == ["a.md"]


def test_files_history_and_markdown_show_names_in_place_of_text(chat, hello, notes):
    err = chat(
        hello, typed="/read notes/a.md\nWhy?\n/read notes/b.md\n/files\n/history\n/save out.md\n/save out.md"
    ).err
    assert " tokens  notes/b.md (with your next message)" in err
    assert "[user, with notes/a.md]\nWhy?\n\n[assistant]\n**Hello**" in err
    assert Path("out.md").read_text().splitlines()[2::2] == [
        *("## User", "- Attached: `` notes/a.md ``", "Why?", "## Assistant", "**Hello**")
    ]
    assert "is Markdown" in chat(hello, typed="/load out.md", status=1).err
    assert "is not a saved" in chat(hello, typed="/save notes/a.md", status=1).err
    shutil.copy(recent.last(), "old.md")
    assert "> Why?" in chat(hello, typed="/load old.md").err
    chat(hello, typed="/read notes\n/files clear\nHow?")
    assert last_chat()[0] == "How?"


def test_edit_keeps_the_files_and_a_failed_one_keeps_the_turn(chat, hello, notes, monkeypatch):
    Path("editor.py").write_text("import sys; open(sys.argv[1], 'a').write(' so?')")
    monkeypatch.setenv("VISUAL", f'"{sys.executable}" editor.py')
    chat(hello, "-f", "notes", "-c", "512", typed="One\n/edit Why\n/edit")
    assert (len(attached()), len(last_chat()), last_chat()[0].rpartition("\n")[2]) == (2, 2, "Why so?")
    before = last_chat()
    assert "context holds" in chat("--continue", typed="/edit " + "long " * 200, status=1).err
    monkeypatch.setenv("VISUAL", "no-such-editor")
    assert "set EDITOR" in chat("--continue", typed="/edit", status=1).err
    assert last_chat() == before


@pytest.mark.parametrize("name", ["~/a", "~/a.md"])
def test_saving_makes_no_home_folder(chat, hello, monkeypatch, name):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(Path("home").absolute()))
    assert "has no home folder" in chat(hello, typed=f"/save {name}", status=1).err
    Path("home").mkdir()
    chat(hello, typed=f"/save {name}")
    assert [path.stem for path in Path("home").iterdir()] == ["a"]


def test_copy(chat, hello, monkeypatch):
    monkeypatch.setattr(pyperclip, "copy", (copied := []).append)
    chat(hello, typed="One\n/copy")
    assert copied == ["**Hello**"]


def test_continue_goes_on_with_a_reply(chat, tmp_path):
    chat(
        write_script_model(tmp_path / "m.gguf", ["一", "二", "三"], CHAT_TEMPLATE), "-n", "2", typed="Count\n/continue"
    )
    assert last_chat() == ["Count", "一二三"]


def test_schema(chat, hello):
    schema = json.dumps({"enum": ["yes"]})
    Path("s.json").write_text(schema, encoding="utf-16")
    assert [json.loads(chat(hello, "--schema", given, "the cat").out) for given in (schema, "s.json")] == ["yes"] * 2


def test_once_makes_a_pipe_one_turn(chat, hello, monkeypatch):
    assert "--once" in chat(hello, typed="A\nB\n").err
    assert "nothing to answer" in chat(hello, "--once", status=1).err
    Path("a").write_text("A\n/clear\nB\n")
    with Path("a").open() as source:
        monkeypatch.setattr(sys, "stdin", source)
        assert main(["chat", str(hello), "-t", "1", "--temp", "0", "-sys", "Summarise", "--once"]) == 0
    assert last_chat() == ["Summarise", "A\n/clear\nB", "**Hello**"]


def test_continue_skips_single_answers_of_which_the_last_is_kept(chat, hello):
    chat(hello, "A")
    chat("--continue", "-p", "B")  # there is no chat yet
    for text in "CD":
        chat(hello, text)
    chat("--continue", typed="E")
    assert asked() == ["ABE", "D"]
    chat("--load", recent.last().parent.name, "-p", "F")
    assert asked() == ["ABEF", "ABE"]


def test_no_chat_is_deleted_and_each_reopens_by_its_title(chat, capfd, hello, notes):
    chat(hello, "-f", "notes", typed="Boats?\n/clear\n" + "".join(f"Cat {n}\n/clear\n" for n in range(22)))
    assert len(recent.chats()) == 23
    listed = chat(hello, typed="/chats\n/chats 2\nMore\n/chats BOATS\nMore\n/chats notes/a").err
    assert ("Cat 21\n" in listed, "Cat 1\n" in listed, listed.count("reopened")) == (True, False, 3)
    assert (asked()[0].endswith("Boats?More"), asked()[1], len(asked())) == (True, "Cat 20More", 23)
    assert "there is no chat" in chat(hello, typed="/chats 00000000199", status=1).err
    assert main(["rm", recent.last().parent.name]) == 0
    assert asked()[0] == "Cat 20More"


def test_undo_leaves_nothing_in_a_reopened_chats_kv(chat, hello, data_folder):
    from sfi_gguf.engine import kv_file

    chat(hello, typed="One\n" + "secret " * 50)
    chat("--continue", typed="/undo")
    assert all(len(kv_file.peek(path).tokens) < 100 for path in data_folder.rglob("*.kv"))


def test_the_first_releases_chats_leave_the_cache_whole(chat, hello, cache, data_folder):
    chat(hello, "-c", "900", typed="word " * 100)
    cache.mkdir(exist_ok=True)
    shutil.move(data_folder / "chats-v1", cache)
    (old,) = recent.chats()
    assert "/900" in chat("--load", old).err + chat("--load", old, "-p", "Still there?").err
    err = chat("--continue", "-p", "Two").err
    shutil.rmtree(cache)
    assert ("/900" in err, "read 5" in err, asked()[0]) == (True, False, "word " * 99 + "wordTwo")


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def released(cache):
    (cache / "chats-v1/a").mkdir(parents=True)
    for name in ("typed", "a/chat.json", "a/chat.json.kv"):
        (cache / "chats-v1" / name).write_text(name)
    return files_in(cache)


def test_a_move_to_a_disk_that_fills_up_leaves_no_part_and_is_tried_again(cache, data_folder, released, monkeypatch):
    def rename(old, new, rename=os.rename):
        if cache in Path(old).parents:
            raise OSError(errno.EXDEV, "another disk")
        rename(old, new)

    def fill_up(_, new, **__):
        Path(new).write_text("{")
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(Path, "rename", rename)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", fill_up)
        recent.move_out_of_cache()
    assert (files_in(cache), files_in(data_folder)) == (released, {})
    recent.move_out_of_cache()
    assert (files_in(cache), files_in(data_folder)) == ({}, released)


def test_a_data_folder_for_one_run_takes_no_chats_from_the_usual_cache(cache, data_folder, released, monkeypatch):
    monkeypatch.delenv("SFI_GGUF_CACHE")
    monkeypatch.setattr(recent, "cache_folder", lambda: cache)
    recent.move_out_of_cache()
    assert (files_in(cache), recent.last()) == (released, cache / "chats-v1/a/chat.json")
    monkeypatch.delenv("SFI_GGUF_DATA")
    monkeypatch.setattr(recent.platformdirs, "user_data_dir", lambda *_, **__: str(data_folder))
    recent.move_out_of_cache()
    assert (files_in(cache), files_in(data_folder)) == ({}, released)


def test_another_model_takes_over_and_is_the_next_default(chat, hello, notes, tmp_path):
    other = write_script_model(tmp_path / "other.gguf", ["Hej"], CHAT_TEMPLATE)
    out, err = chat(hello, "-f", "notes", "-c", "900", typed="One\n/model\n/model other.gguf\nTwo")
    assert (out, "a b.gguf | up to 900" in err, len(attached())) == ("**Hello**\nHej\n", True, 2)
    out, err = chat("Who is it?")
    assert (out, f"using {other}" in err) == ("Hej\n", True)
    other.unlink()
    assert recent.last_model() is None


def test_the_start_of_one_models_name_is_enough(chat, hello, cache):
    (folder := cache / "converted-v1" / "someone").mkdir(parents=True)
    for name in ("quartz-1b", "quarry-1b"):
        shutil.copy(hello, folder / f"{name}-Q8_0.gguf")
    assert "using someone/quartz-1b" in chat("quartz", "Why?").err
    assert "using someone/quarry-1b" in chat(hello, typed="/model quarry").err
    assert "neither a file" in chat("quar", "Why?", status=1).err


def test_a_model_that_fails_to_load_leaves_the_old_one(hello, tmp_path):
    from sfi_gguf import ModelError
    from sfi_gguf.cli.repl.models import Models

    args = build_parser().parse_args(["chat", "-t", "1", "-c", "900", "--no-cache"])
    UserSettings().fill(args)
    models = Models(args, str(hello))
    with pytest.raises(ModelError):
        models.switch(str(write_model(tmp_path / "m.gguf", arch="unheard-of")))
    assert (models.current.path, models.current.n_ctx, models.current.count_tokens("a")) == (hello, 900, 1)
    models.close()


@pytest.mark.skipif(os.name == "nt", reason="needs links")
def test_rm(capfd, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repo = tmp_path / "hub" / "models--u--r"
    for quant in ("Q4_0", "Q8_0"):
        write_model(repo / "blobs" / quant)
        for revision in "12":
            (repo / "snapshots" / revision).mkdir(parents=True, exist_ok=True)
            (repo / "snapshots" / revision / f"m-{quant}.gguf").symlink_to(f"../../blobs/{quant}")
    converted, own = write_model(cache / "converted-v1/u/c-Q8_0.gguf"), write_model(tmp_path / "own.gguf")
    assert "could be u/r:Q4_0 or u/r:Q8_0" in failure(capfd, "rm", "u/r")
    assert "is not here" in failure(capfd, "rm", "u/c", "u/typo")
    assert "your own" in failure(capfd, "rm", own)
    assert converted.exists()
    assert main(["rm", "u/r:q4_0", "u/c"]) == 0
    assert [model.name for model in local_models() if model.name.startswith("u/")] == ["u/r:Q8_0"]
    assert [path.name for path in repo.rglob("*Q4_0*")] == []


def editing(monkeypatch, edits):
    """Each entry of the chat that is a key of `edits` runs its value, and is then left out."""
    real = slash.run
    monkeypatch.setattr(
        slash, "run", lambda session, entry: (edits[entry](), True)[1] if entry in edits else real(session, entry)
    )


def test_a_file_that_has_changed_is_named_until_it_is_reloaded(chat, hello, notes, monkeypatch):
    edits = {"TOUCH": lambda: os.utime("notes/a.md", (1, 1)), "EDIT": lambda: Path("notes/a.md").write_text("Note c.")}
    editing(monkeypatch, edits | {"DELETE": Path("notes/b.md").unlink})
    assert "on disk" not in chat(hello, "-f", "notes", typed="One\nTOUCH\nTwo").err
    err = chat("--continue", typed="EDIT\nThree\n/regen\nDELETE\n/reload\nFour\nFive\n/reload").err.replace(os.sep, "/")
    assert (err.count("notes/a.md has changed on disk"), err.count("notes/b.md can no longer be read")) == (2, 1)
    assert "took the new text of notes/a.md" in err and "no attached file has changed" in err
    assert [each.text for each in storage.read(recent.chats()[0]).documents] == ["Note c.", "Note b."]


def test_a_reload_is_kept_on_leaving_and_takes_no_new_key(chat, hello, notes):
    chat(hello, "-f", "notes", typed="One")
    Path("notes/a.md").write_text("Note c.")
    Path("notes/b.md").write_text("-----BEGIN OPENSSH PRIVATE KEY-----\n" + "b3BlbnNzaC1rZXktdjEAAAAA" * 3)
    assert "b.md now holds a key" in chat("--continue", typed="/reload").err
    assert [each.text for each in storage.read(recent.chats()[0]).documents] == ["Note c.", "Note b."]


def test_attaching_again_replaces_and_drop_removes(chat, hello, notes, monkeypatch):
    editing(monkeypatch, {"EDIT": lambda: Path("notes/a.md").write_text("Note c.")})
    err = chat(hello, "-f", "notes", typed="One\nEDIT\n/read notes\nTwo\n/files drop b.md").err.replace(os.sep, "/")
    assert "notes/b.md: in the chat already" in err and "on disk" not in err
    assert last_chat()[::2] == [f"Note c.\n\n--- End of {Path('notes/a.md')} ---\n\nOne", "Two"]
    assert "no file c.md is attached" in chat("--continue", typed="/files drop c.md", status=1).err
    chat("--continue", typed="/files drop notes")
    assert last_chat()[::2] == ["One", "Two"]


def test_a_chat_from_elsewhere_cannot_have_another_file_read(chat, hello, notes):
    chat(hello, "-f", "notes/a.md", typed="One\n/save theirs.json")
    Path("theirs.json").write_text(
        Path("theirs.json").read_text().replace('a.md",\n    "n_bytes', 'b.md",\n    "n_bytes')
    )
    assert "b.md" in Path("theirs.json").read_text()
    assert "no attached file has changed" in chat("--load", "theirs.json", typed="/reload").err


@pytest.mark.parametrize("agrees", [False, True])
@pytest.mark.parametrize("command", ["/system Be brief.", "/think off"])
def test_a_change_that_has_a_long_chat_read_again_is_asked_about(chat, tmp_path, monkeypatch, command, agrees):
    model = write_script_model(tmp_path / "m.gguf", ["Yes"], "{{ enable_thinking }}" + CHAT_TEMPLATE)
    questions = []
    monkeypatch.setattr(pace, "measure", lambda *_: pace.Pace(reading=0.05, writing=0.1))
    monkeypatch.setattr(session, "confirm", lambda cost: (questions.append(cost), agrees)[1])
    chat(model, typed=f"Hi\n{command}")
    assert not questions
    assert (n_read(chat(model, typed=f"{'x' * 2000}\n{command}\nWhy?").err)[1] > 2000) == agrees
    assert re.fullmatch(r"this means reading the chat again: 2,\d\d\d tokens, about 2 min", *questions)
