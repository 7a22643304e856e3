"""From logits to tokens, and from tokens to text, reasoning and tool calls."""

import contextlib
import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from template_tools import BOS, CLOCK, FIRST_BYTE, HELLO, QWEN3, WEATHER, Chat, joined
from tiny_models import CHAT_TEMPLATE

from sfi_gguf.chat import native
from sfi_gguf.chat.events import Text, ToolCall, ToolCallPart
from sfi_gguf.chat.output import splitter
from sfi_gguf.chat.output.text import ReplyText
from sfi_gguf.errors import InputError

LLAMA, GPT_OSS, R1 = (
    "meta-llama-Llama-3.1-8B-Instruct",
    "openai-gpt-oss-120b",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
)
SMOL = "HuggingFaceTB-SmolLM3-3B"
FUNCTIONARY = "meetkai-functionary-medium-v3.2"
TOOLS = [WEATHER, CLOCK]
CITY = '{"city": "Zürich 🦙"}'
CALL, TIME = ("get_weather", json.loads(CITY)), ("get_time", {})
HERMES = f'<tool_call>\n{{"name": "get_weather", "arguments": {CITY}}}\n</tool_call>'
HERMES_TIME = '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>大<|end|><|start|>assistant"

REPLIES = [
    (QWEN3, "<think>\n大</think>\n\nIs 1 < 2? 🦙", ("大", "Is 1 < 2? 🦙", [])),
    (QWEN3, f"<think>\n大</think>\n\nWait.{HERMES}\n{HERMES_TIME}", ("大", "Wait.", [CALL, TIME])),
    ("Qwen-Qwen2.5-7B-Instruct", HERMES, ("", "", [CALL])),
    (
        "Qwen3.5-4B",
        "大\n</think>\n\n<tool_call>\n<function=get_weather>\n<parameter=city>\nZürich 🦙\n</parameter>\n</function>\n"
        "</tool_call>",
        ("大", "", [CALL]),
    ),
    (LLAMA, f'{{"name": "get_weather", "parameters": {CITY}}}', ("", "", [CALL])),
    (LLAMA, "In C: int main() { return 0; } and so on, for a while.", None),
    (
        "mistralai-Mistral-Nemo-Instruct-2407",
        f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {CITY}, "id": "abcDEF123"}}]',
        ("", "", [CALL]),
    ),
    ("Mistral-Small-3.2-24B-Instruct-2506", f"[TOOL_CALLS]get_weather[CALL_ID]abcDEF123[ARGS]{CITY}", ("", "", [CALL])),
    (
        "mistralai-Ministral-3-14B-Reasoning-2512",
        f"[THINK]大[/THINK]Wait.[TOOL_CALLS]get_weather[ARGS]{CITY}[TOOL_CALLS]get_time[ARGS]{{}}",
        ("大", "Wait.", [CALL, TIME]),
    ),
    (GPT_OSS, ANALYSIS + "<|channel|>final<|message|>Hi 🦙", ("大", "Hi 🦙", [])),
    (GPT_OSS, ANALYSIS + f"<|channel|>commentary to=functions.get_weather json<|message|>{CITY}", ("大", "", [CALL])),
    (CHAT_TEMPLATE, f"Wait.{HERMES}{HERMES_TIME}", ("", "Wait.", [CALL, TIME])),
    (R1, f"大</think>{HERMES}", ("大", "", [CALL])),
    (FUNCTIONARY, f"all\nWait.>>>get_weather\n{CITY}>>>get_time\n{{}}", ("", "Wait.", [CALL, TIME])),
]
IDS = [f"{i}-{name[:24]}" for i, (name, _, _) in enumerate(REPLIES)]


@pytest.fixture
def unstreamed(monkeypatch):
    """unstreamed(chat.feed, ...) parses only once the reply has ended."""

    def call(feed, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(splitter, "SHORT", 0)
            patch.setattr(splitter, "REST", 1e12)
            return feed(*arguments, **options)

    return call


@pytest.mark.parametrize(("name", "reply", "parts"), REPLIES, ids=IDS)
def test_a_reply_fed_a_byte_at_a_time_is_split(scripted, unstreamed, name, reply, parts):
    chat, parts = scripted(name), parts or ("", reply, [])
    pieces = chat.feed(reply, tools=TOOLS)
    assert joined(pieces) == joined(unstreamed(chat.feed, reply, tools=TOOLS)) == parts
    assert len([piece for piece in pieces if type(piece) is Text]) >= len(parts[1]) / 2  # it was streamed
    assert joined(chat.play(reply, tools=TOOLS)) == parts  # and the grammar allows it


@pytest.mark.parametrize(("name", "reply", "parts"), REPLIES, ids=IDS)
def test_a_cut_reply_has_no_unfinished_call(scripted, unstreamed, name, reply, parts):
    chat, (reasoning, _, calls) = scripted(name), parts or ("", reply, [])
    prompt, tokens = chat.render(tools=TOOLS), chat.tokens(reply)
    for length in range(len(tokens)):
        cut = joined(unstreamed(chat.feed, tokens[:length], prompt=prompt, complete=False))
        assert cut[2] == calls[: len(cut[2])]
        assert reasoning.startswith(cut[0].strip())
        assert "get_" not in cut[1]


@pytest.mark.parametrize(("name", "reply", "parts"), [each for each in REPLIES if each[2]], ids=lambda _: "")
def test_the_parser_sees_little_of_a_long_reply_and_splits_it_the_same(scripted, monkeypatch, name, reply, parts):
    def lengthened(text):
        return text.replace("大", "大 so x < y.\n" * 150 + "Yes").replace("Wait.", "Wait, and [see].\n" * 150 + "Go.")

    def parse(writer, request):
        if request["mode"] == "growing":
            seen.append(request["length"] - sum(stop - start for start, stop, _ in request["cuts"]))
        return real(writer, request)

    seen, real = [], native.parse
    monkeypatch.setattr(native, "parse", parse)
    monkeypatch.setattr(splitter, "KEPT", 64)
    pieces = scripted(name).feed(lengthened(reply), tools=TOOLS)
    assert joined(pieces) == (lengthened(parts[0]), lengthened(parts[1]), parts[2])
    assert max(seen) < 900
    assert max((len(piece.text) for piece in pieces if type(piece) is not ToolCall), default=0) < 40  # it was streamed


def test_a_long_reply_that_then_breaks_its_format_loses_no_text(scripted):
    reply = "So it goes. " * 400 + '<tool_call>\n{"name": "rm", "arguments": {}}\n</tool_call> and so on, for a while.'
    assert joined(scripted(QWEN3).feed(reply, tools=TOOLS)) == ("", reply, [])


def from_parts(pieces):
    """The calls whose parts are whole JSON, each as (id, name, arguments). Nothing comes among one call's parts."""
    calls = []
    for key, run in itertools.groupby(pieces, lambda piece: type(piece) is ToolCallPart and (piece.id, piece.name)):
        if key:
            with contextlib.suppress(ValueError):
                calls.append((*key, json.loads("".join(part.arguments for part in run))))
    return calls


@pytest.mark.parametrize(("name", "reply", "parts"), REPLIES, ids=IDS)
def test_a_calls_parts_add_up_to_it_and_those_of_a_cut_call_are_no_json(scripted, name, reply, parts):
    chat = scripted(name)
    prompt, plain, tokens = chat.render(tools=TOOLS, stream_calls=True), chat.render(tools=TOOLS), chat.tokens(reply)
    for length in [*range(len(tokens) - 1, 0, -5), len(tokens)]:
        asked = {"reply": tokens[:length], "complete": length == len(tokens)}
        pieces, wanted = chat.feed(prompt=prompt, **asked), chat.feed(prompt=plain, **asked)
        assert joined(pieces) == joined(wanted) and ToolCallPart not in map(type, wanted)
        calls = [piece for piece in pieces if type(piece) is ToolCall]
        assert from_parts(pieces) == [(call.id, call.name, json.loads(call.arguments)) for call in calls]
    assert not calls or len([piece for piece in pieces if type(piece) is ToolCallPart]) > len("Zürich")
    assert "[CALL_ID]" not in reply or calls[0].id == "abcDEF123"


@pytest.mark.parametrize(
    ("name", "reply", "parts"),
    [
        (QWEN3, '<think>\na</think>\n\n<tool_call>\n{"name": "rm", "arguments": {}}\n</tool_call>', ("a", 19, [])),
        (QWEN3, 'So <tool_call>\n{"name": "get_weather", "arguments": {"city', ("", 0, [])),
        (QWEN3, '<tool_call>\n{"name": "get_time", "arguments": ' + '{"a":' * 100, ("", 0, [])),
        (QWEN3, HERMES + "Done, with many more words.", ("", len(HERMES), [CALL])),
        (QWEN3, "<think>\nnever ends", ("never ends", 99, [])),
        (QWEN3, "<thi", ("", 0, [])),
        (GPT_OSS, "No channel at all, and many more words.", ("", 0, [])),
    ],
)
def test_what_does_not_parse_is_text(scripted, unstreamed, name, reply, parts):
    chat, expected = scripted(name), (parts[0], reply[parts[1] :], parts[2])
    assert joined(chat.feed(reply, tools=TOOLS)) == joined(unstreamed(chat.feed, reply, tools=TOOLS)) == expected


@pytest.mark.parametrize("name", [QWEN3, LLAMA, GPT_OSS, "Qwen3.5-4B"])
def test_streaming_changes_nothing_in_any_output(scripted, unstreamed, name):
    chat = scripted(name)
    prompt, in_parts = chat.render(tools=TOOLS), chat.render(tools=TOOLS, stream_calls=True)
    replies = [reply for of, reply, _ in REPLIES if of == name]
    words = [*replies, *re.findall(r"<[^<>]+>|[^<]{1,12}", "".join(replies)), " ", "\n", "<", "{", "\0"]

    @settings(max_examples=60)
    @given(st.lists(st.sampled_from([*map(chat.tokens, words), [FIRST_BYTE + 0xF0]]), max_size=7), st.booleans())
    def check(parts, complete):
        options = {"reply": [*itertools.chain(*parts)], "prompt": prompt, "complete": complete}
        pieces = chat.feed(**options | {"prompt": in_parts})
        assert joined(chat.feed(**options)) == joined(unstreamed(chat.feed, **options)) == joined(pieces)
        calls = [(call.id, call.name, json.loads(call.arguments)) for call in pieces if type(call) is ToolCall]
        assert [call for call in calls if call not in from_parts(pieces)] == []

    check()


def test_a_long_reply_is_parsed_for_a_small_share_of_its_time(scripted, monkeypatch):
    class Clock:  # tokens take 30 ms, and parsing 100 ns a byte
        now = parsing = 0.0
        monotonic = staticmethod(lambda: Clock.now + Clock.parsing)
        thread_time = staticmethod(lambda: Clock.parsing)

    def parse(writer, request):
        Clock.parsing += 1e-7 * request["length"]
        return {"ok": True, "text": "", "reasoning": "", "calls": [], "end": 0, "reasoning_end": 0}

    chat = scripted(QWEN3)
    writer, (token,) = chat.render().writer(), chat.tokens("<tool_response>")
    monkeypatch.setattr(splitter, "time", Clock)
    monkeypatch.setattr(native, "parse", parse)
    for _ in range(30_000):
        Clock.now += 0.03
        writer.feed(token)
    assert 0.01 < Clock.parsing / Clock.now < 0.04


@pytest.mark.parametrize("name", ["deepseek-ai-DeepSeek-V3.2", FUNCTIONARY])
@pytest.mark.parametrize("parallel", [False, True])
def test_a_reply_to_a_tools_result_is_parsed_and_can_be_a_forced_call(scripted, name, parallel):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "get_time"}}]}
    asked = {"messages": [*HELLO, call, {"role": "tool", "content": "9"}], "tools": [CLOCK]}
    asked["parallel_tool_calls"] = parallel
    chat, (start, thought) = scripted(name), ("all\n", "") if name == FUNCTIONARY else ("大</think>", "大")
    assert joined(chat.play(start + "Nine.", **asked)) == (thought, "Nine.", [])
    assert joined(chat.play(start, tool_choice="required", **asked))[2][:1] == [TIME]


def test_call_ids_are_unique(scripted):
    chat = scripted("Mistral-Small-3.2-24B-Instruct-2506")
    call = {"id": "oldOLD123", "function": {"name": "get_time"}}
    earlier = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": ""}]
    reply = "".join(f"[TOOL_CALLS]get_time[CALL_ID]{id}[ARGS]{{}}" for id in ("newNEW123", "newNEW123", "oldOLD123"))
    ids = [call.id for call in chat.feed(reply, messages=HELLO + earlier, tools=TOOLS)]
    assert ids[0] == "newNEW123"
    assert len({*ids, "oldOLD123"}) == 4
    assert all(re.fullmatch("[A-Za-z0-9]{9}", id) for id in ids)


@given(st.text("ab\n🦙", max_size=20), st.lists(st.text("ab🦙", min_size=1, max_size=4), max_size=3))
def test_text_streams_in_whole_characters_up_to_the_first_stop(text, stops):
    stream = ReplyText(stops)
    chunks = [chunk for byte in text.encode() for chunk in stream.feed(bytes([byte]))] + stream.flush()
    met = next((text[:n] for n in range(len(text) + 1) if any(stop in text[:n] for stop in stops)), None)
    expected = text if met is None else met[: min(met.find(stop) for stop in stops if stop in met)]
    assert ("".join(chunk.text for chunk in chunks), stream.stopped) == (expected, met is not None)


def test_stops_and_control_tokens(scripted):
    chat = scripted(GPT_OSS)
    reply = ANALYSIS + "<|channel|>final<|message|>a<s>b>?c"
    assert joined(chat.feed(reply, stop=">?")) == ("大", "ab", [])  # each marker's ">" was held back at first
    assert joined(chat.feed(reply, stop="<s>")) == ("大", "a", [])
    assert (
        joined(chat.feed("<think>a</think>bc", prompt=chat.template.raw("a", {"stop": ("c",)})))[1]
        == "<think>a</think>b"
    )
    with pytest.raises(InputError, match="at most 1,000 characters"):
        chat.render(stop="a" * 1001).writer()


REASONED = [
    (SMOL, "<think>\n", "\n</think>\n\n"),
    (QWEN3, "<think>\n", "\n</think>\n\n"),
    ("Qwen3.5-4B", "", "\n</think>\n\n"),
    (R1, "", "\n</think>\n\n"),
    ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]", "[/THINK]"),
    (GPT_OSS, "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]


@pytest.mark.parametrize(("name", "start", "end"), REASONED)
def test_stop_strings_apply_to_the_answer(scripted, unstreamed, name, start, end):
    chat = scripted(name)
    tokens = chat.tokens(f"{start}a\nb.{end}It is 42.\nMore")
    for stop, text in (("\n", "It is 42."), (".", "It is 42"), (">", "It is 42.\nMore"), ("b.", "It is 42.\nMore")):
        for pieces in (chat.feed(tokens, stop=stop), unstreamed(chat.feed, tokens, stop=stop)):
            assert (joined(pieces)[0].strip(), joined(pieces)[1]) == ("a\nb.", text)

    def n_written():
        writer = chat.render(stop="42").writer()
        return next(n for n, token in enumerate(tokens) if writer.feed(token) is not None and writer.stopped)

    assert n_written() == unstreamed(n_written) == len(tokens) - len(".\nMore") - 1


@pytest.mark.parametrize(("name", "start", "end"), REASONED)
def test_no_tag_leaks_from_a_reply_that_ends_early(scripted, name, start, end):
    chat = scripted(name)
    for reply in (start.strip(), start, start + "a", start + end, start + "a" + end):
        for complete in (False, True):
            assert joined(chat.feed(reply, complete=complete))[1] == "", (reply, complete)


def test_a_stop_string_does_not_cut_a_call_but_a_control_token_ends_reasoning(scripted):
    chat = scripted(QWEN3)
    assert joined(chat.feed(f"<think>\na</think>\n\n{HERMES}", tools=TOOLS, stop=["\n", "}"])) == ("a", "", [CALL])
    assert joined(chat.feed("<think>\na<|im_start|>user\nb", stop="<|im_start|>user")) == ("a", "", [])


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        (R1, "", "</think>"),
        ("MiniMax-M2", "", "</think>"),  # its prompt ends with "<think>\n"
        (QWEN3, "<think>", "</think>"),
        (GPT_OSS, "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_reasoning_is_capped_or_turned_off(scripted, name, start, end):
    def wish(reply):  # reasons for ever unless it is stopped
        before, closed, _ = reply.partition(end[: end.index(">") + 1])
        return before + end + "Yes" if closed else start + "hm" * 500

    chat = scripted(name)
    assert chat.template.can_reason
    assert joined(chat.play(wish, limit=80))[1] == ""
    assert joined(chat.play(wish, reasoning_budget=4)) == ("hmhm" + "\n" * (name != GPT_OSS), "Yes", [])
    if name not in (R1, QWEN3):
        assert chat.shown(reasoning=False) == chat.shown()  # the template ignores enable_thinking
        assert joined(chat.play(wish, reasoning=False)) == ("", "Yes", [])


@pytest.mark.parametrize(
    ("name", "start", "closing"),
    [
        (SMOL, "<think>", "\n</think>"),
        (QWEN3, "<think>", "\n</think>"),
        ("Qwen3.5-4B", "", "\n</think>"),
        (R1, "", "\n</think>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]", "[/THINK]"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"json_schema": {"const": 1}}], ids=["", "tools", "schema"])
def test_a_budget_closes_reasoning_as_its_template_does(scripted, name, start, closing, options):
    chat = scripted(name)
    chat.play(start + "hm" * 99, reasoning_budget=4, limit=20, **options)
    assert chat.written.startswith(f"{start}hmhm{closing}")


def test_a_template_is_told_not_to_reason(scripted):
    chat = scripted(QWEN3)
    for options in ({"reasoning": False}, {"template_kwargs": {"enable_thinking": False}}):
        assert chat.shown(**options) == chat.shown() + "<think>\n\n</think>\n\n"
        assert joined(chat.play("Yes", **options)) == ("", "Yes", [])
    assert not scripted(LLAMA).template.can_reason


@pytest.mark.parametrize("name", [QWEN3, CHAT_TEMPLATE])
def test_tool_choice_is_enforced(scripted, name):
    chat, both = scripted(name), HERMES + HERMES_TIME
    assert joined(chat.play(both, tools=TOOLS, parallel_tool_calls=False))[2] == [CALL]
    assert joined(chat.play(HERMES_TIME + HERMES, tools=TOOLS, tool_choice="get_time"))[2] == [TIME]
    assert [name for name, _ in joined(chat.play(both, tools=TOOLS, tool_choice="get_time"))[2]] == ["get_time"]
    _, text, calls = joined(chat.play("So. " + both, tools=TOOLS, tool_choice="none"))
    assert (text[:4], "<tool_call>" in text, calls) == ("So. ", False, [])
    assert joined(chat.play("For example, " * 99, tools=[CLOCK], tool_choice="required"))[1:] == ("", [TIME])
    assert joined(chat.play(HERMES.replace("city", "town"), tools=TOOLS))[2][0][1].keys() == {"city"}


@pytest.mark.parametrize(("name", "reply", "parts"), REPLIES, ids=IDS)
def test_tools_and_a_schema_give_a_call_or_else_the_schema(scripted, name, reply, parts):
    chat, asked = scripted(name), {"tools": TOOLS, "json_schema": {"type": "object", "required": ["name"]}}
    if parts and parts[2] and not parts[1]:
        assert joined(chat.play(reply, **asked)) == parts
    lead = "<|channel|>final<|message|>" if name == GPT_OSS else "```json" if "Ministral" in name else ""
    assert joined(chat.play(lead + '{"name": "Al"}', reasoning=False, **asked))[1:] == ('{"name": "Al"}', [])


@pytest.mark.parametrize("name", [QWEN3, LLAMA, "microsoft-Phi-3.5-mini-instruct", None])
def test_a_vocabulary_that_adds_a_space_takes_a_grammar(scripted, name):
    chat = scripted(name, add_space=True)
    assert json.loads(joined(chat.play("", json_schema={"const": [1]}, reasoning=False))[1]) == [1]
    assert joined(chat.play("", tools=[CLOCK], tool_choice="get_time", reasoning=False))[2] == [TIME]


def test_a_call_is_held_to_its_schema_after_a_long_text(scripted):
    wish = "word " * 300 + '{"name": "get_weather", "parameters": {"town": "Bern"}}'
    assert joined(scripted(LLAMA).play(wish, tools=TOOLS, limit=2_000))[2][0][1].keys() == {"city"}


def test_sampling_defaults_come_from_the_gguf_and_options_win(scripted):
    def chosen(chat, **options):
        chat.clear()
        logits, writer = chat.decode([BOS]), chat.render(**options).writer()
        logits[:] = -20
        logits[100:200] = [1 - rank / 1000 for rank in range(100)]
        return [writer.sample(chat.ctx) - 100 for _ in range(300)]

    plain = scripted(CHAT_TEMPLATE)
    own = scripted(CHAT_TEMPLATE, keys={"general.sampling.top_k": 3, "general.sampling.mirostat": 7})
    assert 30 < max(chosen(plain, seed=1)) < 40  # llama-cli's top_k and top_p
    assert set(chosen(own, seed=1)) == {0, 1, 2}
    assert set(chosen(own, seed=1, top_k=5)) == {0, 1, 2, 3, 4}
    assert set(chosen(own, temperature=0)) == {0}
    assert chosen(plain, temperature=0, presence_penalty=1)[:3] == [0, 1, 2]
    assert chosen(plain, seed=1) == chosen(plain, seed=1) != chosen(plain, seed=2)

    for last_n, period in ((0, 1), (2, 3), (None, 65), (-1, 100)):
        tokens = chosen(plain, temperature=0, presence_penalty=1, repeat_last_n=last_n)
        assert tokens[: period + 1] == [*range(period), 0]
    assert 0 < min(typical := chosen(plain, seed=1, typical_p=0.2)) < max(typical) < 30
    assert set(chosen(plain, temperature=0, typical_p=0.2)) == {0}
    assert max(chosen(plain, seed=1, mirostat=2, mirostat_tau=9)) > 40  # it takes the place of top_k
    assert {*chosen(plain, temperature=0, mirostat=1), *chosen(plain, temperature=0, mirostat=2)} == {0}
    assert set(chosen(plain, seed=1, mirostat=2, mirostat_tau=0, mirostat_eta=0)) == {0}


def test_a_real_model_makes_a_forced_call_and_follows_a_schema(smol, caplog):
    chat = Chat(smol, n_ctx=512)

    def reply(question, **options):
        prompt = chat.render([{"role": "user", "content": question}], temperature=0, **options)
        writer, pieces, tokens = prompt.writer(), [], prompt.tokens
        chat.clear()
        for _ in range(60):
            chat.decode(tokens)
            tokens = [writer.sample(chat.ctx)]
            if chat.weights.is_end(tokens[0]):
                return pieces + writer.finish(True)
            pieces += writer.feed(tokens[0])
        pytest.fail(f"the reply did not end: {pieces}")

    (call,) = reply("What is the weather in Paris?", tools=[WEATHER], tool_choice="get_weather")
    assert call == ToolCall(call.id, "get_weather", '{"city": "Paris"}')
    assert "has no tools" in caplog.text
    schema = {"properties": {"capital": {"type": "string"}}, "required": ["capital"]}
    assert json.loads(joined(reply("What is the capital of France?", json_schema=schema))[1]) == {"capital": "Paris"}
    chat.close()
