"""Logprobs, biases, grammars and continued messages; counting tokens; and where a prompt left the cache."""

import math

import pytest
from chat_tools import open_model, words
from template_tools import HELLO, QWEN3, WEATHER, joined
from tiny_models import CHAT_TEMPLATE

from sfi_gguf import InputError, Logprob


@pytest.fixture(scope="module")
def model(tiny):
    with open_model(tiny()) as model:
        yield model


def test_logprobs_are_the_models_own_and_a_bias_moves_the_choice(model):
    *pieces, result = model.complete("the cat", max_tokens=5, temperature=0, logprobs=100)
    assert [piece for piece in pieces if isinstance(piece, Logprob)] == list(result.logprobs)
    assert b"".join(entry.piece for entry in result.logprobs).decode() == result.text
    first = result.logprobs[0]
    values = [entry.logprob for entry in first.best]
    assert (first.best[0].token, values[0], values) == (first.token, first.logprob, sorted(values, reverse=True))
    assert 0.2 < sum(map(math.exp, values)) <= 1.0001

    def chosen(bias):
        return model.complete("the cat", max_tokens=1, temperature=0, logprobs=0, logit_bias=bias).result().logprobs[0]

    assert chosen({first.token: -100}).token == first.best[1].token
    assert chosen({first.best[9].token: 100}).logprob == pytest.approx(values[9], abs=0.05)
    assert model.complete("the cat", max_tokens=1).result().logprobs == ()


def test_a_grammar_holds_a_completion_and_a_chat(model):
    grammar = 'root ::= "yes " [0-9]{2}'
    for reply in (model.complete("a", grammar=grammar), model.respond(HELLO, grammar=grammar)):
        assert (reply.result().text[:4], len(reply.result().text)) == ("yes ", 6)
    assert model.complete("a", grammar=grammar, stop=["s ", "x"]).result().stop == "s "


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"logit_bias": {10**6: 1}}, "tokens in logit_bias must be from 0"),
        ({"logit_bias": {"1": 1}}, "a token in logit_bias"),
        ({"logit_bias": {1: math.nan}}, "a bias in logit_bias"),
        ({"grammar": "root ::= ("}, "no grammar can be built.*change the grammar"),
        ({"grammar": 'other ::= "a"'}, "no grammar can be built"),
        ({"grammar": 'root ::= "a"', "tools": [WEATHER]}, "cannot be combined"),
        ({"continue_final_message": True}, "needs a last message of the assistant's"),
    ],
)
def test_bad_ones_are_named(model, options, named):
    with pytest.raises(InputError, match=named):
        model.respond(HELLO, **options).result()


@pytest.mark.parametrize("name", [QWEN3, CHAT_TEMPLATE, "openai-gpt-oss-120b"])
def test_a_continued_message_gives_only_what_is_new(scripted, name):
    chat, started = scripted(name), "One, <|im_end|> three,"
    asked = {"messages": [*HELLO, {"role": "assistant", "content": started}], "continue_final_message": True}
    assert chat.shown(**asked).endswith(started)
    assert joined(chat.play(" four", **asked)) == ("", " four", [])
    asked["messages"][-1]["content"] = ""
    assert chat.shown(**asked) == chat.shown()
    asked["messages"][-1]["content"] = '{"a":'
    assert joined(chat.play(" 1}", json_schema={"type": "object"}, **asked)) == ("", " 1}", [])


def test_reasoning_is_continued_too(scripted):
    messages = [*HELLO, {"role": "assistant", "reasoning_content": "One,"}]
    pieces = scripted(QWEN3).play(" two</think>\n\nTwo", messages=messages, continue_final_message=True)
    assert joined(pieces) == (" two", "Two", [])


def test_a_real_model_goes_on_counting(granite):
    messages = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "One, two, three,"}]
    with open_model(granite, n_ctx=256) as model:
        assert (
            model.respond(messages, continue_final_message=True, temperature=0, max_tokens=1).result().text == " four"
        )


def test_tokens_are_counted_as_they_would_be_read(model):
    assert model.count_tokens(words(50)) == 50
    result = model.respond(HELLO, tools=[WEATHER], max_tokens=1).result()
    assert model.count_tokens(HELLO, tools=[WEATHER]) == result.prompt_tokens > model.count_tokens(HELLO)


def test_a_result_says_where_its_prompt_left_the_cache(tiny):
    messages = [{"role": role, "content": words(100, seed)} for seed, role in enumerate(["user", "assistant", "user"])]
    with open_model(tiny()) as model:
        first = model.respond(messages, max_tokens=1).result()
        assert first.divergence is model.respond([*messages, *messages[1:]], max_tokens=1).result().divergence is None
        messages[1]["content"] += " dog"
        left = model.respond(messages, max_tokens=1).result().divergence
    assert left.message == 1
    assert 200 < left.shared < first.prompt_tokens - 100 < left.cached
