"""Saved conversations and the prompt cache."""

import datetime
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from chat_tools import contexts, n_read, open_model, words
from tiny_models import CHAT_TEMPLATE

from sfi_gguf import Conversation, StateError
from sfi_gguf.chat import storage
from sfi_gguf.engine import kv_file
from sfi_gguf.engine.prompt_cache import PromptCache

GREEDY = {"max_tokens": 6, "temperature": 0}
posix_only = pytest.mark.skipif(os.name != "posix", reason="POSIX only")


@pytest.fixture(autouse=True)
def any_disk(monkeypatch):
    monkeypatch.setattr(kv_file, "KEEP_FREE", 0)


def save_chat(model_path, path):
    """Returns what the next turn would have been."""
    with open_model(model_path) as model, Conversation(model, **GREEDY) as chat:
        chat.ask(words(500))
        chat.save(path)
        return chat.ask("the cat")


def resume(model_path, path, **settings):
    with open_model(model_path, **settings) as model:
        return Conversation.load(path, model, **GREEDY).ask("the cat")


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
def test_a_saved_conversation_goes_on_as_it_would_have(tiny, tmp_path, family):
    path = tmp_path / "größe 大" / "my chat.json"
    expected = save_chat(tiny(family), path)
    resumed = resume(tiny(family), path)
    assert (resumed.text, n_read(resumed) < 80) == (expected.text, True)
    if os.name == "posix":
        assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}


def test_format_1_opens(tiny, tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "大 \ud800", "app_id": 7},
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]},
    ]
    content = {"format": "sfi-gguf-conversation", "format_version": 1, "model": str(tiny()), "messages": messages}
    (tmp_path / "a").write_text(json.dumps(content))
    with Conversation.load(tmp_path / "a") as chat:
        assert (chat.messages, chat.model.path) == (messages, tiny())
        chat.save(tmp_path / "b")
    assert json.loads((tmp_path / "b").read_bytes()) == content


@pytest.mark.parametrize(
    ("overrides", "settings"),
    [({"seed": 1}, {}), ({}, {"type_k": "q8_0"}), ({}, {"rope_scale": 2}), ({}, {"sfi": None})],
)
def test_other_weights_or_settings_read_the_messages_again(tiny, tmp_path, overrides, settings):
    expected = save_chat(tiny(), tmp_path / "chat")
    resumed = resume(tiny(**overrides), tmp_path / "chat", **settings)
    assert (resumed.cached_tokens, abs(resumed.prompt_tokens - expected.prompt_tokens) < 20) == (0, True)


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[100:],
        *(lambda data, at=at: flip(data, at) for at in (0, 20, 100_000, -1000, -14, -10)),
    ],
)
def test_a_damaged_kv_file_is_a_miss(tiny, tmp_path, damage):
    save_chat(tiny(), tmp_path / "chat")
    (tmp_path / "chat.kv").write_bytes(damage((tmp_path / "chat.kv").read_bytes()))
    assert resume(tiny(), tmp_path / "chat").cached_tokens == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a saved conversation"),
        (b"\x80\x04pickle", "not a saved conversation"),
        (b"[" * 100_000, "not a saved conversation"),
        (b'{"messages": []}', "not a saved conversation"),
        (b'{"format": "sfi-gguf-conversation", "format_version": 3}', "upgrade"),
        (b'{"format": "sfi-gguf-conversation", "format_version": 1, "messages": [3]}', r"damaged: messages\[0\]"),
        (None, "cannot read"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_conversation(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "chat").write_bytes(content)
    with pytest.raises(StateError, match=cause):
        Conversation.load(tmp_path / "chat")


def test_saving_over_another_conversation_leaves_none_of_it(tiny, tmp_path):
    save_chat(tiny(), tmp_path / "chat")
    with open_model(tiny()) as model:
        Conversation.load(tmp_path / "chat", model).save(tmp_path / "chat", kv=False)
        assert (tmp_path / "chat.kv").exists()
        Conversation(model).save(tmp_path / "chat")
    assert [file.name for file in tmp_path.iterdir()] == ["chat"]


@pytest.mark.parametrize("kv", [True, False])
@pytest.mark.parametrize("live", [True, False])
def test_deleted_messages_leave_the_kv_file_too(tiny, tmp_path, kv, live):
    with open_model(tiny()) as model:
        chat = Conversation(model, **GREEDY)
        n_first = chat.ask(words(200)).prompt_tokens
        chat.ask(words(200, seed=1))
        chat.save(tmp_path / "chat")
        chat = chat if live else Conversation.load(tmp_path / "chat", model)
        del chat.messages[2:]
        chat.save(tmp_path / "chat", kv=kv)
    found = kv_file.peek(tmp_path / "chat.kv")
    assert n_first <= len(found.tokens) < n_first + 30 if kv and live else found is None


def test_save_as_keeps_the_kv_and_a_tilde_is_home(tiny, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    save_chat(tiny(), "~/a")
    with open_model(tiny()) as model:
        Conversation.load("~/a", model).save("~/b")
    assert resume(tiny(), tmp_path / "b").cached_tokens > 500


@posix_only
def test_weights_that_are_replaced_while_open_are_not_taken_for_the_old_ones(tiny, tmp_path):
    path = shutil.copy(tiny(), tmp_path / "model.gguf")
    with open_model(path) as model, Conversation(model, **GREEDY) as chat:
        chat.ask(words(200))
        shutil.copy(tiny(seed=1), tmp_path / "new.gguf").replace(path)
        chat.save(tmp_path / "chat")
    assert resume(path, tmp_path / "chat").cached_tokens == 0


def test_a_chat_keeps_its_date_so_tomorrow_it_is_not_read_again(tiny, tmp_path, monkeypatch):
    template = "{{ strftime_now('%Y-%m-%d') }} {{ date_string }}" + CHAT_TEMPLATE
    with monkeypatch.context() as patch, open_model(tiny(), chat_template=template) as model:
        patch.setattr("sfi_gguf.chat.conversation.date", SimpleNamespace(today=lambda: datetime.date(2021, 3, 4)))
        chat = Conversation(model, **GREEDY)
        chat.ask(words(300))
        chat.save(tmp_path / "chat")
        assert b"2021-03-04 04 Mar 2021" in model._responder.weights.text(contexts(model)[0].tokens)
    assert resume(tiny(), tmp_path / "chat", chat_template=template).cached_tokens > 300


def test_a_full_disk_leaves_the_old_files_whole(tiny, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save_chat(tiny(), tmp_path / "chat")
    old = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with open_model(tiny()) as model:
        chat = Conversation.load(tmp_path / "chat", model, **GREEDY)
        chat.ask("a dog")
        with monkeypatch.context() as patch, pytest.raises(StateError, match="No space left"):
            patch.setattr(os, "fsync", full)
            chat.save(tmp_path / "chat")
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == old

        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10_000))
        chat.save(tmp_path / "chat")
    assert "not their KV cache (the disk is nearly full)" in caplog.text
    assert len(storage.read(tmp_path / "chat").messages) == 4
    assert (tmp_path / "chat.kv").read_bytes() == old[tmp_path / "chat.kv"]


@posix_only
@pytest.mark.parametrize("killed", [True, False])
@pytest.mark.slow
def test_a_write_that_stops_midway_leaves_a_conversation_that_resumes(tiny, tmp_path, killed):
    save_chat(tiny(), tmp_path / "chat")
    code = f"""
import resource, signal, sfi_gguf
chat = sfi_gguf.Conversation.load("chat", sfi_gguf.Model({str(tiny())!r}, n_threads=1), max_tokens=2)
chat.ask("a dog")
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {killed} else signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
chat.save("chat")
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == (-signal.SIGXFSZ if killed else 0)
    assert len(list(tmp_path.glob("*.sfi-part"))) == killed
    assert resume(tiny(), tmp_path / "chat").cached_tokens > 500
    assert len(list(tmp_path.iterdir())) == 2


def ask_anew(model_path, folder, text, **settings):
    with open_model(model_path, cache_dir=folder, **settings) as model:
        return Conversation(model, **GREEDY).ask(text)


@pytest.mark.parametrize("family", ["llama", "gemma3", "lfm2"])
def test_the_prompt_cache_serves_another_question(tiny, tmp_path, family):
    question = f"{words(1500)} a red key is in the world"
    expected = ask_anew(tiny(family), None, question)
    ask_anew(tiny(family), tmp_path, f"{words(1500)} the cat")
    result = ask_anew(tiny(family), tmp_path, question)
    assert (result.text, n_read(result) < 100) == (expected.text, True)
    (entry,) = PromptCache(tmp_path).entries()
    assert (Path(entry.model), entry.n_tokens > 1500) == (tiny(family), True)


def test_the_cap_drops_the_least_recently_used(tiny, tmp_path):
    def cached(seed):
        return ask_anew(tiny(), tmp_path, words(1100, seed), cache_bytes=2_600_000).cached_tokens > 1000

    (tmp_path / "mine.txt").write_text("not an entry")
    assert [cached(seed) for seed in (0, 1, 0, 2, 0, 1)] == [False, False, True, False, True, False]
    held = sum(entry.n_bytes for entry in PromptCache(tmp_path).entries())
    assert 2_000_000 < held == PromptCache(tmp_path).clear() <= 2_600_000
    assert [file.name for file in tmp_path.iterdir()] == ["mine.txt"]


def test_a_conversation_that_grows_replaces_its_entry(tiny, tmp_path):
    with open_model(tiny(), cache_dir=tmp_path) as model:
        chat = Conversation(model, **GREEDY)
        chat.ask(words(1100))
        chat.messages[-1]["content"] = "as if its reasoning were dropped"
        chat.ask(words(900, seed=1))
    assert [entry.n_tokens > 2000 for entry in PromptCache(tmp_path).entries()] == [True]


def test_a_damaged_entry_is_replaced(tiny, tmp_path):
    ask_anew(tiny(), tmp_path, words(1100))
    (file,) = tmp_path.iterdir()
    file.write_bytes(flip(file.read_bytes(), 50_000))
    assert [ask_anew(tiny(), tmp_path, words(1100)).cached_tokens > 1000 for _ in range(2)] == [False, True]


@pytest.mark.parametrize("trouble", ["short prompt", "small cap", "full disk", "not a folder"])
def test_what_cannot_be_cached_is_still_answered(tiny, tmp_path, monkeypatch, caplog, trouble):
    if trouble == "full disk":
        monkeypatch.setattr(kv_file, "KEEP_FREE", shutil.disk_usage(tmp_path).total)
    if trouble == "not a folder":
        (tmp_path / "cache").touch()
    text, cap = words(100 if trouble == "short prompt" else 1100), 1000 if trouble == "small cap" else 10**9
    assert ask_anew(tiny(), tmp_path / "cache", text, cache_bytes=cap).reply_tokens > 0
    assert list(tmp_path.glob("cache/*")) == []
    assert ("is not cached" in caplog.text) == (trouble != "short prompt")
