"""Rewrites JSON schemas in the few forms that upstream turns into a right grammar, in bounded time and memory.

Upstream reads one keyword of a subschema and ignores its siblings. So here `$ref`, `allOf` and `anyOf` are multiplied
out, until each subschema is one reference, one choice or one type.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from sfi_gguf.chat.prompt.patterns import MAX_COUNT, Unsupported, string_rule
from sfi_gguf.errors import InputError

MAX_CHARACTERS = 2_000_000
MAX_SIZE = 30_000  # subschemas, where a few keywords count for more than one
MAX_DEPTH = 100  # subschemas within one another, through $ref too
MAX_BOUND = 10**18  # upstream's integers have 64 bits

Schema: TypeAlias = dict[str, Any]

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# For each type, the keywords that are enforced and those that are not.
_KEYWORDS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "object": (
        ("properties", "required", "additionalProperties"),
        (
            *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
            *("dependencies", "dependentRequired", "dependentSchemas"),
        ),
    ),
    "array": (("items", "prefixItems", "minItems", "maxItems"), ("uniqueItems", "contains", "unevaluatedItems")),
    "string": (("pattern", "minLength", "maxLength", "format"), ()),
    "integer": (_BOUNDS, ("multipleOf",)),
    "number": ((), (*_BOUNDS, "multipleOf")),
    "boolean": ((), ()),
    "null": ((), ()),
}
_NEVER_ENFORCED = ("not", "if", "oneOf", "$dynamicRef")  # oneOf is taken for anyOf
_TYPED = {name for lists in _KEYWORDS.values() for names in lists for name in names}
_CONSTRAINING = {"type", "enum", "const", *_TYPED, *_NEVER_ENFORCED}
_TYPES_OF = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}


class _Impossible(Exception):
    """No value meets a subschema. Its parent may do without it."""


class _All(NamedTuple):
    """A value meets all `parts`, and one option of each choice. A choice comes with the $refs that led to it."""

    parts: tuple[Schema, ...] = ()
    choices: tuple[tuple[list[Any], tuple[str, ...]], ...] = ()
    referred: bool = False


class Schemas:
    """Those of one request, which count against the limits together. `unenforced` names what grammars will ignore."""

    def __init__(self) -> None:
        self.unenforced: set[str] = set()
        self._size = 0
        self._widths: dict[str, int] = {}  # the alternatives of each definition

    def reply(self, schema: Schema) -> Schema:
        # As a definition, since upstream ignores {}, and names a root's rules as it does its own.
        root, name = self._root(schema, "json_schema", keeps_choices=True), self._new_name()
        return {"$ref": f"#/$defs/{name}", "$defs": self._definitions | {name: root}}

    def parameters(self, schema: Schema, what: str) -> Schema:
        """Formats that are not JSON need the properties at the top, so a choice beside them is left out."""
        root = self._root(schema | {"type": "object"}, what, keeps_choices="properties" not in schema)
        while "$ref" in root:
            root = self._definitions[root["$ref"].rpartition("/")[2]]
        return root | {"$defs": self._definitions}

    def _root(self, schema: Schema, what: str, *, keeps_choices: bool) -> Schema:
        self._document, self._what = schema, what
        self._definitions: dict[str, Schema] = {}
        self._names: dict[tuple[int, ...], str] = {}
        try:
            whole = self._with(_All(), schema, 0)
            if whole.choices and not keeps_choices:
                self.unenforced.add("anyOf")
                whole = whole._replace(choices=())
            return self._shared(whole, 0)
        except _Impossible as error:
            raise self._fault(str(error)) from None

    def _fault(self, problem: str) -> InputError:
        return InputError(f"in {self._what}, {problem}")

    def _count(self, size: int, depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise InputError(f"{self._what} is nested more than {MAX_DEPTH} levels deep, counting each $ref")
        self._size += size
        if self._size > MAX_SIZE:
            raise InputError(f"{self._what} is too large for a grammar; use fewer tools, properties or repetitions")

    def _with(self, whole: _All, schema: Any, depth: int, refs: tuple[str, ...] = ()) -> _All:
        if schema is False:
            raise _Impossible("a value is required that is not allowed")
        if schema is True:
            return whole
        if not isinstance(schema, dict):
            raise self._fault(f"a schema must be an object, not {schema!r:.60}")
        self._count(1 + len(whole.parts) // 8, depth)
        if not _CONSTRAINING.isdisjoint(schema) and all(part is not schema for part in whole.parts):
            whole = whole._replace(parts=(*whole.parts, schema))
        for key in ("anyOf", "oneOf"):
            if (options := self._typed(schema, key, list)) is not None:
                whole = whole._replace(choices=(*whole.choices, (options, refs)))
        for child in self._typed(schema, "allOf", list) or ():
            whole = self._with(whole, child, depth + 1, refs)
        if (ref := self._typed(schema, "$ref", str)) is None:
            return whole
        if ref in refs:
            raise self._fault(f"the $ref {ref!r:.80} leads only back to itself")
        return self._with(whole._replace(referred=True), self._target(ref), depth + 1, (*refs, ref))

    def _typed(self, schema: Schema, key: str, kind: Any) -> Any:
        if not isinstance(value := schema.get(key), kind | None):
            raise self._fault(f"{key} cannot be {value!r:.60}")
        return value

    def _target(self, ref: str) -> Any:
        if ref != "#" and not ref.startswith("#/"):
            raise InputError(f"{self._what} has the $ref {ref!r:.80}; nothing is fetched, so put it under $defs")
        target: Any = self._document
        try:
            for key in unquote(ref).split("/")[1:]:
                target = target[int(key) if isinstance(target, list) else key.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise self._fault(f"the $ref {ref!r:.80} names nothing") from None
        return target

    def _value(self, schemas: Iterable[Any], depth: int) -> Schema:
        whole = _All()
        for schema in schemas:
            whole = self._with(whole, schema, depth + 1)
        return self._shared(whole, depth + 1 + whole.referred)

    def _new_name(self) -> str:
        name = f"d{len(self._widths)}x"  # upstream would take two tools' definitions of one name for the same
        self._widths[name] = 1
        return name

    def _shared(self, whole: _All, depth: int) -> Schema:
        """What a $ref led to is written once, which also ends a recursion."""
        if not whole.referred:
            return self._plain(whole, depth)
        key = tuple(map(id, (*whole.parts, *(options for options, _ in whole.choices))))
        if (name := self._names.get(key)) is None:
            name = self._names[key] = self._new_name()
            try:
                self._definitions[name] = self._plain(whole, depth)
            except _Impossible:
                for later in list(self._names)[list(self._names).index(key) :]:  # they may refer to it
                    self._definitions.pop(self._names.pop(later), None)
                raise
            self._widths[name] = self._width(self._definitions[name])
        self._count(self._widths[name] // 4)
        return {"$ref": f"#/$defs/{name}"}

    def _width(self, schema: Schema) -> int:
        if "$ref" in schema:
            return self._widths[schema["$ref"].rpartition("/")[2]]
        return sum(map(self._width, schema.get("anyOf", ()))) or 1

    def _plain(self, whole: _All, depth: int) -> Schema:
        parts = whole.parts
        self.unenforced.update(_used(parts, _NEVER_ENFORCED))
        if whole.choices:
            (options, refs), rest = whole.choices[0], _All(parts, whole.choices[1:])
            return _any_of(lambda option: self._shared(self._with(rest, option, depth + 1, refs), depth + 1), options)
        types = self._types(parts)
        if any("enum" in part or "const" in part for part in parts):
            return self._constants(parts, types)
        if types is None:
            types = [kind for kind, keywords in _KEYWORDS.items() if _used(parts, keywords[0])]
            self.unenforced.update(() if types else _used(parts, _TYPED))
            if not types:
                return {}
            types = ["number" if kind == "integer" else kind for kind in types]
        return _any_of(lambda kind: self._of_type(kind, parts, depth), types)

    def _types(self, parts: Sequence[Schema]) -> list[str] | None:
        allowed = None
        for given in (part["type"] for part in parts if "type" in part):
            # Ollama's client writes the types of a union as "string, integer".
            names = given.split(", ") if isinstance(given, str) else given if isinstance(given, list) else [given]
            for name in names:
                if not isinstance(name, str) or name not in _KEYWORDS:
                    raise self._fault(f"there is an unrecognized type {name!s:.60}")
            names = [*names, "integer"] if "number" in names else names
            allowed = [name for name in dict.fromkeys(names) if allowed is None or name in allowed]
        return allowed and [name for name in allowed if name != "integer" or "number" not in allowed]

    def _constants(self, parts: Sequence[Schema], types: list[str] | None) -> Schema:
        lists = [[part["const"]] for part in parts if "const" in part]
        lists += [self._typed(part, "enum", list) or [] for part in parts if "enum" in part]
        self._count(sum(map(len, lists)) // 2)
        common = set.intersection(*({json.dumps(value) for value in values} for values in lists))

        def fits(value: Any) -> bool:
            kind = _TYPES_OF.get(type(value), "null")
            return types is None or kind in types or (kind == "integer" and "number" in types)

        if not (values := [value for value in lists[0] if json.dumps(value) in common and fits(value)]):
            raise _Impossible("no value of an enum is allowed")
        self.unenforced.update(_used(parts, _TYPED - {"format"}))
        return {"enum": values} | ({"type": "string"} if types == ["string"] else {})

    def _of_type(self, kind: str, parts: Sequence[Schema], depth: int) -> Schema:
        self.unenforced.update(_used(parts, _KEYWORDS[kind][1]))
        if kind == "object":
            return self._object(parts, depth)
        if kind == "array":
            return self._array(parts, depth)
        return {"type": kind} | (self._string(parts) if kind == "string" else self._integer(parts, kind))

    def _object(self, parts: Sequence[Schema], depth: int) -> Schema:
        declared = [self._typed(part, "properties", dict) or {} for part in parts]
        others = [part.get("additionalProperties", True) for part in parts]
        lists = (part["required"] for part in parts if isinstance(part.get("required"), list))
        required = dict.fromkeys(name for names in lists for name in names if isinstance(name, str))
        properties: dict[str, Schema | None] = {}
        for name in {name: None for names in (*declared, required) for name in names}:
            self._count(1 + len(name) * (depth + 1) // 200)  # upstream's rules are named by their path
            try:
                schemas = [known.get(name, other) for known, other in zip(declared, others, strict=True)]
                properties[name] = self._value(schemas, depth)
            except _Impossible:
                if name in required:
                    raise
                properties[name] = None
        # A model is not invited to add to a list of properties, unless the schema says that it may.
        is_open = not any("properties" in part for part in parts) or any(map(_invites_more, parts))
        try:
            more = self._value(others, depth) if is_open and None not in properties.values() else False
        except _Impossible:
            more = False
        kept = {name: schema for name, schema in properties.items() if schema is not None}
        return {"type": "object", "properties": kept, "required": list(required), "additionalProperties": more}

    def _array(self, parts: Sequence[Schema], depth: int) -> Schema:
        low, high = self._limits(parts, "minItems", "maxItems")
        layouts = [
            (part["items"], part.get("additionalItems", True))
            if isinstance(part.get("items"), list)
            else (self._typed(part, "prefixItems", list) or [], part.get("items", True))
            for part in parts
        ]
        n_fixed = max((len(fixed) for fixed, _ in layouts), default=0)
        items: list[Schema] = []
        try:
            for at in range(int(min(max(n_fixed, low), high)) if n_fixed else 1):
                self._count(1)
                items.append(self._value([fixed[at] if at < len(fixed) else rest for fixed, rest in layouts], depth))
        except _Impossible:
            if len(items) < low:
                raise
        if n_fixed or not items:
            return {"type": "array", "prefixItems": items}
        array = {"type": "array", "items": items[0], "minItems": low} | ({"maxItems": high} if high < math.inf else {})
        if not low and high == MAX_COUNT:  # with the empty one, upstream would count one too many
            self._count(len(json.dumps(items[0])) // 20)
            return {"anyOf": [array | {"minItems": 1}, {"type": "array", "prefixItems": []}]}
        return array

    def _string(self, parts: Sequence[Schema]) -> Schema:
        low, high = self._limits(parts, "minLength", "maxLength")
        patterns = list(dict.fromkeys(filter(None, (self._typed(part, "pattern", str) for part in parts))))
        self.unenforced.update(["pattern"] * (len(patterns) > 1))
        for pattern in [*patterns[:1], *[None] * (low > 1)]:  # upstream would count half of a surrogate pair
            self._count(5 + len(pattern or "") // 4)
            try:
                rule = string_rule(pattern, low, high)
            except Unsupported:
                self.unenforced.add("pattern")
                continue
            except ValueError as error:
                raise self._fault(f"the pattern {pattern!r:.60} is not valid: {error}") from None
            self._count(rule.size // 20)
            self.unenforced.update(() if rule.keeps_counts else ["pattern"])
            self.unenforced.update(() if rule.keeps_length else _used(parts, ("minLength", "maxLength")))
            return {"pattern": "gbnf:" + rule.gbnf}
        if low or high < math.inf:
            return {"minLength": low} | ({"maxLength": high} if high < math.inf else {})
        return next(({"format": part["format"]} for part in parts if isinstance(part.get("format"), str)), {})

    def _integer(self, parts: Sequence[Schema], kind: str) -> Schema:
        """With both bounds or none: for one alone, upstream lets wrong numbers through."""
        if kind != "integer":
            return {}
        low, high = -MAX_BOUND, MAX_BOUND
        for part in parts:
            for key in _BOUNDS:
                if isinstance(value := part.get(key), int | float) and not isinstance(value, bool):
                    excluded = key.startswith("exclusive") or part.get(f"exclusiveM{key[1:]}") is True
                    if key.endswith("inimum"):
                        low = max(low, math.floor(value) + 1 if excluded else math.ceil(value))
                    else:
                        high = min(high, math.ceil(value) - 1 if excluded else math.floor(value))
        if low > MAX_BOUND or high < -MAX_BOUND:
            raise self._fault(f"{'minimum' if low > MAX_BOUND else 'maximum'} is beyond {MAX_BOUND:,}")
        if low > high:
            raise _Impossible("minimum is above maximum")
        if (low, high) == (-MAX_BOUND, MAX_BOUND):
            return {}
        self._count(3)
        return {"minimum": low, "maximum": high}

    def _limits(self, parts: Sequence[Schema], lowest: str, highest: str) -> tuple[int, float]:
        def given(key: str) -> list[int]:
            return [int(value) for part in parts if (value := self._typed(part, key, int | float)) is not None]

        low, high = max([0, *given(lowest)]), min([math.inf, *given(highest)])
        if low > MAX_COUNT:
            raise self._fault(f"{lowest} is beyond {MAX_COUNT:,}")
        if low > high:
            raise _Impossible(f"{lowest} is above {highest}")
        if MAX_COUNT < high < math.inf:
            self.unenforced.add(highest)
            high = math.inf
        self._count(int(low if high == math.inf else high) // 20)
        return low, high


def _used(parts: Sequence[Schema], keywords: Iterable[str]) -> list[str]:
    def says_something(key: str, value: Any) -> bool:
        return (key, value) not in (("uniqueItems", False), ("propertyNames", {"type": "string"}))

    return [key for key in keywords for part in parts if key in part and says_something(key, part[key])]


def _invites_more(part: Schema) -> bool:
    return part.get("additionalProperties", False) is not False


def _any_of(build: Callable[[Any], Schema], options: Sequence[Any]) -> Schema:
    """Of those that are possible."""
    built, why = [], _Impossible("no type or alternative is allowed")
    for option in options:
        try:
            built.append(build(option))
        except _Impossible as error:
            why = error
    if not built:
        raise why
    return {"anyOf": built} if len(built) > 1 else built[0]
