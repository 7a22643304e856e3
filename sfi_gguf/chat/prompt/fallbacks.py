"""What stands in for a template, a system role or tools where a model has none. Messages are `messages.plain`."""

from __future__ import annotations

import json
from typing import Any

from sfi_gguf.chat.events import Message

SYSTEM_ROLES = ("system", "developer")

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TRANSCRIPT = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
TRANSCRIPT_STOP = "\nUser:"

# native/chat/format.cpp holds the model to this form.
_TOOLS = """You can call these tools:
{}

To call one, write:
<tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>
Its result will come between <tool_response> and </tool_response>."""
_SCHEMA = "Use tools to find out what you need. Then give your final answer as JSON that follows this schema:\n{}"


def with_reasoning_apart(message: Message) -> Message:
    """Some clients send reasoning back within the content, where a template would no longer see its tags."""
    if message["role"] != "assistant" or "reasoning_content" in message or not message["content"].startswith("<think>"):
        return message
    reasoning, closed, content = message["content"].removeprefix("<think>").partition("</think>")
    return message | {"reasoning_content": reasoning.strip(), "content": content.lstrip()} if closed else message


def without_system(messages: list[Message]) -> list[Message]:
    """System messages become the user's."""
    return _joined([(_user(m["content"]), True) if m["role"] in SYSTEM_ROLES else (m, False) for m in messages])


def without_tools(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Tools, calls and results become text."""
    written: list[tuple[Message, bool]] = []
    for message in messages:
        if message["role"] == "tool":
            written.append((_user(f"<tool_response>{message['content']}</tool_response>"), True))
            continue
        calls = "\n".join(f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.get("tool_calls", ()))
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        written.append((rest | {"content": message["content"] + calls}, False))
    result = _joined(written)
    if tools:
        return _instructed(result, _TOOLS.format("\n".join(_json(tool["function"]) for tool in tools)))
    return result


def with_schema(messages: list[Message], schema: dict[str, Any]) -> list[Message]:
    """A model that may either call a tool or write JSON has to be told of the second, or it calls for ever."""
    return _instructed(messages, _SCHEMA.format(_json(schema)))


def _instructed(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] in SYSTEM_ROLES:
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _joined(messages: list[tuple[Message, bool]]) -> list[Message]:
    """Merges each new user message (True) with those beside it, as many templates want the roles to alternate."""
    groups: list[list[Message]] = []
    last_new = False
    for message, new in messages:
        if groups and message["role"] == groups[-1][0]["role"] == "user" and (new or last_new):
            groups[-1].append(message)
        else:
            groups.append([message])
        last_new = new
    return [group[0] | {"content": "\n\n".join(message["content"] for message in group)} for group in groups]


def _user(content: str) -> Message:
    return {"role": "user", "content": content}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
