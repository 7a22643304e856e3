"""How a protocol declares its routes, and how a request's body becomes its model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

from pydantic import BaseModel, Field, ValidationError

from sfi_gguf.server import fields
from sfi_gguf.server.answers import Json
from sfi_gguf.server.errors import invalid
from sfi_gguf.server.service import Plan

T = TypeVar("T")
Items: TypeAlias = Annotated[list[T], Field(fail_fast=True)]  # or pydantic would describe a million faults


class Body(BaseModel):
    """`lacking` has the fields that the server cannot honour, each with the values that are harmless."""

    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    model: str | None = Field(None, description="A name from /v1/models. Any other is the command line's model.")

    def seconds_to_keep(self) -> float | None:
        """For how long the model stays loaded after this request, if it says."""
        return None

    def only_unloads(self) -> Json | None:
        """The answer, but for its model's name, if all that it asks is that."""
        return None


class Route(NamedTuple):
    """`handle` runs off the event loop. It takes the body as its `takes`, or else the path's parameters.

    Before those it takes the `Service` of the model that the request names, if it `needs` one of some kind.

    A path that starts with /v1 is served without that too.
    """

    method: str
    path: str
    handle: Callable[..., Json | Plan]
    takes: type[Body] | None = None
    needs: Literal["chat", "embedding"] | None = "chat"


def parse(kind: type[Body], body: Json, ignored: Collection[str]) -> Body:
    try:
        return kind.model_validate(fields.effective(body, kind.model_fields, ignored, kind.lacking))
    except ValidationError as error:
        # Of a union's faults, that of the member which got furthest.
        faults = error.errors(include_url=False, include_context=False, include_input=False)
        fault = max(
            (each for each in faults if each["loc"][0] == faults[0]["loc"][0]), key=lambda each: len(each["loc"])
        )
        name, where = str(fault["loc"][0]), _path(body, fault["loc"], keeps_last=fault["type"] == "missing")
        problem = fault["msg"][0].lower() + fault["msg"][1:]
        if fault["type"] == "union_tag_invalid":
            problem = "its type is not supported; the server takes" + problem.rpartition("expected tags:")[2]
        refusal = invalid(name, problem if where == name else f"at {where}, {problem}")
        if (dotted := ".".join(map(str, fault["loc"]))) == where.replace("[", ".").replace("]", ""):  # in no union
            refusal.param = dotted
        raise refusal from None


def _path(value: Any, steps: tuple[int | str, ...], *, keeps_last: bool) -> str:
    """Without the names of a union's members, which pydantic puts among the keys."""
    path = ""
    for at, step in enumerate(steps, 1):
        if isinstance(value, list) and isinstance(step, int) and step < len(value):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and (step in value or (keeps_last and at == len(steps))):
            path, value = f"{path}.{step!s:.40}", value.get(step)
    return path.removeprefix(".")
