"""ctypes bindings of the guesser in native/chat/sfi-chat.h."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_float, c_int32, c_void_p
from typing import Any

from sfi_gguf._llama_cpp import llama_cpp

GoesOn = ctypes.CFUNCTYPE(c_int32, c_float)

_lib = llama_cpp.load_shared_library("sfi-chat", llama_cpp._base_path)


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, _lib))


shares_vocabulary = _bind("sfi_shares_vocabulary", c_int32, c_void_p, c_void_p)
open_guesser = _bind("sfi_guesser_open", c_void_p, c_void_p, c_void_p, c_char_p)
follow = _bind("sfi_guesser_follow", c_int32, c_void_p, POINTER(c_int32), c_int32, c_int32)
keep = _bind("sfi_guesser_keep", None, c_void_p, c_int32)
guess = _bind("sfi_guesser_guess", c_int32, c_void_p, c_int32, c_int32, c_int32, GoesOn, POINTER(c_int32))
free = _bind("sfi_guesser_free", None, c_void_p)
