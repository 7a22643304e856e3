"""ctypes bindings of native/include/sfi.h."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from dataclasses import replace
from typing import Any

import numpy as np

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.policy import SfiConfig

MAX_ECHO = 512
PEAK = np.dtype([("row", np.int32), ("share", np.float32)])


class Selector(ctypes.Structure):
    _fields_ = (
        ("n_sink", c_int32),
        ("n_recent", c_int32),
        ("n_selected", c_int32),
        ("n_pool", c_int32),
        ("n_queries", c_int32),
        ("look_ahead", c_int32),
        ("refine", c_int32),
        ("n_scout", c_int32),
    )


class Plan(ctypes.Structure):
    _fields_ = (("kind", c_int32), ("selector", Selector), ("n_echo", c_int32), ("echo", c_int32 * MAX_ECHO))


class Status(ctypes.Structure):
    _fields_ = (
        ("steps", c_int64 * 3),
        ("rows_read", c_int64),
        ("rows_total", c_int64),
        ("state_bytes", c_int64),
        ("row_bytes", c_int64),
        ("last_kind", c_int32),
        ("recent_start", c_int32),
        ("scattered", c_int32),
    )


class Footprint(ctypes.Structure):
    _fields_ = (("weights", c_int64 * 2), ("context", c_int64 * 2), ("checkpoint", c_int64))


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp._lib))


init_from_model = _bind(
    "sfi_init_from_model",
    c_void_p,
    c_void_p,
    POINTER(llama_cpp.llama_context_params),
    c_int32,
    c_int32,
    POINTER(c_char_p),
)
kernel_name = _bind("sfi_kernel_name", c_char_p)
get_gpu = _bind("sfi_get_gpu", c_char_p, c_int32, POINTER(c_int64))
set_cancel_flag = _bind("sfi_set_cancel_flag", None, c_void_p, POINTER(c_int32))
get_footprint = _bind("sfi_get_footprint", None, c_void_p, POINTER(Footprint))
get_kernel = _bind("sfi_get_kernel", c_char_p, c_void_p)
set_plans = _bind("sfi_set_plans", None, c_void_p, POINTER(Plan), c_int32)
take_back = _bind("sfi_take_back", None, c_void_p, c_int32)
set_sparse_reading = _bind("sfi_set_sparse_reading", None, c_void_p, c_int32, c_int32)
watch = _bind("sfi_watch", None, c_void_p, c_int32, c_int32)
get_peaks = _bind("sfi_get_peaks", c_int32, c_void_p, c_int32, c_void_p)
get_status = _bind("sfi_get_status", None, c_void_p, POINTER(Status))
get_selected = _bind("sfi_get_selected", c_int32, c_void_p, c_int32, c_int32, POINTER(c_int32))
get_scouted = _bind("sfi_get_scouted", c_int32, c_void_p, c_int32, c_int32, POINTER(c_int32))
fill_cache = _bind("sfi_fill_cache", c_int32, c_void_p, c_int32)


def make_context(model: int, params: Any, config: SfiConfig | None) -> tuple[int, str | None]:
    """A context, and the reason if it is a stock one."""
    if config is None:
        return llama_cpp.llama_init_from_model(model, params), "sfi=None asks for upstream's attention"
    reason = c_char_p()
    # llama.cpp rounds the context up to a multiple of 256.
    in_use = [config, replace(config, scout=0)] if get_gpu(0, c_int64()) else [config]
    max_selected = max(each.selected(params.n_ctx + 255) for each in in_use) if config.sparse else 0
    ctx = init_from_model(model, params, max_selected, config.scout > 0, reason)
    return ctx, None if reason.value is None else reason.value.decode()
