"""An agent's long chat: whether a policy writes the arguments that dense attention writes."""

from __future__ import annotations

import json
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from sfi_gguf.chat.events import Message
from sfi_gguf.chat.messages import checked_messages
from sfi_gguf.chat.prompt.template import Template
from sfi_gguf.engine.prefix import common_length
from sfi_gguf.errors import InputError
from sfi_gguf.measure.eval.agent_script import TOOLS
from sfi_gguf.measure.eval.estimates import compact, kl_divergence
from sfi_gguf.measure.eval.feeder import Feeder
from sfi_gguf.measure.eval.policies import DENSE, Policy
from sfi_gguf.measure.eval.scorecard import Scorecard
from sfi_gguf.runtime.weights import Weights

TASK = "agent"
ROOM = 8  # tokens by which an argument may be longer than the script's


class Turn(NamedTuple):
    """One of the assistant's messages."""

    prompt: list[int]
    reply: list[int]
    values: list[range]  # for each argument, the reply's tokens that spell it


def turns(weights: Weights, template: Template, messages: list[Message]) -> list[Turn]:
    """A reply is what the next prompt has in its place, up to an end token."""
    messages = checked_messages([*messages, {"role": "user", "content": "Thank you."}])

    def render(n_messages: int) -> list[int]:
        return template.render(messages[:n_messages], {"tools": TOOLS, "reasoning": False}).tokens

    found = []
    for index in range(1, len(messages), 2):
        after = render(index + 2)
        start = common_length(render(index), after)
        end = next((at for at in range(start, len(after)) if weights.is_end(after[at])), len(after))
        calls = messages[index].get("tool_calls", ())
        values = [value for call in calls for value in json.loads(call["function"]["arguments"]).values()]
        found.append(
            Turn(after[:start], after[start:end], [_place(weights, after[start:end], each) for each in values])
        )
    return found


def _place(weights: Weights, reply: list[int], value: str) -> range:
    if (start := weights.text(reply).find(value.encode())) < 0:
        raise InputError("this model's chat template does not show tool calls, so choose other --tasks")
    ends = list(accumulate(len(weights.piece(token)) for token in reply))
    return range(bisect_right(ends, start), bisect_right(ends, start + len(value.encode()) - 1) + 1)


class _Argument(NamedTuple):
    written: list[int]  # greedily
    is_right: bool
    logits: list[Any]  # before each of the script's tokens


def compare(weights: Weights, feeders: dict[Policy, Feeder], chat: Sequence[Turn], card: Scorecard) -> None:
    """Each policy keeps its own cache through the whole chat."""
    for policy, feeder in feeders.items():
        feeder.clear()
        feeder.context.configure(policy.config)
    for turn in chat:
        dense = _take(weights, feeders[DENSE], turn)
        for policy, feeder in feeders.items():
            before = feeder.context.stats
            for ours, theirs in zip(dense if policy == DENSE else _take(weights, feeder, turn), dense, strict=True):
                card.add(TASK, "exact match", policy.name, [ours.is_right])
                if policy != DENSE and len(turn.prompt) > policy.config.budget(0):  # until then it is dense
                    card.add(TASK, "same argument", policy.name, [ours.written == theirs.written])
                    card.add(TASK, "where dense is right", policy.name, [ours.is_right] * theirs.is_right)
                    kl = list(map(kl_divergence, theirs.logits, ours.logits))
                    card.add(TASK, "mean KL on the answer", policy.name, kl)
            if policy != DENSE:
                card.add_cost(TASK, policy.name, feeder.context.stats - before)


def _take(weights: Weights, feeder: Feeder, turn: Turn) -> list[_Argument]:
    """The script's reply is fed through steps, and stays in the cache. A wrong argument is first written to its end."""

    def feed() -> list[Any]:
        feeder.go_on(turn.prompt[:-1])
        return [compact(logits) for logits, _ in feeder.steps(turn.prompt[-1:] + turn.reply)]

    rows, arguments = feed(), []
    for value in turn.values:
        script, logits = turn.reply[value.start : value.stop], rows[value.start : value.stop]
        n_right = common_length(script, likeliest := [int(row.argmax()) for row in logits])
        written = likeliest[: n_right + 1]
        if n_right < len(script):
            feeder.go_on(turn.prompt[:-1])
            deque(feeder.steps(turn.prompt[-1:] + turn.reply[: value.start + n_right]), maxlen=0)
            while len(written) < len(script) + ROOM and not _ends_value(weights, written[-1]):
                written.append(int(next(feeder.steps(written[-1:]))[0].argmax()))
        arguments.append(_Argument(written, n_right == len(script), logits))
    if not all(each.is_right for each in arguments):
        feed()
    return arguments


def _ends_value(weights: Weights, token: int) -> bool:
    return weights.is_end(token) or any(mark in weights.piece(token) for mark in b'"\n<')
