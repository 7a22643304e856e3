"""The tools of OpenAI's Responses API, as the plain functions that templates know."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from pydantic_core import from_json

from sfi_gguf.chat.events import ToolCallPart
from sfi_gguf.chat.values import json_object
from sfi_gguf.server.answers import Json
from sfi_gguf.server.errors import invalid
from sfi_gguf.server.journal import log_ignored


class _Origin(NamedTuple):
    namespace: str | None
    name: str
    is_custom: bool = False


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Toolbox:
    """A custom tool becomes a function of one string, and a namespace's name goes before those of its tools."""

    def __init__(self, tools: Iterable[Json]) -> None:
        self.functions: list[Json] = []
        self._origins: dict[str, _Origin] = {}
        left_out = []
        for tool in tools:
            kind = tool.get("type", "function")
            if kind in ("function", "custom"):
                self._add(tool, None)
            elif kind == "namespace":
                name, members = tool.get("name"), tool.get("tools")
                if not (isinstance(name, str) and isinstance(members, list) and len(name) <= 128):
                    raise invalid("tools", "a namespace needs a name and a list of tools")
                for member in members:
                    self._add(member, name)
            else:  # agents offer OpenAI's own tools by default, and do without them
                left_out.append(str(kind))
        log_ignored("tool type", left_out)

    def _add(self, tool: object, namespace: str | None) -> None:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str)):
            raise invalid("tools", "each function or custom tool needs a name")
        flat, is_custom = flat_name(namespace, name), function.get("type") == "custom"
        parameters = _one_string(function.get("format")) if is_custom else function.get("parameters")
        self.functions.append({"name": flat, "description": function.get("description"), "parameters": parameters})
        self._origins[flat] = _Origin(namespace, name, is_custom)

    def names(self, chosen: Iterable[str]) -> list[str]:
        """The functions' names for those in a tool_choice, which has no namespaces."""
        known = {origin.name: flat for flat, origin in self._origins.items()}
        return [name if name in self._origins else known.get(name, name) for name in chosen]

    def item(self, call: ToolCallPart, arguments: str) -> Json:
        """The call as the client declared its tool, with `arguments` as far as they have come."""
        namespace, name, is_custom = self._origins.get(call.name, _Origin(None, call.name))
        item = {"call_id": call.id, "name": name} | ({"namespace": namespace} if namespace else {})
        if is_custom:
            return item | {"type": "custom_tool_call", "input": _input_of(arguments)}
        return item | {"type": "function_call", "arguments": arguments}


def _input_of(arguments: str) -> str:
    if arguments and (whole := json_object(arguments)) is not None:
        return text if isinstance(text := whole.get("input"), str) else arguments
    # They may end in an escape, which has up to 12 characters as a pair of surrogates.
    for end in range(len(arguments), max(len(arguments) - 12, 0), -1):
        with suppress(ValueError):
            if isinstance(text := from_json(arguments[:end], allow_partial="trailing-strings").get("input"), str):
                return text
    return ""


def _one_string(form: object) -> Json:
    about = "The tool's whole input, as plain text."
    if isinstance(form, dict) and form.get("type") == "grammar":
        about += f" It follows this {form.get('syntax')} grammar:\n{form.get('definition')}"
    return {"type": "object", "properties": {"input": {"type": "string", "description": about}}, "required": ["input"]}
