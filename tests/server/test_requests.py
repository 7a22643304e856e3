"""What the server accepts and what it refuses."""

import json
import logging
import socket
from contextlib import closing
from pathlib import Path

import pytest
import schemathesis
from hypothesis import HealthCheck, given, seed, settings
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from schemathesis.checks import not_a_server_error
from server_tools import CHAT, TEXT, Spy, read, serving, user
from wired_models import MARKERS, write_marker_model

from sfi_gguf import InputError, Model
from sfi_gguf.server import Settings, body, fields, listen
from sfi_gguf.server.protocols import openai as requests

A = MARKERS[0]
PAGE = "https://page.example"
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("f", "auto")]


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with Model(write_marker_model(tmp_path_factory.mktemp("server") / "marker.gguf"), n_ctx=512, n_threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as server:
        yield server


@pytest.mark.parametrize(
    "sent",
    [
        {"model": "gpt-4o", "n": 1, "logprobs": False, "top_logprobs": 0, "logit_bias": {}, "modalities": ["text"]},
        {"user": "u", "store": True, "metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k"},
        {"stop": [], "tools": [], "tool_choice": "auto", "parallel_tool_calls": False, "functions": []},
        {"stop": "", "seed": -1, "top_k": -1, "reasoning_effort": "medium", "response_format": {"type": "text"}},
        {"stream_options": {"include_usage": True, "include_obfuscation": False}, "max_tokens": 4.0},
        {"mirostat": 0, "mirostat_tau": 5.0, "typical_p": 1.0, "cache_prompt": True, "never_heard_of": None},
        {"verbosity": "low", "num_ctx": 4096, "cache_control": {"type": "ephemeral"}, "grammar": ""},
        {"max_tokens": 99, "max_completion_tokens": 4},
        dict.fromkeys(chat_create_params.CompletionCreateParamsStreaming.__annotations__.keys() - {"messages"})
        | {"max_tokens": 4},
    ],
)
def test_what_does_not_change_the_answer_is_accepted(server, sent):
    assert server.chat(A, **sent).text == A * 4


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (CHAT, "n", 0),
        (CHAT, "logit_bias", {"five": 100}),
        (CHAT, "add_generation_prompt", False),
        (CHAT, "modalities", ["text", "audio"]),
        (CHAT, "functions", [{"name": "f"}]),
        (CHAT, "guided_json", {"type": "object"}),
        (CHAT, "tool_choice", "required"),
        (CHAT, "tool_choice", {"type": "custom"}),
        (CHAT, "reasoning_effort", "some"),
        (CHAT, "stop", [1]),
        (CHAT, "messages", None),
        (CHAT, "messages", "Hi"),
        (TEXT, "echo", True),
        (TEXT, "best_of", 2),
        (TEXT, "tools", TOOLS),
        (TEXT, "prompt", ["a", 1]),
        (TEXT, "prompt", None),
    ],
)
def test_what_would_change_it_is_refused_by_name(server, path, name, value):
    answer = server.ask(path, {**({"messages": user(A)} if path == CHAT else {"prompt": A}), name: value})
    assert (answer.refusal[0], answer.json["error"]["param"]) == (400, name)


def test_a_fault_within_a_field_is_named_by_its_path(server):
    assert server.chat(A, response_format={"type": "xml"}).json["error"]["param"] == "response_format.type"
    assert server.chat(A, messages=["Hi"]).json["error"]["param"] == "messages.0"


def test_no_field_is_ignored_by_mistake_and_none_of_openais_was_overlooked():
    supported = requests.ChatRequest.model_fields.keys() | requests.CompletionRequest.model_fields.keys()
    known = [*supported, *fields.IGNORED, *fields.NEUTRAL]
    assert supported.isdisjoint(fields.IGNORED) and fields.IGNORED.isdisjoint(fields.NEUTRAL)
    theirs = completion_create_params.CompletionCreateParamsStreaming.__annotations__.keys()
    assert theirs <= set(known)
    manual = (Path(__file__).parents[2] / "docs" / "server.md").read_text(encoding="utf-8")
    assert [name for name in supported if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(
    ("sent", "options"),
    [
        ({}, {}),
        ({"seed": -1, "max_tokens": -1}, {"seed": None, "max_tokens": None}),
        ({"repetition_penalty": 1.5, "temperature": 0.5}, {"repeat_penalty": 1.5, "temperature": 0.5}),
        ({"reasoning_effort": "low"}, {"reasoning": True, "template_kwargs": {"reasoning_effort": "low"}}),
        ({"chat_template_kwargs": {"enable_thinking": True, "a": 1}}, {"reasoning": True, "template_kwargs": {"a": 1}}),
        *(({name: True}, {"reasoning": True}) for name in ("reasoning", "thinking", "think", "enable_thinking")),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"reasoning": True, "reasoning_budget": 9}),
        *(({name: 9}, {"reasoning_budget": 9}) for name in ("thinking_budget_tokens", "reasoning_budget_tokens")),
        ({"reasoning": {"effort": "high"}}, {"reasoning": True, "template_kwargs": {"reasoning_effort": "high"}}),
        ({"think": True, "reasoning_effort": "none"}, {}),
        ({"thinking": {"type": "disabled"}}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"response_format": {"type": "json_object", "schema": {"const": 1}}}, {"json_schema": {"const": 1}}),
        (
            {"tools": TOOLS, "tool_choice": named("auto")},
            {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": True},
        ),
        (
            {
                "tools": TOOLS,
                "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("f")]}},
            },
            {"tools": TOOLS[:1], "tool_choice": "auto", "parallel_tool_calls": True},
        ),
    ],
)
@pytest.mark.slow
def test_a_request_overrides_the_servers_defaults(model, sent, options):
    defaults, spy = {"seed": 3, "max_tokens": 2, "reasoning": False, "temperature": 0}, Spy(model)
    with serving(spy, defaults=defaults) as server:
        server.ask(CHAT, {"messages": user(A), **sent})
    assert spy.options == [{name: value for name, value in (defaults | options).items() if value is not None}]


def test_chats_defaults_do_not_break_completions_and_a_field_can_be_ignored(model):
    defaults = {"reasoning": False, "reasoning_budget": 5, "max_tokens": 2, "temperature": 0}
    with serving(model, defaults=defaults, ignored=["suffix"]) as server:
        assert server.ask(TEXT, {"prompt": A, "suffix": "}"}).text == A * 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "sent",
    [
        {"temperature": -1},
        {"max_tokens": 0},
        {"top_p": float("nan")},
        {"seed": float("inf")},
        {"messages": []},
        {"messages": [{"role": "wizard", "content": "Hi"}]},
        {"tools": TOOLS, "tool_choice": named("missing")},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}}},
    ],
)
def test_bad_values_get_a_status_also_when_streaming(server, sent, stream):
    assert server.chat(A, stream=stream, **sent).refusal == (400, "invalid_value")


def test_half_an_emoji_does_not_end_a_conversation(server):
    halved, replaced = server.chat(A + "\ud83d"), server.chat(A + "\ufffd")
    assert halved.text == A * 4
    assert halved.json["usage"]["prompt_tokens"] == replaced.json["usage"]["prompt_tokens"]
    for name in requests.ChatRequest.model_fields:
        for value in ("\ud83d", ["\ud83d"], {"\ud83d": "\ud83d"}):
            assert server.chat(A, **{name: value}).status in (200, 400), (name, value)
    assert server.ask(TEXT, {"prompt": A + "\ud83d", "max_tokens": 1}).text == A


@pytest.mark.parametrize("data", [b"", b"{", b"[]", b'{"a": "\xff"}'])
def test_bodies_that_are_not_json_objects(server, data):
    assert server.ask(CHAT, data).refusal == (400, "invalid_json")


def test_the_depth_limit(server):
    def nested(depth):
        return server.ask(TEXT, f'{{"prompt": "[[", "metadata": {"[" * (depth - 1)}{"]" * (depth - 1)}}}')

    assert nested(body.MAX_DEPTH).status == 200
    assert nested(body.MAX_DEPTH + 1).refusal == nested(100_000).refusal == (400, "request_too_deep")


def test_the_size_limit(server):
    largest = b'{"prompt": "a"}'.ljust(body.MAX_BYTES)
    assert server.ask(TEXT, largest).status == 200
    assert server.ask(TEXT, iter([largest, b" "])).refusal == (413, "request_too_large")  # chunked, so not declared
    with closing(server.open(TEXT, b"", {"Content-Length": str(body.MAX_BYTES + 1)})) as unsent:
        assert read(unsent).refusal == (413, "request_too_large")


def test_wrong_routes(server):
    assert server.ask("/v2/chat/completions", {}).refusal == server.ask("/docs").refusal == (404, "unknown_url")
    assert server.ask(CHAT).refusal == (405, "method_not_allowed")


def test_no_url_is_fetched_and_no_file_is_opened(server, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"const": "from the file"}')
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for url in (f"http://127.0.0.1:{bait.getsockname()[1]}/x", schema.as_uri(), str(schema)):
            assert server.chat([{"type": "image_url", "image_url": {"url": url}}]).refusal == (400, "invalid_value")
            referring = {"type": "json_schema", "json_schema": {"schema": {"$ref": url}}}
            assert server.chat(A, response_format=referring).refusal == (400, "invalid_value")
            assert server.chat(A, model=url).text == A * 4
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_fault_is_a_500_whose_log_has_no_prompt(model, caplog):
    class Broken(Spy):
        def respond(self, messages, **options):
            raise KeyError(messages[0]["content"])

    prompt = "private words"
    with caplog.at_level(logging.INFO), serving(Broken(model)) as server:
        assert server.chat(prompt).refusal == (500, "internal_error")
    assert "KeyError" in caplog.text and prompt not in caplog.text


def test_the_host_header(model):
    with serving(model, hosts=["Host.Docker.Internal"]) as server:
        for host in ("localhost", "LOCALHOST.:80", "127.0.0.1:1", "[::1]:8080", "host.docker.internal:8080"):
            assert server.ask("/health", headers={"Host": host}).status == 200, host
        for host in ("page.example", "localhost.page.example", "127.0.0.1.page.example", "a@localhost", "", "0.0.0.0"):
            assert server.ask("/health", headers={"Host": host}).refusal == (403, "host_not_allowed"), host


def test_no_web_page_gets_in_by_default(server):
    for origin in (PAGE, "null", server.url):
        answer = server.ask(TEXT, {"prompt": A}, {"Origin": origin, "Content-Type": "text/plain"})
        assert answer.refusal == (403, "origin_not_allowed")
        assert "Access-Control-Allow-Origin" not in answer.headers


def test_a_named_origin_gets_cors_and_still_needs_the_key(model):
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-sdk"}
    with serving(model, origins=[PAGE], api_key="secret") as server:
        answers = [
            server.ask(TEXT, None, {"Origin": PAGE, **preflight}, "OPTIONS"),
            server.ask(TEXT, {"prompt": A}, {"Origin": PAGE, "Authorization": "bearer secret"}),
            server.ask(TEXT, {"prompt": A, "stream": True}, {"Origin": PAGE, "Authorization": "Bearer secret"}),
            server.ask(TEXT, {"prompt": A}, {"Origin": PAGE}),
            server.ask(TEXT, {"prompt": A}, {"Origin": PAGE, "Authorization": "Bearer sécret"}),
            server.ask(TEXT, None, {"Origin": PAGE + ".other", **preflight}, "OPTIONS"),
        ]
    assert [answer.status for answer in answers] == [200, 200, 200, 401, 401, 403]
    assert [answer.headers["Access-Control-Allow-Origin"] for answer in answers] == [PAGE] * 5 + [None]


@pytest.mark.parametrize(
    "bad",
    [
        {"origins": ["*"]},
        {"origins": ["null"]},
        {"origins": ["page.example"]},
        {"origins": [PAGE + "/chat"]},
        {"hosts": ["name:8080"]},
        {"api_key": ""},
    ],
)
def test_unsafe_or_useless_settings(bad):
    with pytest.raises(InputError):
        Settings(**bad)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_beyond_loopback_a_key_is_needed(host, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it would listen"))
    with pytest.raises(InputError, match="--api-key"):
        listen(Settings(host=host, port=0))


@pytest.mark.parametrize(
    ("path", "usable"),
    [(CHAT, False), (CHAT, True), (TEXT, False), ("/v1/models/{name}", False)],
)
@pytest.mark.slow
def test_schemathesis_finds_no_500(server, path, usable, monkeypatch, tmp_path):
    """With `usable`, the messages are good ones, so that the other fields get as far as the model."""
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)
    schema = schemathesis.openapi.from_dict(server.ask("/openapi.json").json)
    operation = schema[path]["GET" if "{" in path else "POST"]
    statuses = []

    @seed(8)
    @settings(max_examples=30, suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy() | operation.as_strategy(generation_mode=schemathesis.GenerationMode.NEGATIVE))
    def run(case):
        if usable and isinstance(case.body, dict):
            case.body["messages"] = user(json.dumps(case.body.get("messages"))[:50])
        statuses.append(case.call_and_validate(base_url=server.url, checks=[not_a_server_error]).status_code)

    run()
    assert 200 in statuses or (path == CHAT and not usable)
