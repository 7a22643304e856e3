"""The options of one reply."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, cast

from sfi_gguf.chat.typed import ClassSchema, FunctionTool
from sfi_gguf.errors import InputError

MAX_STOPS = 64
_ELSEWHERE = "; the settings of a model, such as n_ctx and on_download, go to Model(...)"
_INT32 = 2**31 - 1


class Options(TypedDict, total=False):
    """Keyword arguments for a reply. One that is None counts as not given. docs/python.md has the defaults."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_last_n: int | None
    mirostat: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    reasoning: bool | None
    reasoning_budget: int | None
    json_schema: Any  # a dict, or a class
    grammar: str | None
    tools: Sequence[Any] | None  # dicts, or functions
    tool_choice: str | None  # "auto", "none", "required" or a tool's name
    parallel_tool_calls: bool | None
    stream_calls: bool | None
    template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    dense: bool | None
    overflow: Literal["error", "drop", "skim", "parts"] | None
    skim: bool | None
    skim_tokens: int | None


# Each one's type, lowest and highest value. The sampler takes those that it knows.
NUMBERS: dict[str, tuple[type, float, float]] = {
    "temperature": (float, 0, 100),
    "top_k": (int, 0, _INT32),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "typical_p": (float, 0, 1),
    "repeat_penalty": (float, 0.01, 100),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repeat_last_n": (int, -1, _INT32),
    "mirostat": (int, 0, 2),
    "mirostat_tau": (float, 0, 100),
    "mirostat_eta": (float, 0, 100),
    "seed": (int, 0, 2**32 - 2),
    "max_tokens": (int, 1, _INT32),
    "reasoning_budget": (int, 0, _INT32),
    "logprobs": (int, 0, 100),
    "skim_tokens": (int, 100, _INT32),
}
_TYPES: dict[str, tuple[Any, str]] = {
    "reasoning": (bool, "True or False"),
    "parallel_tool_calls": (bool, "True or False"),
    "stream_calls": (bool, "True or False"),
    "skim": (bool, "True or False"),
    "dense": (bool, "True or False"),
    "continue_final_message": (bool, "True or False"),
    "logit_bias": (Mapping, "a dict from tokens to numbers"),
    "grammar": (str, "a string in GBNF"),
    "json_schema": (Mapping | type, "a dict or a class"),
    "template_kwargs": (Mapping, "a dict"),
    "tools": (list | tuple, "a list"),
    "tool_choice": (str, '"auto", "none", "required" or the name of a tool'),
    "stop": (str | list | tuple, "a string or a list of them"),
}


def checked(options: Mapping[str, Any]) -> Options:
    """The options that are not None, with `stop` as a tuple, and classes and functions as dicts.

    Raises InputError for a bad name or value.
    """
    for name in options.keys() - Options.__annotations__.keys():
        close = difflib.get_close_matches(name, Options.__annotations__, n=1)
        raise InputError(f"there is no option {name!r}" + (f"; did you mean {close[0]!r}?" if close else _ELSEWHERE))
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name in NUMBERS:
            check_number(name, value, *NUMBERS[name])
        elif name == "overflow":
            check_choice(name, value, ("error", "drop", "skim", "parts"))
        elif not isinstance(value, _TYPES[name][0]):
            raise InputError(f"{name} must be {_TYPES[name][1]}, not {value!r:.60}")
    if "stop" in given:
        stops = given["stop"] = (given["stop"],) if isinstance(given["stop"], str) else tuple(given["stop"])
        if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and stop for stop in stops):
            raise InputError(f"stop must be at most {MAX_STOPS} strings, none of them empty")
    if isinstance(given.get("json_schema"), type):
        given["json_schema"] = ClassSchema(given["json_schema"])
    if any(map(callable, given.get("tools", ()))):
        given["tools"] = [FunctionTool(tool) if callable(tool) else tool for tool in given["tools"]]
    if "logit_bias" in given:
        given["logit_bias"] = dict(given["logit_bias"])
        for token, bias in given["logit_bias"].items():
            check_number("a token in logit_bias", token, int, 0, _INT32)
            check_number("a bias in logit_bias", bias, float, -100, 100)
    return cast(Options, given)


def may_reason(options: Options) -> bool:
    """False if the options turn reasoning off, in any of their ways."""
    switch = options.get("reasoning", (options.get("template_kwargs") or {}).get("enable_thinking", True))
    return bool(switch) and not options.get("grammar") and options.get("reasoning_budget") != 0


def check_number(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> None:
    is_kind = isinstance(value, int if kind is int else int | float) and not isinstance(value, bool)
    if not is_kind or not low <= value <= high:
        span = f"from {low} to {high}" if high < math.inf else f"of {low} or more"
        raise InputError(f"{name} must be a {'whole ' * (kind is int)}number {span}, not {value!r:.60}")


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r:.60}")
