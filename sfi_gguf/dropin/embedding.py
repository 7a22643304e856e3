"""`Llama.embed`. Stock's cuts a text at `n_batch`, and pools only the last micro-batch of what is left."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.engine.context import Context
from sfi_gguf.errors import ContextError

Vectors = npt.NDArray[np.float32]  # one for a text, or without pooling one for each of its tokens
Texts = list[list[int]]


@dataclass(frozen=True)
class Embedding:
    """`context` was made with `params`. `open_context` makes another like it, for texts too long for one batch."""

    model: int
    context: Context
    params: Any
    open_context: Callable[[Any], Context]

    def fitted(self, tokens: list[int], limit: int, *, truncate: bool) -> list[int]:
        if len(tokens) <= limit:
            return tokens
        if not truncate:
            message = (
                f"a text is {len(tokens):,} tokens, and the model takes {limit:,}; split it, or give truncate=True"
            )
            raise ContextError(message, len(tokens), limit)
        is_closed = llama_cpp.llama_vocab_is_control(llama_cpp.llama_model_get_vocab(self.model), tokens[-1])
        return [*tokens[: limit - 1], tokens[-1]] if is_closed else tokens[:limit]  # a model may pool at that token

    def of(self, texts: Texts) -> list[Vectors]:
        room = self._room
        short = [text for text in texts if 0 < len(text) <= room]
        long = [text for text in texts if len(text) > room]
        of_short = (vectors for batch in self._batches(short, room) for vectors in self._read(self.context, batch))
        of_long = iter(self._read_long(long) if long else ())
        nothing = np.zeros(self._width if self._is_pooled else (0, self._width), np.float32)
        return [next(of_long if len(text) > room else of_short) if text else nothing for text in texts]

    @property
    def _room(self) -> int:
        """The tokens that are pooled together."""
        return int(llama_cpp.llama_n_ubatch(self.context.ctx))

    @property
    def _pooling(self) -> int:
        return int(llama_cpp.llama_pooling_type(self.context.ctx))

    @property
    def _is_pooled(self) -> bool:
        return bool(self._pooling != llama_cpp.LLAMA_POOLING_TYPE_NONE)

    @property
    def _width(self) -> int:
        ranks = self._pooling == llama_cpp.LLAMA_POOLING_TYPE_RANK
        return int((llama_cpp.llama_model_n_cls_out if ranks else llama_cpp.llama_model_n_embd_out)(self.model))

    def _batches(self, texts: Texts, room: int) -> Iterator[Texts]:
        batch: Texts = []
        for text in texts:
            if sum(map(len, batch)) + len(text) > room or len(batch) == self.params.n_seq_max:
                yield batch
                batch = []
            batch.append(text)
        if batch:
            yield batch

    def _read_long(self, texts: Texts) -> list[Vectors]:
        """A causal model reads a text in pieces, which saves memory. Any other needs it in one batch."""
        is_causal = llama_cpp.llama_get_memory(self.context.ctx) and llama_cpp.llama_get_causal_attn(self.context.ctx)
        params = type(self.params).from_buffer_copy(self.params)
        params.n_ctx, params.n_seq_max = max(map(len, texts)), 1
        params.n_batch = params.n_ubatch = size = self._room if is_causal else params.n_ctx
        if not is_causal and params.flash_attn_type == llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED:
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO  # or each head holds all pairs of tokens
        with closing(self.open_context(params)) as context:
            return [self._read_in_pieces(context, text, size) for text in texts]

    def _read_in_pieces(self, context: Context, text: list[int], size: int) -> Vectors:
        pieces = {start: text[start : start + size] for start in range(0, len(text), size)}
        vectors = [self._read(context, [piece], start)[0] for start, piece in pieces.items()]
        if not self._is_pooled:
            return np.concatenate(vectors)
        if self._pooling == llama_cpp.LLAMA_POOLING_TYPE_MEAN:
            return np.asarray(np.average(vectors, axis=0, weights=list(map(len, pieces.values()))), np.float32)
        return vectors[0 if self._pooling == llama_cpp.LLAMA_POOLING_TYPE_CLS else -1]

    def _read(self, context: Context, texts: Texts, start: int = 0) -> list[Vectors]:
        """One batch, in which each text is a sequence that goes on at position `start`."""
        if start == 0:
            context.clear()
        context.decode_apart(texts, start)
        ctx, ends = context.ctx, np.cumsum([len(text) for text in texts])
        if self._is_pooled:
            return [_copy(llama_cpp.llama_get_embeddings_seq(ctx, i), self._width) for i in range(len(texts))]
        return np.split(_copy(llama_cpp.llama_get_embeddings(ctx), int(ends[-1]), self._width), ends[:-1])


def normalized(vectors: Vectors) -> Vectors:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(norms > 0, norms, 1), np.float32)


def _copy(pointer: Any, *shape: int) -> Vectors:
    return np.ctypeslib.as_array(pointer, shape).copy()
