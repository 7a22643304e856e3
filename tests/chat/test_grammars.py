"""Whatever the grammar of a schema admits is JSON that the schema accepts, unless there was a warning."""

import json

import jsonschema
import numpy as np
import pytest
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st
from template_tools import BOS, EOS, FIRST_BYTE
from tiny_models import CHAT_TEMPLATE

from sfi_gguf import InputError
from sfi_gguf.chat.prompt.schemas import Schemas

NAMES = st.sampled_from(["a", "ab", "b", "type", "é", 'q"', "", "space"])
CONSTANTS = st.sampled_from([None, True, 0, 1, -2.5, "a", 'é"\\\n', [], {"a": [1]}])
TYPES = st.sampled_from(["object", "array", "string", "integer", "number", "boolean", "null"])
COUNTS, BOUNDS = st.integers(0, 3), st.integers(-1200, 1200) | st.sampled_from([0.5, -9.5, 105])
ATOMS = st.sampled_from([*'ab.é"-', r"\.", r"\\", r"\d", r"\w", r"\s", r"\n", "[^,]", "[a-c]", r"[\w.-]", r"[^\"a]"])
REPEATS = st.sampled_from(["", "", "*", "+", "?", "{2}", "{1,3}", "+?"])


def sequences(atoms):
    return st.lists(st.builds(str.__add__, atoms, REPEATS), min_size=1, max_size=3).map("".join)


GROUPS = st.builds("({}|{})".format, sequences(ATOMS), sequences(ATOMS))
PATTERNS = st.builds(str.format, st.sampled_from(["^{}$", "^{}$", "^{}", "{}", "{}$|^a$"]), sequences(ATOMS | GROUPS))


def some(always=(), **keywords):
    return st.fixed_dictionaries({key: st.just(value) for key, value in dict(always).items()}, optional=keywords)


LEAVES = st.one_of(
    some({"type": "string"}, pattern=PATTERNS, minLength=COUNTS, maxLength=COUNTS),
    some({"type": "integer"}, minimum=BOUNDS, maximum=BOUNDS, exclusiveMinimum=BOUNDS, exclusiveMaximum=BOUNDS),
    some(type=TYPES | st.lists(TYPES, min_size=1, unique=True), enum=st.lists(CONSTANTS, min_size=1)),
    some(const=CONSTANTS, multipleOf=st.just(2)),
    st.sampled_from([True, False, {"$ref": "#/$defs/shared"}]),
)


def branches(child):
    several, properties = st.lists(child, min_size=1, max_size=3), st.dictionaries(NAMES, child, max_size=8)
    an_object = {"properties": properties, "required": st.lists(NAMES, max_size=2, unique=True)}
    return st.one_of(
        some({"type": "object"}, **an_object, additionalProperties=child),
        some({"type": "array"}, items=child, prefixItems=several, minItems=COUNTS, maxItems=COUNTS),
        some(**an_object, anyOf=several, allOf=several, **{"$ref": st.just("#/$defs/shared")}),
        st.fixed_dictionaries({"allOf": several}),
    )


SCHEMAS = st.recursive(LEAVES, branches, max_leaves=8)


def walk(chat, schema, rng):
    """A reply by a model that chooses at random, and likes JSON's signs. None if it does not end."""
    writer, reply = chat.template.raw("a", {"json_schema": schema, "temperature": 0}).writer(), b""
    chat.clear()
    logits = chat.decode([BOS])
    for at in range(200):
        logits[:] = -100
        logits[FIRST_BYTE + 128 : FIRST_BYTE + 256] = -50
        liked = [*range(FIRST_BYTE, FIRST_BYTE + 128), EOS]
        logits[liked] = rng.gumbel(size=len(liked))
        logits[chat.tokens('"\\,[{ab01-')] += 2.5
        logits[chat.tokens('"}]')] += at / 20
        if chat.weights.is_end(token := writer.sample(chat.ctx)):
            return reply
        reply += chat.weights.piece(token)
    return None


@pytest.mark.slow
def test_what_a_grammar_admits_is_valid(scripted):
    chat, rng, checked = scripted(CHAT_TEMPLATE), np.random.default_rng(0), []

    @settings(max_examples=250, suppress_health_check=list(HealthCheck))
    @given(SCHEMAS, SCHEMAS)
    def check(root, shared):
        schema, schemas = {"allOf": [root], "$defs": {"shared": shared}}, Schemas()
        try:
            schemas.reply(schema)
            replies = [walk(chat, schema, rng) for _ in range(3)]
        except InputError as error:
            assert "in json_schema" in str(error)  # nothing meets it, or it only refers to itself
            return event("refused")
        for value in map(json.loads, filter(None, replies)):
            errors = jsonschema.Draft202012Validator(schema).iter_errors(value)
            assert schemas.unenforced or [error.message for error in errors] == []
            checked.append(not schemas.unenforced)
        return None

    check()
    assert sum(checked) > 300
