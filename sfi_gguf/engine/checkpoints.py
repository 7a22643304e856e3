"""Copies of what a cache forgets as it goes: a recurrent state, or the rows of a sliding window."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping

import numpy as np

from sfi_gguf._llama_cpp import llama_cpp

MAX_COUNT = 16
MAX_BYTES = 512 << 20  # for one context, unless that is under _MIN_COUNT
_MIN_COUNT = 4
_PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_BYTES = ctypes.POINTER(ctypes.c_uint8)


def most_bytes(n_bytes: int) -> int:
    """What one context's checkpoints of this size take together."""
    return min(MAX_COUNT * n_bytes, max(MAX_BYTES, _MIN_COUNT * n_bytes))


class Checkpoints:
    """`states` maps a number of tokens to the state after them. They lie closer together towards the end.

    `pins` names the places that a chat comes back to from afar, which are never thinned out.
    """

    def __init__(self, states: Mapping[int, np.ndarray] | None = None, pins: Mapping[str, int] | None = None) -> None:
        self.states = dict(states or {})
        self.pins = dict(pins or {})

    def copy(self) -> Checkpoints:
        return Checkpoints(self.states, self.pins)

    def take(self, ctx: int, n_tokens: int) -> None:
        if n_tokens == 0 or n_tokens in self.states:
            return
        n_bytes = llama_cpp.llama_state_seq_get_size_ext(ctx, 0, _PARTIAL)
        while (len(self.states) + 1) * n_bytes > most_bytes(n_bytes):
            del self.states[self._least_missed(n_tokens)]
        state = np.empty(n_bytes, np.uint8)
        llama_cpp.llama_state_seq_get_data_ext(ctx, state.ctypes.data_as(_BYTES), n_bytes, 0, _PARTIAL)
        self.states[n_tokens] = state

    def last_within(self, n_tokens: int) -> int:
        return max((n for n in self.states if n <= n_tokens), default=0)

    def restore(self, ctx: int, n_tokens: int) -> bool:
        state = self.states[n_tokens]
        return bool(llama_cpp.llama_state_seq_set_data_ext(ctx, state.ctypes.data_as(_BYTES), len(state), 0, _PARTIAL))

    def drop_after(self, n_tokens: int) -> None:
        self.states = {n: state for n, state in self.states.items() if n <= n_tokens}
        self.pins = {name: n for name, n in self.pins.items() if n <= n_tokens}

    def _least_missed(self, end: int) -> int:
        """The one that leaves the smallest gap for its distance from the end, where edits are likeliest."""
        at = [0, *sorted(self.states), end]
        loose = [i for i in range(1, len(at) - 1) if at[i] not in self.pins.values()]
        return at[min(loose, key=lambda i: (at[i + 1] - at[i - 1]) / (at[-1] - at[i + 1] + 1))]
