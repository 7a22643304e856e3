"""Turns: what they add to the messages, what they read, and what happens when the context is full."""

import dataclasses
import logging
import os
import subprocess
import sys

import pytest
from chat_tools import contexts, n_read, open_model, slots, words
from engine_tools import SMALL
from tiny_models import PIECES
from wired_models import MARKERS, write_marker_model

from sfi_gguf import ContextError, Conversation, Document, InputError, ModelError, Result, SfiError, Text
from sfi_gguf.engine import checkpoints
from sfi_gguf.engine.memory import Capacity
from sfi_gguf.runtime import host

QUICK = {"max_tokens": 8, "seed": 1}
HEADER = 64  # tokens; more than a turn's frame and a short reply take in a tiny model


@pytest.fixture(scope="module")
def model(tiny):
    with open_model(tiny(), sfi=SMALL) as opened:
        yield opened


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return write_marker_model(tmp_path_factory.mktemp("endless") / "model.gguf")


def test_a_real_model_answers_about_a_file_and_then_a_follow_up(smol, tmp_path):
    (tmp_path / "note.txt").write_text("The harbour opens at dawn.\nThe password is marzipan.\n", encoding="utf-16")
    with open_model(smol) as model, Conversation(model, temperature=0, max_tokens=24) as chat:
        progress = []
        *pieces, result = chat.stream(
            "What is the password?", files=[tmp_path / "note.txt"], on_progress=lambda *at: progress.append(at)
        )
        assert "marzipan" in result.text
        assert {type(piece) for piece in pieces} == {Text}
        assert "".join(piece.text for piece in pieces) == result.text
        assert progress == [(n, result.prompt_tokens) for n in (0, result.prompt_tokens - 1, result.prompt_tokens)]
        assert result.prompt_speed > 0 < result.reply_speed
        assert [message["role"] for message in chat.messages] == ["user", "assistant"]
        assert chat.messages[1] == {"role": "assistant", "content": result.text}
        assert chat.ask("When does it open?").cached_tokens >= result.prompt_tokens + result.reply_tokens - 1


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt-oss", "qwen35", "lfm2", "mamba"])
def test_a_turn_reads_only_what_changed(tiny, family):
    with open_model(tiny(family), sfi=SMALL) as model, Conversation(model, **QUICK) as chat:
        document = Document("long.txt", words(1200))
        assert n_read(chat.ask("the cat", files=[document])) > 1200
        assert n_read(chat.regenerate(seed=2).result()) <= 8
        assert n_read(chat.ask("the dog")) < HEADER
        chat.messages.clear()
        assert n_read(chat.ask("a red key", files=[document])) < 2 * HEADER


def test_what_was_cached_does_not_change_the_answer(tiny):
    with open_model(tiny("qwen35")) as model:
        greedy = {"max_tokens": 6, "temperature": 0, "messages": [{"role": "system", "content": words(400)}]}
        fresh = Conversation(model, **greedy).ask("the cat").text
        chat = Conversation(model, **greedy)
        chat.ask("a dog")
        del chat.messages[1:]
        again = chat.ask("the cat")
        assert (again.text, again.cached_tokens > 300) == (fresh, True)


def test_dense_is_for_one_reply_and_reads_nothing_again(endless):
    with open_model(endless, sfi=SMALL) as model, Conversation(model, max_tokens=30, temperature=0) as chat:
        assert chat.ask("x" * 300).sfi.fast_steps > 20
        dense = chat.regenerate(dense=True).result()
        assert (dense.sfi.fast_steps, dense.sfi.slow_steps, n_read(dense)) == (0, 0, 1)
        assert chat.regenerate().result().sfi.fast_steps > 20
        assert len(chat.messages) == 2


def test_side_requests_cost_no_conversation_its_cache(model):
    chats = [Conversation(model, **QUICK) for _ in range(2)]
    history = [{"role": "user", "content": words(2500, seed=9)}]
    for seed, chat in enumerate(chats):
        chat.ask(words(2200, seed))
    model.respond(history, **QUICK).result()
    for seed in range(10):
        model.respond([{"role": "user", "content": words(50, 100 + seed)}], **QUICK).result()
    assert all(n_read(chat.ask("the cat")) < HEADER for chat in chats)
    assert n_read(model.respond(history, **QUICK).result()) == 1
    assert len(contexts(model)) <= 3 + 5


@pytest.mark.parametrize("tight", [False, True])
def test_nor_a_short_chat_with_or_without_an_owner(tiny, monkeypatch, tight):
    if tight:
        monkeypatch.setattr(host, "ram", lambda: host.Ram(16 << 30, 0))
    with open_model(tiny()) as model:
        chat, history = Conversation(model, **QUICK), [{"role": "user", "content": words(900, seed=9)}]
        chat.ask(words(1500))
        model.respond(history, **QUICK).result()
        for seed in range(1 if tight else 7):
            model.respond([{"role": "user", "content": words(10, seed)}], **QUICK).result()
        assert n_read(chat.ask("the cat")) < HEADER
        assert n_read(model.respond(history, **QUICK).result()) == 1


def test_a_short_request_that_shares_a_long_chats_start_gets_a_short_copy(tiny):
    system = {"role": "system", "content": words(600)}
    with open_model(tiny()) as model:
        chat = Conversation(model, messages=[system], **QUICK)
        chat.ask(words(2000, seed=1))
        assert model.respond([system, {"role": "user", "content": "Hello"}], **QUICK).result().cached_tokens > 600
        assert [slot.shape.size for slot in slots(model)] == [3072, 1024]


def test_a_few_shared_tokens_do_not_take_over_another_chats_cache(tiny, monkeypatch):
    monkeypatch.setattr(Capacity, "fits", lambda _, shapes: len(shapes) < 3)
    with open_model(tiny()) as model:
        chats = [Conversation(model, system=words(200), **QUICK) for _ in range(2)]
        for seed, chat in enumerate(chats, 1):
            chat.ask(words(2100, seed))
        assert all(n_read(chat.ask("the cat")) < HEADER for chat in chats)


def test_a_template_that_drops_reasoning_does_not_read_the_document_again_after_a_tool_loop(tiny, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_BYTES", 0)
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ '!' if m.role == 'assistant' and messages[-1].role == 'tool' }}"
        "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>{% endfor %}<|im_start|>assistant\n!"
        "{{ tools | tojson if tools }}"
    )
    with open_model(tiny("lfm2"), chat_template=template) as model, Conversation(model, **QUICK) as chat:
        chat.ask(words(1000))
        for seed in range(4):
            chat.messages.append({"role": "tool", "tool_call_id": "1", "content": words(300, seed + 1)})
            chat.ask()
        assert chat.ask("the cat").cached_tokens > 1000


@pytest.mark.parametrize("family", ["llama", "gemma3", "lfm2"])
def test_a_turn_after_long_reasoning_reads_only_what_the_template_changed(tiny, upstream, family):
    template = (upstream / "vendor/llama.cpp/models/templates/Qwen3.5-4B.jinja").read_text(encoding="utf-8")
    with open_model(tiny(family), chat_template=template, sfi=SMALL) as model, Conversation(model, seed=1) as chat:
        first = chat.ask(words(700), max_tokens=1500, logit_bias={PIECES.index("▁cat"): 100})
        assert first.reasoning_tokens == 1500
        assert chat.ask("the dog", max_tokens=1).cached_tokens > first.prompt_tokens - 20


def test_a_reply_that_outgrows_f16_goes_on_in_q8_0(endless, caplog, monkeypatch):
    monkeypatch.setattr(Capacity, "_limit", lambda _, types: {"f16": 1100, "q8_0": 1200}[types.k])
    with open_model(endless) as model, Conversation(model, temperature=0) as chat:
        result = chat.ask(MARKERS[3])
        assert (result.prompt_tokens + result.reply_tokens, set(result.text)) == (1200, {MARKERS[3]})
        assert "so it is q8_0" in caplog.text
        assert chat.regenerate(max_tokens=1).result().cached_tokens == result.prompt_tokens - 1


def test_a_fork_has_its_own_messages_and_none_keeps_a_default(model):
    chat = Conversation(model, max_tokens=3, seed=1)
    assert chat.ask("the cat", files=Document("a", "a dog"), max_tokens=None).reply_tokens == 3
    Conversation(model, messages=chat.messages).messages[0]["content"] = ""
    assert "the cat" in chat.messages[0]["content"]


@pytest.mark.parametrize("prompt", [b"Hello", None, [1.5], []])
def test_a_bad_completion_prompt(model, prompt):
    with pytest.raises(InputError, match="prompt"):
        model.complete(prompt).result()


def test_a_second_conversation_copies_a_shared_start(model):
    first, second = (Conversation(model, system=words(600, seed=5), **QUICK) for _ in range(2))
    first.ask(words(300))
    assert n_read(second.ask("the dog")) < HEADER
    assert n_read(first.ask("the cat")) < HEADER


def test_the_cache_starts_small_and_grows_during_a_reply(endless):
    with open_model(endless) as model, Conversation(model, temperature=0) as chat:
        assert model.n_ctx == 1 << 17
        chat.ask(MARKERS[7], max_tokens=2)
        assert [slot.shape.size for slot in slots(model)] == [1024]
        result = chat.ask("go on", max_tokens=1100)
        assert (result.text, result.finish_reason) == (MARKERS[7] * 1100, "length")
        assert (
            result.sfi.dense_steps == 1101
        )  # a batch, the prompt's last token, and a step for each token but the last
        assert [slot.shape.size for slot in slots(model)] == [2048]


def test_q8_0_is_used_where_f16_does_not_fit_and_it_says_so(tiny, monkeypatch, caplog):
    monkeypatch.setattr("sfi_gguf.engine.memory._HOST_OVERHEAD", 0)
    monkeypatch.setattr(host, "ram", lambda: host.Ram(0, 24 << 20))
    with open_model(tiny(n_ctx_train=1 << 17), n_ctx=12000) as model:
        Conversation(model, **QUICK).ask("Hello")
        assert slots(model)[0].shape.types == ("q8_0", "q8_0")
    assert "does not fit in memory, so it is q8_0" in caplog.text


def test_a_prompt_that_is_too_long_is_refused_with_both_numbers(tiny):
    with open_model(tiny(), n_ctx=300) as model, Conversation(model, **QUICK) as chat:
        with pytest.raises(ContextError, match=r"the context holds 300; .* -c 1536") as refused:
            chat.ask(words(400))
        assert 400 < refused.value.n_tokens < 400 + HEADER
        assert (refused.value.limit, chat.messages, contexts(model)) == (300, [], [])
        with pytest.raises(ContextError, match=r"is about 1,[\d,]+ tokens"):
            chat.ask("the cat " * 600_000)
        assert chat.ask("Hello").reply_tokens > 0


def test_a_reply_ends_at_a_full_context_and_the_conversation_can_go_on(endless, caplog):
    with open_model(endless, n_ctx=300) as model, Conversation(model, system="be brief", temperature=0) as chat:
        result = chat.ask(MARKERS[0])
        assert (result.finish_reason, result.prompt_tokens + result.reply_tokens) == ("context", 300)
        with pytest.raises(ContextError):
            chat.ask(MARKERS[1])
        result = chat.ask(MARKERS[1], overflow="drop", max_tokens=3)
        assert (result.text, result.dropped_messages, len(chat.messages)) == (MARKERS[1] * 3, 2, 5)
        assert "no longer sees 2 early messages" in caplog.text


@pytest.mark.slow
def test_dropping_turns_does_not_read_the_rest_again_each_time(tiny):
    with open_model(tiny(), n_ctx=2048) as model, Conversation(model, overflow="drop", max_tokens=1, seed=1) as chat:
        results = [chat.ask(words(30, seed)) for seed in range(60)]
    full = [result for result in results if result.dropped_messages]
    assert len(full) > 20
    assert all(512 < result.prompt_tokens <= 1536 for result in full)
    assert sum(n_read(result) > 2 * HEADER for result in full) <= len(full) / 4


def test_a_document_in_the_first_turn_is_dropped_last(tiny):
    with open_model(tiny(), n_ctx=2048) as model, Conversation(model, overflow="drop", max_tokens=1, seed=1) as chat:
        chat.ask(words(1600))
        results = [chat.ask(words(20, seed)) for seed in range(10)]
        assert results[0].dropped_messages == 0 < results[-1].dropped_messages < 18
        assert all(result.cached_tokens > 1600 for result in results)
        assert chat.ask(words(1000, seed=1)).prompt_tokens < 1600


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"temperature": float("nan")}, "temperature must be a number from 0"),
        ({"n_ctx": 1}, "go to Model"),
        ({"max_tokens": 0}, "max_tokens must be a whole number"),
        ({"seed": True}, "seed must be a whole number"),
        ({"stop": [""]}, "none of them empty"),
        ({"overflow": "cut"}, "'error', 'drop'"),
        ({"files": ["no such file"]}, "cannot read"),
        ({"text": [{"role": "user"}]}, "must be a string"),
        ({"text": None}, "no message"),
    ],
)
def test_a_bad_turn_names_its_cause_and_changes_nothing(model, options, cause):
    chat = Conversation(model)
    with pytest.raises(InputError, match=cause):
        chat.ask(**{"text": "Hello", **options})
    assert chat.messages == []


@pytest.mark.parametrize(
    "options", [{"n_ctx": 0}, {"type_k": "q3"}, {"sfi": True}, {"n_threads": 0}, {"rope_scale": 0}]
)
def test_a_bad_setting_is_named(tiny, options):
    with pytest.raises(InputError, match=next(iter(options))):
        open_model(tiny(), **options)


def test_a_kv_type_that_the_model_cannot_have_is_an_error(tiny):
    with open_model(tiny(head_size=48), type_v="q8_0") as model, pytest.raises(ModelError, match="another KV type"):
        model.complete("Hello").result()


@pytest.mark.parametrize("family", ["llama", "bloom", "deepseek2"])
def test_upstreams_attention_serves_too_and_says_why_once(tiny, caplog, family):
    with open_model(tiny(family), **({"sfi": None} if family == "llama" else {})) as model:
        results = [Conversation(model, **QUICK).ask(words(20, seed)) for seed in range(2)]
        assert results[0].sfi.reason == model.sfi_status().reason is not None
    assert sum(record.levelno == logging.WARNING for record in caplog.records) == (family != "llama")


def test_results_are_frozen_and_errors_share_a_base(model):
    result = model.complete("Hello", **QUICK).result()
    assert isinstance(result, Result)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.text = ""
    assert issubclass(ContextError, SfiError)


def test_the_library_prints_and_writes_nothing_and_exits_in_mid_reply(tiny, endless, tmp_path):
    code = f"""
from sfi_gguf import Conversation, Model
Conversation(Model({str(tiny("bloom"))!r}, n_threads=1, n_ctx=5000)).ask("Hello", max_tokens=2)
reply = iter(Conversation(Model({str(endless)!r}, n_threads=1)).stream("Hello", temperature=0))
next(reply)
"""
    homes = dict.fromkeys(("HOME", "USERPROFILE", "XDG_CACHE_HOME", "TMPDIR"), str(tmp_path))
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=tmp_path, env=os.environ | homes)
    assert (done.returncode, done.stdout, done.stderr, list(tmp_path.iterdir())) == (0, b"", b"", [])
