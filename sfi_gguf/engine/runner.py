"""The only call of llama_decode."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.errors import ModelError
from sfi_gguf.runtime import backend, native

Cancel = ctypes.c_int32  # a flag that any thread may set

_CANCELLED, _NO_MEMORY = 2, -2  # from llama_decode


class DecodeError(ModelError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # llama_decode's


class Batch:
    """Tokens for one llama_context. `run` sets `error`, `is_done` and `seconds`. With neither, it was cancelled."""

    def __init__(self, ctx: int, native_batch: Any, tokens: Sequence[int] = ()) -> None:
        self.ctx, self.native, self.tokens = ctx, native_batch, tokens
        self.error: DecodeError | None = None
        self.is_done = False
        self.seconds = 0.0  # of the whole run

    @classmethod
    def of(cls, ctx: int, tokens: Sequence[int], start: int, n_logits: int) -> Batch:
        """From position `start`, with logits for the last `n_logits`."""
        n = len(tokens)
        ids = (llama_cpp.llama_token * n)(*tokens)
        positions = (llama_cpp.llama_pos * n)(*range(start, start + n))
        logits = (ctypes.c_int8 * n)(*[False] * (n - n_logits), *[True] * n_logits)
        return cls(ctx, llama_cpp.llama_batch(n_tokens=n, token=ids, pos=positions, logits=logits), ids[:])

    @classmethod
    def of_rows(
        cls, ctx: int, tokens: Sequence[int], embeddings: np.ndarray, positions: np.ndarray, *, all_logits: bool
    ) -> Batch:
        """A picture's, which `tokens` stand for."""
        n = len(tokens)
        values = (ctypes.c_float * embeddings.size).from_buffer(np.ascontiguousarray(embeddings).data)
        places = (llama_cpp.llama_pos * positions.size)(*positions.ravel().tolist())
        logits = (ctypes.c_int8 * n)(*[all_logits] * n)
        return cls(ctx, llama_cpp.llama_batch(n_tokens=n, embd=values, pos=places, logits=logits), tokens)


def run(batches: Sequence[Batch], cancel: Cancel | None = None, *, quiet: bool = True) -> None:
    """Batches of several contexts of one model share a pass over its weights. One that fails harms no other.

    Unless `quiet`, llama.cpp logs as it does for stock.
    """
    n = len(batches)
    contexts = (ctypes.c_void_p * n)(*(batch.ctx for batch in batches))
    statuses = (ctypes.c_int32 * n)()
    with backend.logged(quiet=quiet) as errors:
        began = time.perf_counter()
        native.decode(contexts, (llama_cpp.llama_batch * n)(*(batch.native for batch in batches)), n, cancel, statuses)
        seconds = time.perf_counter() - began
    for batch, status in zip(batches, statuses, strict=True):
        batch.is_done, batch.seconds = status == 0, seconds
        if status and not (status == _CANCELLED and cancel is not None):
            batch.error = failure(backend.NO_MEMORY if status == _NO_MEMORY else backend.cause(errors), status)


def failure(cause: str = backend.NO_MEMORY, status: int = _NO_MEMORY) -> DecodeError:
    way_out = "close other programs, or try" if cause == backend.NO_MEMORY else "try"
    return DecodeError(f"llama.cpp failed to evaluate the model ({cause}); {way_out} a smaller context", status)
