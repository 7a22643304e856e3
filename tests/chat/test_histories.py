"""Each text in a history is in the prompt, or the request is refused with the cause."""

import json
import random
import re
from functools import partial

import pytest
from chat_tools import open_model, words
from template_tools import HELLO, TEMPLATES, WEATHER, Chat, write_model

from sfi_gguf import InputError

NEMO, LLAMA = "mistralai-Mistral-Nemo-Instruct-2407", "meta-llama-Llama-3.1-8B-Instruct"
SENT = ("SSU", "SUASU", "SUCR", "SUU", "UCRU", "UDRR", "UTR", "UTRAU", "SUCRCRAU", "AU")
ODD = {
    "name": "odd",
    "description": "W0x",
    "parameters": {
        "properties": {
            "W1x": {"type": "array", "description": "W2x"},
            "W3x": {"type": ["string", "null"], "description": "W4x"},
            "type": {"type": "string", "description": "W5x"},
            "W6x": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        }
    },
}


def history(shape, id_of=lambda word: f"call_0123456789abcdef{word}"):
    """S, U, A and R are the four roles. C is a call, D two, and T a call with a text. Each text is a word W...x."""
    messages, open_ids = [], []
    for at, kind in enumerate(shape):
        role = {"S": "system", "U": "user", "R": "tool"}.get(kind, "assistant")
        message = {"role": role, "content": None if kind in "CD" else f"W{at}x"}
        for n in range((kind in "CDT") + (kind == "D")):
            function = {"name": "get_weather", "arguments": json.dumps({"city": f"W{at}c{n}x"})}
            open_ids.append(id_of(f"{at}{n}"))
            message.setdefault("tool_calls", []).append({"id": open_ids[-1], "function": function})
        if kind == "R":
            message["tool_call_id"] = open_ids.pop(0) if open_ids else None
        messages.append(message)
    return messages


def lost(given, shown):
    return [word for word in re.findall(r"W\w+x", json.dumps(given)) if word not in shown]


@pytest.mark.slow
def test_every_template_shows_every_text(upstream, tmp_path, caplog):
    rng, n_refused = random.Random(0), 0
    for path in sorted((upstream / TEMPLATES).glob("*.jinja")):
        chat = Chat(write_model(tmp_path / path.stem, path.read_text(encoding="utf-8")))
        for shape in SENT:
            messages = history(shape)
            assert lost(messages, chat.shown(messages, tools=[WEATHER] if "R" in shape else None)) == [], path.stem
        for _ in range(6):
            messages = history(rng.choices("SUUAACDTRR", k=rng.randint(1, 7)), rng.choice([str, lambda _: None]))
            try:
                assert lost(messages, chat.shown(messages, tools=rng.choice([[], [WEATHER]]))) == [], path.stem
            except InputError as error:
                assert re.search(r"refuses these messages \(.+\)", str(error))
                n_refused += 1
        caplog.clear()
        assert lost(ODD, chat.shown(tools=[ODD])) == [], path.stem
        assert "cannot show" not in caplog.text or "command-r-plus" in path.stem, path.stem
        chat.close()
    assert n_refused < 10


@pytest.mark.parametrize("name", [NEMO, LLAMA, "openai-gpt-oss-120b"])
@pytest.mark.parametrize("id_of", ["call_0123456789abcdef{}".format, lambda _: None])
def test_calls_keep_the_models_own_form_and_their_results(scripted, caplog, name, id_of):
    shown = scripted(name).shown(history("UDRR", id_of), tools=[WEATHER])
    assert "system message" not in caplog.text
    if name == NEMO:
        ids = re.findall(r'id": "(\w+)"', shown)
        assert (ids[:2], len(set(ids))) == (ids[2:], 2)
    else:
        assert re.findall(r"W\w+x", shown) == ["W0x", "W1c0x", "W2x", "W1c1x", "W3x"]


@pytest.mark.parametrize("name", ["HuggingFaceTB-SmolLM3-3B", "google-gemma-2-2b-it", LLAMA, "Qwen3.5-4B"])
def test_a_repair_leaves_the_start_cached(scripted, name):
    before, after = (scripted(name).shown(history(shape)) for shape in ("SSU", "SSUASU"))
    assert after.startswith(before[: before.index("W2x")])


@pytest.mark.parametrize("name", [NEMO, LLAMA, "openai-gpt-oss-120b", "google-gemma-2-2b-it"])
def test_one_odd_round_in_a_long_loop_is_noticed(scripted, name):
    for odd in ("TR", "DRR", "CRS"):
        messages = history("SU" + "CR" * 9 + odd + "CR" * 9)
        assert lost(messages, scripted(name).shown(messages, tools=[WEATHER])) == []


def test_a_text_that_cannot_be_shown_is_named(scripted):
    with pytest.raises(InputError, match=r"leave out some of messages\[0\]"):
        scripted("{{ messages[-1].content }}").render([*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO])


def test_a_long_tool_loop_loses_its_oldest_results_first_and_then_its_calls(tiny):
    messages, cached, seen = history("SU"), [], set()
    with open_model(tiny(), n_ctx=4096) as model:
        responder = model._responder
        for turn in range(40):
            call = {"id": str(turn), "function": {"name": "f", "arguments": {"n": f"C{turn}x"}}}
            result = {"role": "tool", "tool_call_id": str(turn), "content": f"R{turn}x {words(200, turn)}"}
            messages += [{"role": "assistant", "tool_calls": [call]}, result]
            task = responder.scheduler.call(partial(responder.chat_task, messages, {"overflow": "drop"}))
            calls, results = ([*map(int, re.findall(rf"{kind}(\d+)x", task.prompt.text))] for kind in "CR")
            assert lost(messages[:2], task.prompt.text) == []
            assert (calls, results) == ([*range(calls[0], turn + 1)], [*range(results[0], turn + 1)])
            assert calls[0] == 0 or results == [turn]
            assert task.n_dropped == calls[0] + results[0]
            seen.add((calls[0] > 0, results[0] > 0))
            cached.append(results[0])
    assert seen == {(False, False), (False, True), (True, True)}
    assert len(set(cached[:14])) <= 4  # one cut serves several turns


def test_a_real_model_is_held_to_its_tool_choice(granite):
    with open_model(granite, n_ctx=512) as model:

        def ask(text, choice):
            asked = {"tools": [WEATHER], "tool_choice": choice, "temperature": 0, "max_tokens": 24}
            return model.respond([{"role": "user", "content": text}], **asked).result()

        required, none = ask("Write an example", "required"), ask("What is the weather in Oslo?", "none")
    assert (required.text, required.finish_reason) == ("", "tool_calls")
    assert re.fullmatch(r"[^<>{}]{40,}", none.text) and none.cached_tokens > 100
