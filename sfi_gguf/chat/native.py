"""ctypes bindings of native/chat/sfi-chat.h, and owners of its objects."""

from __future__ import annotations

import json
import logging
import weakref
from ctypes import POINTER, c_char_p, c_void_p
from typing import Any

from sfi_gguf.errors import ModelError
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.binding import bind_chat

Answer = dict[str, Any]

_log = logging.getLogger("sfi_gguf.native")


class NativeError(Exception):
    """What upstream threw. The caller knows whose fault it is."""


# How each kind of object is made and freed.
_KINDS = {
    kind: (
        bind_chat(f"sfi_{make}", c_char_p, c_void_p, c_char_p, POINTER(c_void_p)),
        bind_chat(f"sfi_{free}", None, c_void_p),
    )
    for kind, make, free in [
        ("template", "template_open", "template_free"),
        ("chat", "format_chat", "format_free"),
        ("raw", "format_raw", "format_free"),
        ("writer", "writer_open", "writer_free"),
    ]
}
_sample = bind_chat("sfi_writer_sample", c_char_p, c_void_p, c_void_p)
_parse = bind_chat("sfi_writer_parse", c_char_p, c_void_p, c_char_p)


class Handle:
    """Owns one native object until `close`, or until it is collected."""

    def __init__(self, pointer: int, free: Any) -> None:
        self._pointer = pointer
        self.close = weakref.finalize(self, free, pointer)
        self.close.atexit = False  # a daemon thread may still be using it

    @property
    def pointer(self) -> int:
        if not self.close.alive:
            raise ModelError("the model has been closed")
        return self._pointer


def make(kind: str, parent: int, request: dict[str, Any]) -> tuple[Handle, Answer]:
    create, free = _KINDS[kind]
    out = c_void_p()
    answer = _call(create, parent, _encoded(request), out)
    return Handle(out.value or 0, free), answer


def sample(writer: Handle, ctx: int) -> int:
    return int(_call(_sample, writer.pointer, ctx)["token"])


def parse(writer: Handle, request: dict[str, Any]) -> Answer:
    return _call(_parse, writer.pointer, _encoded(request))


def _encoded(request: dict[str, Any]) -> bytes:
    return json.dumps(request, ensure_ascii=False).encode(errors="replace")


def _call(function: Any, *arguments: Any) -> Answer:
    with backend.logged() as errors:
        answer: Answer = json.loads(function(*arguments))
    for warning in answer.get("warnings", ()):
        _log.debug("%s", warning.strip())
    if "error" in answer:
        # Jinja's errors quote the template first, and end with the cause.
        cause = (errors[0] if errors else answer["error"]).rpartition("\nError: ")[2].removeprefix("Jinja Exception: ")
        raise NativeError(" ".join(cause[:300].split()))
    return answer
