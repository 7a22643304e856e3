"""What all the contexts of one model have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.policy import SfiConfig
from sfi_gguf.runtime.native import ALL_ON_GPU, Placement

KV_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0, "q4_0": llama_cpp.GGML_TYPE_Q4_0}


class KvTypes(NamedTuple):
    k: str = "f16"
    v: str = "f16"


class Rope(NamedTuple):
    """As llama.cpp's --rope-scaling, --rope-scale and --yarn-orig-ctx. None leaves it to the model."""

    scaling: str | None = None
    scale: float | None = None
    yarn_orig_ctx: int | None = None


@dataclass(frozen=True, kw_only=True)
class ContextConfig:
    """The defaults are a chat's. A measurement changes the last three only for stock, or to score several tokens."""

    sfi: SfiConfig | None
    n_threads: int
    on_gpu: bool = False
    placement: Placement = ALL_ON_GPU
    rope: Rope = Rope()  # noqa: RUF009
    n_whole: int = 0  # rows of a picture that have to be in one batch
    n_batch: int | None = None
    flash_attn: bool = False  # upstream's attention is fastest on a CPU without it; SFI turns it on for itself
    n_outputs: int = 1

    @property
    def batch_size(self) -> int:
        """A CPU gains little from a larger one, and a cancelled one is lost. A GPU copies KV in RAM for each batch."""
        copies = self.placement.n_in_ram and not self.placement.reads_on_cpu
        return self.n_batch or (128 if not self.on_gpu else 2048 if copies else 512)

    def params(self, size: int, kv_types: KvTypes) -> Any:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = size
        params.n_batch = params.n_ubatch = max(self.batch_size, self.n_whole)
        params.n_outputs_max = min(max(self.n_outputs, 1 + self.sfi.draft if self.sfi else 1), params.n_batch)
        params.n_threads = params.n_threads_batch = self.n_threads
        params.swa_full = False
        params.type_k, params.type_v = KV_TYPES[kv_types.k], KV_TYPES[kv_types.v]
        if not (self.flash_attn or self.on_gpu or kv_types != KvTypes()):
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if self.rope.scaling:
            params.rope_scaling_type = getattr(llama_cpp, f"LLAMA_ROPE_SCALING_TYPE_{self.rope.scaling.upper()}")
        params.rope_freq_scale = 1 / self.rope.scale if self.rope.scale else 0
        params.yarn_orig_ctx = self.rope.yarn_orig_ctx or 0
        return params
