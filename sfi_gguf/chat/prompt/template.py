"""Turns messages into a prompt with the model's own chat template, through upstream's common/chat."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from numbers import Integral

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.chat import native
from sfi_gguf.chat.events import Message
from sfi_gguf.chat.messages import plain
from sfi_gguf.chat.options import Options
from sfi_gguf.chat.output.writer import ReplyFormat, Writer
from sfi_gguf.chat.prompt import fallbacks, history
from sfi_gguf.chat.prompt.escape import MARK, Escaper
from sfi_gguf.chat.prompt.repairs import WAY_OUT, Repairs
from sfi_gguf.chat.prompt.request import chat_request, plain_request, schema_of
from sfi_gguf.chat.prompt.schemas import Schemas
from sfi_gguf.chat.sight import Shown
from sfi_gguf.chat.values import BoundedCopy
from sfi_gguf.errors import InputError
from sfi_gguf.files import pictures
from sfi_gguf.runtime.weights import Weights

_log = logging.getLogger("sfi_gguf")
_ENOUGH = 40  # characters by which to find a message in a prompt


@dataclass(frozen=True)
class Prompt:
    """`tokens` start with BOS, once, if the model wants it."""

    tokens: list[int]
    form: ReplyFormat
    text: str = ""  # as the template wrote it
    pictures: Sequence[Shown] = ()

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

    def render(
        self,
        messages: list[Message],
        options: Options,
        today: date | None = None,
        seen: Mapping[str, Shown] | None = None,
    ) -> Prompt:
        """`messages` come from `checked_messages`, or with `seen` from `Sight.show`. The template's date is `today`."""
        if not messages:
            raise InputError("there are no messages to reply to")
        schemas = Schemas()
        request = chat_request(options, schemas, today)
        if request["continues"] and (len(messages) < 2 or messages[-1]["role"] != "assistant"):
            raise InputError("continue_final_message needs a last message of the assistant's, after another")
        if request["continues"] and messages[-1].get("tool_calls"):
            raise InputError("a message with tool calls cannot be continued; send their results")
        shown = history.with_ids([plain(message) for message in messages])
        if request["continues"] and not (shown[-1]["content"] or shown[-1].get("reasoning_content")):
            shown, request["continues"] = shown[:-1], False  # upstream would not start the reply at all
        if self.can_reason:
            shown = [fallbacks.with_reasoning_apart(message) for message in shown]
        used = {call["id"] for message in shown for call in message.get("tool_calls", ())}
        if (schema := schema_of(options)) is not None:
            if self._shows_schema:
                request["kwargs"] |= {"response_format": schema}
            elif request["tools"] and request["tool_choice"] == "auto":
                shown = fallbacks.with_schema(shown, schema)
        handle, answer = self._repairs.apply(shown, request)
        self._tell_unenforced(schemas)
        # A template can build a spelling too, by joining or editing what it was given.
        text = "".join(self._escaper.mark(part["text"]) if part["input"] else part["text"] for part in answer["parts"])
        form = ReplyFormat(
            weights=self._weights,
            handle=handle,
            options=options if request["thinking"] else options | {"reasoning_budget": 0},
            parsed=not options.get("grammar"),
            stops=(*self._stops, *answer["stops"]),
            markers=tuple(answer["markers"]),
            reasoning_start=answer["reasoning_start"],
            reasoning_ends=tuple(answer["reasoning_end"]),
            closing=self._repairs.closing(answer["reasoning_end"][0]) if answer["reasoning_end"] else "",
            used_ids=frozenset(used),
        )
        first, *rest = pictures.MARK.split(text) if seen else [text]
        tokens, digests = self._escaper.tokenize(first), rest[::2]
        for digest, after in zip(digests, rest[1::2], strict=True):
            tokens += seen[digest].tokens if seen and digest in seen else []
            tokens += self._escaper.tokenize(after, add_bos=False) if after else []
        return Prompt(
            tokens, form, text.replace(MARK, ""), [each for at, each in (seen or {}).items() if at in digests]
        )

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
        schemas = Schemas()
        try:
            handle, _ = native.make("raw", self._weights.model, plain_request(options, schemas))
        except native.NativeError as error:
            raise InputError(str(error)) from None
        self._tell_unenforced(schemas)
        return Prompt(tokens, ReplyFormat(weights=self._weights, handle=handle, options=options, parsed=False))

    def close(self) -> None:
        self._handle.close()

    def _open(self, source: str) -> str | None:
        """Returns why the template cannot be used, if so."""
        try:
            self._handle, about = native.make("template", self._weights.model, {"source": source})
            self._escaper = Escaper(self._weights, about["controls"], about["added"], about["source"])
            self._repairs = Repairs(self._handle, about, self._escaper, self._say)
        except (native.NativeError, InputError) as error:
            return str(error)
        self.source: str = about["source"]
        self.can_reason = self._repairs.can_reason
        self._shows_schema = "dsml_token" in self.source and "response_format" in self.source  # DeepSeek V4's
        return None

    def _fall_back(self, problem: str) -> None:
        chatml = any(map(self._weights.is_special, self._weights.tokenize("<|im_start|>", special=True)))
        self._open(fallbacks.CHATML if chatml else fallbacks.TRANSCRIPT)
        self._stops = ("<|im_end|>",) if chatml else (fallbacks.TRANSCRIPT_STOP,)
        self._say(f"{problem}; using {'ChatML' if chatml else 'a plain User/Assistant transcript'}. {WAY_OUT}")

    def _tell_unenforced(self, schemas: Schemas) -> None:
        for keyword in sorted(schemas.unenforced):
            self._say(f"a schema's {keyword} is not enforced, or not in full, so check the reply against it")

    def _say(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            _log.warning("%s", notice)
