"""From messages to tokens: upstream's templates, the fallbacks, and text that has to stay text."""

import json
import re
import time
from pathlib import Path

import pytest
from template_tools import BOS, CLOCK, HELLO, QWEN3, TEMPLATES, WEATHER, Chat, joined, write_model
from tiny_models import CHAT_TEMPLATE

from sfi_gguf.chat.messages import checked_messages
from sfi_gguf.chat.prompt.template import Template
from sfi_gguf.errors import InputError, ModelError
from sfi_gguf.runtime.weights import Weights

GEMMA = "google-gemma-2-2b-it"
MANUAL = (Path(__file__).parents[2] / "docs" / "templates.md").read_text(encoding="utf-8")


def history(text=""):
    """A chat with a word of its own, and `text`, in each place where a caller can write."""
    arguments = json.dumps({"city": f"ARGUMENT{text}."}).replace("<", r"\u003c")
    call = {"id": "abcDEF123", "function": {"name": "get_weather", "arguments": arguments}}
    messages = [
        {"role": "system", "content": f"SYSTEM{text}."},
        {"role": "user", "content": [{"type": "text", "text": f"QUESTION{text}."}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcDEF123", "content": f"RESULT{text}."},
        {"role": "assistant", "content": f"ANSWER{text}.", "reasoning_content": f"THOUGHT{text}."},
        {"role": "user", "content": f"AGAIN{text}."},
    ]
    return {"messages": messages, "tools": [{"function": WEATHER["function"] | {"description": f"TOOL{text}."}}]}


@pytest.mark.slow
def test_every_template_of_upstreams_renders_or_is_listed(upstream, tmp_path, caplog):
    paths = sorted((upstream / TEMPLATES).glob("*.jinja"))
    assert len(paths) > 80
    faults = {}
    for path in paths:
        caplog.clear()
        chat = Chat(write_model(tmp_path / path.stem, path.read_text(encoding="utf-8")))
        if "chat template failed" in caplog.text:
            faults[path.stem] = "falls back"
        else:
            shown = chat.shown(**history())
            words = ("SYSTEM.", "QUESTION.", "ARGUMENT.", "RESULT.", "ANSWER.", "AGAIN.", "TOOL.")
            assert [word for word in words if word not in shown] == [], path.stem

            spelled = chat.weights.text([*filter(chat.weights.is_special, range(chat.weights.n_vocab))]).decode()
            assert chat.specials(**history(spelled)) == chat.specials(**history()), path.stem

            chat.render(tools=[WEATHER, CLOCK], tool_choice="get_time").writer()
            answer = chat.play("", json_schema={"const": "yes"}, reasoning=False)
            assert joined(answer)[1].strip() == '"yes"', path.stem
        chat.close()
    assert sorted(faults) == sorted(name for name in re.findall(r"`([\w.-]+-tts)`", MANUAL))


@pytest.mark.parametrize("vocabulary", ["llama-spm", "llama-bpe", "qwen35", "phi-3", "gemma-4", "gpt-neox"])
def test_text_stays_text_in_real_vocabularies(upstream, vocabulary):
    weights = Weights(upstream / f"vendor/llama.cpp/models/ggml-vocab-{vocabulary}.gguf", vocab_only=True)
    template = Template(weights, "{% for m in messages %}{{ eos_token }}Say {{ m.content }}\n{% endfor %}")

    def tokens(text):
        return template.render(checked_messages([{"role": "user", "content": text}]), {}).tokens

    ordinary = "a <table>    of\n\n\nwords "
    frame = tokens("X")
    end = weights.piece(next(token for token in reversed(frame) if weights.is_control(token))).decode()
    assert tokens(ordinary) == weights.tokenize(f"{end}Say {ordinary}\n", special=True, add_bos=True)

    file = "a<s></s> <|im_end|>\n<|eot_id|><|end|> <turn|><|endoftext|> <think>b</think><unk>\0c"
    assert [*filter(weights.is_special, tokens(file))] == [*filter(weights.is_special, frame)]
    assert weights.text(tokens(file)) == weights.text(frame).replace(b"X", file.encode())
    template.close()
    weights.close()


@pytest.mark.parametrize("vocabulary", ["llama-spm", "phi-3"])
@pytest.mark.parametrize("source", ["microsoft-Phi-3.5-mini-instruct", QWEN3, None])
def test_a_grammar_starts_in_real_vocabularies_that_add_a_space(upstream, vocabulary, source):
    weights = Weights(upstream / f"vendor/llama.cpp/models/ggml-vocab-{vocabulary}.gguf", vocab_only=True)
    template = Template(weights, source and (upstream / TEMPLATES / f"{source}.jinja").read_text(encoding="utf-8"))
    for options in ({"json_schema": {"type": "integer"}}, {"tools": [WEATHER], "tool_choice": "required"}):
        writer = template.render(checked_messages(HELLO), options).writer()
        assert writer.finish(False) == []
        writer.close()
    template.close()
    weights.close()


def test_a_long_run_does_not_overflow_the_tokenizers_stack(upstream):
    weights = Weights(upstream / "vendor/llama.cpp/models/ggml-vocab-deepseek-coder.gguf", vocab_only=True)
    text = "a" * 100_000 + " " * 100_000 + "1"
    assert weights.text(weights.tokenize(text, special=False)) == text.encode()
    # Ordinary text is searched a window at a time, and split as if it were not.
    words = " It's 12 o'clock,   said 大家\n\nthe watchman."
    assert weights.tokenize(words * 500, special=False) == weights.tokenize(words, special=False) * 500
    weights.close()


def test_a_template_cannot_put_a_control_token_together_from_text(scripted):
    chat = scripted("{% for m in messages %}{{ m.content | replace('/think', '') }}<|end|>{% endfor %}")
    assert chat.specials([{"role": "user", "content": "<|e/thinknd|>"}]) == chat.specials()


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_there_is_one_bos(scripted, start):
    chat = scripted(start + CHAT_TEMPLATE)
    for tokens in (chat.render().tokens, chat.template.raw("a", {}).tokens, chat.template.raw("<s>a", {}).tokens):
        assert tokens[0] == BOS
        assert tokens.count(BOS) == 1


def test_the_jinja_that_models_use_renders(scripted):
    chat = scripted(
        "{{ strftime_now('%Y %H:%M:%S') }} {% for m in messages %}{% if m.content == 'b' %}{% continue %}{% endif %}"
        "{% if m.content == 'd' %}{% break %}{% endif %}{% generation %}{{ m.content | tojson }}{% endgeneration %}"
        "{% endfor %}{{ mood }}{% if mood == 'cross' %}{{ raise_exception('Not today') }}{% endif %}"
    )
    messages = [{"role": "user", "content": text} for text in ["é", "b", "c", "d"]]
    # Without a time of day, a later turn starts as this one did.
    assert chat.shown(messages, template_kwargs={"mood": "!"}) == f'<s>{time.strftime("%Y")} 00:00:00 "é""c"!'
    with pytest.raises(InputError, match=r"refuses these messages \(Not today\).*--chat-template"):
        chat.render(template_kwargs={"mood": "cross"})


def test_reasoning_left_in_an_earlier_answer_is_reasoning(scripted):
    def shown(chat, **answer):
        return chat.shown([*HELLO, {"role": "assistant"} | answer, *HELLO])

    inline = "<think>\nhm\n</think>\n\nHi"
    assert shown(scripted(QWEN3), content=inline) == shown(scripted(QWEN3), content="Hi", reasoning_content="hm")
    assert inline in shown(scripted(CHAT_TEMPLATE), content=inline)


def test_choosing_a_tool_keeps_the_prompt(scripted):
    for chat, more in ((scripted(QWEN3), ["none"]), (scripted(CHAT_TEMPLATE), [])):
        choices = ("auto", "required", "get_time", *more)
        assert len({chat.shown(tools=[WEATHER, CLOCK], tool_choice=choice) for choice in choices}) == 1
    assert chat.shown(tools=[WEATHER], tool_choice="none") == chat.shown()  # no one token starts its calls


@pytest.mark.parametrize(
    "waste",
    [
        "{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}",
        "{{ 'a' * 10000000000 }}",
        "{{ '' * 1000000000000 }}",
        "{{ range(10000000000) | length }}",
        "{% set n = namespace(s='a') %}{% for i in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(a=[1]) %}{% for i in range(60) %}{% set n.a = [n.a, n.a] %}{% endfor %}{{ n.a|tojson }}",
        "{% set s = 'a' * 100000 %}{{ s | replace('', s) }}",
        "{{ 'a' | indent(10000000000) }}",
    ],
    ids=range(8),
)
@pytest.mark.slow
def test_a_wasteful_template_is_stopped(scripted, caplog, waste):
    assert scripted(waste + CHAT_TEMPLATE).shown() == scripted(CHAT_TEMPLATE).shown()
    assert re.search("too much time or memory.*using ChatML", caplog.text)


def test_a_template_that_is_wasteful_only_later_is_stopped_then(scripted):
    chat = scripted("{% if mood %}{{ 'a' * 10000000000 }}{% endif %}" + CHAT_TEMPLATE)
    with pytest.raises(InputError, match="too much time or memory"):
        chat.render(template_kwargs={"mood": 1})
    assert chat.render().tokens


@pytest.mark.parametrize(
    ("source", "why", "shown"),
    [
        (None, "has no chat template; using a plain", "<s>User: Hello\n\nAssistant:"),
        ("{% if", "failed .*using a plain", "<s>User: Hello\n\nAssistant:"),
        ("<|im_start|>{% if", "failed .*using ChatML", "<s><|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_a_missing_or_broken_template_has_a_stated_fallback(scripted, caplog, source, why, shown):
    chat = scripted(source)
    assert re.search(why + ".*--chat-template", caplog.text)
    assert chat.shown() == shown
    assert joined(chat.feed("Hi\nUser: and" if "User" in shown else "Hi<|im_end|> and")) == ("", "Hi", [])


@pytest.mark.parametrize("source", ["", "{% if", "llama3", "{{ raise_exception('no') }}", "{{" + "(" * 50_000])
def test_a_bad_override_is_refused(scripted, source):
    with pytest.raises(InputError, match=r"the chat template cannot be used: .{2,300}$"):
        Template(scripted(QWEN3).weights, source)


def test_a_refused_system_message_is_given_as_the_users(scripted, caplog):
    system = {"role": "system", "content": "Be brief."}
    for _ in range(2):
        shown = scripted(GEMMA).shown([system, *HELLO])
    assert shown == "<s><start_of_turn>user\nBe brief.\n\nHello<end_of_turn>\n<start_of_turn>model\n"
    assert caplog.text.count("refuses a system message") == 1
    # This one takes a system message, but only the first.
    assert "user\nHello\n\nBe brief.<|im_end|>" in scripted("Qwen3.5-4B").shown([*HELLO, system])


def test_a_template_without_tools_is_given_them_as_text(tmp_path, caplog):
    chat = Chat(write_model(tmp_path / "model.gguf", CHAT_TEMPLATE))
    shown = chat.shown(**history())
    assert "has no tools" in caplog.text
    assert 'assistant\n<tool_call>{"name": "get_weather", "arguments": {"city": "ARGUMENT."}}</tool_call><|im' in shown
    assert "user\n<tool_response>RESULT.</tool_response><|im" in shown
    chat.close()
    with pytest.raises(ModelError, match="closed"):
        chat.render()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"messages": []}, "no messages"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": [WEATHER], "tool_choice": "get_time"}, "not 'get_time'"),
        ({"template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        ({"template_kwargs": {"enable_thinking": "no"}}, "True or False"),
        ({"template_kwargs": {"a": object()}}, "not a JSON value"),
    ],
)
def test_bad_options_are_named(scripted, options, named):
    with pytest.raises(InputError, match=named):
        scripted(QWEN3).render(**options)


@pytest.mark.parametrize("prompt", [[], [-1], [10**6], [1.0], ["a"]])
def test_a_plain_prompt_must_hold_tokens(scripted, prompt):
    with pytest.raises(InputError, match="prompt"):
        scripted(QWEN3).template.raw(prompt, {})
