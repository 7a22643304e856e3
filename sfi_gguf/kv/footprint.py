"""The memory that a model and its contexts take, as llama.cpp reports it for a load that allocates nothing."""

from __future__ import annotations

import bisect
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sfi_gguf.engine import backend, checkpoints
from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.weights import Weights

# Even such a context keeps an index of its cells, so a length that may be absurd is not measured itself.
# The selection grows between the last two.
_LENGTHS = (1024, 2048, 24576, 65536)


class Bytes(NamedTuple):
    host: int
    gpu: int


class Footprint(NamedTuple):
    weights: Bytes
    contexts: dict[int, Bytes]  # by length, with their checkpoints

    def of_context(self, size: int) -> Bytes:
        """On the line through the two nearest lengths."""
        lengths = list(self.contexts)
        after = bisect.bisect_left(lengths, size, 1, len(lengths) - 1)
        low, high = lengths[after - 1], lengths[after]
        pairs = zip(self.contexts[low], self.contexts[high], strict=True)
        return Bytes(*(a + (b - a) * (size - low) // (high - low) for a, b in pairs))


class Footprints:
    """Measures one model. Close it before the file may change."""

    def __init__(self, path: Path, config: ContextConfig) -> None:
        self._path = path
        self._config = config
        self._loads: dict[int, Weights] = {}

    def measure(self, kv_types: KvTypes, n_gpu_layers: int = 0) -> Footprint:
        """Raises ModelError where the model cannot have these types."""
        if n_gpu_layers not in self._loads:
            self.close()
            self._loads[n_gpu_layers] = Weights(self._path, n_gpu_layers=n_gpu_layers, no_alloc=True)
        config, contexts = replace(self._config, on_gpu=n_gpu_layers > 0), {}
        window = self._loads[n_gpu_layers].window  # its cache stops growing about a batch beyond it
        for size in sorted({*_LENGTHS, *([window + 512] if _LENGTHS[0] < window < _LENGTHS[-1] else [])}):
            with closing(Context.open(self._loads[n_gpu_layers], config, size, kv_types)) as context:
                found = context.footprint()
            copies = min(checkpoints.MAX_COUNT * found.checkpoint, checkpoints.MAX_BYTES)
            contexts[size] = Bytes(found.context[0] + copies, found.context[1])
        return Footprint(Bytes(*found.weights), contexts)

    def close(self) -> None:
        with backend.logged():
            while self._loads:
                self._loads.popitem()[1].close()
