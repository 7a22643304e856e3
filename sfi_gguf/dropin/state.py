"""Taking a `LlamaState`, and restoring one so that a failure leaves the model usable."""

from __future__ import annotations

import ctypes
import io
import sys
from typing import Any

from sfi_gguf._llama_cpp import LlamaState, llama_cpp
from sfi_gguf.errors import StateError

# States reach the disk through pickle and LlamaDiskCache. One without the attribute is stock's, and the same as 1.
FORMAT_VERSION = 1


def take(llm: Any) -> Any:
    """Upstream's `save_state`, with one copy of the cache where it makes three."""
    size = llama_cpp.llama_state_get_size(llm.ctx)
    data = io.BytesIO(bytes(size))  # hands its bytes over without copying them
    size = llama_cpp.llama_state_get_data(llm.ctx, (ctypes.c_uint8 * size).from_buffer(data.getbuffer()), size)
    if not size:
        raise StateError("llama.cpp could not copy the KV cache")
    state = LlamaState(
        scores=llm._scores.copy(),
        input_ids=llm.input_ids.copy(),
        n_tokens=llm.n_tokens,
        llama_state=data.getvalue(),
        llama_state_size=size,
        seed=llm._seed,
    )
    state.sfi_format_version = FORMAT_VERSION
    return state


def restore(llm: Any, state: Any) -> None:
    """Upstream's `load_state`, but checking first what it can, and changing `llm` only once the cache is in."""
    _check(llm, state)
    data = ctypes.cast(ctypes.c_char_p(bytes(state.llama_state)), ctypes.POINTER(ctypes.c_uint8))
    loaded = llama_cpp.llama_state_set_data(llm.ctx, data, state.llama_state_size) == state.llama_state_size
    if not loaded or llama_cpp.llama_memory_seq_pos_max(llm._ctx.memory, 0) + 1 < state.n_tokens:
        llm._ctx.kv_cache_clear()
        llm.reset()
        raise StateError(
            "the saved KV cache is damaged, or is from another model, KV type or V layout (stock's without "
            "flash_attn=True); the context is now empty, so evaluate the prompt again"
        )

    n_scores = min(len(state.scores), len(llm.scores))
    llm.scores[:n_scores] = state.scores[:n_scores]
    llm.input_ids[: state.n_tokens] = state.input_ids[: state.n_tokens]
    llm.n_tokens = state.n_tokens
    llm._requires_eval = True
    llm.set_seed(state.seed)


def _check(llm: Any, state: Any) -> None:
    fields = ("input_ids", "scores", "n_tokens", "llama_state", "llama_state_size", "seed")
    if not all(hasattr(state, name) for name in fields):
        raise StateError(f"expected what save_state returns, not a {type(state).__name__}")
    if (version := getattr(state, "sfi_format_version", 1)) > FORMAT_VERSION:
        raise StateError(f"the state has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade")
    if state.n_tokens > llm.n_ctx():
        raise StateError(f"the state holds {state.n_tokens} tokens and the context {llm.n_ctx()}: raise n_ctx")
    if not 0 < state.llama_state_size <= len(state.llama_state) or not 0 <= state.n_tokens <= len(state.input_ids):
        raise StateError("the state is cut short: evaluate the prompt again")
    # It starts with the length of the architecture's name, which llama.cpp would allocate unchecked.
    if int.from_bytes(state.llama_state[:4], sys.byteorder) > 255:
        raise StateError("the state is damaged: evaluate the prompt again")
    if state.scores.shape[1:] != llm.scores.shape[1:]:
        raise StateError("the state is from a model with another vocabulary: load it into that model")
