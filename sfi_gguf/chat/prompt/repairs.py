"""Fits a history and tools to what one template can show, so that each text is in the prompt or there is an error."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sfi_gguf.chat import native
from sfi_gguf.chat.events import Message
from sfi_gguf.chat.prompt import fallbacks, history, tools
from sfi_gguf.chat.prompt.escape import MARK, Escaper
from sfi_gguf.chat.prompt.request import chat_request
from sfi_gguf.chat.prompt.schemas import Schemas
from sfi_gguf.errors import InputError

WAY_OUT = "--chat-template-file (chat_template=) gives another"

_EXHAUSTED = "it takes too much time or memory"  # native/chat/effort.cpp
_QUESTION = {"role": "user", "content": "Is this message shown?"}
_ANSWER = {"role": "assistant", "content": "Is this answer shown?", "reasoning_content": "Hm."}
_PROPERTIES = {name: {"type": "string", "description": f"Called {name}"} for name in ("type", "other")}
_TOOL = {
    "name": "probe",
    "description": "A tool",
    "parameters": {"type": "object", "properties": _PROPERTIES, "required": []},
}
_STRUCTURE: tuple[history.Repair, ...] = (
    history.short_ids,
    history.one_system,
    history.no_later_system,
    history.single_calls,
    history.text_before_calls,
    history.merged_turns,
    fallbacks.without_system,
    history.alternating,
)

Request = dict[str, Any]


class Repairs:
    """`about` is what sfi_template_open said. Raises NativeError if the template cannot show a question."""

    def __init__(
        self, handle: native.Handle, about: native.Answer, escaper: Escaper, say: Callable[[str], None]
    ) -> None:
        self._handle, self._escaper, self._say = handle, escaper, say
        self._knows_system: bool = about["system"]
        self._knows_tools: bool = about["tools"]
        self._plain = chat_request({}, Schemas())
        answer = self._make([_QUESTION], self._plain)[1]
        if _QUESTION["content"] not in _text(answer):
            raise native.NativeError("it is not Jinja that shows the messages")
        self.can_reason = bool(answer["reasoning_end"])
        self._reasoning_start: str = answer["reasoning_start"]
        self._takes_reasoning = True
        with suppress(native.NativeError):  # Devstral's loses an answer that comes with reasoning
            self._takes_reasoning = _ANSWER["content"] in self._shown([_QUESTION, _ANSWER, _QUESTION], self._plain)
        self._with_tool = chat_request({"tools": [_TOOL]}, Schemas())

    def apply(self, messages: list[Message], request: Request) -> tuple[native.Handle, native.Answer]:
        if not self._takes_reasoning:
            messages = [{key: value for key, value in m.items() if key != "reasoning_content"} for m in messages]
        has_calls = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        shown = self._showable(request["tools"]) if self._knows_tools else None
        problems = []
        for as_text in [False] if not (request["tools"] or has_calls) else [True] if shown is None else [False, True]:
            given = request | {"generic_tools": as_text, "tools": request["tools"] if as_text else shown or []}
            if given["tool_choice"] == "none" and (as_text or not self._can_stop_calls):
                given["tools"] = []
            try:
                made = self._make(self._fitted(messages, given), given)
            except native.NativeError as error:
                problems.append(str(error))
                continue
            if as_text:
                lack = "cannot show these tools and calls" if self._knows_tools else "has no tools"
                self._say(f"the model's chat template {lack}, so they are described in a system message")
            return made
        if "JSON schema" in problems[0]:
            raise InputError(problems[0][problems[0].index("JSON schema") :])
        raise InputError(f"the chat template refuses these messages ({problems[0]}); change them, or {WAY_OUT}")

    def closing(self, end_tag: str) -> str:
        """What ends reasoning that is cut short. A model may overlook a tag that is not where its template puts it."""
        return "\n" * self._ends_on_a_new_line + end_tag.lstrip("\n")

    @functools.cached_property
    def _ends_on_a_new_line(self) -> bool:
        """Many templates show no reasoning. Those that break the line after its first tag do so before its last."""
        with suppress(native.NativeError):
            _, shown, after = self._shown([_QUESTION, _ANSWER], self._plain).partition(_ANSWER["reasoning_content"])
            if shown:
                return after.startswith("\n")
        with suppress(native.NativeError):
            prompts = (self._shown([_QUESTION], self._plain | {"thinking": thinking}) for thinking in (True, False))
            starts = (prompt.partition(_QUESTION["content"])[2] for prompt in prompts)
            return any(f"{self._reasoning_start}\n" in start for start in starts)
        return False

    def _fitted(self, messages: list[Message], request: Request) -> list[Message]:
        """Repairs are tried on an outline, which is short however long the texts are."""
        as_text, outline = request["generic_tools"], history.outline(messages)
        problems: dict[str, str | None] = {}
        trial: Request = {key: value for key, value in request.items() if key != "schema"} | {"callable": []}
        trial["tools"] = request["tools"] and self._with_tool["tools"]

        def rewritten(messages: list[Message], tools: list[Any], repairs: list[history.Repair]) -> list[Message]:
            messages = fallbacks.without_tools(messages, tools) if as_text else messages
            messages = messages if self._knows_system else fallbacks.without_system(messages)
            return history.repaired(messages, repairs)

        def works(repairs: list[history.Repair]) -> bool:
            given = rewritten(outline, trial["tools"], repairs)
            if (key := json.dumps(given)) not in problems:
                try:
                    lost = history.missing(outline, self._shown(given, trial))
                    problems[key] = None if lost is None else f"it would leave out some of messages[{lost}]"
                except native.NativeError as error:
                    problems[key] = str(error)
            return problems[key] is None

        if (repairs := history.fewest(_STRUCTURE, works)) is None:
            raise native.NativeError(next(iter(problems.values())))
        folds = fallbacks.without_system in repairs or history.no_later_system in repairs or not self._knows_system
        if folds and any(message["role"] in fallbacks.SYSTEM_ROLES for message in messages):
            self._say("the model's chat template refuses a system message, so its text is given as the user's")
        return rewritten(messages, request["tools"], repairs)

    def _showable(self, given: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """The tools in a form of which the template shows all, if there is one."""
        if not given:
            return []
        given = tools.padded(given) if self._hides_keywords else given
        for form in (list, tools.spelled_out):
            with suppress(native.NativeError):
                shown = self._shown([_QUESTION], self._plain | {"tools": (candidate := form(given))}).replace(MARK, "")
                if all(word in shown for word in set(tools.words(given))):
                    return candidate
        return None

    @functools.cached_property
    def _hides_keywords(self) -> bool:
        with suppress(native.NativeError):
            shown = self._shown([_QUESTION], self._with_tool)
            return "Called other" in shown and "Called type" not in shown
        return False

    @functools.cached_property
    def _can_stop_calls(self) -> bool:
        """Whether a call starts with a token of its own. Stopped halfway through a marker, a model writes junk."""
        with suppress(native.NativeError):
            starts = self._make([_QUESTION], self._with_tool)[1]["call_starts"]
            return any(map(self._escaper.is_one_token, starts))
        return False

    def _shown(self, messages: list[Message], request: Request) -> str:
        return _text(self._make(messages, request)[1])

    def _make(self, messages: list[Message], request: Request) -> tuple[native.Handle, native.Answer]:
        try:
            return native.make("chat", self._handle.pointer, self._escaper.cover(request | {"messages": messages}))
        except native.NativeError as error:
            if _EXHAUSTED in str(error):  # no repair is tried, since each would take as long
                raise InputError(f"the chat template was stopped: {_EXHAUSTED}; send less, or {WAY_OUT}") from None
            raise


def _text(answer: native.Answer) -> str:
    return "".join(part["text"] for part in answer["parts"])
