"""Decides, before anything is allocated, how many layers go to the GPU and how long a context may grow."""

from __future__ import annotations

import bisect
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sfi_gguf.engine.config import KvTypes, Rope
from sfi_gguf.engine.host import Ram
from sfi_gguf.errors import InputError, ModelError
from sfi_gguf.kv.footprint import Bytes, Footprint
from sfi_gguf.models import Header

SHORT = 2048  # tokens; there is always room for one such context beside the longest
_FLOOR = 4096  # tokens that are allowed whatever the memory, since weights are mapped and can be paged out
_PLANNED = 16384  # tokens that VRAM is kept for, where no length is given
REPLY_ROOM = 1024  # tokens that a prompt should leave for its reply
_STEP = 256  # llama.cpp rounds a context up to this
_HOST_OVERHEAD = 256 << 20  # Python, the vocabulary and the CPU's work buffer
_GPU_OVERHEAD = 768 << 20  # the driver's own, and its libraries' work space
_LONG_ROPE = ("phi3", "phimoe", "minicpm", "minicpm3")
_FALLBACK = KvTypes("q8_0", "q8_0")


class Shape(NamedTuple):
    """Of a context."""

    size: int
    types: KvTypes


@dataclass(frozen=True, kw_only=True)
class Requested:
    """None leaves the choice to `Capacity`."""

    n_ctx: int | None = None
    n_gpu_layers: int | None = None
    type_k: str | None = None
    type_v: str | None = None
    rope: Rope = Rope()  # noqa: RUF009


class Capacity:
    """`limits` has the longest context for each choice of KV types, the preferred first. `vram` is free bytes.

    `measure` takes KV types and the layers on the GPU, and is called only from here.
    """

    def __init__(
        self, header: Header, requested: Requested, measure: Callable[[KvTypes, int], Footprint], ram: Ram, vram: int
    ) -> None:
        self._requested = requested
        self._measure = measure
        self._impossible: set[KvTypes] = set()
        self._footprint = functools.cache(self._measure_or_f16)
        self._ram = ram.available - ram.total // 4
        self._vram = vram
        self.trained = _scaled_length(header, requested.rope)
        self._longest = requested.n_ctx or self.trained
        self.preferred = KvTypes(requested.type_k or "f16", requested.type_v or "f16")
        self.n_gpu_layers = self._choose_layers(header.n_layers + 1)  # the output layer counts
        self.limits = {self.preferred: self._limit(self.preferred)}
        if self.limits[self.preferred] < self._longest and self._can_fall_back(self.n_gpu_layers):
            self.limits[_FALLBACK] = self._limit(_FALLBACK)
        if requested.n_ctx:  # settle on one type now, since a change reads the conversation again
            types = list(self.limits)[-1]
            if self.limits[types] < requested.n_ctx:
                self._ram = ram.available  # whoever names a length may have the spare quarter too
                self._check_fits(Shape(requested.n_ctx, types))
            self.limits = {types: requested.n_ctx}
        self.n_ctx = max(self.limits.values())
        self.smallest = smallest_size(header, self.n_ctx)

    def types_for(self, n_prompt: int) -> KvTypes:
        wanted = min(n_prompt + REPLY_ROOM, self.n_ctx)
        return next(types for types, limit in self.limits.items() if limit >= wanted)

    def shape_for(self, n_tokens: int, types: KvTypes) -> Shape:
        """The cache to allocate for `n_tokens`, with room to grow."""
        limit = self.limits[types]
        size = max(n_tokens + n_tokens // 2 + _STEP, self.smallest)
        size += -size % 1024
        if n_tokens + _STEP <= SHORT and self.smallest <= SHORT:
            size = min(size, SHORT)
        # Growing holds a copy for a moment. Where the last such copy would not fit, take the last step early.
        crowded = size > limit // 3 and not self.fits([Shape(limit, types), Shape(size, types)])
        return Shape(limit if crowded and size > SHORT else min(size, limit), types)

    def fits(self, contexts: Sequence[Shape]) -> bool:
        host, gpu = self._needs(contexts, self.n_gpu_layers)
        return (host <= self._ram and gpu <= self._vram) or sum(size for size, _ in contexts) <= _FLOOR + SHORT

    def way_out(self, n_tokens: int) -> str:
        """What to do about a prompt that is too long."""
        wanted = n_tokens + REPLY_ROOM - (n_tokens + REPLY_ROOM) % -_STEP
        if n_tokens >= self.trained:
            return f"the model was trained on {self.trained:,}, so shorten it, or use YaRN (--rope-scaling) and -c"
        wanted = min(wanted, self.trained)
        if self._requested.n_ctx:
            return f"shorten it, or raise the limit with -c {wanted} (n_ctx)"
        return f"shorten it, close other programs, or let it take more of the memory with -c {wanted} (n_ctx)"

    def _measure_or_f16(self, types: KvTypes, n_gpu_layers: int) -> Footprint:
        """Types that the model cannot have count as f16. If they were asked for, the first reply names the fault."""
        try:
            return self._measure(types, n_gpu_layers)
        except ModelError:
            if types == KvTypes():
                raise
            self._impossible.add(types)
            return self._footprint(KvTypes(), n_gpu_layers)

    def _can_fall_back(self, n_gpu_layers: int) -> bool:
        if self._requested.type_k or self._requested.type_v:
            return False
        self._footprint(_FALLBACK, n_gpu_layers)
        return _FALLBACK not in self._impossible

    def _choose_layers(self, every: int) -> int:
        asked = self._requested.n_gpu_layers
        if not self._vram:
            return 0
        if asked is not None:
            return every if asked < 0 else min(asked, every)
        planned = self._requested.n_ctx or min(self._longest, _PLANNED)

        def too_many(n: int, types: KvTypes = self.preferred) -> bool:
            return self._needs([Shape(planned, types), Shape(SHORT, types)], n).gpu > self._vram

        if not too_many(every) or (self._can_fall_back(every) and not too_many(every, _FALLBACK)):
            return every
        return bisect.bisect_left(range(1, every), True, key=too_many)

    def _needs(self, contexts: Sequence[Shape], n_gpu_layers: int) -> Bytes:
        parts = [self._footprint(types, n_gpu_layers).of_context(size) for size, types in contexts]
        parts.append(self._footprint(self.preferred, n_gpu_layers).weights)
        host, gpu = _HOST_OVERHEAD + sum(part.host for part in parts), sum(part.gpu for part in parts)
        if not n_gpu_layers:
            return Bytes(host, 0)
        return Bytes(host + gpu * (sys.platform == "darwin"), gpu + _GPU_OVERHEAD)  # a Mac's GPU uses its RAM

    def _limit(self, types: KvTypes) -> int:
        def too_long(n_steps: int) -> bool:
            return not self.fits([Shape(n_steps * _STEP, types), Shape(SHORT, types)])

        n_steps = bisect.bisect_left(range(1, self._longest // _STEP + 2), True, key=too_long)
        return min(n_steps * _STEP, self._longest)

    def _check_fits(self, shape: Shape) -> None:
        if (limit := self._limit(shape.types)) < shape.size:
            n_bytes = sum(self._footprint(shape.types, self.n_gpu_layers).of_context(shape.size))
            raise InputError(
                f"a context of {shape.size:,} tokens needs {n_bytes / 1e9:,.1f} GB beside the model with "
                f"{shape.types.k} KV, and there is room for {limit:,} tokens; use -c {limit} (n_ctx) or less"
            )


def smallest_size(header: Header, n_ctx: int) -> int:
    """LongRoPE rotates keys by the size of the cache, so a cache must not grow across its threshold."""
    long = header.metadata["general.architecture"] in _LONG_ROPE or header.key("rope.scaling.type") == "longrope"
    threshold = header.key("rope.scaling.original_context_length") or 0
    return threshold + _STEP if long and 0 < threshold < n_ctx else 0


def _scaled_length(header: Header, rope: Rope) -> int:
    trained = header.trained_length
    if not rope.scale or rope.scaling == "none":
        return trained
    original = rope.yarn_orig_ctx or header.key("rope.scaling.original_context_length") or trained
    return max(trained, int(original * rope.scale))
