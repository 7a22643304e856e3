"""Rewrites a history that a template would refuse, or would lose a text of. Messages are `messages.plain`."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from sfi_gguf.chat.events import Message
from sfi_gguf.chat.prompt.fallbacks import SYSTEM_ROLES, without_system

Repair: TypeAlias = Callable[[list[Message]], list[Message]]

_TAG = re.compile(r"text(\d+)here")


def with_ids(messages: list[Message]) -> list[Message]:
    """Each call gets an id, and each result its call's id and name. Those without one pair up in order."""
    result: list[Message] = []
    unanswered: list[Message] = []
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered = [call | {"id": call["id"] or _short(f"{index} {at}")} for at, call in enumerate(calls)]
            message = message | {"tool_calls": list(unanswered)}
        elif message["role"] == "tool":
            own = message.get("tool_call_id")
            found = [call for call in unanswered if call["id"] == own]
            named = [call for call in unanswered if call["function"]["name"] == message.get("name")]
            if call := next(iter(found or named or unanswered), None):
                unanswered.remove(call)
                message = message | {"tool_call_id": call["id"], "name": call["function"]["name"]}
        result.append(message)
    return result


def outline(messages: list[Message]) -> list[Message]:
    """The same history with a short tag for each text, which `missing` finds however a template trims or quotes."""

    def tagged(index: int, message: Message) -> Iterator[tuple[str, object]]:
        if message["content"].strip():
            yield "content", f"text{index}here"
        if "reasoning_content" in message:  # templates drop it on purpose
            yield "reasoning_content", "Hm."
        if calls := message.get("tool_calls"):
            arguments = {"text": f"text{index}here"}
            yield "tool_calls", [call | {"function": call["function"] | {"arguments": arguments}} for call in calls]

    repeated = set(_repeated_rounds(messages))  # some templates take time in the square of a history's length
    return [message | dict(tagged(index, message)) for index, message in enumerate(messages) if index not in repeated]


def _repeated_rounds(messages: list[Message]) -> Iterator[int]:
    """The indices of calls, with their results, that lie between others and have the shape of earlier ones that do."""

    def shape(message: Message) -> object:
        ids = [call["id"] for call in message.get("tool_calls", ())] or [message.get("tool_call_id", "")]
        return message["role"], bool(message["content"].strip()), *message, *(id == _short(id) for id in ids)

    seen = set()
    for start, message in enumerate(messages[1:], 1):
        end = start + 1 + len(message.get("tool_calls", ()))
        around = (messages[start - 1], *messages[start + 1 : end])
        is_inner = start + 1 < end < len(messages) and "tool_calls" in messages[end]
        if is_inner and all(other["role"] == "tool" for other in around):
            if (shapes := tuple(map(shape, messages[start:end]))) in seen:
                yield from range(start, end)
            seen.add(shapes)


def missing(outlined: list[Message], prompt: str) -> int | None:
    """The index of the first message that has lost a text or a call."""
    lost = Counter(_TAG.findall(str(outlined))) - Counter(_TAG.findall(prompt))
    return min(map(int, lost), default=None)


def fewest(repairs: Sequence[Repair], works: Callable[[list[Repair]], bool]) -> list[Repair] | None:
    """Adds repairs in their order until they work, and then takes out those that were not needed."""
    chosen = next((list(repairs[:n]) for n in range(len(repairs) + 1) if works(list(repairs[:n]))), None)
    for repair in reversed((chosen or [])[:-1]):
        assert chosen
        if works(fewer := [other for other in chosen if other is not repair]):
            chosen = fewer
    return chosen


def repaired(messages: list[Message], repairs: Sequence[Repair]) -> list[Message]:
    for repair in repairs:
        messages = repair(messages)
    return messages


def short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's have nine letters or digits."""

    def changed(message: Message) -> Iterator[tuple[str, object]]:
        if "tool_call_id" in message:
            yield "tool_call_id", _short(message["tool_call_id"])
        if "tool_calls" in message:
            yield "tool_calls", [call | {"id": _short(call["id"])} for call in message["tool_calls"]]

    return [message | dict(changed(message)) for message in messages]


def one_system(messages: list[Message]) -> list[Message]:
    first = _first_systems(messages)
    return [_merged(first) | {"role": "system"}, *messages[len(first) :]] if first else messages


def no_later_system(messages: list[Message]) -> list[Message]:
    """They stay where they are, so that what came before stays cached."""
    first = _first_systems(messages)
    return [*first, *without_system(messages[len(first) :])]


def single_calls(messages: list[Message]) -> list[Message]:
    """Each call in a message of its own, before its result."""
    result: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        is_result = message["role"] == "tool"
        due = [call for call in waiting if not is_result or call["id"] == message.get("tool_call_id")]
        result += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in due]
        waiting = [call for call in waiting if call not in due]
        if calls := message.get("tool_calls"):
            message, waiting = message | {"tool_calls": calls[:1]}, calls[1:]
        result.append(message)
    return result + [{"role": "assistant", "content": "", "tool_calls": [call]} for call in waiting]


def text_before_calls(messages: list[Message]) -> list[Message]:
    result = []
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            result += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            result.append(message)
    return result


def merged_turns(messages: list[Message]) -> list[Message]:
    def kind(message: Message) -> object:
        return object() if _is_tool_work(message) else message["role"]

    return [_merged(list(group)) for _, group in itertools.groupby(messages, kind)]


def alternating(messages: list[Message]) -> list[Message]:
    """Fills in what is needed for the user and the assistant to take turns, where calls and results do not count."""
    result, last = [], "assistant"
    for message in messages:
        if message["role"] not in SYSTEM_ROLES and not _is_tool_work(message):
            if message["role"] == last:
                result.append({"role": "user" if last == "assistant" else "assistant", "content": "..."})
            last = message["role"]
        elif message.get("tool_calls") and last == "assistant":
            result.append({"role": (last := "user"), "content": "..."})
        result.append(message)
    return result


def _first_systems(messages: list[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))


def _is_tool_work(message: Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


def _merged(messages: list[Message]) -> Message:
    return messages[-1] | {"content": "\n\n".join(message["content"] for message in messages)}


def _short(id: str) -> str:
    return id if re.fullmatch("[A-Za-z0-9]{9}", id) else hashlib.sha256(id.encode()).hexdigest()[:9]
