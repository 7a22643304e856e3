"""The tools of OpenAI's Responses API, as the plain functions that templates know."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

from sfi_gguf.chat.events import ToolCall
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

    def item(self, call: ToolCall) -> Json:
        """The call as the client declared its tool."""
        namespace, name, is_custom = self._origins.get(call.name, _Origin(None, call.name))
        item = {"call_id": call.id, "name": name} | ({"namespace": namespace} if namespace else {})
        if not is_custom:
            return item | {"type": "function_call", "arguments": call.arguments}
        text = json.loads(call.arguments).get("input")
        return item | {"type": "custom_tool_call", "input": text if isinstance(text, str) else call.arguments}


def _one_string(form: object) -> Json:
    about = "The tool's whole input, as plain text."
    if isinstance(form, dict) and form.get("type") == "grammar":
        about += f" It follows this {form.get('syntax')} grammar:\n{form.get('definition')}"
    return {"type": "object", "properties": {"input": {"type": "string", "description": about}}, "required": ["input"]}
