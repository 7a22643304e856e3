"""What is timed once for a GPU, and then kept: whether it beats the CPU, and from which length fast steps pay on it."""

from __future__ import annotations

import contextlib
import ctypes
import json
import logging
import math
import os
import platform
import time
from collections.abc import Callable, Sequence
from typing import TypedDict

from sfi_gguf.atomic import write_atomic
from sfi_gguf.errors import InputError
from sfi_gguf.models import cache_folder
from sfi_gguf.runtime import backend, native
from sfi_gguf.version import __version__

NEVER = 2**31 - 1  # a break-even
VARIABLE = "SFI_GGUF_BREAK_EVEN"

_log = logging.getLogger("sfi_gguf")
_LENGTHS = (2560, 4096, 8192, 16384, 32768, 65536)
_TELLING = 16384  # rows; with fewer, most of both times is that of starting the ops
_MARGIN = 1.1  # on a fast step, for the slow ones and for noise
_PATIENCE = 3.0  # seconds, beside those in which shaders compile
_UNKNOWN = 32768  # the break-even where nothing could be timed
_TIE = 1.05
_HOPELESS = 10  # times as slow, in a first trial that is small enough for any device
# At 16,000 tokens a GPU's dense attention about doubles the work of reading, and the CPU's sparse one adds a quarter.
_DENSE_READING = 1.6
_MAX_AGE = 90 * 86400  # seconds; not every change of a machine shows in a key
_unwritten: dict[object, int | None] = {}


class _Entry(TypedDict):
    value: int
    time: float


def break_even(ctx: int) -> int:
    """The length up to which upstream's attention is as quick as a fast step, in this context's layers on a GPU."""
    if given := os.environ.get(VARIABLE):
        if not (given.isascii() and given.isdigit() and len(given) < 10):
            raise InputError(f"{VARIABLE} must be a number of tokens, not {given!r:.60}")
        return int(given)
    if native.forces_portable():
        return 0
    name, seconds = ctypes.create_string_buffer(256), (ctypes.c_double * 2)()

    def measure() -> int | None:
        timings, deadline = [], math.inf
        for n_rows in _LENGTHS:
            is_late = n_rows > _TELLING and time.monotonic() > deadline
            if is_late or not native.time_steps(ctx, n_rows, seconds, name):
                break
            timings.append((n_rows, seconds[0], seconds[1]))
            deadline = min(deadline, time.monotonic() + _PATIENCE)
        _log.debug("rows, and the seconds of upstream's attention and of a fast step: %s", timings)
        return crossing(timings) if timings and timings[-1][0] >= _TELLING else None

    native.time_steps(ctx, 0, seconds, name)
    found = _kept(f"break-even, {name.value.decode()}", measure)
    return _UNKNOWN if found is None else found


def crossing(timings: Sequence[tuple[int, float, float]]) -> int:
    """From two or more lengths, each with the seconds of upstream's step and of a fast one. Past it, those win."""
    losses = [(n_rows, _MARGIN * fast - stock) for n_rows, stock, fast in timings]
    last = max((index for index, (_, loss) in enumerate(losses) if loss > 0), default=None)
    if last is None:
        return losses[0][0]
    is_beyond = last == len(losses) - 1
    (short, more), (long, less) = losses[last - is_beyond :][:2]
    if less >= more:
        return NEVER
    found = short + (long - short) * more / (more - less)
    return min(round(found * (1.25 if is_beyond else 1)), NEVER)


def gpu_beats_cpu(n_threads: int) -> bool:
    """At writing and at reading, by their products with 4-bit weights."""

    def slowdown(n_matrices: int, n_tokens: int) -> float | None:
        on_gpu, on_cpu = (native.time_product(place, n_matrices, n_tokens, n_threads) for place in (True, False))
        _log.debug("a product for %d tokens: %.5f s on the GPU, and %.5f s on the CPU", n_tokens, on_gpu, on_cpu)
        return on_gpu / on_cpu if on_gpu and on_cpu else None

    def measure() -> int | None:
        for n_matrices, n_tokens, most in ((1, 1, _HOPELESS), (24, 1, _TIE), (2, 256, 1 / _DENSE_READING)):
            if (found := slowdown(n_matrices, n_tokens)) is None or found > most:
                return None if found is None else False
        return True

    return bool(_kept(f"beats {n_threads} threads of {backend.cpu_variant()}", measure))


def _kept(question: str, measure: Callable[[], int | None]) -> int | None:
    """An answer that is damaged, old, or from another device, driver or release is measured again.

    None, and what cannot be written, last only as long as the process.
    """
    devices = ", ".join(f"{gpu.name} ({gpu.backend} {gpu.driver})" for gpu in backend.gpus())
    key = f"{__version__}; {platform.platform()}; {devices}; {question}"
    if entry := _entries().get(key):
        return entry["value"]
    if (place := (cache_folder(), key)) in _unwritten:
        return _unwritten[place]
    with backend.logged():
        value = _unwritten[place] = measure()
    if value is not None:
        content = {"format_version": 1, "entries": _entries() | {key: _Entry(value=int(value), time=time.time())}}
        with contextlib.suppress(OSError):
            write_atomic(cache_folder() / "devices.json", json.dumps(content, indent=1).encode())
            del _unwritten[place]
    return value


def _entries() -> dict[str, _Entry]:
    def is_sound(entry: _Entry) -> bool:
        return (
            type(entry["value"]) is int and 0 <= entry["value"] <= NEVER and 0 <= time.time() - entry["time"] < _MAX_AGE
        )

    with contextlib.suppress(
        OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError
    ):
        if (content := json.loads((cache_folder() / "devices.json").read_bytes()))["format_version"] == 1:
            return {key: entry for key, entry in content["entries"].items() if is_sound(entry)}
    return {}
