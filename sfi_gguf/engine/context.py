"""One KV cache and the tokens in it: reading, stepping, rewinding and growing."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.engine import backend, native
from sfi_gguf.engine.checkpoints import Checkpoints, get_state, set_state
from sfi_gguf.engine.config import KvTypes, Settings
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.engine.stepper import Stepper
from sfi_gguf.engine.weights import Weights
from sfi_gguf.errors import ModelError
from sfi_gguf.policy import Vocabulary

_ABORTED = 2  # from llama_decode
# Where checkpoints go, in tokens before a prompt's end: before a short question, and before the reply's header.
_QUESTION, _HEADER = 64, 8


class Context:
    """Not thread-safe, but any thread may set the `cancel` flag that a call was given."""

    def __init__(self, weights: Weights, settings: Settings, kv_types: KvTypes, size: int) -> None:
        self.ctx: int = 0
        self.kv_types = kv_types
        self.tokens: list[int] = []
        self.checkpoints = Checkpoints()
        self._weights = weights
        self._settings = settings
        self._vocabulary = Vocabulary(weights.piece)
        model = weights.model
        self._recurrent = llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)
        self._window: int = llama_cpp.llama_model_n_swa(model)
        self._dense = False
        self._earlier_stats = SfiStats()  # from before it was last resized
        self._stepper: Stepper | None = None
        self._allocate(size)

    @property
    def stats(self) -> SfiStats:
        return (self._stepper.stats() if self._stepper else SfiStats(reason=self.off_reason)) + self._earlier_stats

    @property
    def layout(self) -> str:
        """What its saved state depends on, beside the weights."""
        flash = self._stepper is not None or self._settings.wants_flash_attention(self.kv_types)
        return f"{llama_cpp.LLAMA_STATE_SEQ_VERSION} {self.kv_types} {self._settings.rope} flash={flash}"

    def use_dense(self, dense: bool) -> None:
        self._dense = dense
        if self._stepper and (config := self._settings.sfi):
            self._stepper.configure(replace(config, sparse=False) if dense else config)

    def read(self, prompt: Sequence[int], cancel: ctypes.c_int32, *, starts_turn: bool = True) -> Iterator[int]:
        """Evaluates the rest of a prompt that starts with `tokens`, and yields the length after each batch.

        `starts_turn` is False after a tool's result: the next question may drop all reasoning since the turn began.
        """
        forgets = self._recurrent or self._window > 0
        stops = [len(prompt) - n for n in (_QUESTION, _HEADER) if forgets] + [len(prompt)]
        if starts_turn:
            pins, start = self.checkpoints.pins, len(self.tokens)
            pins["turn"] = max(start, len(prompt) - _HEADER)
            if len(prompt) - _QUESTION - start > pins.get("document", 0) // 2:
                pins["document"] = len(prompt) - _QUESTION
        self._watch(cancel)
        while (start := len(self.tokens)) < len(prompt) and not cancel.value:
            if forgets:
                self.checkpoints.take(self.ctx, start)
            end = min(start + self._settings.n_batch, next(stop for stop in stops if stop > start))
            try:
                done = self._decode(prompt[start:end])
            finally:
                if self._stepper:
                    self._stepper.restart()
                    self._stepper.refresh()
            if done:
                yield end
            elif self._recurrent:  # its state is half updated
                self._restore(start)

    def step(self, token: int, cancel: ctypes.c_int32) -> bool:
        """Evaluates a token of a reply. False if it was cancelled."""
        self._watch(None if self._recurrent else cancel)
        if self._stepper is None:
            return self._decode([token])
        with self._stepper.step(self.tokens, token):
            return self._decode([token])

    def reach(self, n: int) -> int:
        """The most tokens, up to `n`, that a rewind can keep."""
        return n if self._can_cut(n) else self.checkpoints.last_within(n)

    def rewind(self, n: int) -> None:
        """Keeps `reach(n)` tokens."""
        if self._can_cut(n):
            self._cut(n)
        else:
            self._restore(self.checkpoints.last_within(n))

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, False)
        self.adopt([], Checkpoints())

    def adopt(self, tokens: list[int], checkpoints: Checkpoints) -> None:
        """Takes note of what a state that was just loaded holds."""
        self.tokens, self.checkpoints = tokens, checkpoints
        if self._stepper:
            self._stepper.restart()
        if llama_cpp.llama_memory_seq_pos_max(self._memory, 0) + 1 != len(tokens):
            self.clear()

    def copy_from(self, other: Context) -> None:
        self._load(get_state(other.ctx), list(other.tokens), other.checkpoints.copy())

    def resize(self, size: int, kv_types: KvTypes | None = None) -> None:
        """Moves to another cache, which is empty if its types differ. A GPU never holds both."""
        if kv_types not in (None, self.kv_types):
            self.clear()
        state = get_state(self.ctx)
        self._earlier_stats, self._stepper = self.stats, None
        self.close()
        self.kv_types = kv_types or self.kv_types
        self._allocate(size)
        self._load(state, self.tokens, self.checkpoints)

    def close(self) -> None:
        ctx, self.ctx = self.ctx, 0
        if ctx:
            llama_cpp.llama_free(ctx)

    def _allocate(self, size: int) -> None:
        model, config = self._weights.model, self._settings.sfi
        params = self._settings.context_params(self.kv_types, size)
        self.size = size
        self.off_reason: str | None = "sfi=None asks for upstream's attention"
        with backend.logged() as errors:
            if config is None:
                self.ctx = llama_cpp.llama_init_from_model(model, params)
            else:
                self.ctx, self.off_reason = native.make_context(model, params, config)
        if not self.ctx:
            raise ModelError(
                f"llama.cpp cannot make a context of {size:,} tokens ({backend.cause(errors)}); "
                "try a smaller context, fewer GPU layers or another KV type"
            )
        self._memory = llama_cpp.llama_get_memory(self.ctx)
        self._watched: ctypes.c_int32 | None = None
        self._stepper = Stepper(self.ctx, config, self._vocabulary) if config and not self.off_reason else None
        self.use_dense(self._dense)

    def _load(self, state: np.ndarray, tokens: list[int], checkpoints: Checkpoints) -> None:
        self.clear()
        if set_state(self.ctx, state):
            self.adopt(tokens, checkpoints)

    def _watch(self, cancel: ctypes.c_int32 | None) -> None:
        if cancel is not self._watched:
            native.set_cancel_flag(self.ctx, cancel)
            self._watched = cancel

    def _decode(self, tokens: Sequence[int]) -> bool:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        with backend.logged() as errors:
            status = llama_cpp.llama_decode(self.ctx, llama_cpp.llama_batch_get_one(array, len(tokens)))
        if status == 0:
            self.tokens.extend(tokens)
        elif status != _ABORTED:
            self.clear()
            raise ModelError(f"llama.cpp failed to evaluate the model ({backend.cause(errors)}); try a smaller context")
        return bool(status == 0)

    def _can_cut(self, n: int) -> bool:
        """Whether the rows that token `n` will attend to are all still there."""
        if n == len(self.tokens):
            return True
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, 0)
        return not self._recurrent and 0 <= oldest <= (max(n - self._window + 1, 0) if self._window else 0)

    def _restore(self, n: int) -> None:
        if n and self.checkpoints.restore(self.ctx, n):
            self._cut(n)
        else:
            self.clear()

    def _cut(self, n: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, 0, n, -1)
        self.checkpoints.drop_after(n)
        self.adopt(self.tokens[:n], self.checkpoints)
