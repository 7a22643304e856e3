"""What a `LlamaState` must be before llama.cpp sees it."""

import sys
from typing import Any

from sfi_gguf.errors import StateError

# States reach the disk through pickle and LlamaDiskCache. One without the attribute is stock's, and the same as 1.
FORMAT_VERSION = 3


def check_state(state: Any, n_ctx: int, n_vocab: int) -> None:
    fields = ("input_ids", "scores", "n_tokens", "llama_state", "llama_state_size", "seed")
    if not all(hasattr(state, name) for name in fields):
        raise StateError(f"expected what save_state returns, not a {type(state).__name__}")
    if (version := getattr(state, "sfi_format_version", 1)) > FORMAT_VERSION:
        raise StateError(f"the state has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade")
    if state.n_tokens > n_ctx:
        raise StateError(f"the state holds {state.n_tokens} tokens and the context {n_ctx}: raise n_ctx")
    if not 0 < state.llama_state_size <= len(state.llama_state) or not 0 <= state.n_tokens <= len(state.input_ids):
        raise StateError("the state is cut short: evaluate the prompt again")
    # It starts with the length of the architecture's name, which llama.cpp would allocate unchecked.
    if int.from_bytes(state.llama_state[:4], sys.byteorder) > 255:
        raise StateError("the state is damaged: evaluate the prompt again")
    if state.scores.shape[1:] != (n_vocab,):
        raise StateError("the state is from a model with another vocabulary: load it into that model")
