"""Checks tools, and spells their schemas out for templates that expect more than a schema has to say."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from sfi_gguf.chat.prompt.schemas import MAX_CHARACTERS
from sfi_gguf.chat.values import BoundedCopy
from sfi_gguf.errors import InputError

MAX_TOOLS = 512

_KEYWORDS = ("description", "type", "properties", "required", "nullable")
_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


def checked_tools(tools: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each as {"type": "function", "function": {"name", "description", "parameters"}}."""
    if len(tools) > MAX_TOOLS:
        raise InputError(f"there are {len(tools):,} tools, and the limit is {MAX_TOOLS}")
    copier = BoundedCopy("tools", MAX_CHARACTERS)
    found: dict[str, dict[str, Any]] = {}
    for index, given in enumerate(tools):
        where = f"tools[{index}]"
        tool = copier.copy(given, where)
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or tool.get("type", "function") != "function":
            raise InputError(f'{where} must be {{"type": "function", "function": {{"name": ..., "parameters": ...}}}}')
        name, description = function.get("name"), function.get("description") or ""
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name in found:
            raise InputError(f"{where} needs a name of its own, of 1 to 128 letters, digits or _-.:/, not {name!r:.60}")
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(description, str):
            raise InputError(f"the description of {where} must be a string")
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise InputError(f'the parameters of {where} must be a JSON schema of type "object"')
        found[name] = {"name": name, "description": description, "parameters": parameters}
    return [{"type": "function", "function": function} for function in found.values()]


def spelled_out(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each subschema gets one type and a description, each array its items and each object its properties."""
    return _changed(tools, lambda parameters: _spelled_out(parameters, "object"))


def padded(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Gemma 4's template skips a property that is named like a keyword, but not with a space after it."""
    return _changed(tools, _padded)


def words(tools: list[dict[str, Any]]) -> Iterator[str]:
    """A word of each name and description that a prompt must show. Templates quote the rest in many ways."""
    for function in (tool["function"] for tool in tools):
        texts = [function["name"], function["description"]]
        properties = function["parameters"].get("properties")
        for name, schema in properties.items() if isinstance(properties, dict) else ():
            texts += [name, schema.get("description") if isinstance(schema, dict) else None]
        for text in texts:
            if isinstance(text, str) and (found := re.findall("[A-Za-z0-9]+", text)):
                yield max(found, key=len)


def _changed(tools: list[dict[str, Any]], change: Callable[[Any], Any]) -> list[dict[str, Any]]:
    functions = (tool["function"] | {"parameters": change(tool["function"]["parameters"])} for tool in tools)
    return [{"type": "function", "function": function} for function in functions]


def _padded(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    if isinstance(properties := schema.get("properties"), dict):
        renamed = {name + " " * (name in _KEYWORDS): _padded(child) for name, child in properties.items()}
        schema = schema | {"properties": renamed}
    return schema | ({"items": _padded(schema["items"])} if "items" in schema else {})


def _spelled_out(given: Any, kind: str = "string") -> dict[str, Any]:
    schema = dict(given) if isinstance(given, dict) else {}
    options = [option for key in ("anyOf", "oneOf") for option in _listed(schema.get(key)) if isinstance(option, dict)]
    types = _listed(schema.get("type")) or [option.get("type") for option in options]
    types = [name for name in types if isinstance(name, str)]
    kind = next(
        (name for name in types if name != "null"), "object" if schema.keys() & {"$ref", "properties"} else kind
    )
    note = f"({' or '.join(types)})" if len(types) > 1 else ""
    schema |= {"type": kind, "description": f"{schema.get('description') or ''} {note}".strip()}
    if kind == "array":
        schema["items"] = _spelled_out(schema.get("items"))
    if kind == "object":
        properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        schema["properties"] = {name: _spelled_out(child) for name, child in properties.items()}
        schema.setdefault("required", [])
    return schema


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
