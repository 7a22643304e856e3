"""An embedding model: a text in, one vector out."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.engine.context import Context
from sfi_gguf.errors import ContextError, ModelError
from sfi_gguf.runtime.weights import Weights

LONGEST = 2048  # tokens. An encoder takes a text in one batch, whose memory grows with its square.
_CHARACTERS = 64  # for each token that fits: no more of a text is tokenized


class Embedded(NamedTuple):
    vector: npt.NDArray[np.float32]  # of length 1
    n_tokens: int
    is_cut: bool


def unit(vector: npt.NDArray[np.float32]) -> npt.NDArray[np.float32]:
    return np.asarray(vector / (np.linalg.norm(vector) or 1), np.float32)


class Embedder:
    """For one thread. It takes its memory at the first text."""

    def __init__(self, weights: Weights, name: str, n_threads: int) -> None:
        self._weights, self._name, self._n_threads = weights, name, n_threads
        self._context: Context | None = None
        self.n_ctx: int = min(llama_cpp.llama_model_n_ctx_train(weights.model), LONGEST)
        self.width: int = llama_cpp.llama_model_n_embd_out(weights.model)

    def embed(self, text: str, *, truncate: bool = False) -> Embedded:
        context = self.open()
        tokens, is_cut = self._tokens(text, truncate)
        if not tokens:
            return Embedded(np.zeros(self.width, np.float32), 0, is_cut)
        context.clear()
        context.decode(tokens, all_logits=True)  # pooling needs every token's output
        vector = llama_cpp.llama_get_embeddings_seq(context.ctx, 0)
        return Embedded(unit(np.ctypeslib.as_array(vector, (self.width,))), len(tokens), is_cut)

    def open(self) -> Context:
        if not self._context:
            params = llama_cpp.llama_context_default_params()
            params.n_ctx = params.n_batch = params.n_ubatch = self.n_ctx
            params.n_threads = params.n_threads_batch = self._n_threads
            params.embeddings = True
            context = Context(self._weights.model, params, None, self._weights.piece)
            pooling = llama_cpp.llama_pooling_type(context.ctx)
            if pooling in (llama_cpp.LLAMA_POOLING_TYPE_NONE, llama_cpp.LLAMA_POOLING_TYPE_RANK):
                context.close()
                raise ModelError(f"{self._name} is not an embedding model; give one, such as nomic-embed-text")
            self._weights.apply_adapter(context.ctx)
            self._context = context
        return self._context

    def close(self) -> None:
        if self._context:
            self._context.close()

    def _tokens(self, text: str, truncate: bool) -> tuple[list[int], bool]:
        start = text[: self.n_ctx * _CHARACTERS]
        data = start.encode(errors="replace")
        room = (llama_cpp.llama_token * (3 * len(data) + 8))()
        tokens: list[int] = room[
            : llama_cpp.llama_tokenize(self._weights.vocab, data, len(data), room, len(room), True, False)
        ]
        is_cut = len(tokens) > self.n_ctx or start != text
        if is_cut and not truncate:
            n_tokens = max(len(tokens) * len(text) // len(start), self.n_ctx + 1)
            message = f"an input is {n_tokens:,} tokens, and the model embeds at most {self.n_ctx:,}; split it"
            raise ContextError(message, n_tokens, self.n_ctx)
        if len(tokens) > self.n_ctx:
            closing = tokens[-1:] if self._weights.is_control(tokens[-1]) else []
            tokens = tokens[: self.n_ctx - len(closing)] + closing
        return tokens, is_cut
