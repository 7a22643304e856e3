"""The memory that a model and its contexts take, as llama.cpp reports it for a load that allocates nothing."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sfi_gguf.engine import checkpoints
from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.native import ALL_IN_RAM, ALL_ON_GPU, Placement
from sfi_gguf.runtime.weights import Weights

# Even such a context keeps an index of its cells, so a length that may be absurd is not measured itself.
# The selection grows between the last two.
_LENGTHS = (1024, 2048, 24576, 65536)
PARKED = ALL_IN_RAM._replace(reads_on_cpu=True)  # next to nothing of it is on the GPU


class Bytes(NamedTuple):
    host: int
    gpu: int


class Sample(NamedTuple):
    """A context of one length: its caches and compute buffers, and one of its checkpoints."""

    host: int
    gpu: int
    checkpoint: int = 0


class Footprint(NamedTuple):
    weights: Bytes
    samples: dict[int, Sample]  # by length
    n_gpu_caches: int = 0  # layers whose KV is on a GPU, and could be in RAM

    def towards(self, other: Footprint, share: float) -> Footprint:
        """So much of the way to one with the same lengths."""
        pairs = ((size, zip(ours, other.samples[size], strict=True)) for size, ours in self.samples.items())
        return Footprint(self.weights, {n: Sample(*(round(a + (b - a) * share) for a, b in two)) for n, two in pairs})

    def of_context(self, size: int) -> Bytes:
        """With all its checkpoints."""
        host, gpu, checkpoint = self._at(size)
        return Bytes(host + checkpoints.most_bytes(checkpoint), gpu)

    def _at(self, size: int) -> Sample:
        """On the line through the two nearest lengths."""
        lengths = list(self.samples)
        after = bisect.bisect_left(lengths, size, 1, len(lengths) - 1)
        low, high = lengths[after - 1], lengths[after]
        pairs = zip(self.samples[low], self.samples[high], strict=True)
        return Sample(*(a + (b - a) * (size - low) // (high - low) for a, b in pairs))


class Footprints:
    """Measures one model. Close it before the file may change."""

    def __init__(self, path: Path, config: ContextConfig) -> None:
        self._path = path
        self._config = config
        self._loads: dict[int, Weights] = {}

    def measure(self, kv_types: KvTypes, n_gpu_layers: int = 0, placement: Placement = ALL_ON_GPU) -> Footprint:
        """Raises ModelError where the model cannot have these types."""
        if n_gpu_layers not in self._loads:
            self.close()
            self._loads[n_gpu_layers] = Weights(self._path, n_gpu_layers=n_gpu_layers, no_alloc=True)
        config, samples = replace(self._config, on_gpu=n_gpu_layers > 0, placement=placement), {}
        weights = self._loads[n_gpu_layers]
        full = weights.window + config.params(_LENGTHS[-1], kv_types).n_ubatch  # where a window's cache stops growing
        for size in sorted({*_LENGTHS, *([full - full % -256] if _LENGTHS[0] < full < _LENGTHS[-1] else [])}):
            with closing(Context.open(weights, config, size, kv_types, n_committed=None)) as context:
                found = context.footprint()
            samples[size] = Sample(found.context[0], found.context[1], found.checkpoint)
        return Footprint(Bytes(*found.weights), samples, found.gpu_caches)

    def close(self) -> None:
        with backend.logged():
            while self._loads:
                self._loads.popitem()[1].close()


def placements(measure: Callable[[Placement], Footprint], *, in_ram: bool) -> Iterator[tuple[Placement, Footprint]]:
    """From the fastest to the one that needs the least of a GPU's memory. Each is measured when it is first wanted."""
    if not in_ram:
        yield ALL_ON_GPU, (whole := measure(ALL_ON_GPU))
        if not (n_caches := whole.n_gpu_caches):
            return
        for n in range(1, n_caches):  # only the first layer and the last change more than their own KV
            one, most = measure(Placement(1)), measure(Placement(n_caches - 1))
            yield Placement(n), one.towards(most, (n - 1) / max(n_caches - 2, 1))
    for placement in (ALL_IN_RAM, PARKED):
        yield placement, measure(placement)
