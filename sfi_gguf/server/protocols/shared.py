"""Request fields that several protocols spell alike. Ranges are the library's to check."""

# ruff: noqa: RUF012  pydantic copies defaults

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field

from sfi_gguf.server.answers import Json
from sfi_gguf.server.errors import invalid
from sfi_gguf.server.routes import Body, Items
from sfi_gguf.server.service import SEEDS

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Mode = Literal["auto", "none", "required"]

_CHAT_ONLY = ("reasoning", "reasoning_budget", "template_kwargs", "overflow")
_SAME_NAME = {"temperature", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty", "dense"}
_SAME_NAME |= {"typical_p", "repeat_last_n", "mirostat", "mirostat_tau", "mirostat_eta"}


class Sampling(Body):
    seed: int | None = Field(None, description="-1 for a random one.")
    stop: str | Items[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    dense: bool | None = Field(None, description="Exact attention for this reply.")

    def sampling(self, defaults: Mapping[str, Any], *limits: int | None) -> Json:
        """An option set to None here overrides its default with "not given". The last limit that is given wins."""
        options = dict(defaults)
        if self.repetition_penalty is not None:
            options["repeat_penalty"] = self.repetition_penalty
        options |= self.model_dump(include=_SAME_NAME, exclude_none=True)
        options |= {"max_tokens": None if limit == -1 else limit for limit in limits if limit is not None}  # noqa: B035
        if self.seed is not None:
            options["seed"] = None if self.seed in (-1, SEEDS) else self.seed % SEEDS
        if self.top_k is not None:
            options["top_k"] = 0 if self.top_k == -1 else self.top_k
        if stops := [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if stop]:
            options["stop"] = stops
        return options


class Constrained(Sampling):
    """llama-server's ways to hold a reply to a form."""

    grammar: str | None = None
    json_schema: Json | None = None
    logit_bias: dict[int, float] | Items[tuple[int, bool | float]] | None = None

    def constraints(self) -> Json:
        biases = {token: -100 if bias is False else bias for token, bias in dict(self.logit_bias or ()).items()}
        given = {"grammar": self.grammar or None, "json_schema": self.json_schema, "logit_bias": biases or None}
        return {name: value for name, value in given.items() if value is not None}


class Switch(BaseModel):
    """OpenAI's and OpenRouter's `reasoning`, and Anthropic's `thinking`."""

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: int | None = None
    max_tokens: int | None = None

    def level(self) -> bool | str:
        return False if self.enabled is False or self.type == "disabled" else self.effort or True


class Thinking(Body):
    """Every protocol takes every way to switch reasoning."""

    reasoning: bool | Effort | Switch | None = None
    thinking: bool | Effort | Switch | None = None
    think: bool | Effort | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning_budget: int | None = Field(None, description="The most tokens of reasoning. -1 for no limit.")
    reasoning_budget_tokens: int | None = None  # llama-server's two names for it
    thinking_budget_tokens: int | None = None
    chat_template_kwargs: Json = {}

    def with_thinking(self, options: Json) -> Json:
        variables = dict(options.get("template_kwargs") or {})
        budgets = (self.reasoning_budget, self.reasoning_budget_tokens, self.thinking_budget_tokens)
        budget = next((each for each in budgets if each is not None), None)
        for given in (self.reasoning, self.thinking, self.think, self.enable_thinking, self.reasoning_effort):
            level = given.level() if isinstance(given, Switch) else given
            if isinstance(given, Switch):
                budget = given.budget_tokens or given.max_tokens or budget
            if level is not None:
                options = options | {"reasoning": level not in (False, "none")}
            if isinstance(level, str) and level != "none":
                variables["reasoning_effort"] = level
        variables |= self.chat_template_kwargs
        if isinstance(variables.get("enable_thinking"), bool):  # as an option, so that it beats the server's default
            options = options | {"reasoning": variables.pop("enable_thinking")}
        if budget is not None:
            options = options | {"reasoning_budget": None if budget == -1 else budget}
        return options | {"template_kwargs": variables or None}


class Overflow(Body):
    """For the protocols whose messages can have files."""

    overflow: Literal["error", "drop", "skim", "parts"] | None = Field(None, description="For a prompt too long.")
    skim: bool | None = Field(None, description="Skim the files even if they fit.")
    skim_tokens: int | None = None

    def with_overflow(self, options: Json) -> Json:
        return options | self.model_dump(include={"overflow", "skim", "skim_tokens"}, exclude_none=True)


def plain_defaults(defaults: Mapping[str, Any]) -> Json:
    """Those of the server's defaults that a plain completion can use."""
    return {name: value for name, value in defaults.items() if name not in _CHAT_ONLY and value is not None}


def tool_options(tools: list[Json], mode: Mode, parallel: bool, only: Iterable[str] | None = None) -> Json:
    """`only` names the tools that may be called."""
    choice: str = mode
    if only is not None:
        functions = (tool.get("function", tool) for tool in tools)
        names = [str(function.get("name")) if isinstance(function, dict) else "" for function in functions]
        if missing := (wanted := set(only)).difference(names):
            raise invalid("tool_choice", f"there is no tool {min(missing)!r:.100}")
        if mode == "required" and len(wanted) == 1 and wanted.isdisjoint(("auto", "none", "required")):
            (choice,) = wanted  # the prompt keeps all tools, and so stays cached
        else:
            tools = [tool for tool, name in zip(tools, names, strict=True) if name in wanted]
    if not tools and mode == "required":
        raise invalid("tool_choice", "it asks for a call, but there are no tools")
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel} if tools else {}


def call(id: str | None, name: str, arguments: object) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
