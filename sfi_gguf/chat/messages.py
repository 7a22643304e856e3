"""Checks messages in the form of OpenAI's chat API."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sfi_gguf.chat.events import Message
from sfi_gguf.chat.values import BoundedCopy, json_object
from sfi_gguf.errors import InputError
from sfi_gguf.files import pictures

MAX_MESSAGES = 10_000
MAX_CALLS = 1_000  # of one message
ROLES = ("system", "developer", "user", "assistant", "tool")
_STRINGS = ("reasoning_content", "name", "tool_call_id")


def checked_messages(messages: Any) -> list[Message]:
    """A deep copy. Keys that templates do not know are kept, for the caller's own use."""
    if not isinstance(messages, list | tuple):
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    if len(messages) > MAX_MESSAGES:
        raise InputError(f"there are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    copier = BoundedCopy("the messages")
    return [_checked(message, f"messages[{index}]", copier) for index, message in enumerate(messages)]


def plain(message: Message) -> Message:
    """A checked message as a template gets it: its content one string, each call's arguments a dict."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = pictures.joined(map(_text_of, content))
    if isinstance(message.get("refusal"), str):
        content = content or message["refusal"]
    result = {"role": message["role"], "content": content} | {key: message[key] for key in _STRINGS if message.get(key)}
    for call in message.get("tool_calls") or ():
        arguments = _arguments(call["function"], "arguments", BoundedCopy("the messages"))
        function = {"name": call["function"]["name"], "arguments": arguments}
        result.setdefault("tool_calls", []).append(
            {"id": call.get("id") or "", "type": "function", "function": function}
        )
    return result


def pictures_in(messages: Iterable[Message]) -> Iterator[pictures.Picture]:
    """Those that checked messages have as parts."""
    for index, message in enumerate(messages):
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            if part["type"] == "image_url":
                first, *more = pictures.read(_data_of(part) or b"", name := f"an image in messages[{index}]")
                if more:
                    raise InputError(f"{name} has several pages; attach it as a file")
                yield first


def joined(start: Message, rest: Message) -> Message:
    """An assistant's message with the reply that went on from it."""
    before = plain(start)
    texts = {key: before.get(key, "") + rest[key] for key in ("content", "reasoning_content") if key in rest}
    return start | rest | texts


def _checked(given: Any, where: str, copier: BoundedCopy) -> Message:
    if not isinstance(given, Mapping):
        raise InputError(f"{where} must be a dict with a role and content, not {type(given).__name__}")
    message: Message = copier.copy(given, where)
    role = message.get("role")
    if role not in ROLES:
        raise InputError(f"{where}.role must be one of {', '.join(ROLES)}, not {role!r:.60}")
    if "content" not in message and role != "assistant":
        raise InputError(f"{where}.content is missing")
    _check_content(message.get("content"), f"{where}.content")
    for key in _STRINGS:
        _check_string(message.get(key), f"{where}.{key}")
    if message.get("function_call"):
        raise InputError(f"{where}.function_call is not supported; use tool_calls")
    if (calls := message.get("tool_calls")) not in (None, []):
        if role != "assistant" or not isinstance(calls, list) or len(calls) > MAX_CALLS:
            raise InputError(f"{where}.tool_calls must be a list of at most {MAX_CALLS:,}, in an assistant message")
        for index, call in enumerate(calls):
            _check_call(call, f"{where}.tool_calls[{index}]", copier)
    return message


def _check_content(content: Any, where: str) -> None:
    if isinstance(content, list):
        for index, part in enumerate(content):
            kind = part.get("type") if isinstance(part, dict) else None
            if kind == "image_url":
                if not _data_of(part):
                    raise InputError(f"{where}[{index}] must have its image as a data: URL; nothing is fetched")
            elif kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
                raise InputError(f'{where}[{index}] must be {{"type": "text", "text": ...}}, or an image_url part')
    elif not isinstance(content, str | None):
        raise InputError(f"{where} must be a string or a list of text parts, not {content!r:.60}")


def _data_of(part: Message) -> bytes | None:
    image = part.get("image_url")
    return pictures.decoded(image.get("url") if isinstance(image, dict) else image)


def _text_of(part: Message) -> str:
    if part["type"] == "image_url":
        return pictures.mark_of(pictures.digest_of(_data_of(part) or b""))
    return str(part[part["type"]])


def _check_call(call: Any, where: str, copier: BoundedCopy) -> None:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or call.get("type", "function") != "function":
        raise InputError(f'{where} must be {{"id": ..., "function": {{"name": ..., "arguments": ...}}}}')
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise InputError(f"{where}.function.name must be the name of a tool")
    _check_string(call.get("id"), f"{where}.id")
    _arguments(function, f"{where}.function.arguments", copier)


def _arguments(function: dict[str, Any], where: str, copier: BoundedCopy) -> dict[str, Any]:
    """A model may have written them, or been cut off in them. A client sends that back for the rest of the chat."""
    given = function.get("arguments")
    parsed = json_object(given) if isinstance(given, str) else given or {}
    if not isinstance(parsed, dict | None):
        raise InputError(f"{where} must be a JSON object, as a string or a dict")
    return dict(copier.copy({"unparsed": given} if parsed is None else parsed, where))


def _check_string(value: Any, where: str) -> None:
    if not isinstance(value, str | None):
        raise InputError(f"{where} must be a string, not {value!r:.60}")
