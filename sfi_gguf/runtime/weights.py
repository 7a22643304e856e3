"""A loaded model: weights and vocabulary, which any number of contexts share."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.errors import ModelError
from sfi_gguf.runtime import backend, native

_NO_TOKEN = -1


@contextmanager
def catching_aborts() -> Iterator[None]:
    """For loading a model and making a context: a failed assertion of llama.cpp's fails the call, not the process."""
    native.catch_aborts(True)
    try:
        yield
    finally:
        native.catch_aborts(False)


class Weights:
    """`model` and `vocab` are llama.cpp's pointers, valid until `close`. `no_alloc` reads only the sizes.

    `paged` leaves the CPU's weights in the mapped file. Repacked ones are faster, but the system cannot drop them.
    `draft_head` also loads the layers for multi-token prediction.
    """

    def __init__(
        self,
        path: Path,
        *,
        n_gpu_layers: int = 0,
        paged: bool = False,
        vocab_only: bool = False,
        no_alloc: bool = False,
        draft_head: bool = False,
    ) -> None:
        backend.start()
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = n_gpu_layers
        params.vocab_only, params.load_mtp = vocab_only, draft_head
        if paged:
            params.use_extra_bufts, params.load_mode = False, llama_cpp.LLAMA_LOAD_MODE_MMAP
        if no_alloc:
            params.no_alloc, params.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
        with backend.logged() as errors, catching_aborts():
            self.model: int = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not self.model:
            cause = "".join(c if c.isprintable() else " " for c in backend.cause(errors))  # it may quote the file
            way_out = (
                "close other programs, or try a smaller model" if cause == backend.NO_MEMORY else "try another model"
            )
            raise ModelError(f"llama.cpp cannot load {path} ({cause}); {way_out}")
        self.vocab: int = llama_cpp.llama_model_get_vocab(self.model)
        self.n_vocab: int = llama_cpp.llama_vocab_n_tokens(self.vocab)
        self.window: int = llama_cpp.llama_model_n_swa(self.model)  # of its sliding-window layers, or 0
        self._pieces: dict[int, bytes] = {}
        self._adapter: tuple[Any, float] | None = None

    def adapt(self, path: Path, scale: float) -> None:
        """Loads a LoRA adapter, for the contexts that are made from now on. It is freed with the model."""
        with backend.logged() as errors, catching_aborts():
            adapter = llama_cpp.llama_adapter_lora_init(self.model, os.fsencode(path))
        if not adapter:
            cause = "".join(c if c.isprintable() else " " for c in backend.cause(errors))
            raise ModelError(f"llama.cpp cannot apply {path} ({cause}); give an adapter that was made for this model")
        self._adapter = adapter, scale

    def apply_adapter(self, ctx: int) -> None:
        if self._adapter:
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(self._adapter[0])
            with backend.logged():
                llama_cpp.llama_set_adapters_lora(ctx, adapters, 1, (ctypes.c_float * 1)(self._adapter[1]))

    @property
    def work(self) -> native.Work:
        work = native.Work()
        native.get_work(self.model, work)
        return work

    @property
    def can_write(self) -> bool:
        """False for an encoder such as BERT."""
        architecture, causal = (ctypes.create_string_buffer(64) for _ in range(2))
        llama_cpp.llama_model_meta_val_str(self.model, b"general.architecture", architecture, 64)
        llama_cpp.llama_model_meta_val_str(self.model, architecture.value + b".attention.causal", causal, 64)
        return causal.value != b"false"

    def tokenize(self, text: str, *, special: bool, add_bos: bool = False) -> list[int]:
        """`special`: the spelling of a control token becomes that token. `add_bos`: if the model wants one."""
        data = text.encode(errors="replace")
        # A token has at least one byte, but SentencePiece may spell a space with three.
        room = len(data) + 8
        while True:
            tokens = (llama_cpp.llama_token * room)()
            n = llama_cpp.llama_tokenize(self.vocab, data, len(data), tokens, room, False, special)
            if n >= 0:
                break
            room = -n
        found: list[int] = tokens[:n]
        bos = llama_cpp.llama_vocab_bos(self.vocab)
        wants_bos = add_bos and bos != _NO_TOKEN and llama_cpp.llama_vocab_get_add_bos(self.vocab)
        return [bos, *found] if wants_bos and found[:1] != [bos] else found

    def piece(self, token: int) -> bytes:
        """A token's bytes, with a control token spelled out. A picture's row has none."""
        if token < 0:
            return b""
        piece = self._pieces.get(token)
        if piece is None:
            size = -llama_cpp.llama_token_to_piece(self.vocab, token, None, 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            llama_cpp.llama_token_to_piece(self.vocab, token, buffer, size, 0, True)
            piece = self._pieces[token] = buffer.raw
        return piece

    def text(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self.piece, tokens))

    def is_control(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_control(self.vocab, token))

    def is_special(self, token: int) -> bool:
        """A control token, or an added one such as `<think>`: not the same thing as the text that spells it."""
        special = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
        return token < 0 or bool(llama_cpp.llama_vocab_get_attr(self.vocab, token) & special)

    def is_end(self, token: int) -> bool:
        """Whether the token ends a reply."""
        return bool(llama_cpp.llama_vocab_is_eog(self.vocab, token))

    def close(self) -> None:
        model, self.model = self.model, 0
        if model:
            llama_cpp.llama_model_free(model)
