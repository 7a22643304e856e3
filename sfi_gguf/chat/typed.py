"""Python functions as tools, and classes as schemas. Each is the dict that it stands for, and keeps its origin."""

from __future__ import annotations

import asyncio
import inspect
import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

from sfi_gguf.errors import InputError

_log = logging.getLogger("sfi_gguf")


class ClassSchema(dict[str, Any]):
    """The JSON schema of a pydantic model, a dataclass or another class that pydantic knows."""

    def __init__(self, kind: type) -> None:
        self._adapter, schema = _adapt(kind, f"json_schema {kind.__name__}")
        super().__init__(schema)

    def parse(self, text: str) -> Any:
        """None if the reply was cut short, or fails a check that no schema can state."""
        try:
            return self._adapter.validate_json(text)
        except ValueError as error:
            _log.warning("the reply does not fit its class: %s", " ".join(str(error).split())[:300])
            return None


class FunctionTool(dict[str, Any]):
    """A tool's definition, from a function's name, docstring and annotations."""

    def __init__(self, function: Callable[..., object]) -> None:
        name = getattr(function, "__name__", "")
        if not (inspect.isfunction(function) or inspect.ismethod(function)) or not name.isidentifier():
            raise InputError(f"a tool must be a dict, or a function or method with a name, not {function!r:.60}")
        self._adapter, parameters = _adapt(function, f"the tool {name}")
        if parameters.get("type") != "object":
            raise InputError(f"the tool {name} must take its arguments by name")
        for each in parameters.get("properties", {}).values():
            each.pop("title", None)  # it repeats the name
        description = inspect.getdoc(function) or ""
        super().__init__(type="function", function={"name": name, "description": description, "parameters": parameters})

    def run(self, arguments: str) -> str:
        """What the model is told. That includes an error, so that it can try again or explain."""
        from pydantic_core import to_jsonable_python

        try:
            value = self._adapter.validate_json(arguments)  # this calls it
            if inspect.iscoroutine(value):
                value = asyncio.run(value)
            if not isinstance(value, str):
                value = json.dumps(to_jsonable_python(value, fallback=str), ensure_ascii=False)
            return str(value)
        except Exception as error:
            _log.warning("the tool %s failed", self["function"]["name"], exc_info=True)
            return f"{type(error).__name__}: {error}"


def functions_of(options: Mapping[str, Any]) -> dict[str, FunctionTool]:
    return {tool["function"]["name"]: tool for tool in options.get("tools") or () if isinstance(tool, FunctionTool)}


def _adapt(source: Any, what: str) -> tuple[Any, dict[str, Any]]:
    from pydantic import TypeAdapter

    try:
        adapter = TypeAdapter(source)
        return adapter, adapter.json_schema()
    except Exception as error:  # pydantic's own, and whatever evaluating an annotation raises
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise InputError(f"{what} has a type that JSON cannot hold ({cause:.160}); use a plainer one") from error
