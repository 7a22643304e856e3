"""The rules that all routes share, and a seeded fuzz test of their bodies."""

import copy
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from server_tools import CHAT, CITY, TOOLS, read, serve_command, serving, user
from wired_models import MARKERS

from sfi_gguf import Model
from sfi_gguf.server import body

A = MARKERS[0]
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
HISTORY = [
    *user([{"type": "text", "text": A}]),
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "b"},
]
FILE = {"filename": "a.txt", "file_data": "YWJj"}
SCHEMA = CITY | {"$defs": {"a": {"pattern": "^a+$"}}, "additionalProperties": {"anyOf": [{"$ref": "#/$defs/a"}]}}
SAMPLING = {"stream": False, "seed": 1, "stop": ["b"], "top_k": 2, "temperature": 0.5}
CHAT_BODY = SAMPLING | {
    "messages": [*HISTORY, *user([{"type": "file", "file": FILE}])],
    "tools": TOOLS,
    "tool_choice": "auto",
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "logit_bias": {"7": 1},
    "top_logprobs": 1,
    "reasoning": {"effort": "low"},
    "chat_template_kwargs": {"a": 1},
}
CLAUDE_BODY = SAMPLING | {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        *user([{"type": "document", "source": {"type": "text", "data": A}}]),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}]},
        *user([{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "b"}]}]),
        {"role": "assistant", "content": "So"},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled", "budget_tokens": 2},
}
BODIES = {
    CHAT: CHAT_BODY,
    "/apply-template": CHAT_BODY,
    "/v1/completions": SAMPLING | {"prompt": [A, "b"], "n": 2, "logprobs": 1, "grammar": 'root ::= "a"+'},
    "/v1/embeddings": {"input": [A], "dimensions": 4, "encoding_format": "base64"},
    "/v1/responses": SAMPLING
    | {
        "input": [
            *user([{"type": "input_text", "text": A}, {"type": "input_file", **FILE}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "b"},
            {"type": "custom_tool_call", "call_id": "b", "namespace": "n", "name": "g", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_image"}]},
        ],
        "tools": [
            {"type": "function", "name": "f", "parameters": SCHEMA},
            {
                "type": "namespace",
                "name": "n",
                "tools": [{"type": "custom", "name": "g", "format": {"type": "grammar"}}],
            },
        ],
        "tool_choice": {"type": "function", "name": "f"},
        "metadata": {"a": "b"},
    },
    "/v1/messages": CLAUDE_BODY,
    "/v1/messages/count_tokens": CLAUDE_BODY,
    "/api/chat": {"messages": [*user(A), *HISTORY[1:]], "tools": TOOLS, "options": SAMPLING, "think": "low"},
    "/api/generate": {"model": "a", "prompt": A, "system": "a", "format": SCHEMA, "logprobs": True},
    "/api/embed": {"input": [A], "truncate": False},
    "/api/embeddings": {"prompt": A},
    "/api/show": {"model": "a"},
    "/completion": SAMPLING | {"prompt": [1, 261], "logit_bias": [[7, False]], "json_schema": SCHEMA},
    "/infill": SAMPLING | {"input_prefix": A, "input_suffix": "b", "input_extra": [{"filename": "a", "text": "b"}]},
    "/tokenize": {"content": A, "with_pieces": True},
    "/detokenize": {"tokens": [1, 261]},
}
ODD = [None, True, 0, -1, 2**31, 10**400, 1e308, float("nan"), "", "\0", "\ud83d", "<|im_end|>", "#", "a" * 5000]
ODD += [[], {}, [[]], [None], {"type": []}, {"": {}}, [{}] * 50]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutated(sent, rng):
    sent = copy.deepcopy(sent)
    for _ in range(rng.randint(1, 2)):
        if found := list(places(sent)):
            (parent, key), (source, at) = rng.choices(found, k=2)
            parent[key] = copy.deepcopy(rng.choice([*ODD, source[at], source[at]]))
            if rng.random() < 0.1:
                del parent[key]
    return sent


def test_no_route_was_overlooked(marker):
    paths = marker.ask("/openapi.json").json["paths"]
    assert {path for path, methods in paths.items() if "post" in methods} == BODIES.keys()


def test_the_key_the_host_the_origin_and_the_size(marker_model, marker):
    paths = marker.ask("/openapi.json").json["paths"]
    asked = [(method.upper(), path) for path, methods in paths.items() for method in methods if path != "/health"]
    asked += [("GET", "/"), *((method, path.removeprefix("/v1")) for method, path in asked)]
    key = {"x-api-key": "secret"}
    with serving(marker_model, api_key="secret") as server:
        for method, path in asked:
            cases = [({}, 401), (key | {"Host": "page.example"}, 403), (key | {"Origin": "https://page.example"}, 403)]
            cases += [(key | {"Content-Length": str(body.MAX_BYTES + 1)}, 413)] * (method == "POST")
            for headers, status in cases:
                answer = server.ask(path, b"", headers, method)
                assert answer.status == status, path
                assert isinstance(answer.json["error"], str) == path.startswith("/api/")
                assert ("type" in answer.json) == ("/messages" in path)


ENDLESS = {
    "/v1/responses": {"input": A},
    "/v1/messages": {"messages": user(A)},
    "/api/chat": {"messages": user(A)},
    "/api/generate": {"prompt": A},
    "/infill": {"input_prefix": A},
    "/v1/completions": {"prompt": [A, A], "max_tokens": -1},
}


@pytest.mark.parametrize("path", ENDLESS)
def test_a_client_that_leaves_frees_the_model_and_a_stream_tells_of_an_error(marker_model, path):
    with Model(marker_model.path, n_threads=1) as model, serving(model, heartbeat_seconds=0.05) as server:
        for stream in (False, True):
            with closing(server.open(path, ENDLESS[path] | {"stream": stream})) as connection:
                assert connection.getresponse().read(1)
            assert server.chat(A).text == A * 4
        with closing(server.open(path, ENDLESS[path] | {"stream": True})) as connection:
            response = connection.getresponse()
            server.stop()
            data = response.read().removesuffix(b"data: [DONE]\n\n")
    last = json.loads(data.strip().splitlines()[-1].removeprefix(b"data: "))
    assert "shutting down" in json.dumps(last.get("response", last)["error"])


@pytest.fixture(scope="module")
def capped(marker_model, tmp_path_factory):
    """A server that dies past 3 GB of memory or 2 minutes of work."""
    flags = ("-n", "3", "-c", "8192", "--embedding-model", marker_model.path)
    with serve_command(marker_model.path, tmp_path_factory.mktemp("capped"), *flags, MALLOC_ARENA_MAX="2") as server:
        if sys.platform == "linux":
            process = psutil.Process(server.process.pid)
            process.rlimit(psutil.RLIMIT_AS, (3 << 30,) * 2)
            process.rlimit(psutil.RLIMIT_CPU, (120,) * 2)
        yield server


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.slow
def test_no_body_is_the_servers_fault(capped, path):
    rng = random.Random(path)
    assert capped.ask(path, BODIES[path]).status == 200
    for _ in range(min(8 * len(list(places(BODIES[path]))), 150)):
        answer = capped.ask(path, sent := mutated(BODIES[path], rng))
        assert answer.status in (200, 400) and b"internal_error" not in answer.data, (sent, answer.data)


@pytest.mark.parametrize(("count", "code"), [(5_000_000, "too_many_values"), (400_000, "invalid_value")])
def test_millions_of_empty_messages(capped, count, code):
    data = b'{"messages":[' + b"{}," * count + b"{}]}"
    with closing(capped.open(CHAT, data)) as flood, ThreadPoolExecutor(1) as other:
        served = other.submit(capped.chat, A)
        assert (read(flood).refusal, served.result().text) == ((400, code), A * 4)
    for path, name in (("/v1/messages", b"messages"), ("/api/chat", b"messages"), ("/v1/responses", b"input")):
        assert capped.ask(path, data.replace(b"messages", name)).status == 400


def test_signs_within_a_text_are_no_values(marker):
    assert marker.chat(A, metadata={"a": '\\", [{' * body.MAX_VALUES}).text == A * 4


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999"])
def test_a_number_that_could_not_be_sent_back_as_json_is_refused(marker, number):
    for echoed in ({"metadata": {"a": ["?"]}}, {"tools": [{"type": "web_search", "a": "?"}]}):
        data = json.dumps({"input": A, "max_output_tokens": 1} | echoed).replace('"?"', number)
        assert marker.ask("/v1/responses", data).refusal == (400, "invalid_value")
