"""What a desktop app needs of a conversation besides a reply."""

import asyncio
import json
import os
import threading
from dataclasses import replace
from typing import Literal

import pydantic
import pytest
from chat_tools import contexts, n_read, open_model, words
from engine_tools import SCOUTING
from template_tools import WEATHER
from tiny_models import CHAT_TEMPLATE
from wired_models import write_script_model

import sfi_gguf
from sfi_gguf import ContextError, Conversation, Document, InputError, ModelError, SfiError, ToolCall
from sfi_gguf.chat import tool_loop
from sfi_gguf.chat.responder import Responder
from sfi_gguf.chat.turn import Turn
from sfi_gguf.engine import kv_file
from sfi_gguf.engine.pool import Pool

GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture
def model(tiny):
    with open_model(tiny()) as opened:
        yield opened


@pytest.mark.parametrize("n_files", [1, 2])
def test_attachments_stay_apart_through_edits_and_a_save(model, tmp_path, n_files):
    documents = [Document("a", "the cat\n\n--- End of a ---", first_line=4), Document("b", "a dog")][:n_files]
    chat = Conversation(model, **GREEDY)
    chat.ask("the\n\nkey", files=documents)
    chat.messages.insert(0, {"role": "system", "content": "the red dog"})
    chat.messages[1]["content"] += " red"
    assert chat.messages[1].keys() == {"role", "content"}
    chat.save(tmp_path / "chat")
    for each in (Conversation.load(tmp_path / "chat", model), Conversation(model, documents=documents)):
        assert each.split(chat.messages[1]) == (documents, "the\n\nkey red")
        assert each.split(chat.messages[1])[0][0].first_line == 4
        assert each.split(chat.messages[0]) == ([], "the red dog")

    saved = json.loads((tmp_path / "chat").read_bytes())
    for change in ({"messages": saved["messages"][:1]}, {"messages": saved["messages"][1:]}, {"attachments": [3, {}]}):
        (tmp_path / "chat").write_text(json.dumps(saved | change))
        edited = Conversation.load(tmp_path / "chat", model)
        assert edited.messages == (saved | change)["messages"]
        assert [edited.split(each) for each in edited.messages] == [([], each["content"]) for each in edited.messages]


@pytest.mark.parametrize("documents", [None, Document("a", "b"), ["a"], [Document("a", "b", first_line="1")]])
def test_bad_documents_give_our_error(model, documents):
    with pytest.raises(InputError):
        Conversation(model, documents=documents)


def test_files_that_do_not_fit_are_listed_before_any_is_read(tiny):
    with open_model(tiny(), n_ctx=256) as model, pytest.raises(ContextError) as refusal:
        try:
            Conversation(model).ask("the", files=[Document(f"f{n}", words(20 * n)) for n in range(1, 8)])
        finally:
            assert contexts(model) == []
    assert str(refusal.value).endswith("of the 7 files, in tokens: f7 140, f6 120, f5 100, f4 80, f3 60")
    assert refusal.value.limit == 256


def test_reading_ahead_and_counting(model):
    chat, files = Conversation(model, **GREEDY), [Document("a", words(700))]
    reading = chat.read_ahead(files)
    n_tokens = chat.count_tokens("the cat", files=files)
    assert (list(reading), reading.result().text, chat.messages) == ([reading.result()], "", [])
    result = chat.ask("the cat", files=files)
    assert n_read(result) < 30 < 700 < result.prompt_tokens == n_tokens


def test_a_reply_that_was_cut_goes_on(tmp_path):
    with open_model(write_script_model(tmp_path / "m.gguf", ["一", "二", "三"], CHAT_TEMPLATE)) as model:
        chat = Conversation(model, temperature=0)
        chat.ask("Count", max_tokens=2)
        assert chat.resume().result().text == "三"
        assert chat.messages[1:] == [{"role": "assistant", "content": "一二三"}]


def test_async_with(tiny):
    async def main():
        async with open_model(tiny()) as model, Conversation(model, **GREEDY) as chat:
            assert (await chat.stream("the cat")).reply_tokens == 6
        return model

    with pytest.raises(ModelError, match="closed"):
        asyncio.run(main()).count_tokens("a")


def test_local_models_are_public():
    assert sfi_gguf.local_models is sfi_gguf.models.local_models


class City(pydantic.BaseModel):
    name: Literal["Oslo"]
    coastal: bool


def test_a_class_as_the_schema(smol):
    with open_model(smol) as model:
        chat = Conversation(model, json_schema=City, temperature=0)
        result = chat.ask("Name a city.")
        assert result.parsed == City.model_validate_json(result.text)
        assert chat.regenerate(max_tokens=3).result().parsed is None


@pytest.fixture
def caller(model, monkeypatch):
    """Its model makes the `calls` that are left, one list for each reply, unless it may not."""
    chat = Conversation(model, **GREEDY)
    chat.calls, outcome, make_task = [], Turn._outcome, chat._responder.chat_task

    def plain(messages, options, *rest, **named):
        task = make_task(messages, options, *rest, **named)
        return replace(task, options={**GREEDY, "tool_choice": options.get("tool_choice")})

    def scripted(turn, *ending):
        result = outcome(turn, *ending)
        if not chat.calls or turn._task.options.get("tool_choice") == "none":
            return result
        calls = tuple(ToolCall(f"id{n}", *call) for n, call in enumerate(chat.calls.pop(0)))
        return replace(result, text="", tool_calls=calls, finish_reason="tool_calls")

    monkeypatch.setattr(chat._responder, "chat_task", plain)
    monkeypatch.setattr(Turn, "_outcome", scripted)
    return chat


def answers(chat):
    return [message["content"] for message in chat.messages if message["role"] == "tool"]


def add(a: int, b: int = 1) -> dict:
    """Adds."""
    return {"sum": a + b}


def test_functions_are_run_until_the_model_answers(caller):
    async def count() -> int:
        return (await caller.model.respond([{"role": "user", "content": "a"}], tool_choice="none")).reply_tokens

    caller.calls += [[("add", '{"a": 2}'), ("add", '{"a": "x"}')], [("count", "{}")]]
    assert caller.ask("the cat", tools=[add, count]).finish_reason == "length"
    assert [message["role"][0] for message in caller.messages] == list("uattata")
    right, wrong, counted = answers(caller)
    assert (right, "valid integer" in wrong, counted) == ('{"sum": 3}', True, "6")


def test_a_call_that_has_no_function_is_left_to_the_caller(caller):
    caller.calls += [[("get_weather", "{}"), ("add", '{"a": 2}')]]
    assert caller.ask("the cat", tools=[add, WEATHER]).finish_reason == "tool_calls"
    assert answers(caller) == ['{"sum": 3}']


def test_the_loop_ends_at_its_limit_or_when_it_is_cancelled(caller, monkeypatch):
    monkeypatch.setattr(tool_loop, "MAX_ROUNDS", 2)
    caller.calls += [[("add", '{"a": 2}')]] * 3
    assert (caller.ask("the cat", tools=[add]).finish_reason, len(answers(caller))) == ("length", 2)

    entered, cancelled = threading.Event(), threading.Event()

    def wait() -> str:
        entered.set()
        return str(cancelled.wait(60))

    caller.calls[:] = [[("wait", "{}"), ("wait", "{}")]]
    reply = caller.stream("a dog", tools=[wait])
    assert entered.wait(60)
    reply.cancel()
    cancelled.set()
    assert (reply.result().finish_reason, answers(caller)[2:]) == ("cancelled", ["True", "Cancelled."])


def test_a_real_model_calls_a_function(granite):
    def weather(city: str) -> str:
        """The weather in a city."""
        return f"Heavy snow in {city}"

    with open_model(granite) as model:
        chat = Conversation(model, tools=[weather], temperature=0, max_tokens=60)
        assert "snow" in chat.ask("What is the weather in Oslo?").text
        assert answers(chat) == ["Heavy snow in Oslo"]


def test_what_cannot_be_a_tool_or_a_schema(model):
    def locks(lock: threading.Thread): ...

    for options in ({"tools": [lambda: 1]}, {"tools": [locks]}, {"json_schema": threading.Thread}):
        with pytest.raises(InputError, match=r"with a name|JSON cannot hold"):
            Conversation(model, **options)


def test_a_loaded_chat_keeps_its_tools_and_so_its_cache(tiny, tmp_path):
    with open_model(tiny()) as model:
        chat = Conversation(model, **GREEDY)
        before = chat.ask(words(100), tools=[add]).prompt_tokens
        chat.save(tmp_path / "chat")
    with open_model(tiny()) as model:
        chat = Conversation.load(tmp_path / "chat", model, **GREEDY)
        assert chat.options["tools"][0]["function"]["description"] == "Adds."
        assert chat.ask("the cat").cached_tokens >= before
        assert "tools" not in Conversation.load(tmp_path / "chat", model, tools=None).options


@pytest.mark.parametrize("step", [(Responder, "chat_task"), (Pool, "take"), (Turn, "write")])
def test_deleted_messages_leave_the_saved_kv_after_a_turn_that_failed(model, tmp_path, monkeypatch, step):
    chat = Conversation(model, **GREEDY)
    n_first = chat.ask(words(100)).prompt_tokens
    chat.ask(words(100, seed=1))
    del chat.messages[2:]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(*step, lambda *_: 1 / 0)
        chat.regenerate().result()
    chat.save(tmp_path / "chat")
    assert n_first <= len(kv_file.peek(tmp_path / "chat.kv").tokens) < n_first + 30


def test_a_dense_reply_reads_again_what_fast_steps_wrote(tiny):
    with open_model(tiny(), sfi=SCOUTING) as model:
        chat = Conversation(model, temperature=0, max_tokens=30)
        first = chat.ask(words(300))
        assert first.sfi.fast_steps
        assert chat.ask("the cat").cached_tokens > first.prompt_tokens
        assert chat.regenerate(dense=True).result().cached_tokens == first.prompt_tokens
        assert n_read(chat.regenerate(dense=True).result()) == 1


@pytest.mark.skipif(os.name == "nt", reason="needs links")
@pytest.mark.parametrize("path", ["~no-such-user/a.json", "loop", "loop/a", "a\0b", "a" * 300, "\ud800", "", None])
def test_a_bad_path_gives_our_error(model, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    for use in (Conversation(model).save, Conversation.load):
        with pytest.raises(SfiError):
            use(path)
    assert [(each.name, each.is_symlink()) for each in tmp_path.iterdir()] == [("loop", True)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_so(model):
    chat = Conversation(model, **GREEDY)
    if not (child := os.fork()):
        n_told = 0
        try:
            for use in (chat.ask, model.count_tokens, model.complete):
                with pytest.raises(ModelError, match="forked"):
                    use("the cat")
                n_told += 1
            model.close()
        finally:
            os._exit(n_told)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert chat.ask("the cat").reply_tokens == 6
