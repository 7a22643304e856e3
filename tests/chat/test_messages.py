"""Messages from a caller are copied, or refused by name."""

import pytest

from sfi_gguf.chat.messages import MAX_MESSAGES, checked_messages, plain
from sfi_gguf.errors import InputError


def calling(**function):
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f"} | function}]}


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


def test_the_copy_is_deep_and_keeps_what_clients_send():
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a", "cache_control": {}}], "pinned": True},
        {"role": "assistant", "content": None, "tool_calls": None, "refusal": None},
        calling(arguments={"x": [1]}),
    ]
    copy = checked_messages(messages)
    assert copy == messages
    copy[2]["tool_calls"][0]["function"]["arguments"]["x"].append(2)
    assert messages[2] == calling(arguments={"x": [1]})


@pytest.mark.parametrize(
    ("given", "parsed"), [(None, {}), ("null", {}), ('{"x": 1}', {"x": 1}), ({"x": 1}, {"x": 1}), ("", {})]
)
def test_arguments_are_a_string_or_a_dict(given, parsed):
    (message,) = checked_messages([calling(arguments=given)])
    assert plain(message)["tool_calls"][0]["function"]["arguments"] == parsed


@pytest.mark.parametrize("text", ['{"city": "Os', "[]", '{"x": NaN}', "[" * 100_000], ids=range(4))
def test_arguments_that_a_model_got_wrong_stay_in_the_history(text):
    (message,) = checked_messages([calling(arguments=text)])
    assert plain(message)["tool_calls"][0]["function"]["arguments"] == {"unparsed": text}


@pytest.mark.parametrize("fields", [{"content": [{"type": "refusal", "refusal": "No."}]}, {"refusal": "No."}])
def test_a_refusal_is_text(fields):
    assert plain(*checked_messages([{"role": "assistant", **fields}]))["content"] == "No."


def test_a_lone_surrogate_becomes_a_replacement_character():
    assert checked_messages([{"role": "user", "content": "a\ud800\0\ud83e\udd99"}])[0]["content"] == "a\ufffd\0🦙"


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ("hello", r"messages\[1\] must be a dict"),
        ({"content": "a"}, r"messages\[1\].role"),
        ({"role": ["user"], "content": "a"}, r"messages\[1\].role"),
        ({"role": "user", "contnet": "a"}, r"messages\[1\].content is missing"),
        ({"role": "user", "content": 3}, r"messages\[1\].content"),
        ({"role": "user", "content": b"a"}, r"messages\[1\] holds a bytes"),
        ({"role": "user", "content": [{"type": "image_url"}]}, r"messages\[1\].content\[0\].*data: URL"),
        ({"role": "tool", "content": "a", "tool_call_id": 1}, r"messages\[1\].tool_call_id"),
        ({"role": "user", "content": "a", "tool_calls": [{}]}, r"messages\[1\].tool_calls"),
        ({"role": "assistant", "tool_calls": ["f"]}, r"messages\[1\].tool_calls\[0\]"),
        (calling(name=""), r"function.name"),
        ({"role": "assistant", "function_call": {"name": "f"}}, "use tool_calls"),
        (calling(arguments=[1]), r"function.arguments must be a JSON object"),
        (calling(arguments={"x": 10**400}), "not finite"),
        (calling(arguments=nested(5_000)), "nested more than 64"),
        (calling(arguments={str(i): 0 for i in range(2_001)}), "at most 2,000 keys"),
    ],
)
def test_a_bad_message_is_named(message, named):
    with pytest.raises(InputError, match=named):
        checked_messages([{"role": "user", "content": "a"}, message])


def test_sizes_are_limited():
    with pytest.raises(InputError, match="must be a list"):
        checked_messages("hello")
    with pytest.raises(InputError, match="the limit is 10,000"):
        checked_messages([{}] * (MAX_MESSAGES + 1))
    with pytest.raises(InputError, match="at most 40,000,000 characters"):
        checked_messages([{"role": "user", "content": "a" * 10**6}] * 41)
    with pytest.raises(InputError, match="at most 500,000 values"):
        checked_messages([calling(arguments={"x": [[0] * 1000] * 1000})])
