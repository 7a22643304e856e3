"""An agent's chat, made from a seed. Later calls need paths, ids and lines from results of much earlier."""

from __future__ import annotations

import json
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from sfi_gguf.chat.events import Message
from sfi_gguf.errors import InputError
from sfi_gguf.measure import corpus
from sfi_gguf.measure.eval.wording import NAME_ENDINGS, NAME_OPENINGS, NOUNS

N_TURNS = 36
_BESIDE_RESULT = 90  # tokens of a turn: the request, the call and the template's own
_OPENING = 450  # tokens of the tools and the system message
_FOLDERS = ("billing", "search", "storage", "gateway", "reports", "accounts")


def _tool(name: str, description: str, *parameters: str) -> dict[str, Any]:
    properties = {parameter: {"type": "string"} for parameter in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = (
    _tool("read_file", "Shows a file.", "path"),
    _tool("read_log", "Shows the log around a request.", "request_id"),
    _tool("get_order", "Shows an order, and others like it.", "order_id"),
    _tool("delete_line", "Deletes a line, given exactly, and shows the rest of the file.", "path", "line"),
)


class Call(NamedTuple):
    request: str  # the user's
    name: str
    arguments: dict[str, str]


def chat(*, count: Callable[[str], int], depth: int, seed: int) -> list[Message]:
    """About `depth` tokens. Each turn is a request, a call, its result and a short reply."""
    n_tokens = (depth - _OPENING) // N_TURNS - _BESIDE_RESULT
    if n_tokens < 5:
        raise InputError(f"an agent's {N_TURNS} turns need a --depth of {_OPENING + N_TURNS * (_BESIDE_RESULT + 5):,}")
    world = _World(random.Random(seed), count, n_tokens, corpus.code(count=count, tokens=depth, seed=seed))
    messages: list[Message] = []
    for index in range(N_TURNS):
        call = world.next_call(TOOLS[index % len(TOOLS)]["function"]["name"])
        function, call_id = {"name": call.name, "arguments": json.dumps(call.arguments)}, f"call{index:05}"
        messages += [
            {"role": "user", "content": call.request},
            {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": call_id, "content": world.result(call)},
            {"role": "assistant", "content": "That is done."},
        ]
    return messages


class _World:
    """Each result plants what later calls ask for. Those are asked oldest first, so they lie ever further back."""

    def __init__(self, rng: random.Random, count: Callable[[str], int], n_tokens: int, code: str) -> None:
        self._rng, self._count, self._n_tokens = rng, count, n_tokens
        self._code = iter(code.splitlines())
        self._nouns = iter(rng.sample(NOUNS, len(NOUNS)) * 2)
        names = [opening + ending for opening in NAME_OPENINGS for ending in NAME_ENDINGS]
        self._names = iter(rng.sample(names, len(names)) * 20)
        path, request, order = self._path(), self._id(), self._order()
        self._calls = {
            "read_file": [Call(f"Open {path}.", "read_file", {"path": path})],
            "read_log": [Call(f"Show the log of request {request}.", "read_log", {"request_id": request})],
            "get_order": [Call(f"Get order {order}.", "get_order", {"order_id": order})],
            "delete_line": [],
        }

    def next_call(self, name: str) -> Call:
        return self._calls[name].pop(0)

    def result(self, call: Call) -> str:
        if call.name == "read_log":
            return self._among(self._log_line, [self._failure(), self._failure()])
        if call.name == "get_order":
            orders = self._among(lambda: self._record(next(self._names), self._order()), [self._sale(), self._sale()])
            return "[" + orders.replace("\n", ",\n") + "]"
        path = call.arguments["path"]
        return self._among(lambda: next(self._code, "pass"), [self._mention(), self._setting(path)])

    def _among(self, filler: Callable[[], str], planted: list[str]) -> str:
        lines: list[str] = []
        while self._count("\n".join(lines + planted)) < self._n_tokens - 15:
            lines.append(filler())
        for line in planted:
            lines.insert(self._rng.randint(0, len(lines)), line)
        return "\n".join(lines)

    def _plant(self, request: str, name: str, **arguments: str) -> None:
        self._calls[name].append(Call(request, name, arguments))

    def _mention(self) -> str:
        noun, path = next(self._nouns), self._path()
        self._plant(f"Open the file that has the {noun} settings.", "read_file", path=path)
        return f"# The {noun} settings are in {path}"

    def _setting(self, path: str) -> str:
        name = f"{next(self._nouns).upper()}_LIMIT"
        line = f"{name} = max({self._rng.randrange(100, 10_000)}, workers * {self._rng.randrange(2, 100)})"
        self._plant(f"Delete the line that sets {name}.", "delete_line", path=path, line=line)
        return line

    def _failure(self) -> str:
        error, request = f"{next(self._nouns)}_timeout", self._id()
        self._plant(f"Show the log of the request that failed with {error}.", "read_log", request_id=request)
        return f"{self._time()} ERROR {error} request={request}"

    def _sale(self) -> str:
        name, order = next(self._names), self._order()
        self._plant(f"Get the order of {name}.", "get_order", order_id=order)
        return self._record(name, order)

    def _log_line(self) -> str:
        route, took = self._rng.choice(_FOLDERS), self._rng.randrange(2, 900)
        return f"{self._time()} INFO GET /{route} took {took} ms request={self._id()}"

    def _record(self, name: str, order: str) -> str:
        return json.dumps({"customer": name, "order_id": order, "total": self._rng.randrange(100, 90_000) / 100})

    def _path(self) -> str:
        return f"src/{self._rng.choice(_FOLDERS)}/v{self._rng.randrange(1, 30)}/{self._rng.choice(NOUNS)}_config.py"

    def _id(self) -> str:
        return f"{self._rng.getrandbits(32):08x}"

    def _order(self) -> str:
        return f"ORD-{self._rng.randrange(10**5, 10**6)}"

    def _time(self) -> str:
        return "{:02}:{:02}:{:02}".format(*map(self._rng.randrange, (24, 60, 60)))
