"""Runs agent libraries, on their default settings, against a server that this starts on loopback.

    pip install anthropic ollama openai-agents "pydantic-ai-slim[openai]" langchain-openai langchain-anthropic \
        langchain-ollama
    npm install openai @anthropic-ai/sdk  # in the folder that you run this from
    python scripts/check_clients.py [MODEL]

Each has to call a tool and use its result, most of them to fill in a class. Their tracing is turned off.
The server's heartbeat is so quick here that it falls between the tokens of each reply.
"""

from __future__ import annotations

import argparse
import importlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sfi_gguf import Model
from sfi_gguf.cli.options import MODEL_HELP, thread_count
from sfi_gguf.server import Models, Offer, Server, Settings, listen

QUESTION = "What is the temperature in Oslo?"
ASKED = [{"role": "user", "content": QUESTION}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ABOUT = "The temperature in a city"
NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}

load: Callable[[str], Any] = importlib.import_module  # each check needs only its own library


class Report(BaseModel):
    city: str
    celsius: int


def temperature(city: str) -> str:
    """The temperature in a city."""
    return f"It is 17 degrees Celsius in {city}."


def openai_chat(url: str) -> object:
    create = load("openai").OpenAI().chat.completions.create
    tools = [{"type": "function", "function": {"name": "temperature", "description": ABOUT, "parameters": CITY}}]
    message = create(model="local", messages=ASKED, tools=tools).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": temperature("Oslo")}
    return create(model="local", messages=[*ASKED, message, result], tools=tools).choices[0].message.content


def openai_responses(url: str) -> object:
    responses = load("openai").OpenAI().responses
    tools = [{"type": "function", "name": "temperature", "description": ABOUT, "parameters": CITY}]
    first = responses.create(model="local", input=QUESTION, tools=tools)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": temperature("Oslo")}
    return responses.parse(
        model="local", input=[result], previous_response_id=first.id, text_format=Report
    ).output_parsed


def openai_agents(url: str) -> object:
    agents = load("agents")
    agent = agents.Agent(name="Weather", tools=[agents.function_tool(temperature)], output_type=Report)
    return agents.Runner.run_sync(agent, QUESTION).final_output


def pydantic_ai(url: str) -> object:
    # It requires a call in every turn. Without this line, a model of 350M repeats its first one.
    told = "When you know the temperature, call final_result."
    agent = load("pydantic_ai").Agent("openai:local", instructions=told, tools=[temperature], output_type=Report)
    return agent.run_sync(QUESTION).output


def anthropic(url: str) -> object:
    messages = load("anthropic").Anthropic(base_url=url, api_key="unused").messages
    same = {
        "model": "local",
        "max_tokens": 200,
        "tools": [{"name": "temperature", "description": ABOUT, "input_schema": CITY}],
    }
    blocks = messages.create(messages=ASKED, **same).content
    result = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": temperature(**blocks[-1].input)}
    history = [*ASKED, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    with messages.stream(messages=history, **same) as events:
        return events.get_final_text()


def ollama(url: str) -> object:
    chat = load("ollama").Client(url).chat
    message = chat("local", ASKED, tools=[temperature]).message
    result = {"role": "tool", "content": temperature(**message.tool_calls[0].function.arguments)}
    return chat("local", [*ASKED, message, result], tools=[temperature]).message.content


def langchain(module: str, name: str, path: str = "") -> Callable[[str], object]:
    def check(url: str) -> object:
        key = {} if name == "ChatOllama" else {"api_key": "unused"}
        model = getattr(load(module), name)(model="local", base_url=url + path, **key)
        message = model.bind_tools([temperature]).invoke(QUESTION)
        (call,) = message.tool_calls
        result = {"role": "tool", "tool_call_id": call["id"], "content": temperature(**call["args"])}
        return model.with_structured_output(Report).invoke([*ASKED, message, result])

    return check


def in_node(name: str) -> Callable[[str], object]:
    def check(url: str) -> object:
        # Given as text, a script finds its packages from the current folder.
        script = Path(__file__).with_suffix(".mjs").read_text(encoding="utf-8")
        command = ["node", "--input-type=module", "--eval", script, name, url]
        done = subprocess.run(command, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise RuntimeError(done.stderr.strip())
        return done.stdout.strip()

    return check


CHECKS: dict[str, Callable[[str], object]] = {
    **{each.__name__: each for each in (openai_chat, openai_responses, openai_agents, pydantic_ai, anthropic, ollama)},
    "langchain_openai": langchain("langchain_openai", "ChatOpenAI", "/v1"),
    "langchain_anthropic": langchain("langchain_anthropic", "ChatAnthropic"),
    "langchain_ollama": langchain("langchain_ollama", "ChatOllama"),
    **{name: in_node(name) for name in ("openai_node", "anthropic_node")},
}


@contextmanager
def serving(name: str, n_threads: int | None) -> Iterator[str]:
    settings = Settings(port=0, defaults={"temperature": 0, "max_tokens": 300}, heartbeat_seconds=0.005)
    with listen(settings) as listener, Model(name, n_threads=n_threads) as model:
        server = Server(Models(settings, Offer.of(model)), listener)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield server.url
        finally:
            server.stop()
            thread.join()


def passes(name: str, url: str) -> bool:
    try:
        outcome = CHECKS[name](url)
    except Exception as error:
        print(f"FAIL {name}: {error!r:.300}")
        return False
    print(f"{'ok  ' if (right := '17' in str(outcome)) else 'FAIL'} {name}: {outcome!r:.100}")
    return right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-4.0-350m", help=MODEL_HELP)
    parser.add_argument("--only", action="append", choices=CHECKS)
    parser.add_argument("-t", "--threads", type=thread_count)
    args = parser.parse_args()
    with serving(args.model, args.threads) as url:
        os.environ |= NO_TELEMETRY | {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "unused", "no_proxy": "*"}
        return [passes(name, url) for name in args.only or CHECKS].count(False)


if __name__ == "__main__":
    sys.exit(main())
