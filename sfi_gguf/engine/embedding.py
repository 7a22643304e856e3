"""An embedding model: a text in, one vector out."""

from __future__ import annotations

import threading
from pathlib import Path

import numpy as np
import numpy.typing as npt

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.engine.context import Context
from sfi_gguf.errors import ContextError, ModelError
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import Weights

LONGEST = 2048  # tokens. An encoder takes a text in one batch, whose memory grows with its square.
_CHARACTERS = 64  # for each token that fits: no more of a text is tokenized


class Embedder:
    """Runs on the CPU. Any thread may use it, and they take turns."""

    def __init__(self, path: Path, n_threads: int) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._context: Context | None = None
        self._weights = Weights(path)
        self.n_ctx: int = min(llama_cpp.llama_model_n_ctx_train(self._weights.model), LONGEST)
        self.width: int = llama_cpp.llama_model_n_embd_out(self._weights.model)
        try:
            self._open(n_threads)
        except BaseException:
            self.close()
            raise

    def embed(self, text: str, *, truncate: bool = False) -> tuple[npt.NDArray[np.float32], int, bool]:
        """The vector, which is not normalized, the number of tokens, and whether the text was cut."""
        with self._lock, backend.logged():
            if not (context := self._context):
                raise ModelError("the embedding model is closed")
            tokens, is_cut = self._tokens(text, truncate)
            if not tokens:
                return np.zeros(self.width, np.float32), 0, is_cut
            context.clear()
            context.decode(tokens, all_logits=True)  # pooling needs every token's output
            vector = llama_cpp.llama_get_embeddings_seq(context.ctx, 0)
            return np.ctypeslib.as_array(vector, (self.width,)).copy(), len(tokens), is_cut

    def close(self) -> None:
        with self._lock:
            context, self._context = self._context, None
            if context:
                context.close()
            self._weights.close()

    def _open(self, n_threads: int) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = self.n_ctx
        params.n_threads = params.n_threads_batch = n_threads
        params.embeddings = True
        self._context = Context(self._weights.model, params, None, self._weights.piece)
        pooling = llama_cpp.llama_pooling_type(self._context.ctx)
        if pooling in (llama_cpp.LLAMA_POOLING_TYPE_NONE, llama_cpp.LLAMA_POOLING_TYPE_RANK):
            raise ModelError(f"{self.path} is not an embedding model; give one, such as nomic-embed-text")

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
            message = f"an input is {n_tokens:,} tokens, and the server embeds at most {self.n_ctx:,}; split it"
            raise ContextError(message, n_tokens, self.n_ctx)
        if len(tokens) > self.n_ctx:
            closing = tokens[-1:] if self._weights.is_control(tokens[-1]) else []
            tokens = tokens[: self.n_ctx - len(closing)] + closing
        return tokens, is_cut
