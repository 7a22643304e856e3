"""The options that shape a prompt, checked against one another."""

from __future__ import annotations

from datetime import date, datetime, time
from typing import Any

from sfi_gguf.chat.options import Options
from sfi_gguf.chat.prompt.schemas import MAX_CHARACTERS, checked_schema, checked_tools
from sfi_gguf.chat.values import BoundedCopy
from sfi_gguf.errors import InputError

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "sfi_today")


def chat_request(options: Options, today: date | None = None) -> dict[str, Any]:
    """What sfi_format_chat takes, but for the messages."""
    kwargs = BoundedCopy("template_kwargs", MAX_CHARACTERS).copy(
        options.get("template_kwargs") or {}, "template_kwargs"
    )
    for name in kwargs.keys() & _OWN_VARIABLES:
        raise InputError(f"template_kwargs cannot set {name!r}")
    thinking = kwargs.pop("enable_thinking", True)
    if not isinstance(thinking, bool):
        raise InputError(f"enable_thinking in template_kwargs must be True or False, not {thinking!r:.60}")
    if today:  # for strftime_now, and the two variables that upstream sets from the clock
        noon = int(datetime.combine(today, time(12)).timestamp())
        kwargs = {"sfi_today": noon, "datetime": f"{today:%b %d %Y}", "date_string": f"{today:%d %b %Y}"} | kwargs
    check_grammar(options)
    tools = checked_tools(options.get("tools") or ())
    choice = options.get("tool_choice") or "auto"
    request = {
        "tools": tools,
        "tool_choice": choice,
        "parallel": options.get("parallel_tool_calls") is not False,
        "generic_tools": False,
        "thinking": options.get("reasoning", thinking) and not options.get("grammar"),
        "continues": bool(options.get("continue_final_message")),
        "kwargs": kwargs,
    }
    if choice not in ("auto", "none", "required"):
        if all(tool["function"]["name"] != choice for tool in tools):
            raise InputError(
                f'tool_choice must be "auto", "none", "required" or the name of a tool, not {choice!r:.60}'
            )
        request |= {"tool_choice": "required", "only": choice, "parallel": False}
    elif choice == "required" and not tools:
        raise InputError('tool_choice="required" needs tools')
    if (schema := options.get("json_schema")) is not None:
        if tools and choice != "none":
            raise InputError('json_schema leaves no room for a tool call; drop one of them, or pass tool_choice="none"')
        request["schema"] = checked_schema(schema)
    return request


def check_grammar(options: Options) -> None:
    if not (grammar := options.get("grammar")):
        return
    if options.get("json_schema") is not None or (options.get("tools") and options.get("tool_choice") != "none"):
        raise InputError("a grammar cannot be combined with json_schema or tools; drop one of them")
    if len(grammar) > MAX_CHARACTERS or "\0" in grammar:
        raise InputError(f"a grammar may have at most {MAX_CHARACTERS:,} characters, and no NUL")
