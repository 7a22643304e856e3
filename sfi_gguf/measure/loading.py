"""Opens contexts for a measurement, refusing a depth that cannot fit before anything large is allocated."""

import logging
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.footprint import Footprints
from sfi_gguf.errors import InputError, ModelError
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.host import ram
from sfi_gguf.runtime.weights import Weights

_log = logging.getLogger("sfi_gguf")
_HEADROOM = 1 << 30  # bytes for Python, and the logits that are compared


def open_context(weights: Weights, config: ContextConfig, size: int, kv_type: str = "f16") -> Context:
    context = Context.open(weights, config, size, KvTypes(kv_type, kv_type), n_committed=0 if config.sfi else None)
    if config.sfi and context.off_reason:
        context.close()
        raise ModelError(f"SFI does not cover this model ({context.off_reason}), so it runs as stock does")
    return context


def check_memory(
    model: Path, config: ContextConfig, depth: int, kv_types: Iterable[str], n_gpu_layers: int = 0
) -> bool:
    """Raises InputError where a context of each type would not fit, all at once.

    Returns whether the weights must be `paged`, since they do not fit beside those contexts.
    """
    gpus = backend.gpus() if n_gpu_layers else []
    if n_gpu_layers and not gpus:
        raise InputError("there is no GPU that this build can use; see `sfi-gguf check`, or leave -ngl out")
    with closing(Footprints(model, config)) as footprints:
        found = [footprints.measure(KvTypes(name, name), n_gpu_layers) for name in kv_types]
    host, on_gpu = (sum(footprint.of_context(depth)[i] for footprint in found) for i in range(2))
    weights, available = found[0].weights, ram().available
    if any(gpu.integrated for gpu in gpus):
        host, available = host + on_gpu, available - weights.gpu
    _check(depth, host, max(available - weights.host, available // 8) - _HEADROOM, "--depth")
    _check(depth, on_gpu, sum(gpu.free for gpu in gpus) - weights.gpu, "--depth or -ngl", " of the GPU")
    return host > available - weights.host - _HEADROOM


def warn_if_paged(paged: bool) -> None:
    if paged:
        _log.warning("the model barely fits in the free RAM, so it is read from its file and may be slow")


def _check(depth: int, needed: int, free: int, flags: str, where: str = "") -> None:
    if needed > (free := max(free, 0)):
        raise InputError(
            f"{depth:,} tokens need {needed / 1e9:,.1f} GB{where} beside the model, and {free / 1e9:,.1f} GB is "
            f"free, enough for {depth * free // needed:,}; use a smaller {flags}"
        )
