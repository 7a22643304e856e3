"""What a stream says while a call is written, and while there is nothing to say."""

import asyncio
import json

import anthropic
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from server_tools import CHAT, CITY, TOOLS, Spy, events_of, serving, user
from wired_models import write_script_model

from sfi_gguf import Model

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PIECES = ["<think>\n", "Hm", "m.", "\n</think>\n\n", "Look", "ing.", "\n<tool_call>\n"]
PIECES += ['{"name": "note", "arguments": {"input": "', "one", " \\", '"two\\ud83e', "\\udd99", '"}}\n</tool_call>']
PIECES += ['\n<tool_call>\n{"name": "weather", "arguments": {"city": "Os', 'lo"}}\n</tool_call>']
CUT = PIECES.index("one") + 1
NOTE = 'one "two🦙'
CALLS = [("note", {"input": NOTE}), ("weather", {"city": "Oslo"})]
SCHEMAS = {"note": {"type": "object", "properties": {"input": {"type": "string"}}}, "weather": CITY}
FUNCTIONS = [{"type": "function", "name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
CLAUDE = {"model": "any", "messages": user("Hi"), "thinking": {"type": "enabled", "budget_tokens": 99}}
CLAUDE |= {"max_tokens": 64, "tools": [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]}
GPT = {"model": "any", "messages": user("Hi"), "tools": [{"type": "function", "function": FUNCTIONS[0]}, TOOLS[0]]}


class Hesitant(Spy):
    """It waits before each event. The heartbeat's timer is on the same loop and shorter, so it always fires."""

    def respond(self, messages, **options):
        return HesitantReply(super().respond(messages, **options))


class HesitantReply:
    def __init__(self, reply):
        self._reply = reply

    def __getattr__(self, name):
        return getattr(self._reply, name)

    async def __aiter__(self):
        async for event in self._reply:
            await asyncio.sleep(0.01)
            yield event


@pytest.fixture(scope="module")
def model(tmp_path_factory, upstream):
    template = (upstream / "vendor/llama.cpp/models/templates/Qwen-Qwen3-0.6B.jinja").read_text(encoding="utf-8")
    path = write_script_model(tmp_path_factory.mktemp("server") / "writer.gguf", PIECES, template)
    with Model(path, n_ctx=4096, n_threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as server:
        yield server


@pytest.fixture(scope="module")
def hesitant(model):
    with serving(Hesitant(model), heartbeat_seconds=0.002) as server:
        yield server


def test_arguments_stream_in_chat_completions(server):
    completions = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").chat.completions
    with completions.stream(**GPT) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (choice,) = stream.get_final_completion().choices
    assert [delta.index for delta in deltas].count(0) > 3
    assert [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls] == CALLS
    assert (choice.finish_reason, [len(call.id) for call in choice.message.tool_calls]) == ("tool_calls", [9, 9])


def test_arguments_stream_in_anthropics_messages(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused").messages.stream(**CLAUDE) as stream:
        parts = [event.partial_json for event in stream if event.type == "input_json"]
        blocks = stream.get_final_message().content
    assert len(parts) > 5 and [(block.name, block.input) for block in blocks[2:]] == CALLS


@pytest.mark.parametrize("kind", ["function", "custom"])
def test_arguments_stream_in_responses(server, kind):
    sent = {"input": "Hi", "tools": [FUNCTIONS[0] | {"type": kind}, FUNCTIONS[1]], "stream": True}
    events = events_of(server.ask(RESPONSES, sent).data)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    deltas = [event["delta"] for event in events if "delta" in event and event["output_index"] == 2]
    item = events[-1]["response"]["output"][2]
    assert len(deltas) > 2 and "".join(deltas) == item.get("input", item.get("arguments"))
    assert (item["input"] if kind == "custom" else json.loads(item["arguments"])["input"]) == NOTE


def test_a_call_that_is_cut_cannot_pass_for_a_whole_one(server):
    choices = [chunk["choices"][0] for chunk in server.ask(CHAT, GPT | {"max_tokens": CUT, "stream": True}).chunks]
    parts = [call["function"]["arguments"] for choice in choices for call in choice["delta"].get("tool_calls", ())]
    assert ("".join(parts), choices[-1]["finish_reason"]) == ('{"input": "one', "length")

    *_, ending, _ = events_of(server.ask(MESSAGES, CLAUDE | {"max_tokens": CUT, "stream": True}).data)
    assert ending["delta"]["stop_reason"] == "max_tokens"

    sent = {"input": "Hi", "tools": [{"type": "custom", "name": "note"}], "max_output_tokens": CUT, "stream": True}
    *events, last = events_of(server.ask(RESPONSES, sent).data)
    assert [event["type"] for event in events if event.get("output_index") == 2 and "done" in event["type"]] == []
    assert last["type"] == "response.incomplete"
    assert [item["type"] for item in last["response"]["output"]] == ["reasoning", "message"]


@pytest.mark.parametrize("kind", ["function", "custom"])
def test_the_heartbeat_of_responses_carries_the_output_so_far(hesitant, kind):
    """OpenAI's SDK for Node puts it in the place of what it has gathered."""
    sent = {"input": "Hi", "tools": [FUNCTIONS[0] | {"type": kind}, FUNCTIONS[1]], "stream": True}
    output, sizes = [], set()
    for event in events_of(hesitant.ask(RESPONSES, sent).data):
        if event["type"] == "response.in_progress":
            assert event["response"]["output"] == output
            sizes.add(len(output))
        elif "item" in event:
            output[event["output_index"] :] = [event["item"]]
        elif event["type"] == "response.content_part.added":
            output[-1]["content"].append(event["part"])
        elif "delta" in event and "content" in output[-1]:
            output[-1]["content"][0]["text"] += event["delta"]
        elif "delta" in event:
            output[-1]["input" if "input" in output[-1] else "arguments"] += event["delta"]
    assert sizes == {0, 1, 2, 3, 4}


def test_anthropics_sdk_yields_each_heartbeat_and_its_message_is_the_same(server, hesitant):
    def streamed(server):
        with anthropic.Anthropic(base_url=server.url, api_key="unused").messages.stream(**CLAUDE) as stream:
            events, message = list(stream), stream.get_final_message()
        blocks = [block.model_dump(exclude={"id"}) for block in message.content]
        return events, (blocks, message.stop_reason, message.usage.output_tokens)

    (_, wanted), (events, message) = streamed(server), streamed(hesitant)
    assert message == wanted
    assert events[1].type == "message_delta"  # while the prompt is read
    deltas = [(event.index, event.delta.model_dump()) for event in events if event.type == "content_block_delta"]
    assert {index for index, delta in deltas if "" in delta.values()} == {0, 1, 2, 3}


def test_a_client_without_the_sdk_gets_one_message_delta_at_the_end(hesitant):
    kinds = [event["type"] for event in events_of(hesitant.ask(MESSAGES, CLAUDE | {"stream": True}).data)]
    assert kinds[1] == "ping" and kinds.index("message_delta") == len(kinds) - 2
