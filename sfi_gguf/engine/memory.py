"""Decides, before anything is allocated, how many layers go to the GPU and how long a context may be."""

from __future__ import annotations

import bisect
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sfi_gguf.engine import speeds
from sfi_gguf.engine.config import ContextConfig, KvTypes, Rope
from sfi_gguf.engine.footprint import PARKED, Bytes, Footprint, Footprints, placements
from sfi_gguf.errors import InputError, ModelError
from sfi_gguf.models import Header
from sfi_gguf.models.ollama_only import naming_another_copy
from sfi_gguf.runtime import backend, host
from sfi_gguf.runtime.host import Ram
from sfi_gguf.runtime.native import ALL_IN_RAM, ALL_ON_GPU, Placement

SHORT = 2048  # tokens; there is always room for one such context beside the longest
_FLOOR = 4096  # tokens that are allowed whatever the memory
_PLANNED = 16384  # tokens that VRAM is kept for, where no length is given
_AMPLE = 65536  # tokens; where memory allows fewer, the user is told
REPLY_ROOM = 1024  # tokens that a prompt should leave for its reply
_UNIT = 1024  # tokens; a context takes memory for so many at a time
_MANY = 32  # contexts; more than a model ever has
_STEP = 256  # llama.cpp rounds a context up to this
_HOST_OVERHEAD = 256 << 20  # Python, the vocabulary and the CPU's work buffer
_GPU_OVERHEAD = 768 << 20  # the driver's own, and its libraries' work space
_LONG_ROPE = ("phi3", "phimoe", "minicpm", "minicpm3")
_FALLBACK = KvTypes("q8_0", "q8_0")
_reclaimable = ContextVar("reclaimable", default=0)


class Shape(NamedTuple):
    """Of a context."""

    size: int
    types: KvTypes
    is_parked: bool = False  # in RAM, though it would fit on the GPU


@dataclass(frozen=True, kw_only=True)
class Requested:
    """None leaves the choice to `Capacity`."""

    n_ctx: int | None = None
    n_gpu_layers: int | None = None
    type_k: str | None = None
    type_v: str | None = None
    offload_kqv: bool = True
    rope: Rope = Rope()  # noqa: RUF009


@contextmanager
def counting_as_free(n_bytes: int) -> Iterator[None]:
    """For a caller who loads a model beside others, and will free their memory when this one needs it."""
    token = _reclaimable.set(n_bytes)
    try:
        yield
    finally:
        _reclaimable.reset(token)


def least_bytes(header: Header) -> int:
    """Roughly what a model takes with a short context, before it is measured."""
    return header.n_bytes * 9 // 8 + _HOST_OVERHEAD // 2


def capacity_for(path: Path, header: Header, requested: Requested, config: ContextConfig, taken: int = 0) -> Capacity:
    """On this machine, as it is now, with `taken` bytes of RAM kept for something else."""
    ram, gpus = host.ram(), [] if requested.n_gpu_layers == 0 else backend.gpus()  # asking wakes a GPU
    may_choose = requested.n_gpu_layers is None and gpus and all(gpu.integrated for gpu in gpus)
    if may_choose and not speeds.gpu_beats_cpu(config.n_threads):
        gpus = []
    discrete = [gpu.free for gpu in gpus if not gpu.integrated]  # beside one, llama.cpp uses no integrated GPU
    vram = sum(discrete) or max((gpu.free for gpu in gpus), default=0)
    integrated, addresses = bool(gpus) and not discrete, max(host.free_addresses() - taken, 0)
    ram = Ram(ram.total, max(ram.available + _reclaimable.get() - taken, 0))
    with closing(Footprints(path, config)) as footprints, naming_another_copy(path, header):
        return Capacity(header, requested, footprints.measure, ram, vram, integrated=integrated, addresses=addresses)


class Capacity:
    """`limits` has the longest context for each choice of KV types, the preferred first.

    The model and its contexts leave an eighth of the free RAM spare. Weights that would leave the contexts less than
    an eighth are `paged`: they stay in their file, and do not count.

    A context `reserves` its full length, and counts with the rows that it uses. On a GPU, or with few `addresses`
    (`ulimit -v`), it is allocated whole, and so gets a size that suits its prompt.

    A GPU gets weights before KV. Of each context it holds as many layers' KV as fit beside a short context, and the
    rest are in RAM.

    `vram` is free bytes. `measure` takes KV types, the layers on the GPU and a placement. It is called only from here.
    """

    def __init__(
        self,
        header: Header,
        requested: Requested,
        measure: Callable[[KvTypes, int, Placement], Footprint],
        ram: Ram,
        vram: int,
        *,
        integrated: bool = False,
        addresses: int = sys.maxsize,
    ) -> None:
        ram = Ram(ram.total, min(ram.available, addresses))
        self._requested = requested
        self._measure = measure
        self._impossible: set[KvTypes] = set()
        self._measured = functools.cache(self._measure_or_f16)
        self._placed = functools.cache(self._place)
        self._available, self._gpu_free = ram.available, vram
        spare = ram.available // 8
        # An integrated GPU takes a copy of its layers. A Mac's maps them, so they can be paged like the CPU's.
        self._vram = min(vram, ram.available - spare) if integrated and sys.platform != "darwin" else vram
        self._shares_ram = integrated or sys.platform == "darwin"
        self.trained = _scaled_length(header, requested.rope)
        self._longest = requested.n_ctx or self.trained
        self.preferred = KvTypes(requested.type_k or "f16", requested.type_v or "f16")
        self.n_gpu_layers = self._choose_layers(header.n_layers + 1)  # the output layer counts
        weights = self._footprint(self.preferred, self.n_gpu_layers).weights
        left = ram.available - _HOST_OVERHEAD - self._in_ram(weights)
        self.fixed_bytes = _HOST_OVERHEAD // 2 + self._in_ram(weights)  # models in one process share the rest
        self.has_own_gpu = self.n_gpu_layers > 0 and not self._shares_ram
        self.paged = left < spare
        self._room = max(left - spare, spare)  # RAM for contexts
        self._short = Shape(SHORT, self.preferred)
        self.limits = self._choose_limits(room_if_named=max(left, spare))
        self.n_ctx = max(self.limits.values())
        self.smallest = smallest_size(header, self.n_ctx)
        longest = self.ram_for([Shape(self.n_ctx, self.preferred)])
        self._spills = any(self.placement_of(Shape(n, types)).n_in_ram for types, n in self.limits.items())
        for types in self.limits if self._spills else ():  # while the model is there to be measured
            list(
                placements(
                    functools.partial(self._measured, types, self.n_gpu_layers), in_ram=not requested.offload_kqv
                )
            )
        self.reserves = not self.n_gpu_layers and addresses > self._in_ram(weights) + _MANY * longest

    @property
    def summary(self) -> str:
        """The size of the context, and what limits it."""
        n_f16 = self.limits.get(self.preferred, self.n_ctx)
        types = f" (with {_FALLBACK.k} KV past {n_f16:,})" if n_f16 < self.n_ctx else ""
        return f"{self.n_ctx:,} tokens{types}, limited by {self._bound()}"

    def notices(self) -> Iterator[str]:
        """What a user should hear at loading."""
        if self.paged:
            yield f"the model barely fits in {self._free_ram()}, if at all, so it may be slow; close other programs"
        if self.n_ctx > self.trained:
            yield f"the model was trained on {self.trained:,} tokens; expect poor replies beyond that"
        elif self.n_ctx < min(self._longest, _AMPLE):
            yield f"the context holds {self.summary}"

    def types_for(self, n_prompt: int) -> KvTypes:
        wanted = min(n_prompt + REPLY_ROOM, self.n_ctx)
        return next(types for types, limit in self.limits.items() if limit >= wanted)

    def shape_for(self, n_tokens: int, types: KvTypes) -> Shape:
        """The rows to have memory for, in a context that holds `n_tokens`."""
        return Shape(min(n_tokens - n_tokens % -_UNIT, self.limits[types]), types)

    def placement_of(self, shape: Shape) -> Placement:
        return self._placed(shape, self.n_gpu_layers)[0]

    def parked(self, shape: Shape) -> Shape:
        """What it may become to make room on the GPU for its own copy."""
        return shape._replace(is_parked=self._spills)

    def size_for(self, n_tokens: int, types: KvTypes) -> int:
        """The length of a new context for `n_tokens`."""
        limit = self.limits[types]
        size = SHORT if n_tokens + _STEP <= SHORT else self.shape_for(2 * n_tokens, types).size
        if self._spills and size > SHORT:
            return max(self._size_beside_ram(n_tokens, Shape(size, types)), self.smallest)
        # A longer one starts as a copy of this. Where the two would not fit, take the longest now.
        is_crowded = size > SHORT and not self.fits([Shape(limit, types), Shape(size, types)])
        return max(limit if self.reserves or is_crowded else min(size, limit), self.smallest)

    def ram_for(self, contexts: Sequence[Shape]) -> int:
        return sum(self._in_ram(self._placed(shape, self.n_gpu_layers)[1]) for shape in contexts)

    def least_size(self, n_tokens: int) -> int:
        return max(n_tokens - n_tokens % -_STEP + _STEP, self.smallest)

    def fits(self, contexts: Sequence[Shape]) -> bool:
        """Beside long ones, there must be room for a short one."""
        if all(shape.size > SHORT and not shape.is_parked for shape in contexts):
            contexts = [*contexts, self._short]
        fit = self.ram_for(contexts) <= self._room and self._vram_for(contexts, self.n_gpu_layers) <= self._vram
        return fit or self._is_least(contexts)

    def way_out(self, n_tokens: int) -> str:
        """What to do about a prompt that is too long."""
        wanted = n_tokens + REPLY_ROOM - (n_tokens + REPLY_ROOM) % -_STEP
        if n_tokens >= self.trained:
            return f"the model was trained on {self.trained:,}, so shorten it, or use YaRN (--rope-scaling) and -c"
        wanted = min(wanted, self.trained)
        if self._requested.n_ctx:
            return f"shorten it, or raise the limit with -c {wanted} (n_ctx)"
        return f"{self._bound()} limits it, so shorten it, close other programs, or try -c {wanted} (n_ctx)"

    def _size_beside_ram(self, n_tokens: int, roomy: Shape) -> int:
        """Rows to spare would put layers in RAM. So it has as many as fit on the GPU, or else few."""
        least = self.shape_for(n_tokens + REPLY_ROOM, roomy.types).size
        sizes = (Shape(size, roomy.types) for size in range(roomy.size, least - 1, -_UNIT))
        on_gpu = next((shape for shape in sizes if not self.placement_of(shape).n_in_ram), None)
        return (on_gpu or self.shape_for(max(n_tokens * 5 // 4, least), roomy.types)).size

    def _choose_limits(self, room_if_named: int) -> dict[KvTypes, int]:
        limits = {self.preferred: self._limit(self.preferred)}
        if limits[self.preferred] < self._longest and self._can_fall_back(self.n_gpu_layers):
            limits[_FALLBACK] = self._limit(_FALLBACK)
        if not (named := self._requested.n_ctx):
            return limits
        types = list(limits)[-1]  # settle on one now, since a change reads the conversation again
        self._short = Shape(SHORT, types)
        if limits[types] < named:
            self._room = room_if_named  # whoever names a length may have the spare eighth too
            self._check_fits(Shape(named, types))
        return {types: named}

    def _footprint(self, types: KvTypes, n_gpu_layers: int) -> Footprint:
        is_whole = self._requested.offload_kqv or not n_gpu_layers
        return self._measured(types, n_gpu_layers, ALL_ON_GPU if is_whole else ALL_IN_RAM)

    def _place(self, shape: Shape, n_gpu_layers: int) -> tuple[Placement, Bytes]:
        """The fastest way in which it fits on the GPU, or else the one that comes nearest."""
        if not n_gpu_layers:
            return ALL_ON_GPU, self._footprint(shape.types, 0).of_context(shape.size)
        if shape.is_parked:
            return PARKED, self._measured(shape.types, n_gpu_layers, PARKED).of_context(shape.size)
        beside = [Shape(SHORT, shape.types)] * (shape.size > SHORT)
        room, tried = self._vram - self._vram_for(beside, n_gpu_layers), []
        measure = functools.partial(self._measured, shape.types, n_gpu_layers)
        for placement, footprint in placements(measure, in_ram=not self._requested.offload_kqv):
            tried.append((placement, footprint.of_context(shape.size)))
            # A short one leaves room for a long one that is all in RAM.
            if tried[-1][1].gpu * (1 if beside else 2) <= room:
                return tried[-1]
        return min(tried, key=lambda each: each[1].gpu)

    def _measure_or_f16(self, types: KvTypes, n_gpu_layers: int, placement: Placement) -> Footprint:
        """Types that the model cannot have count as f16. If they were asked for, the first reply names the fault."""
        try:
            return self._measure(types, n_gpu_layers, placement)
        except ModelError:
            if types == KvTypes():
                raise
            self._impossible.add(types)
            return self._measured(KvTypes(), n_gpu_layers, placement)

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
            long, short = (self._placed(Shape(size, types), n)[0] for size in (planned, SHORT))
            # Where some layers stay off anyway, one more is not worth the CPU's reading, or a short chat's KV.
            is_crammed = n < every and (long.reads_on_cpu or (short.n_in_ram > 0 and self._requested.offload_kqv))
            return is_crammed or self._vram_for([Shape(planned, types), Shape(SHORT, types)], n) > self._vram

        if not too_many(every) or (self._can_fall_back(every) and not too_many(every, _FALLBACK)):
            return every
        return bisect.bisect_left(range(1, every), True, key=too_many)

    def _is_least(self, contexts: Sequence[Shape]) -> bool:
        """Allowed whatever the memory. Checkpoints may outweigh a short cache, so then there are two at most."""
        samples = self._footprint(self.preferred, self.n_gpu_layers).samples.values()
        is_few = len(contexts) <= 2 or not any(sample.checkpoint for sample in samples)
        return is_few and sum(shape.size for shape in contexts) <= _FLOOR + SHORT

    def _in_ram(self, n_bytes: Bytes) -> int:
        return n_bytes.host + n_bytes.gpu * self._shares_ram

    def _vram_for(self, contexts: Sequence[Shape], n_gpu_layers: int) -> int:
        """With the weights."""
        if not n_gpu_layers:
            return 0
        caches = sum(self._placed(shape, n_gpu_layers)[1].gpu for shape in contexts)
        return _GPU_OVERHEAD + self._footprint(self.preferred, n_gpu_layers).weights.gpu + caches

    def _bound(self) -> str:
        if self._requested.n_ctx:
            return "-c (n_ctx)"
        if self.n_ctx == self.trained:
            return "the model's training"
        return self._lacking(Shape(self.n_ctx + _STEP, max(self.limits, key=self.limits.__getitem__)))

    def _free_ram(self) -> str:
        return f"the free RAM ({self._available / 1e9:,.1f} GB)"

    def _lacking(self, shape: Shape) -> str:
        """The memory that a context of this shape runs out of."""
        if self._vram_for([shape, self._short], self.n_gpu_layers) > self._gpu_free:
            return f"the GPU's free memory ({self._gpu_free / 1e9:,.1f} GB)"
        return self._free_ram()

    def _limit(self, types: KvTypes) -> int:
        def too_long(n_steps: int) -> bool:
            return not self.fits([Shape(n_steps * _STEP, types), self._short])

        n_steps = bisect.bisect_left(range(1, self._longest // _STEP + 2), True, key=too_long)
        return min(n_steps * _STEP, self._longest)

    def _check_fits(self, shape: Shape) -> None:
        if (limit := self._limit(shape.types)) < shape.size:
            n_bytes = sum(self._placed(shape, self.n_gpu_layers)[1])
            raise InputError(
                f"a context of {shape.size:,} tokens needs {n_bytes / 1e9:,.1f} GB beside the model with "
                f"{shape.types.k} KV, and {self._lacking(shape)} has room for {limit:,} tokens; "
                f"use -c {limit} (n_ctx) or less"
            )


def smallest_size(header: Header, n_ctx: int) -> int:
    """LongRoPE rotates keys by the size of the cache, so all caches must be on one side of its threshold."""
    long = header.metadata["general.architecture"] in _LONG_ROPE or header.key("rope.scaling.type") == "longrope"
    threshold = header.key("rope.scaling.original_context_length") or 0
    return threshold + _STEP if long and 0 < threshold < n_ctx else 0


def _scaled_length(header: Header, rope: Rope) -> int:
    trained = header.trained_length
    if not rope.scale or rope.scaling == "none":
        return trained
    original = rope.yarn_orig_ctx or header.key("rope.scaling.original_context_length") or trained
    return max(trained, int(original * rope.scale))
