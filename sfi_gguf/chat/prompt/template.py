"""Turns messages into a prompt with the model's own chat template, through upstream's common/chat."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from numbers import Integral
from typing import Any

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.chat import native
from sfi_gguf.chat.events import Message
from sfi_gguf.chat.messages import plain
from sfi_gguf.chat.options import Options
from sfi_gguf.chat.output.writer import ReplyFormat, Writer
from sfi_gguf.chat.prompt import fallbacks
from sfi_gguf.chat.prompt.escape import MARK, Escaper
from sfi_gguf.chat.prompt.request import chat_request, check_grammar
from sfi_gguf.chat.prompt.schemas import checked_schema
from sfi_gguf.chat.values import BoundedCopy
from sfi_gguf.engine.weights import Weights
from sfi_gguf.errors import InputError

_log = logging.getLogger("sfi_gguf")
_QUESTION = {"role": "user", "content": "Is this message shown?"}
_ANSWER = {"role": "assistant", "content": "Is this answer shown?", "reasoning_content": "Hm."}
_ENOUGH = 40  # characters by which to find a message in a prompt
_WAY_OUT = "--chat-template-file (chat_template=) gives another"


@dataclass(frozen=True)
class Prompt:
    """`tokens` start with BOS, once, if the model wants it."""

    tokens: list[int]
    form: ReplyFormat
    text: str = ""  # as the template wrote it

    def __post_init__(self) -> None:
        if not self.tokens:
            raise InputError("the prompt is empty")

    def writer(self) -> Writer:
        return Writer(self.form)

    def message_at(self, n_tokens: int, messages: Sequence[Message]) -> int | None:
        """The index of the last message whose text starts within the first `n_tokens`."""
        before = self.form.weights.text(self.tokens[:n_tokens])
        whole = before + self.form.weights.text(self.tokens[n_tokens:])
        found, at = None, 0
        for index, message in enumerate(messages):
            start = plain(message)["content"].strip()[:_ENOUGH].encode()
            if start and (place := whole.find(start, at)) >= 0:
                if place > len(before):
                    break
                found, at = index, place + len(start)
        return found


class Template:
    """`source` is Jinja, in place of the model's. `can_reason`: replies can have reasoning apart from their text."""

    def __init__(self, weights: Weights, source: str | None = None) -> None:
        self._weights = weights
        self._said: set[str] = set()
        self._stops: tuple[str, ...] = ()
        if source is not None:
            if problem := self._open(source) if source.strip() else "it is empty":
                raise InputError(f"the chat template cannot be used: {problem}")
        elif not any(llama_cpp.llama_model_chat_template(weights.model, name) for name in (None, b"tool_use")):
            self._fall_back("the model has no chat template")
        elif problem := self._open(""):
            self._fall_back(f"the model's chat template failed ({problem})")

    def render(self, messages: list[Message], options: Options, today: date | None = None) -> Prompt:
        """`messages` come from `checked_messages`. `today` is the date that the template sees."""
        if not messages:
            raise InputError("there are no messages to reply to")
        request = chat_request(options, today)
        if request["continues"] and (len(messages) < 2 or messages[-1]["role"] != "assistant"):
            raise InputError("continue_final_message needs a last message of the assistant's, after another")
        if request["continues"] and messages[-1].get("tool_calls"):
            raise InputError("a message with tool calls cannot be continued; send their results")
        shown = [plain(message) for message in messages]
        if self.can_reason:
            shown = [fallbacks.with_reasoning_apart(message) for message in shown]
        if not self._takes_reasoning:
            for message in shown:
                message.pop("reasoning_content", None)
        used = {call["id"] for message in shown for call in message.get("tool_calls", ())}
        if not self._knows_tools and (request["tools"] or used or any(m["role"] == "tool" for m in shown)):
            self._say("the model's chat template has no tools, so they are described in a system message")
            shown = fallbacks.without_tools(shown, request["tools"])
            request["generic_tools"] = True
        handle, answer = self._apply(shown, request)
        self._tell_warnings(answer)
        # A template can build a spelling too, by joining or editing what it was given.
        text = "".join(self._escaper.mark(part["text"]) if part["input"] else part["text"] for part in answer["parts"])
        form = ReplyFormat(
            weights=self._weights,
            handle=handle,
            options=options if request["thinking"] else options | {"reasoning_budget": 0},
            parsed=not options.get("grammar"),
            stops=(*self._stops, *answer["stops"]),
            markers=tuple(answer["markers"]),
            reasoning_ends=tuple(answer["reasoning_end"]),
            used_ids=frozenset(used),
        )
        return Prompt(self._escaper.tokenize(text), form, text.replace(MARK, ""))

    def raw(self, prompt: str | Sequence[int], options: Options) -> Prompt:
        """The prompt as it is. Here the spelling of a control token is that token."""
        if options.get("tools"):
            raise InputError("tools need messages, and cannot be used with a plain completion")
        if isinstance(prompt, str):
            tokens = self._weights.tokenize(
                BoundedCopy("a prompt").copy(prompt, "the prompt"), special=True, add_bos=True
            )
        elif all(isinstance(token, Integral) and 0 <= token < self._weights.n_vocab for token in prompt):
            tokens = [int(token) for token in prompt]
        else:
            raise InputError(f"a prompt must be a string, or tokens from 0 to {self._weights.n_vocab - 1}")
        check_grammar(options)
        schema = options.get("json_schema")
        try:
            request = {} if schema is None else {"schema": checked_schema(schema)}
            handle, answer = native.make("raw", self._weights.model, request)
        except native.NativeError as error:
            raise InputError(str(error)) from None
        self._tell_warnings(answer)
        return Prompt(tokens, ReplyFormat(weights=self._weights, handle=handle, options=options, parsed=False))

    def close(self) -> None:
        self._handle.close()

    def _open(self, source: str) -> str | None:
        """Returns why the template cannot be used, if so."""
        try:
            self._handle, about = native.make("template", self._weights.model, {"source": source})
            shown, answer = self._probe([_QUESTION])
        except native.NativeError as error:
            return str(error)
        if _QUESTION["content"] not in shown:
            return "it is not Jinja that shows the messages"
        self._takes_reasoning = True
        with suppress(native.NativeError):  # Devstral's loses an answer that comes with reasoning
            self._takes_reasoning = _ANSWER["content"] in self._probe([_QUESTION, _ANSWER, _QUESTION])[0]
        self._escaper = Escaper(self._weights, about["controls"], about["added"], about["source"])
        self._knows_system: bool = about["system"]
        self._knows_tools: bool = about["tools"]
        self.can_reason = bool(answer["reasoning_end"])
        return None

    def _probe(self, messages: list[Message]) -> tuple[str, native.Answer]:
        _, answer = native.make("chat", self._handle.pointer, chat_request({}) | {"messages": messages})
        return "".join(part["text"] for part in answer["parts"]), answer

    def _fall_back(self, problem: str) -> None:
        chatml = any(map(self._weights.is_special, self._weights.tokenize("<|im_start|>", special=True)))
        self._open(fallbacks.CHATML if chatml else fallbacks.TRANSCRIPT)
        self._stops = ("<|im_end|>",) if chatml else (fallbacks.TRANSCRIPT_STOP,)
        self._say(f"{problem}; using {'ChatML' if chatml else 'a plain User/Assistant transcript'}. {_WAY_OUT}")

    def _apply(self, messages: list[Message], request: dict[str, Any]) -> tuple[native.Handle, native.Answer]:
        """A template may refuse a system message everywhere, or only after the first message."""
        has_system = any(message["role"] in fallbacks.SYSTEM_ROLES for message in messages)
        attempts = [False] if not has_system else [False, True] if self._knows_system else [True]
        errors = []
        for folded in attempts:
            given = request | {"messages": fallbacks.without_system(messages) if folded else messages}
            try:
                made = native.make("chat", self._handle.pointer, self._escaper.cover(given))
            except native.NativeError as error:
                errors.append(str(error))
                continue
            if folded:
                self._say("the model's chat template refuses a system message, so its text is given as the user's")
            return made
        if "JSON schema" in errors[0]:
            raise InputError(errors[0][errors[0].index("JSON schema") :])
        raise InputError(f"the chat template refuses these messages ({errors[0]}); change them, or {_WAY_OUT}")

    def _tell_warnings(self, answer: native.Answer) -> None:
        for warning in answer.get("warnings", ()):
            _log.debug("%s", warning.strip())
            if warning.startswith("JSON schema conversion was incomplete"):
                self._say("a schema's pattern is not enforced: it needs ^ and $, and no lookaround or backreference")

    def _say(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            _log.warning("%s", notice)
