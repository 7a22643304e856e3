"""The one driver: a KV cache and the tokens in it. Whatever decodes, rewinds, saves or loads does it here."""

from __future__ import annotations

import ctypes
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf._llama_cpp._internals import LlamaBatch
from sfi_gguf.engine import backend, native
from sfi_gguf.engine.checkpoints import Checkpoints, get_state, set_state
from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.engine.stepper import Stepper
from sfi_gguf.engine.weights import Weights, catching_aborts
from sfi_gguf.errors import ModelError
from sfi_gguf.policy import Costs, Kind, SfiConfig, Vocabulary

Cancel = ctypes.c_int32  # a flag that any thread may set
Logits = npt.NDArray[np.float32]
Peaks = npt.NDArray[np.void]  # of native.PEAK

_ABORTED = 2  # from llama_decode
# Where checkpoints go, in tokens before a prompt's end: before a short question, and before the reply's header.
_QUESTION, _HEADER = 64, 8


class DecodeError(ModelError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # llama_decode's


class Context:
    """Not thread-safe. `params` is a llama_context_params. Unless `quiet`, llama.cpp logs as it does for stock."""

    def __init__(
        self, model: int, params: Any, sfi: SfiConfig | None, piece: Callable[[int], bytes], *, quiet: bool = True
    ) -> None:
        self.ctx: int = 0
        self.sfi = sfi
        self.tokens: list[int] = []
        self.first_sparse: int | None = None  # the first of them that was read sparsely
        self.checkpoints = Checkpoints()
        self.native_seconds = 0.0  # inside llama_decode
        self.draft_costs = Costs()
        self._model = model
        self._quiet = quiet
        self._vocabulary = Vocabulary(piece)
        self._recurrent = llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)
        self._window: int = llama_cpp.llama_model_n_swa(model)
        self._earlier_stats = SfiStats()  # from before it was last resized
        self._watched_rows = range(0)
        self._stepper: Stepper | None = None
        self._allocate(params)

    @classmethod
    def open(cls, weights: Weights, config: ContextConfig, size: int, kv_types: KvTypes) -> Context:
        return cls(weights.model, config.params(size, kv_types), config.sfi, weights.piece)

    @property
    def stats(self) -> SfiStats:
        return (self._stepper.stats() if self._stepper else SfiStats(reason=self.off_reason)) + self._earlier_stats

    @property
    def status(self) -> native.Status:
        return self._stepper.status if self._stepper else native.Status()

    @property
    def longest_draft(self) -> int:
        stepper = self._stepper
        return min(stepper.config.draft, self._most_steps - 1) if stepper and not stepper.draft_reason else 0

    def footprint(self) -> native.Footprint:
        native.get_footprint(self.ctx, footprint := native.Footprint())
        return footprint

    def configure(self, config: SfiConfig) -> None:
        """For the steps from now on. There is room for only as many selected rows as `sfi` has."""
        if self._stepper:
            self._stepper.config = config
            self._stepper.restart()

    def watch(self, rows: range) -> None:
        """From now on, steps find their `peaks` among these rows."""
        self._watched_rows = rows
        if self._stepper:
            native.watch(self.ctx, rows.start, rows.stop)

    def peaks(self, position: int) -> Peaks:
        """For each head, the watched row that one of the last batch's steps attended to most. None on a GPU."""
        peaks = np.empty(native.get_peaks(self.ctx, position, None) if self._stepper else 0, native.PEAK)
        if len(peaks):
            native.get_peaks(self.ctx, position, peaks.ctypes.data)
        return peaks

    def read(self, prompt: Sequence[int], cancel: Cancel | None = None, *, starts_turn: bool = True) -> Iterator[int]:
        """Evaluates the rest of a prompt that starts with `tokens`, and yields the length after each batch.

        `starts_turn` is False after a tool's result: the next question may drop all reasoning since the turn began.

        The result has the same bits where this prompt was read before, whole or until a cancel. So the batches follow
        from the prompt's end and from where the last one ended, and the last token, which is always read, is alone.
        """
        forgets = self._recurrent or self._window > 0
        stops = [len(prompt) - n for n in (_QUESTION, _HEADER) if forgets] + [len(prompt) - 1, len(prompt)]
        if starts_turn:
            pins, start = self.checkpoints.pins, len(self.tokens)
            pins["turn"] = max(start, len(prompt) - _HEADER)
            if len(prompt) - _QUESTION - start > pins.get("document", 0) // 2:
                pins["document"] = len(prompt) - _QUESTION
        sparse = self.sparse_positions(len(prompt))
        while (start := len(self.tokens)) < len(prompt) and not (cancel and cancel.value):
            if forgets:
                self.checkpoints.take(self.ctx, start)
            if self._window and start:  # a window's rows are summed in the order of their cells, which this settles
                self.checkpoints.restore(self.ctx, start)
            end = min(start + self.n_batch, next(stop for stop in stops if stop > start))
            if self.decode(prompt[start:end], cancel, sparse=sparse, to_come=len(prompt) - end):
                yield end
            elif self._recurrent:  # its state is half updated
                self._restore(start)

    def sparse_positions(self, n_prompt: int) -> range:
        """Those that are read sparsely on the way from `tokens` to a prompt of this length."""
        return self._stepper.sparse_positions(len(self.tokens), n_prompt) if self._stepper else range(0)

    def decode(
        self,
        tokens: Sequence[int],
        cancel: Cancel | None = None,
        *,
        all_logits: bool = False,
        sparse: range = range(0),
        to_come: int = 0,
    ) -> bool:
        """One batch of a prompt, after which `to_come` tokens remain. False if it was cancelled.

        Attention is dense, except at the positions in `sparse`.
        """
        start = len(self.tokens)
        sparse = range(max(sparse.start, start), min(sparse.stop, start + len(tokens)))
        if sparse:
            native.set_sparse_reading(self.ctx, sparse.start, sparse.stop)
        # A selection may hear the queries of a prompt's last tokens, and a batch without logits drops some.
        n_heard = max(self._stepper.config.pool, 1) if self._stepper else 1
        done = self._decode(tokens, cancel, len(tokens) if all_logits else int(to_come < n_heard))
        if done and sparse and self.first_sparse is None:
            self.first_sparse = sparse.start
        if self._stepper:
            self._stepper.restart()
        return done

    def decode_apart(self, texts: Sequence[Sequence[int]], start: int = 0) -> None:
        """For embeddings: one batch in which each text is a sequence, from position `start`. `clear` comes next."""
        n_tokens = sum(map(len, texts))
        with closing(LlamaBatch(n_tokens=n_tokens, embd=0, n_seq_max=1)) as batch:
            for sequence, text in enumerate(texts):
                batch.add_sequence(text, sequence, logits_all=True)
            for i in range(n_tokens):
                batch.batch.pos[i] += start
            with backend.logged(quiet=self._quiet):
                if status := native.decode(self.ctx, batch.batch):
                    raise DecodeError(f"llama_decode returned {status}", status)

    def step(self, tokens: Sequence[int], cancel: Cancel | None = None, draft: Sequence[int] = ()) -> list[Kind]:
        """Evaluates a reply's next tokens in one batch, each with the step that it would take alone and with logits.

        Returns a kind for each that it took: those up to the first slow step, or none if it was cancelled. A `draft`,
        of `longest_draft` at most, follows one token and ends before a slow step.
        """
        start = len(self.tokens)
        n = self._stepper.plan(self.tokens, tokens, draft) if self._stepper else len(tokens)
        if not self._decode([*tokens, *draft][:n], None if self._recurrent else cancel, n_logits=n):
            return []
        kinds = self._stepper.record() if self._stepper else [Kind.DENSE] * n
        del self.tokens[start + len(kinds) :]
        return kinds

    def accept(self) -> None:
        """The next token of the last step's draft has been sampled."""
        if self._stepper:
            self._stepper.accept()

    def take_back(self) -> None:
        """Drops the rest of that draft. Unlike a rewind, this keeps the selection."""
        if not (self._stepper and (n := self._stepper.n_pending)):
            return
        if self._n_cached() == len(self.tokens):
            self._stepper.take_back()
        else:  # the drop-in's caller has changed the cache
            self._stepper.restart()
        del self.tokens[-n:]

    def logits(self, index: int = -1) -> Logits:
        """After a token of the last batch. A view, good until the next one."""
        n_vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.ctx, index), (n_vocab,))

    def reach(self, n: int, *, dense: bool = False) -> int:
        """The most tokens, up to `n`, that a rewind can keep. With `dense`, none that was read sparsely."""
        if dense and self.first_sparse is not None:
            n = min(n, self.first_sparse)
        return n if self._can_cut(n) else self.checkpoints.last_within(n)

    def rewind(self, n: int) -> None:
        """Keeps `reach(n)` tokens."""
        if self._can_cut(n):
            self._cut(n)
        else:
            self._restore(self.checkpoints.last_within(n))

    def follow(self, history: npt.NDArray[np.intc], *, edited: bool) -> bool:
        """For a caller who keeps the tokens, and may have changed the cache: drops what lies beyond `history`.

        False where a recurrent state has gone past it. The context is then empty.
        """
        if not llama_cpp.llama_memory_seq_rm(self._memory, 0, len(history), -1):
            self.clear()
            return False
        if edited or len(history) != len(self.tokens):
            self._hold(history.tolist(), Checkpoints(), self.first_sparse)
        return True

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, False)
        self._hold([], Checkpoints(), None)

    def fill(self, tokens: list[int]) -> bool:
        """For benchmarks: random rows in place of those of `tokens`. False if the model's cache cannot take them."""
        self.clear()
        return bool(native.fill_cache(self.ctx, len(tokens))) and self._adopt(tokens, Checkpoints(), None)

    def file_size(self) -> int:
        return int(llama_cpp.llama_state_seq_get_size(self.ctx, 0))

    def save(self, path: Path, cancel: Cancel | None = None) -> int:
        """Streams the cache to a new or empty file, so it is never in memory twice. Returns the bytes, or 0."""
        return int(native.save_cache(self.ctx, os.fsencode(path), cancel))

    def load(self, path: Path, tokens: list[int], checkpoints: Checkpoints, first_sparse: int | None = None) -> int:
        """From a file that starts with what `save` wrote of `tokens`. Returns the bytes read, or 0 and is empty."""
        self.clear()
        no_tokens, count = (llama_cpp.llama_token * 1)(), ctypes.c_size_t()
        n_bytes = llama_cpp.llama_state_seq_load_file(self.ctx, os.fsencode(path), 0, no_tokens, 0, ctypes.byref(count))
        return int(n_bytes) if self._adopt(tokens if n_bytes else [], checkpoints, first_sparse) else 0

    def to_bytes(self) -> bytes:
        """The whole context, as in a `LlamaState`. Empty if that fails."""
        size = llama_cpp.llama_state_get_size(self.ctx)
        data = io.BytesIO(bytes(size))  # hands its bytes over without copying them
        done = llama_cpp.llama_state_get_data(self.ctx, (ctypes.c_uint8 * size).from_buffer(data.getbuffer()), size)
        return data.getvalue() if done else b""

    def from_bytes(self, data: bytes, size: int, tokens: list[int], first_sparse: int | None = None) -> bool:
        """The cache in `data` may go on beyond `tokens`. If it does not load, the context is empty."""
        pointer = ctypes.cast(ctypes.c_char_p(data), ctypes.POINTER(ctypes.c_uint8))
        if llama_cpp.llama_state_set_data(self.ctx, pointer, size) != size or self._n_cached() < len(tokens):
            self.clear()
            return False
        self._hold(tokens, Checkpoints(), first_sparse)
        return True

    def copy_from(self, other: Context) -> None:
        self._set(get_state(other.ctx), list(other.tokens), other.checkpoints.copy(), other.first_sparse)

    def resize(self, params: Any, fallbacks: Iterable[Any] = ()) -> None:
        """Moves to another cache, which is empty if its types differ. A GPU never holds both.

        If that cannot be had, it moves to the first of `fallbacks` that can. If none can, it raises, and is closed.
        """
        if (params.type_k, params.type_v) != self._types:
            self.clear()
        state, config = get_state(self.ctx), self._stepper and self._stepper.config
        self._earlier_stats, self._stepper = self.stats, None
        self.close()
        fallbacks = iter(fallbacks)
        while not self.ctx:
            try:
                self._allocate(params)
            except ModelError:
                if (params := next(fallbacks, None)) is None:
                    raise
        if config:
            self.configure(config)
        self._set(state, self.tokens, self.checkpoints, self.first_sparse)

    def close(self) -> None:
        ctx, self.ctx = self.ctx, 0
        if ctx:
            with backend.logged(quiet=self._quiet):
                llama_cpp.llama_free(ctx)

    def _allocate(self, params: Any) -> None:
        self._watched: Cancel | None = None
        with backend.logged(quiet=self._quiet) as errors, catching_aborts():
            self.ctx, self.off_reason = native.make_context(self._model, params, self.sfi)
        if not self.ctx:
            raise ModelError(
                f"llama.cpp cannot make a context of {params.n_ctx:,} tokens ({backend.cause(errors)}); "
                "try a smaller context, fewer GPU layers or another KV type"
            )
        if self.sfi and not self.off_reason:
            self._stepper = Stepper(self.ctx, self.sfi, self._vocabulary, is_hybrid=self._recurrent)
        self.watch(self._watched_rows)
        self.n_batch: int = params.n_batch
        self._most_steps: int = min(llama_cpp.llama_n_ubatch(self.ctx), params.n_outputs_max or params.n_batch)
        self.flash_attn = bool(self._stepper or params.flash_attn_type != llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED)
        self._types = params.type_k, params.type_v
        self._memory = llama_cpp.llama_get_memory(self.ctx)

    def _decode(self, tokens: Sequence[int], cancel: Cancel | None, n_logits: int) -> bool:
        if cancel is not self._watched:
            native.set_cancel_flag(self.ctx, cancel)
            self._watched = cancel
        n, start = len(tokens), len(self.tokens)
        ids = (llama_cpp.llama_token * n)(*tokens)
        batch = llama_cpp.llama_batch_get_one(ids, n)
        batch.pos = (llama_cpp.llama_pos * n)(*range(start, start + n))
        batch.logits = (ctypes.c_int8 * n)(*[False] * (n - n_logits), *[True] * n_logits)
        with backend.logged(quiet=self._quiet) as errors:
            began = time.perf_counter()
            status = native.decode(self.ctx, batch)
            self.native_seconds += time.perf_counter() - began
        if status == 0:
            self.tokens.extend(ids)
            return True
        self._hold(self.tokens, self.checkpoints, self.first_sparse)
        if status == _ABORTED and cancel is not None:
            return False
        cause = backend.cause(errors)
        raise DecodeError(f"llama.cpp failed to evaluate the model ({cause}); try a smaller context", status)

    def _n_cached(self) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, 0)) + 1

    def _hold(self, tokens: list[int], checkpoints: Checkpoints, first_sparse: int | None) -> None:
        self.tokens, self.checkpoints = tokens, checkpoints
        self.first_sparse = first_sparse if first_sparse is not None and first_sparse < len(tokens) else None
        if self._stepper:
            self._stepper.restart()

    def _adopt(self, tokens: list[int], checkpoints: Checkpoints, first_sparse: int | None) -> bool:
        """Takes note of what the cache now holds. If that is not `tokens`, empties it."""
        if tokens and self._n_cached() == len(tokens):
            self._hold(tokens, checkpoints, first_sparse)
        else:
            self.clear()
        return bool(self.tokens)

    def _set(self, state: np.ndarray, tokens: list[int], checkpoints: Checkpoints, first_sparse: int | None) -> None:
        self.clear()
        self._adopt(tokens if set_state(self.ctx, state) else [], checkpoints, first_sparse)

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
        self._adopt(self.tokens[:n], self.checkpoints, self.first_sparse)
