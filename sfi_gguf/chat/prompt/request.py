"""The options that shape a prompt, checked against one another."""

from __future__ import annotations

from datetime import date, datetime, time
from typing import Any

from sfi_gguf.chat.options import Options
from sfi_gguf.chat.prompt.schemas import MAX_CHARACTERS, Schema, Schemas
from sfi_gguf.chat.prompt.tools import checked_tools
from sfi_gguf.chat.values import BoundedCopy
from sfi_gguf.errors import InputError

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "sfi_today")


def chat_request(options: Options, schemas: Schemas, today: date | None = None) -> dict[str, Any]:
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
    return {
        **plain_request(options, schemas),
        **_calls(options, schemas),
        "generic_tools": False,
        "thinking": options.get("reasoning", thinking) and not options.get("grammar"),
        "continues": bool(options.get("continue_final_message")),
        "kwargs": kwargs,
    }


def plain_request(options: Options, schemas: Schemas) -> dict[str, Any]:
    """What sfi_format_raw takes."""
    schema = schema_of(options)
    if grammar := options.get("grammar"):
        if schema is not None or (options.get("tools") and options.get("tool_choice") != "none"):
            raise InputError("a grammar cannot be combined with json_schema or tools; drop one of them")
        if len(grammar) > MAX_CHARACTERS or "\0" in grammar:
            raise InputError(f"a grammar may have at most {MAX_CHARACTERS:,} characters, and no NUL")
    return {} if schema is None else {"schema": schemas.reply(schema)}


def schema_of(options: Options) -> Schema | None:
    schema: Schema | None = BoundedCopy("json_schema", MAX_CHARACTERS).copy(options.get("json_schema"), "json_schema")
    return schema


def _calls(options: Options, schemas: Schemas) -> dict[str, Any]:
    tools = checked_tools(options.get("tools") or ())
    choice, parallel = options.get("tool_choice") or "auto", options.get("parallel_tool_calls") is not False
    functions = dict(enumerate(tool["function"] for tool in tools))
    if choice not in ("auto", "none", "required"):
        if not (functions := {at: function for at, function in functions.items() if function["name"] == choice}):
            raise InputError(
                f'tool_choice must be "auto", "none", "required" or the name of a tool, not {choice!r:.60}'
            )
        choice, parallel = "required", False
    elif choice == "required" and not tools:
        raise InputError('tool_choice="required" needs tools')
    strict = (
        {
            "name": function["name"],
            "parameters": schemas.parameters(function["parameters"], f"the schema of tools[{at}]"),
        }
        for at, function in functions.items()
    )
    callable_tools = [{"type": "function", "function": function} for function in strict]
    return {"tools": tools, "callable": callable_tools, "tool_choice": choice, "parallel": parallel}
