"""Schemas and tools come from clients: each is enforced or refused, in bounded time and without a word on stderr."""

import json

import pytest
from template_tools import QWEN3, WEATHER, joined
from tiny_models import CHAT_TEMPLATE

from sfi_gguf.chat.output import writer
from sfi_gguf.errors import InputError

NAME = {"type": "string"}
LETTERS = {"properties": dict.fromkeys("abcd", NAME), "required": ["c"]}


def wrapped(times, wrap, inner=NAME):
    for _ in range(times):
        inner = wrap(inner)
    return inner


def chained(length, link):
    """Each definition is link(a $ref to the next)."""
    definitions = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): NAME}}


def pattern(text):
    return {"type": "string", "pattern": text}


@pytest.fixture(autouse=True)
def nothing_is_printed(capfd):
    yield
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({}, "[1]", "hello"),
        ({"type": "object"}, '{"a": [1]}', "[1]"),
        ({"enum": ["<think>", "<|im_end|>\0"]}, '"<think>"', '"a"'),
        ({"type": "integer", "minimum": 5, "maximum": 2**64}, "123", "-1"),
        ({"type": "string", "minLength": 2, "maxLength": 2**32}, '"abc"', '""'),
        (pattern(r"^\d{2}\/[\w.]+$"), '"12/a_b.c"', '"ab"'),
        (pattern("^(a*)*((b{1000}){1000})?$"), '"aa"', '"c"'),
        (pattern(r"^[\w-.]+$"), '"my_notes-2.txt"', '"a b"'),
        (pattern("^.+$"), r'"a \"b\" \\"', '"a"b'),
        (pattern("^[^,]+$"), r'"é\n"', '"a\n'),
        (pattern("^https?://|x$"), '"http://a"', '"ftp://a"'),
        (pattern("^[a-z]+$") | {"maxLength": 2}, '"ab"', '"abc"'),
        ({"type": "array", "items": {"type": "integer"}, "maxItems": 2_000}, "[1, 2]", '["a"]'),
        ({"type": "integer", "minimum": 105}, "150", "15 "),
        (LETTERS, '{"d": "", "c": "", "a": "", "b": ""}', '{"b": "", "b"'),
        ({"properties": dict.fromkeys("abcdefghij", NAME)}, '{"j": "", "a": ""}', '{"k"'),
        ({"type": "array", "items": {"$ref": "#"}}, "[[], [[]]]", "[1]"),
        (chained(3, lambda ref: {"properties": {"a": ref, "b": ref}}), '{"a": {"b": {}}}', '{"c": 1}'),
    ],
)
def test_a_schema_is_enforced(scripted, schema, good, bad):
    chat = scripted(QWEN3)
    raw = chat.template.raw("a", {"json_schema": schema, "temperature": 0})
    for options in ({"json_schema": schema, "reasoning": False}, {"prompt": raw}):
        assert joined(chat.play(good, **options))[1] == good
        assert not joined(chat.play(bad, **options))[1].startswith(bad)


def test_a_schema_leaves_room_for_reasoning_and_drops_a_fence(scripted):
    reply = '<think>\nhm</think>\n\n```json\n{"city": "Bern"}\n```'
    pieces = scripted(QWEN3).play(reply, json_schema=WEATHER["function"]["parameters"])
    assert joined(pieces) == ("hm", '{"city": "Bern"}', [])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        (QWEN3, '<tool_call>\n{"name": "f", "arguments": {"d": "", "c": "", "a": ""}}\n</tool_call>'),
        ("google-gemma-4-31B-it", '<|tool_call>call:f{d:<|"|><|"|>,c:<|"|><|"|>,a:<|"|><|"|>}<tool_call|>'),
    ],
)
def test_optional_arguments_come_in_any_order(scripted, name, call):
    pieces = scripted(name).play(call, tools=[{"name": "f", "parameters": LETTERS}], reasoning=False)
    assert joined(pieces)[2] == [("f", dict.fromkeys("dca", ""))]


def test_two_tools_may_give_one_name_to_different_definitions(scripted):
    def tool(name):
        return {
            "name": name,
            "parameters": {
                "$ref": "#/$defs/a",
                "$defs": {"a": {"properties": {"v": {"$ref": "#/$defs/b"}}}, "b": {"const": name}},
            },
        }

    call = '<tool_call>\n{"name": "g", "arguments": {"v": "g"}}\n</tool_call>'
    assert joined(scripted(QWEN3).play(call, tools=[tool("f"), tool("g")]))[2] == [("g", {"v": "g"})]


def test_a_pattern_that_is_not_enforced_is_told_once(scripted, caplog):
    for _ in range(2):
        scripted(CHAT_TEMPLATE).render(json_schema=pattern("^(?=secret)$"))
    assert caplog.text.count("is not enforced") == 1
    assert "secret" not in caplog.text


def test_a_count_that_is_too_high_to_enforce_is_told(scripted, caplog):
    chat = scripted(CHAT_TEMPLATE + "{# a model that has told nothing yet #}")
    chat.render(json_schema=pattern("^a{1,2000}$"))
    assert "is not enforced" not in caplog.text
    chat.render(json_schema=pattern("^a{1,2001}$"))
    assert "is not enforced" in caplog.text


REFUSED = {
    "deep": (wrapped(5_000, lambda inner: {"items": inner}), "nested more than 64"),
    "long chain": (chained(1_000, lambda ref: {"properties": {"a": ref}}), "nested more than 100"),
    "remote": ({"$ref": "https://schemas.invalid/a.json"}, "nothing is fetched"),
    "file": ({"$ref": "a.json#/b"}, "nothing is fetched"),
    "missing": ({"$ref": "#/$defs/a"}, "names nothing"),
    "itself": ({"$ref": "#"}, "back to itself"),
    "cycle": ({"$ref": "#/a", "a": {"anyOf": [NAME, {"$ref": "#/b"}]}, "b": {"$ref": "#/a"}}, "back to itself"),
    "doubling anyOf": (chained(40, lambda ref: {"anyOf": [ref, ref]}), "too large"),
    "doubling allOf": (chained(40, lambda ref: {"allOf": [ref, ref]}), "too large"),
    "multiplied choices": ({"allOf": [{"anyOf": [{"minLength": 1}, {"maxLength": 9}]}] * 40}, "too large"),
    "many counts": ({"prefixItems": [{"maxLength": 2_000}] * 1_000}, "too large"),
    "long enum": ({"enum": list(range(100_000))}, "too large"),
    "long pattern": (pattern("^" + "(" * 200_000 + "$"), "too large"),
    "long minimum": ({"type": "array", "minItems": 10**9}, "minItems is beyond 2,000"),
    "high minimum": ({"type": "integer", "minimum": 1e300}, "minimum is beyond"),
    "empty range": ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum is above maximum"),
    "huge count": (pattern("^a{999999999}$"), "beyond 2,000"),
    "unbalanced": (pattern("^(a"), "unbalanced"),
    "bad type": ({"type": "text"}, "unrecognized type text"),
    "not a schema": ({"items": 3}, "must be an object"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_schema_is_refused(scripted, case):
    chat, (schema, named) = scripted(QWEN3), REFUSED[case]
    tool = {"name": "f", "parameters": schema if "$ref" in schema else {"properties": {"a": schema}, "required": ["a"]}}
    for prompt in (
        lambda: chat.render(json_schema=schema),
        lambda: chat.template.raw("a", {"json_schema": schema}),
        lambda: chat.render(tools=[tool]),
    ):
        with pytest.raises(InputError, match=named) as error:
            prompt().writer()
        assert len(str(error.value)) < 400


@pytest.mark.parametrize(
    ("schema", "wish"),
    [
        ({"anyOf": [{"type": "array", "items": {"$ref": "#"}, "maxItems": n} for n in (2, 3, 4)]}, "[" * 60),
        (pattern("^(((a?){9}){9}){99}$"), '"' + "a" * 60),
    ],
)
def test_an_ambiguous_grammar_runs_out_of_work(scripted, monkeypatch, schema, wish):
    monkeypatch.setattr(writer, "GRAMMAR_WORK", 3_000_000)
    with pytest.raises(InputError, match="too many ways to match"):
        scripted(CHAT_TEMPLATE).play(wish, json_schema=schema)


@pytest.mark.parametrize(
    ("tools", "named"),
    [
        (["f"], r"tools\[0\] must be"),
        ([{"type": "web_search"}], r"tools\[0\] must be"),
        ([{"name": 'a"b'}], "needs a name"),
        ([WEATHER, WEATHER], r"tools\[1\] needs a name of its own"),
        ([{"name": "f", "description": 3}], "description"),
        ([{"name": "f", "parameters": NAME}], 'of type "object"'),
        ([{"name": f"f{i}"} for i in range(513)], "the limit is 512"),
    ],
)
def test_a_bad_tool_is_named(scripted, tools, named):
    with pytest.raises(InputError, match=named):
        scripted(QWEN3).render(tools=tools)


def test_many_tools_are_within_the_limits(scripted):
    properties = {f"p{i}": {"type": "string", "description": "a\ud800\0", "maxLength": 100} for i in range(8)}
    tools = [{"name": f"tool{i}", "parameters": {"properties": properties}} for i in range(200)]
    call = {"name": "tool150", "arguments": {"p3": "a"}}
    pieces = scripted(QWEN3).play(f"<tool_call>\n{json.dumps(call)}\n</tool_call>", tools=tools)
    assert joined(pieces)[2] == [("tool150", {"p3": "a"})]
