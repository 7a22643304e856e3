"""Messages as OpenAI's clients write them, for chat formats that expect every content to be a string."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2

from sfi_gguf._llama_cpp.llama_chat_format import Jinja2ChatFormatter
from sfi_gguf.errors import InputError

_TESTS_NULL = re.compile(r"content\W*\sis none")
_READS_PARTS = re.compile(r"""\.text\b|\[['"]text['"]\]""")
_MEDIA = re.compile(r"image|audio|video|file|document")  # in a part's type, as in image_url or input_audio
_HANDLER = ", or give Llama a chat_handler such as MTMDChatHandler"
_FAULTS = (TypeError, ValueError, jinja2.TemplateError)


class Formatter(Jinja2ChatFormatter):  # type: ignore[misc]
    """Fills in a model's own template, with the first form of the messages that it takes."""

    def __call__(self, *, messages: list[Any], **kwargs: Any) -> Any:
        forms = [
            with_text(messages, null_calls=bool(_TESTS_NULL.search(self.template))),
            list(map(_with_arguments, with_text(messages, null_calls=False))),
        ]
        only_parts = _READS_PARTS.search(self.template) and "string" not in self.template
        forms.insert(0 if only_parts else len(forms), messages)
        errors = []
        for form in forms:
            try:
                return super().__call__(messages=form, **kwargs)
            except _FAULTS as error:
                errors.append(error)
        raise errors[0]


def with_text(messages: Iterable[Any], *, null_calls: bool) -> list[Any]:
    """Each has a string as its content. `null_calls` is for formats that know a call by its having none."""
    return [
        {**message, "content": _text(message, null_calls)} if isinstance(message, Mapping) else message
        for message in messages
    ]


def _text(message: Mapping[str, Any], null_calls: bool) -> Any:
    _refuse_media(message)
    content = message.get("content")
    if content is None:
        return None if null_calls and (message.get("tool_calls") or message.get("function_call")) else ""
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        return "\n".join(part["text"] for part in content)
    return content


def _refuse_media(message: Mapping[str, Any]) -> None:
    """A template would leave such a part out, or write a token that stands for nothing."""
    content = message.get("content")
    parts = [
        part for part in (content if isinstance(content, list | tuple) else [content]) if isinstance(part, Mapping)
    ]
    kinds = [str(part.get("type") or list(part)) for part in parts] + ["image"] * bool(message.get("images"))
    if found := _MEDIA.search(" ".join(kinds)):
        raise InputError(
            f"the model cannot see the {found[0]} in a message, since it reads only text; leave that out"
            + _HANDLER * (found[0] == "image")
        )


def _with_arguments(message: Any) -> Any:
    """A reply gives a call's arguments as JSON, and some templates want them back as a dict."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        calls = [
            {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
        return {**message, "tool_calls": calls}
    return message
