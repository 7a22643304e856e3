"""ctypes bindings of the guesser in native/chat/sfi-chat.h."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_float, c_int32, c_void_p

from sfi_gguf.runtime.binding import bind_chat

GoesOn = ctypes.CFUNCTYPE(c_int32, c_float)


shares_vocabulary = bind_chat("sfi_shares_vocabulary", c_int32, c_void_p, c_void_p)
open_guesser = bind_chat("sfi_guesser_open", c_void_p, c_void_p, c_void_p, c_char_p)
follow = bind_chat("sfi_guesser_follow", c_int32, c_void_p, POINTER(c_int32), c_int32, c_int32)
keep = bind_chat("sfi_guesser_keep", None, c_void_p, c_int32)
guess = bind_chat("sfi_guesser_guess", c_int32, c_void_p, c_int32, c_int32, c_int32, GoesOn, POINTER(c_int32))
free = bind_chat("sfi_guesser_free", None, c_void_p)
