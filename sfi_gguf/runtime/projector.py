"""Upstream's mtmd, which cuts a picture into chunks and encodes them. Importing this loads that library."""

from __future__ import annotations

import ctypes
import os
import weakref
from pathlib import Path

import numpy as np
import numpy.typing as npt

from sfi_gguf._llama_cpp import llama_cpp, mtmd_cpp
from sfi_gguf.errors import InputError, ModelError
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import catching_aborts

_NODES = 32  # of the encoder's graph, between two looks for a cancel


class Chunk:
    """A copy of one of mtmd's: either `tokens`, or `n_rows` of a picture that take `n_positions`."""

    def __init__(self, ctx: int, original: int) -> None:
        kind = mtmd_cpp.mtmd_input_chunk_get_type(original)
        if kind == mtmd_cpp.MTMD_INPUT_CHUNK_TYPE_AUDIO:
            raise InputError("audio is not supported; leave it out")
        self.pointer: int = mtmd_cpp.mtmd_input_chunk_copy(original)
        weakref.finalize(self, mtmd_cpp.mtmd_input_chunk_free, self.pointer)
        is_text, n = kind == mtmd_cpp.MTMD_INPUT_CHUNK_TYPE_TEXT, ctypes.c_size_t()
        tokens = mtmd_cpp.mtmd_input_chunk_get_tokens_text(original, ctypes.byref(n))
        self.tokens: list[int] = (
            [each for each in tokens[: n.value] if each >= 0] if is_text else []
        )  # -1: not in the vocabulary
        self.n_rows: int = 0 if is_text else mtmd_cpp.mtmd_input_chunk_get_n_tokens(original)
        self.n_positions: int = mtmd_cpp.mtmd_input_chunk_get_n_pos(original)
        self.is_causal = not mtmd_cpp.mtmd_decode_use_non_causal(ctx, original)
        self.name: str = (mtmd_cpp.mtmd_input_chunk_get_id(original) or b"").decode()
        self._is_grid = mtmd_cpp.mtmd_decode_use_mrope(ctx)

    def positions(self, start: int) -> npt.NDArray[np.int32]:
        """Of each row, as a llama_batch has them: one line, or with M-RoPE four."""
        if not self._is_grid:
            return np.arange(start, start + self.n_rows, dtype=np.int32)[None]
        found = (mtmd_cpp.mtmd_decoder_pos * self.n_rows)()
        image = mtmd_cpp.mtmd_input_chunk_get_tokens_image(self.pointer)
        mtmd_cpp.mtmd_helper_image_get_decoder_pos(image, start, found)
        return np.frombuffer(found, np.int32).reshape(-1, 4).T[[0, 2, 1, 3]]


def chunks_in(ctx: int, chunks: int) -> list[Chunk]:
    n = mtmd_cpp.mtmd_input_chunks_size(chunks)
    return [Chunk(ctx, mtmd_cpp.mtmd_input_chunks_get(chunks, i)) for i in range(n)]


def encode(ctx: int, model: int, chunk: Chunk) -> npt.NDArray[np.float32]:
    """An embedding for each row."""
    with backend.logged() as errors:
        if mtmd_cpp.mtmd_encode_chunk(ctx, chunk.pointer):
            raise ModelError(f"llama.cpp failed to encode a picture ({backend.cause(errors)}); try a smaller one")
    shape = chunk.n_rows, llama_cpp.llama_model_n_embd_inp(model)
    return np.array(np.ctypeslib.as_array(mtmd_cpp.mtmd_get_output_embd(ctx), shape))


class Projector:
    """A model's encoder of pictures. With `most_rows`, a picture is scaled down to so many."""

    def __init__(self, path: Path, model: int, *, n_threads: int, on_gpu: bool, most_rows: int = 0) -> None:
        self._model = model
        self._cancel, self._n_nodes = ctypes.c_int32(), 0
        self._callback = llama_cpp.ggml_backend_sched_eval_callback(self._on_node)
        params = mtmd_cpp.mtmd_context_params_default()
        params.use_gpu, params.n_threads, params.print_timings, params.warmup = on_gpu, n_threads, False, False
        params.image_max_tokens = most_rows or params.image_max_tokens
        if not on_gpu:  # a GPU is quick, and would wait at each look
            params.cb_eval = self._callback
        mtmd_cpp.mtmd_helper_log_set(backend.on_log, None)
        with backend.logged() as errors, catching_aborts():
            self._ctx: int = mtmd_cpp.mtmd_init_from_file(os.fsencode(path), model, params)
        if not self._ctx:
            cause = "".join(c if c.isprintable() else " " for c in backend.cause(errors))
            way_out = "close other programs" if cause == backend.NO_MEMORY else "give the model's own with --mmproj"
            raise ModelError(f"llama.cpp cannot load the projector {path} ({cause}); {way_out}")

    def cut(self, size: tuple[int, int], pixels: bytes | None = None) -> list[Chunk]:
        """What stands for a picture in a prompt. Without its RGB `pixels` this is quick, and cannot be encoded."""
        marker = mtmd_cpp.mtmd_default_marker()
        text = mtmd_cpp.mtmd_input_text(marker, len(marker), False, True)
        bitmap = mtmd_cpp.mtmd_bitmap_init(*size, ctypes.cast(ctypes.c_char_p(pixels), ctypes.POINTER(ctypes.c_uint8)))
        chunks = mtmd_cpp.mtmd_input_chunks_init()
        try:
            with backend.logged() as errors, catching_aborts():
                if mtmd_cpp.mtmd_tokenize(self._ctx, chunks, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1):
                    about = f"a picture of {size[0]:,} x {size[1]:,} pixels ({backend.cause(errors)})"
                    raise InputError(f"the model cannot take {about}; crop or resize it")
            return chunks_in(self._ctx, chunks)
        finally:
            mtmd_cpp.mtmd_input_chunks_free(chunks)
            mtmd_cpp.mtmd_bitmap_free(bitmap)

    def encode(self, chunk: Chunk, cancel: ctypes.c_int32) -> npt.NDArray[np.float32] | None:
        """None if it was cancelled."""
        self._cancel, self._n_nodes = cancel, 0
        embeddings = encode(self._ctx, self._model, chunk)
        return None if cancel.value else embeddings

    def close(self) -> None:
        ctx, self._ctx = self._ctx, 0
        if ctx:
            with backend.logged():
                mtmd_cpp.mtmd_free(ctx)

    def _on_node(self, tensor: int, asks: bool, data: int | None) -> bool:
        """ggml asks whether to stop after a node, and then whether to go on."""
        self._n_nodes += asks
        return self._n_nodes % _NODES == 0 if asks else not self._cancel.value
