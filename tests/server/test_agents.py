"""Requests shaped as coding agents send them."""

import json
import logging

import ollama
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from server_tools import CALLS, CHAT, CITY, Spy, events_of, serving, user
from server_tools import TOOLS as CITY_TOOLS
from wired_models import MARKERS, write_script_model

from sfi_gguf import Model
from sfi_gguf.chat.output import splitter
from sfi_gguf.server.protocols.media import UNSEEN

A = MARKERS[0]
PATCH = '*** Begin Patch\n+print("é")\n*** End Patch'
TOOLS = [
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}},
    {"type": "namespace", "name": "mcp__maps__", "tools": [{"type": "function", "name": "find", "parameters": CITY}]},
    *({"type": kind} for kind in ("web_search", "local_shell", "mcp", "computer", "not_invented_yet")),
]
HINTS = {"include": ["reasoning.encrypted_content"], "client_metadata": {"a": "b"}, "text": {"verbosity": "low"}}


class Prompts:
    """A model that remembers the messages and tools that it was last given."""

    def __init__(self, model):
        self._model = model

    def __getattr__(self, name):
        return getattr(self._model, name)

    def respond(self, messages, **options):
        self.messages, self.tools = messages, options.get("tools")
        return self._model.respond(messages, **options)


@pytest.fixture(scope="module")
def coder(tmp_path_factory, upstream):
    template = (upstream / "vendor/llama.cpp/models/templates/Qwen-Qwen3-0.6B.jinja").read_text(encoding="utf-8")
    calls = [("patch", {"input": PATCH}), ("mcp__maps__find", {"city": "Oslo"})]
    first, second = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    pieces = [f"<tool_call>\n{first}\n</tool_call>", f"\n<tool_call>\n{second}\n</tool_call>"]
    path = write_script_model(tmp_path_factory.mktemp("server") / "coder.gguf", pieces, template)
    with Model(path, n_ctx=8192, n_threads=1) as model, serving(seen := Prompts(model)) as server:
        server.seen = seen
        yield server


@pytest.mark.parametrize("as_item", [False, True])
def test_custom_tools_and_namespaces(coder, as_item):
    question = [{"type": "additional_tools", "role": "developer", "tools": TOOLS}] * as_item + user("Fix it")
    same = HINTS | {"tools": [] if as_item else TOOLS}
    events = events_of(coder.ask("/v1/responses", same | {"input": question, "stream": True}).data)
    assert [tool["name"] for tool in coder.seen.tools] == ["patch", "mcp__maps__find"]
    assert "start: hunk+" in str(coder.seen.tools[0])
    first = events[-1]["response"]
    patch, find = first["output"]
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", PATCH)
    assert (find["type"], find["namespace"], find["name"]) == ("function_call", "mcp__maps__", "find")

    of_items = TypeAdapter(list[ResponseStreamEvent]).validate_python(events[2:-1])
    assert [event.type.removeprefix("response.") for event in of_items] == [
        name
        for subject in ("custom_tool_call_input", "function_call_arguments")
        for name in ("output_item.added", f"{subject}.delta", f"{subject}.done", "output_item.done")
    ]
    assert (of_items[0].item.input, of_items[1].delta, of_items[2].input) == ("", PATCH, PATCH)
    assert (of_items[4].item.arguments, of_items[5].delta) == ("", find["arguments"])

    results = [{"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "ok"} for call in (patch, find)]
    for sent in (
        {"input": [*question, patch, find, *results]},
        {"input": results, "previous_response_id": first["id"]},
    ):
        assert coder.ask("/v1/responses", same | sent).status == 200
        _, said, *answers = coder.seen.messages
        assert [call["function"] for call in said["tool_calls"]] == [
            {"name": "patch", "arguments": {"input": PATCH}},
            {"name": "mcp__maps__find", "arguments": find["arguments"]},
        ]
        assert [answer["tool_call_id"] for answer in answers] == [patch["call_id"], find["call_id"]]


def test_a_custom_tool_can_be_forced(coder):
    sent = {"input": "Fix it", "tools": TOOLS, "tool_choice": {"type": "custom", "name": "patch"}}
    assert [item["input"] for item in coder.ask("/v1/responses", sent).json["output"]] == [PATCH]


def test_an_image_from_a_tool_does_not_end_the_chat(coder):
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": {}}}]}
    blocks = [{"type": "image", "source": {}}, {"type": "tool_reference", "tool_name": "look"}]
    histories = {
        CHAT: [call, {"role": "tool", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
        "/api/chat": [call, {"role": "tool", "images": ["AAAA"]}],
        "/v1/messages?beta=true": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]},
            *user([{"type": "tool_result", "tool_use_id": "a", "content": blocks}]),
        ],
        "/v1/responses": [
            {"type": "function_call", "call_id": "a", "name": "look"},
            {
                "type": "function_call_output",
                "call_id": "a",
                "output": [{"type": "input_image", "image_url": "data:,"}],
            },
        ],
    }
    for path, history in histories.items():
        sent = {"input" if path == "/v1/responses" else "messages": [*user("Look"), *history]}
        assert coder.ask(path, sent, {"anthropic-beta": "not-invented-yet"}).status == 200
        assert UNSEEN in str(coder.seen.messages[-1]["content"]), path
    assert coder.ask("/v1/responses", {"input": user([{"type": "input_image"}])}).refusal == (400, "invalid_value")


PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAAB"
UNREADABLE = [
    (CHAT, [{"type": "image_url", "image_url": {"url": "data:,"}}], "An image"),
    (CHAT, [{"type": "input_audio", "input_audio": {"data": "AAAA"}}], "Audio"),
    (CHAT, [{"type": "file", "file": {"filename": "a.png", "file_data": PNG}}], "A file"),
    ("/v1/responses", [{"type": "input_image", "image_url": "data:,"}], "An image"),
    ("/v1/responses", [{"type": "input_audio"}], "Audio"),
    ("/v1/responses", [{"type": "input_file", "file_id": "a"}], "A file"),
    ("/v1/messages", [{"type": "image", "source": {}}], "An image"),
    ("/v1/messages", [{"type": "document", "source": {"type": "file", "file_id": "a"}}], "A file"),
    ("/api/chat", None, "An image"),
]


@pytest.mark.parametrize(("path", "parts", "note"), UNREADABLE)
def test_what_cannot_be_read_is_refused_only_in_the_last_message(coder, path, parts, note):
    key, words = "input" if path == "/v1/responses" else "messages", {"type": "text", "text": "Look"}
    first = user([*parts, words]) if parts else [{"role": "user", "content": "Look", "images": [PNG]}]
    assert coder.ask(path, {key: first}).status == 400
    assert coder.ask(path, {key: [*first, *user("Never mind")]}).status == 200
    shown = str(coder.seen.messages[0]["content"])
    assert f"({note}, which you cannot" in shown and "Look" in shown


def test_an_unknown_field_is_logged_once_and_ignored(marker, caplog):
    with caplog.at_level(logging.WARNING):
        assert [marker.chat(A, temprature=2, web_search_options={}).text for _ in range(2)] == [A * 4] * 2
    assert caplog.messages.count("the field 'temprature' is ignored; did you mean 'temperature'?") == 1


def test_the_log_names_a_tool_of_anthropics_own_that_is_left_out(marker, caplog):
    sent = {"messages": user(A), "max_tokens": 1, "tools": [{"type": "bash_20250124", "name": "bash"}]}
    assert marker.ask("/v1/messages", sent).status == 200
    assert "the tool 'bash' is ignored" in caplog.text


def test_ollamas_samplers_work_on_every_api_and_its_other_options_are_logged_once(marker_model, caplog):
    samplers = {"repeat_last_n": -1, "typical_p": 0.5, "mirostat": 2, "mirostat_tau": 4.0, "mirostat_eta": 0.2}
    others = {name: 1 for name in ollama.Options.model_fields if name.startswith(("num_", "use_", "tfs", "main"))}
    del others["num_predict"]
    spy, asked = Spy(marker_model), {"messages": user(A)}
    with serving(spy, defaults={"max_tokens": 1}) as server, caplog.at_level(logging.WARNING):
        for path, sent in [(CHAT, asked), ("/v1/messages", asked), ("/v1/responses", {"input": A})]:
            assert server.ask(path, sent | samplers).status == 200
        for _ in range(2):
            ollama.Client(server.url).chat("any", user(A), options=samplers | others)
        for path in ("/v1/completions", "/completion"):
            assert "typical_p must be" in server.ask(path, {"prompt": A, "typical_p": 2}).json["error"]["message"]
    assert [samplers.items() <= options.items() for options in spy.options] == [True] * 5
    assert [caplog.text.count(f"the option '{name}' is ignored") for name in others] == [1] * len(others)
    assert "mirostat" not in caplog.text


def test_ollamas_client_with_a_union_in_a_function(marker):
    def find(key: int | str):
        """Finds it."""

    assert ollama.Client(marker.url).chat("any", user(A), tools=[find], options={"num_predict": 1}).message.content == A


def test_ollama_continues_a_last_answer_and_takes_0_for_no_limit(marker):
    messages, wanted = [*user(A), {"role": "assistant", "content": '{"n":'}], {"const": {"n": 7}}
    answer = ollama.Client(marker.url).chat("any", messages, format=wanted, options={"num_predict": 0})
    assert (answer.message.content.strip(), answer.done_reason) == ("7}", "stop")


def test_anthropics_request_that_only_warms_the_cache(marker):
    sent = {"messages": user(A + "warm" * 100), "max_tokens": 0}
    first, second = (marker.ask("/v1/messages", sent).json for _ in range(2))
    assert first["stop_reason"] == "max_tokens" and second["usage"]["cache_read_input_tokens"] > 400


def test_reasoning_tokens_are_counted(agent, marker):
    response, chat = agent.ask("/v1/responses", {"input": "Hi"}).json, agent.chat("Hi", max_tokens=64).json
    counted = {"reasoning_tokens": 4}  # with both markers
    assert response["usage"]["output_tokens"] == 7
    assert response["usage"]["output_tokens_details"] == chat["usage"]["completion_tokens_details"] == counted
    assert marker.chat(A).json["usage"]["completion_tokens_details"] == {"reasoning_tokens": 0}


def test_ollamas_answers_name_the_model_that_wrote_them(marker):
    client, short = ollama.Client(marker.url), {"num_predict": 1}
    answers = [*client.chat("mixtral:8x22b", user(A), options=short, stream=True), client.chat("mixtral:8x22b")]
    answers.append(client.generate("mixtral:8x22b", A, options=short))
    assert {answer.model for answer in answers} == {"marker"}


@pytest.mark.parametrize("stream", [False, True])
def test_ollamas_calls_have_an_index(agent, stream):
    lines = agent.ask("/api/chat", {"messages": user("Hi"), "tools": CITY_TOOLS, "stream": stream}).data.splitlines()
    calls = [call for line in lines for call in json.loads(line)["message"].get("tool_calls", ())]
    assert [call.keys() for call in calls] == [{"id", "function"}] * 2
    assert [call["function"] for call in calls] == [
        {"index": index, "name": name, "arguments": arguments} for index, (name, arguments) in enumerate(CALLS)
    ]


def test_ollamas_version_is_one_that_has_responses(marker):
    assert tuple(map(int, marker.ask("/api/version").json["version"].split("."))) >= (0, 13, 4)  # or Codex refuses it


def test_reasoning_tokens_do_not_depend_on_how_often_a_reply_is_parsed(agent, monkeypatch):
    monkeypatch.setattr(splitter, "SHORT", 0)
    monkeypatch.setattr(splitter, "REST", 1e12)
    assert agent.chat("Hi", max_tokens=64).json["usage"]["completion_tokens_details"] == {"reasoning_tokens": 4}
