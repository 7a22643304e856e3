"""A KV cache and the tokens in it: reading, steps, rewinding, saving and loading."""

from __future__ import annotations

import ctypes
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf._llama_cpp._internals import LlamaBatch
from sfi_gguf.engine import runner
from sfi_gguf.engine.checkpoints import Checkpoints
from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.runner import Batch, Cancel, DecodeError
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.engine.steps import Steps
from sfi_gguf.engine.tiles import Tile, Tiles, count_positions, last_border, rows_at
from sfi_gguf.errors import InputError, ModelError
from sfi_gguf.policy import Costs, Kind, SfiConfig, Vocabulary
from sfi_gguf.runtime import backend, native
from sfi_gguf.runtime.weights import Weights, catching_aborts

Logits = npt.NDArray[np.float32]
Peaks = npt.NDArray[np.void]  # of native.PEAK

# Where checkpoints go, in tokens before a prompt's end: before a short question, and before the reply's header.
_QUESTION, _HEADER = 64, 8
_GRIDS = (llama_cpp.LLAMA_ROPE_TYPE_MROPE, llama_cpp.LLAMA_ROPE_TYPE_IMROPE)


class Context:
    """Not thread-safe. `params` is a llama_context_params. Unless `quiet`, llama.cpp logs as it does for stock.

    One that `reserves` has the addresses for its full length, and takes memory as it fills.
    """

    def __init__(
        self,
        model: int,
        params: Any,
        sfi: SfiConfig | None,
        piece: Callable[[int], bytes],
        *,
        quiet: bool = True,
        reserves: bool = False,
        placement: native.Placement = native.ALL_ON_GPU,
    ) -> None:
        with backend.logged(quiet=quiet) as errors, catching_aborts():
            self.ctx, self.off_reason = native.make_context(model, params, sfi, reserves, placement)
        if not self.ctx:
            raise _no_context(params.n_ctx, backend.cause(errors))
        self.sfi = sfi
        self.tokens: list[int] = []
        self.first_sparse: int | None = None  # the first of them that was read sparsely
        self.checkpoints = Checkpoints()
        self.native_seconds = 0.0  # inside llama_decode
        self.is_recurrent = llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)
        self.n_batch: int = params.n_batch
        self._steps: Steps | None = None
        if sfi and not self.off_reason:
            self._steps = Steps(self.ctx, sfi, Vocabulary(piece), is_hybrid=self.is_recurrent)
        self.draft_costs = Costs(on_gpu=bool(self.status.has_gpu) and not self.status.cpu_layers)
        self.flash_attn = bool(self._steps or params.flash_attn_type != llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED)
        self._model = model
        self._quiet = quiet
        self._has_grids = llama_cpp.llama_model_rope_type(model) in _GRIDS
        self._n_shared = 0  # rows of pictures that have no position of their own
        self._window: int = llama_cpp.llama_model_n_swa(model)
        self._most_steps: int = min(llama_cpp.llama_n_ubatch(self.ctx), params.n_outputs_max or params.n_batch)
        self._memory = llama_cpp.llama_get_memory(self.ctx)
        self._n_committed = 0 if reserves else sys.maxsize

    @classmethod
    def open(
        cls, weights: Weights, config: ContextConfig, size: int, kv_types: KvTypes, *, n_committed: int | None = 0
    ) -> Context:
        """With memory for `n_committed` rows at once. With None, or on a GPU, it is allocated whole."""
        reserves = n_committed is not None and not config.on_gpu
        params = config.params(size, kv_types)
        context = cls(weights.model, params, config.sfi, weights.piece, reserves=reserves, placement=config.placement)
        context.n_batch = config.batch_size
        weights.apply_adapter(context.ctx)
        if not context.commit(n_committed or 0):
            context.close()
            raise _no_context(size, backend.NO_MEMORY)
        return context

    @property
    def stats(self) -> SfiStats:
        return self._steps.stats() if self._steps else SfiStats(reason=self.off_reason)

    @property
    def status(self) -> native.Status:
        return self._steps.status if self._steps else native.Status()

    @property
    def longest_draft(self) -> int:
        steps = self._steps
        if not steps or steps.draft_reason:
            return 0
        return min(steps.config.draft, steps.most_drafted, self._most_steps - 1)

    def break_even(self) -> int:
        """The length up to which its layers on a GPU take upstream's steps. It may have to be timed first."""
        return self._steps.find_break_even() if self._steps else 0

    def footprint(self) -> native.Footprint:
        native.get_footprint(self.ctx, footprint := native.Footprint())
        return footprint

    def configure(self, config: SfiConfig) -> None:
        """For the steps from now on. There is room for only as many selected rows as `sfi` has."""
        if self._steps:
            self._steps.config = config
            self._steps.restart()

    def watch(self, rows: range) -> None:
        """From now on, steps find their `peaks` among these rows."""
        if self._steps:
            native.watch(self.ctx, rows.start, rows.stop)

    def peaks(self, position: int) -> Peaks:
        """For each head, the watched row that one of the last batch's steps attended to most."""
        peaks = np.empty(native.get_peaks(self.ctx, position, None) if self._steps else 0, native.PEAK)
        if len(peaks):
            native.get_peaks(self.ctx, position, peaks.ctypes.data)
        return peaks

    def commit(self, n_tokens: int) -> bool:
        """Takes the memory for so many. False if the system refuses it. Whatever adds tokens does this itself."""
        if n_tokens > self._n_committed:
            if not native.commit(self.ctx, n_tokens):
                return False
            self._n_committed = n_tokens - n_tokens % -256  # it pads them as llama.cpp does
        return True

    def first_stop(self, n_prompt: int) -> int:
        """Up to here, a prompt is read in whole batches."""
        return n_prompt - (_QUESTION if self.is_recurrent or self._window else 1)

    def read(
        self,
        prompt: Sequence[int],
        cancel: Cancel | None = None,
        *,
        starts_turn: bool = True,
        tiles: Tiles | None = None,
    ) -> Iterator[int]:
        """Evaluates the rest of a prompt that starts with `tokens`, and yields the length after each batch.

        `starts_turn` is False after a tool's result: the next question may drop all reasoning since the turn began.

        The result has the same bits where this prompt was read before, whole or until a cancel. So the batches follow
        from the prompt's end and from where the last one ended, and the last token, which is always read, is alone.
        """
        forgets = self.is_recurrent or self._window > 0
        stops = [len(prompt) - n for n in (_QUESTION, _HEADER) if forgets] + [len(prompt) - 1]
        if starts_turn:
            pins, start = self.checkpoints.pins, len(self.tokens)
            pins["turn"] = max(start, len(prompt) - _HEADER)
            if len(prompt) - _QUESTION - start > pins.get("document", 0) // 2:
                pins["document"] = len(prompt) - _QUESTION
        return self.batches(prompt, stops, self.sparse_positions(len(prompt)), cancel, checkpoints=forgets, tiles=tiles)

    def batches(
        self,
        prompt: Sequence[int],
        stops: Sequence[int],
        sparse: range,
        cancel: Cancel | None = None,
        *,
        checkpoints: bool = False,
        all_logits: bool = False,
        tiles: Tiles | None = None,
    ) -> Iterator[int]:
        """`read`, for a caller who says where batches end early and which positions are sparse."""
        self._make_room(len(prompt))  # at once, so that it gets huge pages
        while (start := len(self.tokens)) < len(prompt) and not (cancel and cancel.value):
            if checkpoints:
                self.checkpoints.take(self.ctx, start)
                if self._window and start:  # a window's rows are summed in the order of their cells, which this settles
                    self.checkpoints.restore(self.ctx, start)
            rows = tuple(prompt[at] for at in rows_at(prompt, start)) if prompt[start] < 0 else ()
            if tiles and (tile := tiles.get(rows)):
                yield from self._read_tile(tile, rows, cancel, all_logits=all_logits)
                continue
            end = min(start + self.n_batch, len(prompt), *(stop for stop in stops if stop > start))
            end = next((at for at in range(start + 1, end) if prompt[at] < 0), end) if tiles else end
            if self.decode(prompt[start:end], cancel, all_logits=all_logits, sparse=sparse, to_come=len(prompt) - end):
                yield end
            else:
                self.recover()

    def recover(self) -> None:
        """After a batch that failed or was cancelled, which leaves a recurrent state half updated."""
        if self.is_recurrent:
            self._restore(self.checkpoints.last_within(len(self.tokens)))
        elif last_border(self.tokens, len(self.tokens)) < len(self.tokens):
            self.rewind(len(self.tokens))

    def sparse_positions(self, n_prompt: int) -> range:
        """Those that are read sparsely on the way from `tokens` to a prompt of this length."""
        return self._steps.sparse_positions(len(self.tokens), n_prompt) if self._steps else range(0)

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
        self._make_room(start + len(tokens))
        sparse = range(max(sparse.start, start), min(sparse.stop, start + len(tokens)))
        if sparse:
            native.set_sparse_reading(self.ctx, sparse.start, sparse.stop)
        # A selection may hear the queries of a prompt's last tokens, and a batch without logits drops some.
        n_heard = max(self._steps.config.pool, 1) if self._steps else 1
        batch = Batch.of(
            self.ctx, tokens, start - self._n_shared, len(tokens) if all_logits else int(to_come < n_heard)
        )
        self.run(batch, cancel)
        done = self._take(batch)
        if done and sparse and self.first_sparse is None:
            self.first_sparse = sparse.start
        if self._steps:
            self._steps.restart()
        return done

    def decode_apart(self, texts: Sequence[Sequence[int]], start: int = 0) -> None:
        """For embeddings: one batch in which each text is a sequence, from position `start`. `clear` comes next."""
        n_tokens = sum(map(len, texts))
        with closing(LlamaBatch(n_tokens=n_tokens, embd=0, n_seq_max=1)) as batch:
            for sequence, text in enumerate(texts):
                batch.add_sequence(text, sequence, logits_all=True)
            for i in range(n_tokens):
                batch.batch.pos[i] += start
            self.run(ran := Batch(self.ctx, batch.batch))
        if ran.error:
            raise DecodeError(f"llama_decode returned {ran.error.status}", ran.error.status)

    def step(self, tokens: Sequence[int], draft: Sequence[int] = ()) -> list[Kind]:
        """`begin_step`, `run` and `end_step`."""
        self.run(batch := self.begin_step(tokens, draft))
        return self.end_step(batch)

    def begin_step(self, tokens: Sequence[int], draft: Sequence[int] = ()) -> Batch:
        """A reply's next tokens, up to the first slow step. Each takes the step that it would alone, with logits.

        A `draft`, of `longest_draft` at most, follows one token and ends before a slow step.
        """
        self._make_room(len(self.tokens) + len(tokens) + len(draft))
        n = self._steps.plan(self.tokens, tokens, draft) if self._steps else len(tokens)
        return Batch.of(self.ctx, [*tokens, *draft][:n], len(self.tokens) - self._n_shared, n_logits=n)

    def run(self, batch: Batch, cancel: Cancel | None = None) -> None:
        """Alone."""
        runner.run([batch], cancel, quiet=self._quiet)

    def end_step(self, batch: Batch) -> list[Kind]:
        """The kind of each token's step, or none if the batch was cancelled."""
        if not self._take(batch):
            return []
        return self._steps.record() if self._steps else [Kind.DENSE] * len(batch.tokens)

    def accept(self) -> None:
        """The next token of the last step's draft has been sampled."""
        if self._steps:
            self._steps.accept()

    def take_back(self) -> None:
        """Drops the rest of that draft. Unlike a rewind, this keeps the selection."""
        if not (self._steps and (n := self._steps.n_pending)):
            return
        if self._n_cached() == len(self.tokens) - self._n_shared:
            self._steps.take_back()
        else:  # the drop-in's caller has changed the cache
            self._steps.restart()
        del self.tokens[-n:]

    def logits(self, index: int = -1) -> Logits:
        """After a token of the last batch. A view, good until the next one."""
        n_vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.ctx, index), (n_vocab,))

    def most_kept(self, n: int, *, dense: bool = False) -> int:
        """The most tokens, up to `n`, that a rewind can keep. With `dense`, none that was read sparsely."""
        if dense and self.first_sparse is not None:
            n = min(n, self.first_sparse)
        n = last_border(self.tokens, n)
        return n if self._can_cut(n) else self.checkpoints.last_within(n)

    def rewind(self, n: int) -> None:
        """Keeps `most_kept(n)` tokens."""
        if self._can_cut(n := last_border(self.tokens, n)):
            self._cut(n)
        else:
            self._restore(self.checkpoints.last_within(n))

    def follow(self, history: npt.NDArray[np.intc], *, edited: bool) -> bool:
        """For a caller who keeps the tokens, and may have changed the cache: drops what lies beyond `history`.

        False where a recurrent state has gone past it, or it ends within a tile. The context is then empty.
        """
        is_whole = last_border(history, len(history)) == len(history)
        if not (is_whole and llama_cpp.llama_memory_seq_rm(self._memory, 0, self._position(history, len(history)), -1)):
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
        self._make_room(len(tokens))
        n = len(tokens) - self.is_recurrent  # a recurrent state starts with a real token
        if native.fill_cache(self.ctx, n):
            self._hold(tokens[:n], Checkpoints(), None)
            if self.is_recurrent:
                self.decode(tokens[n:])
        return bool(self.tokens)

    def file_size(self) -> int:
        return int(llama_cpp.llama_state_seq_get_size(self.ctx, 0))

    def save(self, path: Path, cancel: Cancel | None = None) -> int:
        """Streams the cache to a new or empty file, so it is never in memory twice. Returns the bytes, or 0."""
        return int(native.save_cache(self.ctx, os.fsencode(path), cancel))

    def load(
        self,
        path: Path,
        tokens: list[int],
        checkpoints: Checkpoints,
        first_sparse: int | None = None,
        cancel: Cancel | None = None,
    ) -> int:
        """From a file that starts with what `save` wrote of `tokens`. Returns the bytes read, or 0 and is empty."""
        self.clear()
        n_bytes = self.commit(len(tokens)) and native.load_cache(self.ctx, os.fsencode(path), cancel)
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
        if llama_cpp.llama_state_set_data(self.ctx, pointer, size) != size or self._n_cached() < self._position(
            tokens, len(tokens)
        ):
            self.clear()
            return False
        self._hold(tokens, Checkpoints(), first_sparse)
        return True

    def copy_from(self, other: Context, n: int, cancel: Cancel | None = None) -> None:
        """Takes the first `other.most_kept(n)` tokens. If that fails or is cancelled, it is empty."""
        self.clear()
        n = other.most_kept(n)
        is_copied = self.commit(n) and native.copy_cache(self.ctx, other.ctx, n, cancel)
        if self._adopt(list(other.tokens) if is_copied else [], other.checkpoints.copy(), other.first_sparse):
            self.rewind(n)

    def close(self) -> None:
        ctx, self.ctx = self.ctx, 0
        if ctx:
            with backend.logged(quiet=self._quiet):
                llama_cpp.llama_free(ctx)

    def _read_tile(self, tile: Tile, rows: Sequence[int], cancel: Cancel | None, *, all_logits: bool) -> Iterator[int]:
        """With dense attention."""
        size = self.n_batch if tile.chunk.is_causal else len(rows)
        if not tile.chunk.is_causal and size > (most := llama_cpp.llama_n_ubatch(self.ctx)):
            raise InputError(f"a picture's {size:,} tokens must fit in a batch (n_ubatch) of {most:,}; make it smaller")
        if (embeddings := tile.encode(tile.number, Cancel() if cancel is None else cancel)) is None:
            return
        positions = tile.chunk.positions(len(self.tokens) - self._n_shared)
        for at in range(0, len(rows), size):
            part = slice(at, at + size)
            batch = Batch.of_rows(self.ctx, rows[part], embeddings[part], positions[:, part], all_logits=all_logits)
            llama_cpp.llama_set_causal_attn(self.ctx, tile.chunk.is_causal)
            self.run(batch, cancel)
            llama_cpp.llama_set_causal_attn(self.ctx, True)
            if not self._take(batch):
                self.recover()
                return
            self._hold(self.tokens, self.checkpoints, self.first_sparse)
            yield len(self.tokens)

    def _position(self, tokens: Sequence[int] | npt.NDArray[np.intc], n: int) -> int:
        """Of the token after the first `n`."""
        return count_positions(tokens[:n]) if self._has_grids else n

    def _make_room(self, n_tokens: int) -> None:
        if not self.commit(n_tokens):
            raise runner.failure()

    def _take(self, batch: Batch) -> bool:
        """Takes note of a batch that has run. False if it was cancelled."""
        self.native_seconds += batch.seconds
        if batch.is_done:
            self.tokens += batch.tokens
        else:
            self._hold(self.tokens, self.checkpoints, self.first_sparse)
        if batch.error:
            raise batch.error
        return batch.is_done

    def _n_cached(self) -> int:
        """Positions, which under M-RoPE do not count a picture's until a token follows it."""
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, 0)) + 1

    def _hold(self, tokens: list[int], checkpoints: Checkpoints, first_sparse: int | None) -> None:
        self.tokens, self.checkpoints = tokens, checkpoints
        self._n_shared = len(tokens) - self._position(tokens, len(tokens))
        self.first_sparse = first_sparse if first_sparse is not None and first_sparse < len(tokens) else None
        if self._steps:
            self._steps.restart()

    def _adopt(self, tokens: list[int], checkpoints: Checkpoints, first_sparse: int | None) -> bool:
        """Takes note of what the cache now holds. If that is not `tokens`, empties it."""
        n, n_before = len(tokens), last_border(tokens, len(tokens) - 1)
        if tokens and self._position(tokens, n_before) < self._n_cached() <= self._position(tokens, n):
            self._hold(tokens, checkpoints, first_sparse)
        else:
            self.clear()
        return bool(self.tokens)

    def _can_cut(self, n: int) -> bool:
        """Whether the rows that token `n` will attend to are all still there."""
        if n == len(self.tokens):
            return True
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, 0)
        return not self.is_recurrent and 0 <= oldest <= (
            max(self._position(self.tokens, n) - self._window + 1, 0) if self._window else 0
        )

    def _restore(self, n: int) -> None:
        if n and self.checkpoints.restore(self.ctx, n):
            self._cut(n)
        else:
            self.clear()

    def _cut(self, n: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, 0, self._position(self.tokens, n), -1)
        self.checkpoints.drop_after(n)
        self._adopt(self.tokens[:n], self.checkpoints, self.first_sparse)


def _no_context(size: int, cause: str) -> ModelError:
    return ModelError(
        f"llama.cpp cannot make a context of {size:,} tokens ({cause}); "
        "try a smaller context, fewer GPU layers or another KV type"
    )
