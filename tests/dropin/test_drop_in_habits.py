"""What apps do to a `Llama` that stock's does not take well: OpenAI's messages, threads, and use after closing."""

import inspect
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from engine_tools import SCOUTING, SMALL, load, logits, random_tokens

import sfi_gguf as llama_cpp
from sfi_gguf.dropin import turns
from sfi_gguf.dropin.messages import Formatter

PROMPTS = [random_tokens(40 + i)[i:] for i in range(4)]
GREEDY = {"max_tokens": 24, "temperature": 0}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look_up", "arguments": '{"city": "Oslo"}'}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": "",
            "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": ""}}},
        },
    }
]


def text(completion):
    return completion["choices"][0]["text"]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.fixture
def llm(tiny):
    return load(tiny(), sfi=SMALL, n_threads=1, n_threads_batch=1)


def prompt_of(llm, messages, **options):
    llm.reset()
    llm.create_chat_completion(messages, max_tokens=1, **options)
    return llm.detokenize(llm.input_ids[: llm.n_tokens].tolist(), special=True).decode()


@pytest.mark.parametrize("chat_format", [None, "chatml", "llama-2"])
@pytest.mark.parametrize(
    ("given", "plain"), [({}, ""), ({"content": None}, ""), ({"content": parts("a cat", "sat")}, "a cat\nsat")]
)
def test_content_may_be_missing_null_or_in_parts(tiny, chat_format, given, plain):
    llm, roles = load(tiny(), chat_format=chat_format), ("system", "user", "assistant", "user")
    messages = [{"role": role, **given} for role in roles]
    assert prompt_of(llm, messages) == prompt_of(llm, [{"role": role, "content": plain} for role in roles])
    assert messages == [{"role": role, **given} for role in roles]


@pytest.mark.slow
def test_real_templates_take_a_tool_loop_as_clients_write_it(upstream):
    def loop(content, nothing, arguments):
        call = {**CALL, "function": {**CALL["function"], "arguments": arguments}}
        return [
            {"role": "user", "content": content("Is it raining?")},
            {"role": "assistant", "tool_calls": [call], **nothing},
            {"role": "tool", "tool_call_id": CALL["id"], "name": "look_up", "content": content("Drizzle")},
        ]

    n_rendered = 0
    for path in sorted((upstream / "vendor/llama.cpp/models/templates").glob("*.jinja")):
        source = path.read_text(encoding="utf-8")
        try:
            stock = llama_cpp.llama_chat_format.Jinja2ChatFormatter(source, "", "")
            expected = stock(messages=loop(str, {"content": ""}, {"city": "Oslo"}), tools=TOOLS).prompt
        except Exception:  # it has no tools, or needs more than Python's Jinja has
            continue
        ours = Formatter(source, "", "")
        for nothing in ({}, {"content": None}):
            prompt = ours(messages=loop(parts, nothing, CALL["function"]["arguments"]), tools=TOOLS).prompt
            assert all(word in prompt for word in ("raining", "Drizzle") if word in expected), path.name
            assert all(prompt.count(junk) <= expected.count(junk) for junk in ("None", "'text'")), path.name
        n_rendered += 1
    assert n_rendered > 50


def test_a_template_that_wants_parts_still_gets_them():
    formatter = Formatter("{% for part in messages[0].content %}{{ part['text'] }}{% endfor %}", "", "")
    assert formatter(messages=[{"role": "user", "content": parts("a", "b")}]).prompt == "ab"


def test_chat_template_kwargs_reach_the_template(tiny):
    handler = Formatter("the {{ 'dog' if enable_thinking is false else 'cat' }}", "</s>", "<s>").to_chat_handler()
    llm, messages = load(tiny(), chat_handler=handler), [{"role": "user", "content": "a"}]
    assert prompt_of(llm, messages).endswith("cat")
    assert prompt_of(llm, messages, chat_template_kwargs={"enable_thinking": False}).endswith("dog")
    assert {"tools", "chat_template_kwargs"} <= inspect.signature(llm.create_chat_completion).parameters.keys()
    assert prompt_of(load(tiny(), chat_format="chatml"), messages, chat_template_kwargs={"enable_thinking": False})


@pytest.mark.parametrize(("options", "n_texts"), [({}, 3), ({"seed": -1}, 3), ({"seed": 0}, 1), ({"seed": 7}, 1)])
def test_a_new_model_is_random_unless_it_has_a_seed(tiny, options, n_texts):
    models = [llama_cpp.Llama(tiny(), n_threads=1, verbose=False, **options) for _ in range(3)]
    assert len({text(llm(PROMPTS[0], max_tokens=24, temperature=1.5)) for llm in models}) == n_texts


def test_a_loaded_state_repeats_its_replies_without_a_seed_too(tiny):
    llm = llama_cpp.Llama(tiny(), n_threads=1, verbose=False)

    def write():
        return text(llm(PROMPTS[0], max_tokens=24, temperature=1.5))

    seen = set()
    for _ in range(2):
        state, texts = llm.save_state(), [write(), write()]
        llm.load_state(state)
        assert [write(), write()] == texts
        seen |= set(texts)
    for _ in range(2):
        llm.set_seed(-1)
        seen.add(write())
    assert len(seen) == 6


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("n_prompt", [30, 200])
def test_a_cached_prompt_gives_the_logits_of_a_cold_one_bit_for_bit(tiny, n_prompt, cache):
    llm = load(tiny(), sfi=replace(SCOUTING, pool=0))
    llm.set_cache(llama_cpp.LlamaRAMCache() if cache else None)
    runs = []
    for _ in range(2):
        runs.append(seen := [])
        llm(random_tokens(n_prompt), logits_processor=[lambda _, s, seen=seen: seen.append(s.copy()) or s], **GREEDY)
        if cache:
            llm(PROMPTS[1], **GREEDY)
    np.testing.assert_array_equal(runs[0][0], runs[1][0])
    assert [scores.argmax() for scores in runs[0]] == [scores.argmax() for scores in runs[1]]


def test_so_a_real_model_writes_the_same_text(smol):
    llm = llama_cpp.Llama(smol, n_threads=1, verbose=False)
    for topic in ("a lighthouse", "tax law", "how bread rises", "a lost glove", "the tides"):
        prompt = f"The following is a long and careful essay, written for curious readers of all ages, about {topic}."
        llm.reset()
        assert text(llm(prompt, **GREEDY)) == text(llm(prompt, **GREEDY))


def expected_texts(tiny):
    return [text(load(tiny(), sfi=SMALL)(prompt, **GREEDY)) for prompt in PROMPTS]


@pytest.mark.parametrize("stream", [False, True])
def test_threads_take_turns(tiny, llm, stream):
    def ask(prompt):
        return "".join(map(text, llm(prompt, stream=True, **GREEDY))) if stream else text(llm(prompt, **GREEDY))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, PROMPTS * 3)) == expected_texts(tiny) * 3


def test_a_stream_keeps_its_turn_whichever_thread_reads_it(llm, monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE", 60)
    stream = llm(PROMPTS[0], stream=True, **GREEDY)
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as other:
        reader.submit(next, stream).result()
        waiting = other.submit(llm, PROMPTS[1], max_tokens=1)
        next(stream)
        assert llm.tokenize(b"the cat")
        assert not threading.Event().wait(0.2) and not waiting.done()
        stream.close()
        assert waiting.result(30)


@pytest.mark.parametrize("family", ["llama", "qwen35"])
@pytest.mark.parametrize("other", ["thread", "stream", "eval"])
def test_a_stream_that_nobody_reads_loses_its_turn_and_can_still_go_on(tiny, monkeypatch, family, other):
    monkeypatch.setattr(turns, "PATIENCE", 0.05)
    llm = load(tiny(family))
    expected = list(itertools.islice(llm.generate(PROMPTS[0], temp=0), 12))
    expected_logits = logits(llm)
    llm.reset()
    stream = llm.generate(PROMPTS[0], temp=0)
    tokens = list(itertools.islice(stream, 6))
    with ThreadPoolExecutor(1) as pool:
        if other == "stream":
            next(kept := llm.generate(PROMPTS[1], temp=2))
            assert kept.gi_frame
        else:
            pool.submit(llm.eval if other == "eval" else llm, PROMPTS[1]).result(30)
    assert tokens + list(itertools.islice(stream, 6)) == expected
    np.testing.assert_allclose(logits(llm), expected_logits, atol=0.02)


CALLS = {
    "__call__": (PROMPTS[0],),
    "create_chat_completion": ([{"role": "user", "content": "a"}],),
    "create_chat_completion_openai_v1": ([{"role": "user", "content": "a"}],),
    **dict.fromkeys(("create_completion", "create_embedding", "embed"), ("a",)),
    **dict.fromkeys(("detokenize", "eval", "generate"), ([300],)),
    "load_state": (None,),
    "tokenize": (b"a",),
}
HARMLESS = {"close", "from_pretrained", "logits_to_logprobs", "longest_token_prefix", "set_cache", "set_seed"}


def test_every_method_of_a_closed_model_says_so(llm):
    tokenizer, stream = llm.tokenizer(), llm(PROMPTS[0], stream=True, **GREEDY)
    next(stream)
    llm.close()
    names = {name for name, _ in inspect.getmembers(type(llm), inspect.isroutine) if not name.startswith("_")}
    for name in (names - HARMLESS) | {"__call__"}:
        with pytest.raises(RuntimeError, match="the model is closed"):
            result = getattr(llm, name)(*CALLS.get(name, ()))
            result.encode("a") if name == "tokenizer" else next(result)
    for call in (lambda: tokenizer.decode([300]), lambda: list(stream)):
        with pytest.raises(RuntimeError, match="the model is closed"):
            call()


def test_closing_waits_for_the_step_that_is_running(llm):
    inside, may_go_on = threading.Event(), threading.Event()
    processors = [lambda _, scores: (inside.set(), may_go_on.wait(30), scores)[-1]]
    with ThreadPoolExecutor(2) as pool:
        reply = pool.submit(llm, PROMPTS[0], logits_processor=processors, **GREEDY)
        assert inside.wait(30)
        closed = pool.submit(llm.close)
        assert not threading.Event().wait(0.2) and not closed.done()
        may_go_on.set()
        assert text(reply.result(30))


def test_closing_from_inside_a_call_takes_effect_when_it_ends(tiny, llm):
    processors = [lambda _, scores: (llm.close(), scores)[-1]]
    assert text(llm(PROMPTS[0], logits_processor=processors, **GREEDY)) == expected_texts(tiny)[0]
    with pytest.raises(RuntimeError, match="the model is closed"):
        llm(PROMPTS[0])
