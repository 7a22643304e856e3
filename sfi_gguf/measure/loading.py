"""Opens contexts for a measurement, refusing a depth that cannot fit before anything large is allocated."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.host import ram
from sfi_gguf.engine.weights import Weights
from sfi_gguf.errors import InputError, ModelError
from sfi_gguf.kv.footprint import Footprints

_HEADROOM = 1 << 30  # bytes for Python, and the logits that are compared


def open_context(weights: Weights, config: ContextConfig, size: int, kv_type: str = "f16") -> Context:
    context = Context.open(weights, config, size, KvTypes(kv_type, kv_type))
    if config.sfi and context.off_reason:
        context.close()
        raise ModelError(f"SFI does not cover this model ({context.off_reason}), so it runs as stock does")
    return context


def check_memory(
    model: Path, config: ContextConfig, depth: int, kv_types: Iterable[str], n_gpu_layers: int = 0
) -> None:
    """Raises InputError where a context of each type would not fit, all at once."""
    with closing(Footprints(model, config)) as footprints:
        found = [footprints.measure(KvTypes(name, name), n_gpu_layers) for name in kv_types]
    needed, available = sum(footprint.of_context(depth).host for footprint in found), ram().available
    # Weights are mapped, so a model larger than memory runs.
    free = max(max(available - found[0].weights.host, available // 8) - _HEADROOM, 0)
    if needed > free:
        raise InputError(
            f"{depth:,} tokens need {needed / 1e9:,.1f} GB beside the model, and {free / 1e9:,.1f} GB is "
            f"free, enough for {depth * free // needed:,}; use a smaller --depth"
        )
