"""ctypes bindings of native/include/sfi.h."""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, c_char_p, c_double, c_float, c_int32, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.errors import InputError
from sfi_gguf.policy import SfiConfig
from sfi_gguf.runtime.binding import bind

MAX_ECHO = 512
MAX_GPU_DRAFT = 7
OP_VARIABLE = "SFI_GGUF_OP"
_STOCK = "sfi=None asks for upstream's attention"
PEAK = np.dtype([("row", np.int32), ("share", np.float32)])


class Placement(NamedTuple):
    """Of the KV of the global layers that are on a GPU. The first `n_in_ram` keep it in host memory.

    A prompt's batch brings a copy of such a layer's KV to the GPU, unless it `reads_on_cpu`.
    """

    n_in_ram: int = 0
    reads_on_cpu: bool = False


ALL_ON_GPU, ALL_IN_RAM = Placement(), Placement(1 << 20)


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


class Options(ctypes.Structure):
    _fields_ = (
        ("largest", Selector),
        ("portable", c_int32),
        ("stock", c_int32),
        ("reserves", c_int32),
        ("n_draft", c_int32),
        ("n_in_ram", c_int32),
        ("reads_on_cpu", c_int32),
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
        ("code_bytes", c_int64),
        ("last_kind", c_int32),
        ("recent_start", c_int32),
        ("scattered", c_int32),
        ("inexact_drafts", c_int32),
        ("cpu_layers", c_int32),
        ("other_layers", c_int32),
        ("has_gpu", c_int32),
        ("reads_on_cpu", c_int32),
        ("found_share", c_float),
    )


class Footprint(ctypes.Structure):
    _fields_ = (("weights", c_int64 * 2), ("context", c_int64 * 2), ("checkpoint", c_int64), ("gpu_caches", c_int64))


class Work(ctypes.Structure):
    _fields_ = (("weight_bytes", c_int64), ("operations", c_int64))


class Gpu(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("backend", c_char_p),
        ("problem", c_char_p),
        ("free_bytes", c_int64),
        ("driver", c_int64),
        ("integrated", c_int32),
    )


init_from_model = bind(
    "sfi_init_from_model",
    c_void_p,
    c_void_p,
    POINTER(llama_cpp.llama_context_params),
    POINTER(Options),
    POINTER(c_char_p),
)
kernel_name = bind("sfi_kernel_name", c_char_p)
get_gpu = bind("sfi_get_gpu", c_int32, c_int32, POINTER(Gpu))
measure_gpu_bandwidth = bind("sfi_measure_gpu_bandwidth", c_double)
time_product = bind("sfi_time_product", c_double, c_int32, c_int32, c_int32, c_int32)
stream = bind("sfi_stream", None, c_void_p, c_int64)
multiply = bind("sfi_multiply", c_int64, c_int32)
get_work = bind("sfi_get_work", None, c_void_p, POINTER(Work))
commit = bind("sfi_commit", c_int32, c_void_p, c_int32)
decode = bind(
    "sfi_decode", None, POINTER(c_void_p), POINTER(llama_cpp.llama_batch), c_int32, POINTER(c_int32), POINTER(c_int32)
)
get_footprint = bind("sfi_get_footprint", None, c_void_p, POINTER(Footprint))
save_cache = bind("sfi_save_cache", c_int64, c_void_p, c_char_p, POINTER(c_int32))
load_cache = bind("sfi_load_cache", c_int64, c_void_p, c_char_p, POINTER(c_int32))
copy_cache = bind("sfi_copy_cache", c_int32, c_void_p, c_void_p, c_int32, POINTER(c_int32))
catch_aborts = bind("sfi_catch_aborts", None, c_int32)
get_kernel = bind("sfi_get_kernel", c_char_p, c_void_p)
note_new_outputs = bind("sfi_note_new_outputs", c_int32, c_void_p)
get_quickest_kind = bind("sfi_get_quickest_kind", c_int32, c_void_p, c_int32)
set_break_even = bind("sfi_set_break_even", None, c_void_p, c_int32)
time_steps = bind("sfi_time_steps", c_int32, c_void_p, c_int32, POINTER(c_double), c_char_p)
set_plans = bind("sfi_set_plans", None, c_void_p, POINTER(Plan), c_int32)
take_back = bind("sfi_take_back", None, c_void_p, c_int32)
set_sparse_reading = bind("sfi_set_sparse_reading", None, c_void_p, c_int32, c_int32)
watch = bind("sfi_watch", None, c_void_p, c_int32, c_int32)
get_peaks = bind("sfi_get_peaks", c_int32, c_void_p, c_int32, c_void_p)
get_status = bind("sfi_get_status", None, c_void_p, POINTER(Status))
get_step = bind("sfi_get_step", None, c_void_p, c_void_p)
get_selected = bind("sfi_get_selected", c_int32, c_void_p, c_int32, c_int32, POINTER(c_int32))
get_scouted = bind("sfi_get_scouted", c_int32, c_void_p, c_int32, c_int32, POINTER(c_int32), POINTER(c_float))
fill_cache = bind("sfi_fill_cache", c_int32, c_void_p, c_int32)


def selector(config: SfiConfig, n_rows: int) -> Selector:
    return Selector(
        n_sink=config.sink,
        n_recent=config.recent,
        n_selected=config.selected(n_rows),
        n_pool=config.pool,
        n_queries=config.queries,
        look_ahead=config.look_ahead,
        refine=config.refine,
        n_scout=config.scout,
    )


def forces_portable() -> bool:
    op = os.environ.get(OP_VARIABLE) or "auto"
    if op not in ("auto", "portable"):
        raise InputError(f"{OP_VARIABLE} must be auto or portable, not {op!r:.60}")
    return op == "portable"


def make_context(
    model: int, params: Any, config: SfiConfig | None, reserves: bool = False, placement: Placement = ALL_ON_GPU
) -> tuple[int, str | None]:
    """A context, and the reason if it is a stock one. If it `reserves`, its rows are usable after `commit`."""
    if config is None and not (reserves or placement.n_in_ram):
        return llama_cpp.llama_init_from_model(model, params), _STOCK
    reason = c_char_p()
    # llama.cpp rounds the context up to a multiple of 256.
    largest = selector(config, params.n_ctx + 255) if config and config.sparse else Selector()
    options = Options(largest, forces_portable(), config is None, reserves, config.draft if config else 0, *placement)
    ctx = init_from_model(model, params, options, reason)
    return ctx, _STOCK if config is None else reason.value.decode() if reason.value else None
