"""A file that is attached again, and a file beside another."""

import os
from pathlib import Path

import pytest
from chat_tools import n_read, open_model, words
from engine_tools import SMALL

from sfi_gguf import Conversation, Document, InputError

QUICK = {"max_tokens": 4, "seed": 1}


@pytest.fixture(scope="module")
def model(tiny):
    with open_model(tiny(), sfi=SMALL) as opened:
        yield opened


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("one.txt").write_text(words(1000) + " cat")
    Path("two.txt").write_text("the dog")


def texts(chat):
    return [[each.text[-3:] for each in chat.split(message)[0]] for message in chat.messages[::2]]


def test_an_unchanged_file_costs_nothing_under_any_name(model):
    chat = Conversation(model, **QUICK)
    chat.ask("Who?", files=["one.txt", Document("a", "red")])
    assert n_read(chat.ask("Why?", files=[Path("one.txt").absolute(), Document("a", "red"), "two.txt"])) < 100
    assert texts(chat) == [["cat", "red"], ["dog"]]


def test_a_changed_file_takes_the_place_of_its_copy_and_only_its_end_is_read(model, tmp_path):
    chat = Conversation(model, **QUICK)
    chat.ask("Who?", files=["one.txt", "two.txt"])
    chat.save("chat.json")
    Path("one.txt").write_text(words(1000) + " key")
    os.chdir(tmp_path.parent)
    chat = Conversation.load(tmp_path / "chat.json", model, **QUICK)
    before, n_tokens = list(chat.messages), chat.count_tokens("Why?", files=[tmp_path / "one.txt"])
    with pytest.raises(InputError):
        chat.ask("Why?", files=[tmp_path / "one.txt"], grammar="broken")
    assert chat.messages == before
    result = chat.ask("Why?", files=[tmp_path / "one.txt"])
    assert (n_read(result) < 200, result.prompt_tokens) == (True, n_tokens)
    assert texts(chat) == [["key", "dog"], []]
    assert [chat.split(message)[1] for message in chat.messages[::2]] == ["Who?", "Why?"]


def test_two_texts_of_one_name_are_both_kept_unless_they_are_one_file(model, tmp_path):
    chat = Conversation(model, **QUICK)
    chat.ask("Who?", files=[Document("clipboard", "red"), "two.txt"])
    Path("other").mkdir(), os.chdir("other"), Path("two.txt").write_text("the key")
    chat.ask("Why?", files=[Document("clipboard", "sat"), "two.txt"])
    assert texts(chat) == [["red", "dog"], ["sat", "key"]]


def test_a_file_that_a_full_context_has_dropped_comes_back_when_attached_again(tiny):
    with open_model(tiny(), n_ctx=512) as model:
        chat = Conversation(model, overflow="drop", **QUICK)
        chat.ask("Who?", files=["two.txt"])
        while not chat.ask(words(80)).dropped_messages:
            pass
        chat.save("chat.json")
        chat = Conversation.load("chat.json", model, overflow="drop", **QUICK)
        chat.ask("Why?", files=["two.txt"])
        assert (texts(chat)[0], texts(chat)[-1]) == ([], ["dog"])


def test_a_question_about_one_file_and_then_about_two_reads_it_once(model):
    (first := Conversation(model, **QUICK)).ask("Who?", files=["one.txt"])
    assert n_read(Conversation(model, **QUICK).ask("Who?", files=["one.txt", "two.txt"])) < 120
    assert first.messages


def test_a_chat_that_0_1_0_saved_with_several_files_keeps_its_text_and_its_files(model):
    documents = [Document("a", "red"), Document("b", "key")]
    content = "--- File: a ---\nred\n--- End of file ---\n\n--- File: b ---\nkey\n--- End of file ---\n\nWhy?"
    chat = Conversation(model, messages=[{"role": "user", "content": content}], documents=documents, **QUICK)
    chat.ask()
    chat.ask("Who?", files=documents[1:])
    assert (chat.messages[0]["content"], chat.split(chat.messages[0])) == (content, (documents, "Why?"))
