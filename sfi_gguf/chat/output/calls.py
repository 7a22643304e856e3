"""A reply's tool calls, from what the parser has found of them so far."""

from __future__ import annotations

import json
import secrets
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from sfi_gguf.chat.events import ToolCall, ToolCallPart
from sfi_gguf.chat.values import json_object

Found: TypeAlias = Sequence[dict[str, str]]  # each has an id, a name and arguments

# Held back at the end of arguments that may yet grow. So no client can parse those of a call that is then cut.
_CLOSERS = '"]}' + string.whitespace


@dataclass
class _Begun:
    id: str
    name: str
    sent: str = ""


class Calls:
    """Unless it `streams`, it gives no parts."""

    def __init__(self, used_ids: Iterable[str], *, streams: bool) -> None:
        self._ids = set(used_ids)
        self._streams = streams
        self._begun: dict[int, _Begun] = {}  # by its place in the reply

    def grow(self, found: Found) -> list[ToolCallPart]:
        """What is new of the arguments. All calls but the last have ended."""
        parts = []
        for at in range(max(self._begun, default=0), len(found)) if self._streams else ():
            call, text = found[at], found[at]["arguments"].strip()
            if at < len(found) - 1 and is_valid(call):
                parts += self._complete(at, call)
            # A model's own id is whole once the arguments start, unless it follows them.
            elif at in self._begun or (text.startswith("{") and text != "{" and not is_valid(call)):
                parts += self._extend(at, call, text.rstrip(_CLOSERS))
        return parts

    def interrupt(self, found: Found) -> list[ToolCallPart]:
        """The rest of the call that has begun, before a text that follows it."""
        at = max(self._begun, default=len(found))
        return self._complete(at, found[at]) if at < len(found) and is_valid(found[at]) else []

    def finish(self, found: Found) -> tuple[list[ToolCallPart], list[ToolCall]]:
        """The valid calls, and what remains of their parts."""
        parts, calls = [], []
        for at, call in enumerate(found):
            if (arguments := json_object(call["arguments"])) is not None:
                parts += self._complete(at, call)
                calls.append(ToolCall(self._begun[at].id, call["name"], json.dumps(arguments, ensure_ascii=False)))
        return parts if self._streams else [], calls

    def _complete(self, at: int, call: dict[str, str]) -> list[ToolCallPart]:
        text = text if (text := call["arguments"].strip()).startswith("{") else "{}"
        if (begun := self._begun.get(at)) and not (begun.name == call["name"] and text.startswith(begun.sent)):
            del self._begun[at]  # the parser now reads it otherwise, so it starts again under a new id
        return self._extend(at, call, text)

    def _extend(self, at: int, call: dict[str, str], text: str) -> list[ToolCallPart]:
        if at not in self._begun:
            self._begun[at] = _Begun(self._new_id(call["id"]), call["name"])
        begun = self._begun[at]
        if text == begun.sent or not text.startswith(begun.sent):
            return []
        more, begun.sent = text[len(begun.sent) :], text
        return [ToolCallPart(begun.id, begun.name, more)]

    def _new_id(self, own: str) -> str:
        """The model's own if it can be, so that the next prompt matches the KV. Mistral's templates want this shape."""
        while not own or own in self._ids:
            own = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self._ids.add(own)
        return own


def is_valid(call: dict[str, str]) -> bool:
    """Whether it has all of its arguments, in a form that can come back in a message."""
    return json_object(call["arguments"]) is not None
