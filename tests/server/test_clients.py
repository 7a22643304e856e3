"""The official `openai` client and `llm`, against a real server."""

import json

import openai
import pydantic
import pytest
from click.testing import CliRunner
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from server_tools import CALLS, CHAT, TEXT, TOOLS, serving, user
from wired_models import MARKERS

from sfi_gguf import Model, SfiConfig

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions

A, B = MARKERS[:2]


def client_of(server, key="unused"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=60)


def test_answers_and_chunks_fit_openais_types(marker):
    whole = ChatCompletion.model_validate(marker.chat(A).json)
    assert (whole.model, whole.choices[0].message.content) == ("marker", A * 4)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + 4

    chunks = marker.chat(A, stream=True, stream_options={"include_usage": True}).chunks
    first, *middle, last, usage = map(ChatCompletionChunk.model_validate, chunks)
    assert first.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in middle) == A * 4
    assert last.choices[0].finish_reason == "length" and last.sfi["reply_speed"] > 0
    assert (usage.choices, usage.usage.completion_tokens) == ([], 4)
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert all(chunk["choices"] and "usage" not in chunk for chunk in marker.chat(A, stream=True).chunks)

    assert Completion.model_validate(marker.ask(TEXT, {"prompt": B}).json).choices[0].text == B * 16


def test_models(marker):
    client = client_of(marker)
    assert [(model.id, model.context_length) for model in client.models.list()] == [("marker", 8192)]
    assert client.models.retrieve("their/own:name").id == "marker"


@pytest.mark.parametrize("prompt", [A, [A], [1, 261], [[1, 261]]])
def test_completions(marker, prompt):
    create = client_of(marker).completions.create
    assert create(model="any", prompt=prompt, max_tokens=3).choices[0].text == A * 3
    assert "".join(c.choices[0].text for c in create(model="any", prompt=prompt, max_tokens=3, stream=True)) == A * 3


def test_text_parts_and_the_developer_role(marker):
    create = client_of(marker).chat.completions.create
    parts = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": B, "cache_control": {"type": "ephemeral"}}]
    answer = create(model="any", messages=[{"role": "developer", "content": parts}, *user("Hi")], max_tokens=2)
    assert answer.choices[0].message.content == B * 2


def test_seed_and_stop(tiny):
    with Model(tiny(), n_threads=1) as model, serving(model) as server:

        def sample(**fields):
            return server.chat("Hello", temperature=1, max_tokens=24, **fields)

        text = sample(seed=2**40).text
        assert sample(seed=2**40, stream=True).text == text != sample(seed=-7).text
        assert sample(seed=-1).text != sample(seed=-1).text
        for stream in (False, True):
            stopped = sample(seed=2**40, stop=["", text[8:12]], stream=stream)
            assert stopped.text == text[: text.index(text[8:12])]
            assert stopped.chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_structured_output_from_a_real_model(smol):
    class Capital(pydantic.BaseModel):
        city: str

    with Model(smol, n_ctx=512, n_threads=1) as model, serving(model) as server:
        question = user("What is the capital of France? Answer in JSON.")
        answer = client_of(server).chat.completions.parse(model="any", messages=question, response_format=Capital)
    assert "Paris" in answer.choices[0].message.parsed.city


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_several_tool_calls_and_their_results(agent, stream):
    completions = client_of(agent).chat.completions

    def ask(messages):
        if not stream:
            return completions.create(model="any", messages=messages, tools=TOOLS)
        usage = {"include_usage": True}
        with completions.stream(model="any", messages=messages, tools=TOOLS, stream_options=usage) as events:
            return events.get_final_completion()

    messages = user(f"Weather and time? {stream}")
    first = ask(messages)
    message = first.choices[0].message
    assert first.choices[0].finish_reason == "tool_calls"
    assert (message.reasoning_content.strip(), message.content.strip()) == ("Two cities.", "Looking.")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == CALLS
    assert len({call.id for call in message.tool_calls}) == 2

    results = [{"role": "tool", "tool_call_id": call.id, "content": "12"} for call in message.tool_calls]
    second = ask([*messages, message.model_dump(), *results])  # with every null that the client's type has
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"tool_choice": "none"}, []),
        ({"tool_choice": "required"}, ["weather", "clock"]),
        ({"parallel_tool_calls": False}, ["weather"]),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, ["weather"]),
    ],
)
def test_tool_choice(agent, fields, names):
    message = agent.chat("Hi", tools=TOOLS, max_tokens=64, **fields).json["choices"][0]["message"]
    assert [call["function"]["name"] for call in message.get("tool_calls", [])] == names


def test_template_variables_reach_the_template(agent):
    def prompt_tokens(**fields):
        return agent.chat("Hi", max_tokens=1, **fields).json["usage"]["prompt_tokens"]

    off = prompt_tokens() + len("<think>\n\n</think>\n\n")
    assert prompt_tokens(chat_template_kwargs={"enable_thinking": False}) == off
    assert prompt_tokens(reasoning_effort="none") == off


def test_a_side_request_leaves_the_conversation_cached_and_dense_is_for_one_request(marker):
    messages = user(A + "word" * (SfiConfig().budget(3000) // 4 + 100))
    first = marker.ask(CHAT, {"messages": messages, "max_tokens": 8}).json
    assert first["sfi"]["fast_steps"] > 0

    for title in range(6):
        assert marker.chat(f"{title}: a title for {B}").text == B * 4

    messages += [first["choices"][0]["message"], *user("More")]
    second = marker.ask(CHAT, {"messages": messages, "max_tokens": 8}).json
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"]
    dense = marker.ask(CHAT, {"messages": messages, "max_tokens": 8, "dense": True}).json
    assert dense["usage"]["prompt_tokens_details"]["cached_tokens"] == 2048  # the rest had been read sparsely
    assert dense["sfi"]["fast_steps"] == 0
    assert marker.ask(CHAT, {"messages": messages, "max_tokens": 8}).json["sfi"]["fast_steps"] > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long(marker, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client_of(marker).completions.create(model="any", prompt=[70] * 9000, stream=stream)
    error = caught.value.body
    assert (error["code"], error["n_prompt_tokens"], error["n_ctx"]) == ("context_length_exceeded", 9000, 8192)
    assert "maximum context length is 8192 tokens" in error["message"] and "9000" in error["message"].replace(",", "")


def test_a_full_context_ends_a_reply_as_length(tiny):
    with Model(tiny(), n_ctx=256, n_threads=1) as model, serving(model) as server:
        answer = server.chat("x" * 200, max_tokens=100_000).json
    assert (answer["choices"][0]["finish_reason"], answer["sfi"]["finish_reason"]) == ("length", "context")


def test_the_api_key(marker_model):
    with serving(marker_model, api_key="secret") as server:
        assert client_of(server, "secret").models.list().data
        with pytest.raises(openai.AuthenticationError):
            client_of(server, "secre").models.list()


@pytest.fixture
def llm(marker, agent, tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_USER_PATH", str(tmp_path))
    able = {"model_name": "local", "supports_tools": True, "supports_schema": True}
    servers = {"marker": marker, "agent": agent}
    models = [{"model_id": name, "api_base": f"{server.url}/v1", **able} for name, server in servers.items()]
    (tmp_path / "extra-openai-models.yaml").write_text(json.dumps(models))
    from llm.cli import cli

    return lambda model, *args: CliRunner().invoke(cli, ["-m", model, *args])


@pytest.mark.slow
def test_llm_chats(llm):
    short = ("-o", "max_tokens", "3")
    assert llm("marker", "-s", "Be brief.", *short, A).output == A * 3 + "\n"
    assert llm("marker", "--continue", "--no-stream", *short, "Again").output == A * 3 + "\n"
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"], "additionalProperties": False}
    assert json.loads(llm("marker", "--schema", json.dumps(schema), A).output) == {"n": 7}


def test_llm_calls_tools(llm):
    functions = "\n".join(f"def {name}(city: str):\n return '{name} in ' + city" for name, _ in CALLS)
    output = llm("agent", "--functions", functions, "--tools-debug", "--chain-limit", "3", "Hi").output
    # The model calls again after each result, so the second round shows that the first one's results were accepted.
    assert output.count("weather in Oslo") == output.count("clock in Lima") >= 2, output
