"""Gives ctypes the functions of our two libraries."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from sfi_gguf._llama_cpp import llama_cpp


def bind(name: str, result: Any, *arguments: Any, library: Any = llama_cpp._lib) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


def bind_chat(name: str, result: Any, *arguments: Any) -> Any:
    """One of native/chat/sfi-chat.h."""
    return bind(name, result, *arguments, library=_chat_library())


@functools.cache
def _chat_library() -> Any:
    return llama_cpp.load_shared_library("sfi-chat", llama_cpp._base_path)
