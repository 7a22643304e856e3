"""Checks JSON schemas and tools, so that upstream turns them into a grammar in bounded time and memory."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sfi_gguf.chat.values import BoundedCopy
from sfi_gguf.errors import InputError

MAX_TOOLS = 512
MAX_CHARACTERS = 2_000_000
MAX_SIZE = 30_000  # subschemas, where a few keywords count for more than one
MAX_DEPTH = 100  # subschemas within one another, through $ref too
MAX_COUNT = 2_000  # upstream's, for repetitions
MAX_BOUND = 10**18  # upstream's integers have 64 bits

_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": " "}  # JSON has no other bare whitespace in a string
_ROOT = "#/$defs/whole-schema"


def checked_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    copy = BoundedCopy("json_schema", MAX_CHARACTERS).copy(schema, "json_schema") or {
        "anyOf": [{}]
    }  # upstream ignores {}
    _Walk().check(copy, "json_schema")
    return copy


def checked_tools(tools: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each as {"type": "function", "function": {"name", "description", "parameters"}}."""
    if len(tools) > MAX_TOOLS:
        raise InputError(f"there are {len(tools):,} tools, and the limit is {MAX_TOOLS}")
    copier, walk = BoundedCopy("tools", MAX_CHARACTERS), _Walk()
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
        walk.check(parameters, f"the schema of {where}")
        found[name] = {"name": name, "description": description, "parameters": parameters}
    return [{"type": "function", "function": function} for function in found.values()]


class _Walk:
    """Visits subschemas as often as upstream will, and mends those that it would misread. It names other faults."""

    def __init__(self) -> None:
        self._size = 0

    def check(self, root: dict[str, Any], what: str) -> None:
        self._root, self._what = root, what
        self._seen: set[str] = set()
        self._visit(root, depth=0, name_length=0, chain=(), merged=False)
        if _ROOT in self._seen and isinstance(root.setdefault("$defs", {}), dict):
            whole = {key: value for key, value in root.items() if key != "$defs"}
            root["$defs"][_ROOT.rpartition("/")[2]] = whole

    def _visit(self, schema: Any, depth: int, name_length: int, chain: tuple[str, ...], merged: bool) -> None:
        """`chain`: the $refs followed since the last value began. `merged`: this is part of an allOf."""
        if not isinstance(schema, dict):
            return
        if depth > MAX_DEPTH:
            raise InputError(f"{self._what} is nested more than {MAX_DEPTH} levels deep, counting each $ref")
        self._size += 1 + name_length // 200 + _weight(schema)
        if self._size > MAX_SIZE:
            raise InputError(f"{self._what} is too large for a grammar; use fewer tools, properties or repetitions")
        self._mend_bounds(schema)
        if isinstance(schema.get("pattern"), str):
            schema["pattern"] = _spelled_out(schema["pattern"])
        if isinstance(schema.get("$ref"), str):
            self._follow(schema, depth, chain, merged)
            return
        types = schema.get("type")
        if isinstance(types, list) and len(types) > 7:
            raise InputError(f"{self._what} repeats a type in one list")
        # Upstream builds the schema once for each type in a list.
        for _ in range(max(1, sum(map(types.count, ("object", "array", "string")))) if isinstance(types, list) else 1):
            for key in ("anyOf", "oneOf", "allOf"):
                for child in _listed(schema.get(key)):
                    self._visit(child, depth + 1, name_length + 4, chain, merged or key == "allOf")
            for key in ("items", "prefixItems", "additionalProperties"):
                for child in _listed(schema.get(key)):
                    self._visit(child, depth + 1, name_length + 16, (), False)
            if isinstance(properties := schema.get("properties"), dict):
                for name, child in properties.items():
                    self._visit(child, depth + 1, name_length + len(name), (), False)

    def _follow(self, schema: dict[str, Any], depth: int, chain: tuple[str, ...], merged: bool) -> None:
        ref = schema["$ref"] = _ROOT if schema["$ref"] == "#" else schema["$ref"]  # upstream needs a path
        if not ref.startswith("#/"):
            raise InputError(f"{self._what} has the $ref {ref!r:.80}; nothing is fetched, so put it under $defs")
        if ref in chain:
            raise InputError(f"in {self._what}, the $ref {ref!r:.80} leads only back to itself")
        target: Any = self._root
        try:
            for key in () if ref == _ROOT else ref.split("/")[1:]:
                target = target[int(key) if isinstance(target, list) and key.isdigit() else key]
        except (LookupError, TypeError, ValueError):
            raise InputError(f"in {self._what}, the $ref {ref!r:.80} names nothing") from None
        if ref in self._seen and not merged:
            target = _outline(target)  # its rules exist, and only its alternatives are searched again
        self._seen.add(ref)
        self._visit(target, depth + 1, len(ref), (*chain, ref), merged)

    def _mend_bounds(self, schema: dict[str, Any]) -> None:
        """Drops limits that no reply could reach, and refuses those that none could meet."""
        for lows, highs, most in (
            (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"), MAX_BOUND),
            (("minLength",), ("maxLength",), MAX_COUNT),
            (("minItems",), ("maxItems",), MAX_COUNT),
        ):
            low: float = -most
            high: float = most
            for key in lows + highs:
                if not isinstance(value := schema.get(key), int | float) or isinstance(value, bool):
                    continue
                if (value < -most) if key in lows else (value > most):
                    del schema[key]
                elif abs(value) > most:
                    raise InputError(f"in {self._what}, {key} is beyond {most:,}")
                else:
                    low, high = (value, high) if key in lows else (low, value)
            if low > high:
                raise InputError(f"in {self._what}, {lows[0]} is above {highs[0]}")


def _spelled_out(pattern: str) -> str:
    """Upstream gives up on a pattern at the most common escapes."""
    inside = False  # of brackets

    def replace(match: re.Match[str]) -> str:
        nonlocal inside
        if (escaped := match[1]) is None:
            inside = match[0] == "["
        elif escaped in _CLASSES:
            return _CLASSES[escaped] if inside else f"[{_CLASSES[escaped]}]"
        elif escaped in "/:@_ #%&=,!~" or (inside and escaped in ".+*?$(){}|"):
            return escaped
        return match[0]

    return re.sub(r"\\(.)|[\[\]]", replace, pattern)


def _outline(schema: Any) -> Any:
    """What a schema may be, without what that holds."""
    if not isinstance(schema, dict):
        return schema
    children = [child for key in ("anyOf", "oneOf", "allOf") for child in _listed(schema.get(key))]
    return {"$ref": schema["$ref"]} if "$ref" in schema else {"anyOf": [_outline(child) for child in children]}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _weight(schema: dict[str, Any]) -> int:
    """What the costly keywords take to convert, in plain subschemas."""
    counts = [schema.get(key) for key in ("minLength", "maxLength", "minItems", "maxItems")]
    weight = len(_listed(schema.get("enum"))) // 2
    if isinstance(pattern := schema.get("pattern"), str):
        counts += [int(digits[:9]) for digits in re.findall(r"[{,]\s*\+?0*([0-9]+)", pattern)]
        weight += 30 + len(pattern)
    repetitions = sum(count for count in counts if isinstance(count, int) and 0 < count <= MAX_COUNT)
    weight += repetitions * (1 + len(pattern) // 100 if isinstance(pattern, str) else 1) // 20
    if isinstance(properties := schema.get("properties"), dict):
        required = {name for name in _listed(schema.get("required")) if isinstance(name, str)}
        weight += len(properties.keys() - required) ** 3 // 5_000
    return weight
