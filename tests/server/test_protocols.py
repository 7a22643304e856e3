"""Each protocol through its own official client, on that client's default settings."""

import base64
import json
import logging
from contextlib import closing

import anthropic
import numpy as np
import ollama
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from server_tools import CALLS, CHAT, CITY, TEXT, TOOLS, Spy, events_of, serving, user
from wired_models import MARKERS

from sfi_gguf import Model
from sfi_gguf.engine import kv_file
from sfi_gguf.server.protocols import store

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

A, B, C = MARKERS[:3]
NAMES = [name for name, _ in CALLS]
FLAT_TOOLS = [{"type": "function", "name": name, "parameters": CITY} for name in NAMES]
CLAUDE_TOOLS = [{"name": name, "input_schema": CITY, "cache_control": {"type": "ephemeral"}} for name in NAMES]
SEVEN = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
either_way = pytest.mark.parametrize("stream", [False, True])


def gpt(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")


def claude(server, key="unused"):
    return anthropic.Anthropic(base_url=server.url, api_key=key)


def respond(server, stream, **fields):
    if not stream:
        return gpt(server).responses.create(model="any", **fields)
    with gpt(server).responses.stream(model="any", **fields) as events:
        return events.get_final_response()


def message(server, stream, **fields):
    fields = {"model": "any", "max_tokens": 64, **fields}
    if not stream:
        return claude(server).messages.create(**fields)
    with claude(server).messages.stream(**fields) as events:
        return events.get_final_message()


@either_way
def test_responses_with_reasoning_and_tools(agent, stream):
    question = user(f"Weather and time? {stream}")
    first = respond(agent, stream, input=question, tools=[*FLAT_TOOLS, {"type": "web_search"}], instructions="Hm.")
    thought, _, *calls = first.output
    assert (thought.content[0].text.strip(), first.output_text.strip()) == ("Two cities.", "Looking.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "12"} for call in calls]
    same = {"tools": FLAT_TOOLS, "instructions": "Hm."}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    seconds = [
        respond(agent, stream, input=results, previous_response_id=first.id, **same),
        respond(agent, stream, input=[*question, *first.output, *results], store=False, **same),
        respond(agent, stream, input=[*question, *references, *results], **same),
    ]
    assert len({second.usage.input_tokens for second in seconds}) == 1
    assert seconds[0].usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_responses_and_their_events_fit_openais_types(agent):
    sent = {"input": "Hi", "tools": FLAT_TOOLS}
    Response.model_validate(agent.ask("/v1/responses", sent).json)
    events = events_of(agent.ask("/responses", sent | {"stream": True}).data)
    typed = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event.sequence_number for event in typed] == list(range(len(typed)))
    assert [event.item for event in typed if event.type == "response.output_item.done"] == typed[-1].response.output


def test_a_cut_response_and_a_structured_one(marker):
    cut = respond(marker, False, input=A, max_output_tokens=3, text={"verbosity": "low"}, include=[])
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", A * 3)
    wanted = {"format": {"type": "json_schema", "name": "seven", "schema": SEVEN}}
    assert json.loads(respond(marker, True, input=A, text=wanted).output_text) == {"n": 7}


def test_the_store_is_bounded_and_can_be_declined(marker, monkeypatch):
    monkeypatch.setattr(store, "MAX_RESPONSES", 2)
    responses = gpt(marker).responses
    ids = [
        responses.create(model="", input=A, max_output_tokens=1, store=kept).id for kept in (True, True, True, False)
    ]
    assert responses.retrieve(ids[1]).output_text == A
    responses.delete(ids[2])
    for gone in (ids[0], ids[2], ids[3]):
        with pytest.raises(openai.BadRequestError, match="previous response is not stored"):
            responses.create(model="", input="More", previous_response_id=gone)
    monkeypatch.setattr(store, "MAX_BYTES", 5000)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(responses.create(model="", input="a" * 5000, max_output_tokens=1).id)


@pytest.fixture
def caching(marker_model, tmp_path, monkeypatch):
    """A server's responses, with a prompt cache in `tmp_path`."""
    monkeypatch.setattr(kv_file, "KEEP_FREE", 0)
    with Model(marker_model.path, n_ctx=8192, n_threads=1, cache_dir=tmp_path) as model, serving(model) as server:
        yield server


def entries(server, folder):
    """Once all that earlier requests store is stored: a short reply waits for that."""
    server.chat("Hi")
    return set(folder.glob("*.sfi-kv"))


@either_way
@pytest.mark.parametrize("place", ["input", "instructions", "file"])
@pytest.mark.slow
def test_a_deleted_response_leaves_the_prompt_cache_unless_another_holds_its_text(caching, tmp_path, stream, place):
    diary, responses = "It rained. " * 110, gpt(caching).responses
    file = {"type": "input_file", "filename": "diary", "file_data": base64.b64encode(diary.encode()).decode()}
    fields = {"input": {"input": diary}, "instructions": {"instructions": diary, "input": "Why?"}}
    fields = fields.get(place, {"input": user([file])}) | {"max_output_tokens": 2}
    respond(caching, False, input=B + "A manual. " * 120, max_output_tokens=1)
    others = entries(caching, tmp_path)
    first, second = (responses.create(model="", stream=stream, **fields) for _ in range(2))
    first, second = (list(each)[-1].response if stream else each for each in (first, second))
    responses.delete(first.id)
    assert len(entries(caching, tmp_path)) == len(others) + 1 == 2
    responses.delete(second.id)
    assert set(tmp_path.iterdir()) == others


def test_so_does_one_that_is_deleted_while_another_with_its_text_is_running(caching, tmp_path):
    responses, text = gpt(caching).responses, A + "It rained. " * 110
    first = responses.create(model="", input=text, max_output_tokens=1)
    with responses.create(model="", input=text, stream=True) as running:
        next(event for event in running if event.type == "response.output_text.delta")
        responses.delete(first.id)
    caching.wait_for_requests(0)
    assert entries(caching, tmp_path) == set()


@either_way
def test_anthropic_with_thinking_and_tools(agent, stream):
    same = {"tools": CLAUDE_TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}

    def system(salt):
        return [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {salt}", "Be brief.")]

    question = user(f"Weather and time? {stream}")
    first = message(agent, stream, messages=question, system=system(1), **same)
    thought, text, *calls = first.content
    assert (thought.thinking.strip(), text.text.strip(), first.stop_reason) == ("Two cities.", "Looking.", "tool_use")
    assert [(call.name, call.input) for call in calls] == CALLS

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "12"} for call in calls]
    messages = [*question, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    usage = message(agent, stream, messages=messages, system=system(2), **same).usage
    assert usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.cache_read_input_tokens
    counted = claude(agent).messages.count_tokens(model="any", messages=question, system="Be brief.", **same)
    assert counted.input_tokens == first.usage.input_tokens + first.usage.cache_read_input_tokens


@either_way
def test_anthropics_endings_and_prefill(marker, stream):
    cut = message(marker, stream, messages=user(A), max_tokens=2)
    assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == (A * 2, "max_tokens", 2)
    stopped = message(marker, stream, messages=user(A), stop_sequences=[A * 2])
    assert (stopped.content, stopped.stop_reason, stopped.stop_sequence) == ([], "stop_sequence", A * 2)
    wanted = {"format": {"type": "json_schema", "schema": SEVEN}}
    started = [*user(A), {"role": "assistant", "content": '{"n":'}]
    assert "".join(message(marker, stream, messages=started, output_config=wanted).content[0].text.split()) == "7}"


@pytest.mark.slow
def test_anthropics_key_errors_and_default(marker_model):
    spy = Spy(marker_model)
    with serving(spy, api_key="secret") as server:
        assert [model.display_name for model in claude(server, "secret").models.list()] == ["marker"]
        claude(server, "secret").messages.create(model="any", max_tokens=1, messages=user(A))
        assert spy.options[0]["reasoning"] is False
        with pytest.raises(anthropic.AuthenticationError) as caught:
            claude(server, "secre").models.list()
        assert caught.value.body["error"]["type"] == "authentication_error" and caught.value.body["type"] == "error"
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 9\d+ tokens > 8192 maximum"):
            claude(server, "secret").messages.create(model="any", max_tokens=1, messages=user("a" * 9000))
        with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\], its type is not supported"):
            claude(server, "secret").messages.create(model="any", max_tokens=1, messages=user([{"type": "smell"}]))


@either_way
def test_ollama_with_thinking_and_tools(agent, stream):
    def chat(messages):
        answer = ollama.Client(agent.url).chat("any", messages, tools=TOOLS, stream=stream, options={"num_ctx": 2})
        return list(answer) if stream else [answer]

    lines = chat(user("Weather?"))
    said = {
        key: "".join(line.message[key] or "" for line in lines if key in line.message)
        for key in ("thinking", "content")
    }
    calls = [call for line in lines for call in line.message.tool_calls or ()]
    assert [text.strip() for text in said.values()] == ["Two cities.", "Looking."]
    assert [(call.function.name, call.function.arguments) for call in calls] == CALLS
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    results = [{"role": "tool", "tool_name": name, "content": "12"} for name in NAMES]
    again = chat([*user("Weather?"), {"role": "assistant", "tool_calls": calls, **said}, *results])
    assert again[-1].prompt_eval_count > lines[-1].prompt_eval_count + 100


def test_ollamas_other_routes(marker, agent):
    client, short = ollama.Client(marker.url), {"num_predict": 3}
    plain, raw = (client.generate("any", A, options=short, raw=raw, logprobs=True) for raw in (False, True))
    assert (plain.response, plain.done_reason, raw.response, len(raw.logprobs)) == (A * 3, "length", A * 3, 3)
    assert raw.prompt_eval_count == 2 < plain.prompt_eval_count
    assert client.generate("any", "a", suffix=B, options=short).response == B * 3
    assert json.loads(client.generate("any", A, format=SEVEN).response) == {"n": 7}
    assert client.generate("any").done_reason == client.chat("any").done_reason == "load"
    assert (
        [model.model for model in client.list().models] == [model.model for model in client.ps().models] == ["marker"]
    )
    shown = ollama.Client(agent.url).show("any")
    assert (shown.capabilities, shown.modelinfo["llama.context_length"]) == (["completion", "tools", "thinking"], 8192)
    assert marker.ask("/api/version").json["version"]
    with pytest.raises(ollama.ResponseError, match="temperature must be"):
        client.generate("any", A, options={"temperature": -1})


def test_embeddings(marker, agent):
    vectors = np.array([item.embedding for item in gpt(marker).embeddings.create(model="any", input=[A, B, A]).data])
    assert np.allclose(np.diag(similar := vectors @ vectors.T), 1) and similar[0, 2] > 0.999 > similar[0, 1]
    client = ollama.Client(marker.url)
    assert np.allclose(client.embed("any", [A, B]).embeddings, vectors[:2])
    assert np.allclose(client.embeddings("any", B).embedding, vectors[1])
    assert client.embed("any", "a" * 9000).prompt_eval_count == 2048
    assert len(client.embed("any", A, dimensions=8).embeddings[0]) == 8
    assert marker.ask("/v1/embeddings", {"input": "a" * 9000}).refusal == (400, "context_length_exceeded")
    assert "check_embedding_ctx_length" in marker.ask("/v1/embeddings", {"input": [[1]]}).json["error"]["message"]
    assert agent.ask("/v1/embeddings", {"input": "a"}).refusal == (400, "no_embedding_model")


def test_an_input_is_cut_only_as_truncate_says_and_the_log_tells(marker, caplog):
    assert marker.ask("/api/embed", {"input": [A, "a" * 2040]}).status == 200
    refusal = marker.ask("/api/embed", {"input": "a" * 3000, "truncate": False})
    assert (refusal.status, "the model embeds at most 2,048" in refusal.json["error"]) == (400, True)
    assert "cut" not in caplog.text
    assert marker.ask("/api/embed", {"input": ["a" * 3000, A, "b" * 3000]}).status == 200
    assert marker.ask("/api/embeddings", {"prompt": "a" * 3000}).status == 200
    assert [message for message in caplog.messages if "cut" in message] == [
        f"an embedding request had {share} inputs cut to 2,048 tokens" for share in ("2 of its 3", "1 of its 1")
    ]


def test_several_choices_with_logprobs_and_a_bias(marker):
    create, b = gpt(marker).chat.completions, marker.ask("/tokenize", {"content": B}).json["tokens"][0]
    asked = {"model": "any", "messages": user(A), "n": 2, "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    whole = create.create(**asked)
    assert (whole.usage.completion_tokens, [choice.index for choice in whole.choices]) == (6, [0, 1])
    first = whole.choices[1].logprobs.content[0]
    assert (first.token, bytes(first.bytes), len(first.top_logprobs)) == (A, A.encode(), 2)
    streamed = [choice for chunk in create.create(**asked, stream=True) for choice in chunk.choices]
    assert [choice.index for choice in streamed if choice.logprobs] == [0, 0, 0, 1, 1, 1]
    assert create.create(**asked, logit_bias={b: 100}).choices[0].message.content == B * 3


def test_a_list_of_prompts_and_a_suffix(marker, agent):
    create = gpt(marker).completions.create
    answer = create(model="any", prompt=[A, B], n=2, max_tokens=2, logprobs=0)
    assert [choice.text for choice in answer.choices] == [A * 2, A * 2, B * 2, B * 2]
    assert (answer.usage.prompt_tokens, answer.choices[2].logprobs.text_offset) == (4, [0, 1])
    assert create(model="any", prompt="a", suffix=C, max_tokens=1).choices[0].text == C
    assert "fill-in-the-middle" in agent.ask(TEXT, {"prompt": "a", "suffix": "b"}).json["error"]["message"]


def test_choices_with_a_seed_differ_and_repeat(marker):
    def texts():
        choices = marker.ask(TEXT, {"prompt": "a", "n": 3, "seed": 1, "temperature": 2}).json["choices"]
        return [choice["text"] for choice in choices]

    assert texts() == texts() and len(set(texts())) == 3


def test_a_file_is_read_in_each_protocol(marker_model):
    data = base64.b64encode(f"<!doctype html><html><body><p>{C}</p></body></html>".encode()).decode()
    file = {"filename": "page.html", "file_data": f"data:text/html;base64,{data}"}
    document = {"type": "document", "title": "page.html", "source": {"type": "base64", "data": data}}
    spy = Spy(marker_model)
    with serving(spy, defaults={"max_tokens": 1, "temperature": 0}) as server:
        assert server.chat([{"type": "file", "file": file}, {"type": "text", "text": "So?"}]).text == C * 4
        assert respond(server, False, input=user([{"type": "input_file", **file}])).output_text == C
        assert message(server, False, messages=user([document]), max_tokens=1).content[0].text == C
        for bad in ({"file_id": "a"}, {"file_data": "é"}, {"file_data": "AAAA"}):
            assert server.chat([{"type": "file", "file": bad}]).refusal == (400, "invalid_value")
    assert [[(d.name, d.text.strip()) for d in given["documents"]] for given in spy.options] == [[("page.html", C)]] * 3


def test_llama_servers_routes(marker):
    prompt = marker.ask("/apply-template", {"messages": user(A)}).json["prompt"]
    tokens = marker.ask("/tokenize", {"content": prompt, "add_special": True}).json["tokens"]
    timings = marker.chat(A).json["timings"]
    assert len(tokens) == timings["prompt_n"] + timings["cache_n"]
    assert marker.ask("/detokenize", {"tokens": tokens[1:]}).json["content"] == prompt
    pieces = marker.ask("/tokenize", {"content": "aé", "with_pieces": True}).json["tokens"]
    assert [token["piece"] for token in pieces] == ["a", [0xC3], [0xA9]]
    assert marker.ask("/detokenize", {"tokens": [-1]}).refusal == (400, "invalid_value")

    sent = {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": B}], "n_predict": 2, "n_indent": 4}
    assert marker.ask("/infill", sent).json["content"] == B * 2
    *lines, _ = marker.ask("/completion", {"prompt": A, "n_predict": 2, "stream": True}).data.split(b"\n\n")
    assert [(e["content"], e["stop"]) for e in (json.loads(line[6:]) for line in lines)] == [(A, False)] * 2 + [
        ("", True)
    ]
    assert marker.chat(A, grammar='root ::= "no"').text == "no"
    assert marker.ask("/completion", {"prompt": A, "json_schema": {"const": 5}}).json["content"] == "5"
    assert marker.ask("/props").json["default_generation_settings"]["n_ctx"] == 8192
    page = marker.ask("/").data.decode()
    assert "serves marker" in page and f"{marker.url}/v1\n" in page and "POST /api/chat" in page


def test_the_log_says_where_a_prompt_left_the_cache(marker, caplog):
    messages = [*user(A + "a" * 300), {"role": "assistant", "content": "b" * 300}, *user("c")]
    with caplog.at_level(logging.INFO):
        marker.ask(CHAT, {"messages": messages, "max_tokens": 1})
        messages[1]["content"] = "b" * 100
        marker.ask(CHAT, {"messages": messages, "max_tokens": 1})
        marker.wait_for_requests(0)
    assert "it left a cached text of" in caplog.messages[-1] and "in or after messages[1]" in caplog.messages[-1]


@pytest.mark.slow
def test_a_short_request_is_answered_during_anothers_reading(marker_model):
    long = {"messages": user(A + "x" * 120_000), "stream": True}
    with (
        Model(marker_model.path, n_threads=1) as model,
        serving(model) as server,
        closing(server.open(CHAT, long)) as open,
    ):
        assert open.getresponse().status == 200
        assert message(server, True, messages=user(B), max_tokens=2).content[0].text == B * 2
        server.wait_for_requests(1)
