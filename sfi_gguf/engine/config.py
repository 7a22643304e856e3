"""What all the contexts of one model have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.policy import SfiConfig


class KvTypes(NamedTuple):
    k: str = "f16"
    v: str = "f16"


class Rope(NamedTuple):
    """As llama.cpp's --rope-scaling, --rope-scale and --yarn-orig-ctx. None leaves it to the model."""

    scaling: str | None = None
    scale: float | None = None
    yarn_orig_ctx: int | None = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    sfi: SfiConfig | None
    n_threads: int
    on_gpu: bool
    rope: Rope

    @property
    def n_batch(self) -> int:
        """A CPU gains little from more, and a cancelled batch is lost."""
        return 512 if self.on_gpu else 128

    def wants_flash_attention(self, kv_types: KvTypes) -> bool:
        """Upstream's attention is fastest on a CPU without it. SFI turns it on for itself."""
        return self.on_gpu or kv_types != KvTypes()

    def context_params(self, kv_types: KvTypes, size: int) -> Any:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = size
        params.n_batch = params.n_ubatch = self.n_batch
        params.n_outputs_max = 1
        params.n_threads = params.n_threads_batch = self.n_threads
        params.swa_full = False
        params.type_k, params.type_v = (getattr(llama_cpp, f"GGML_TYPE_{name.upper()}") for name in kv_types)
        if not self.wants_flash_attention(kv_types):
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if self.rope.scaling:
            params.rope_scaling_type = getattr(llama_cpp, f"LLAMA_ROPE_SCALING_TYPE_{self.rope.scaling.upper()}")
        params.rope_freq_scale = 1 / self.rope.scale if self.rope.scale else 0
        params.yarn_orig_ctx = self.rope.yarn_orig_ctx or 0
        return params
