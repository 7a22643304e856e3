"""Decides, before anything is allocated, how many layers go to the GPU and how long a context may grow."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sfi_gguf.engine import checkpoints
from sfi_gguf.engine.config import KvTypes, Rope
from sfi_gguf.errors import InputError
from sfi_gguf.kv.footprint import Ram, footprint, is_quantizable, model_key, n_layers, trained_length
from sfi_gguf.models import Header
from sfi_gguf.policy import SfiConfig

SHORT = 2048  # tokens; there is always room for one such context beside the longest
_FLOOR = 4096  # tokens that are allowed whatever the memory, since weights are mapped and can be paged out
_PLANNED = 16384  # tokens that VRAM is kept for, where no length is given
REPLY_ROOM = 1024  # tokens that a prompt should leave for its reply
_STEP = 256  # llama.cpp rounds a context up to this
_HOST_OVERHEAD = 256 << 20  # compute buffers and Python
_GPU_OVERHEAD = 768 << 20  # compute buffers and the driver's own
_MASK_BYTES = 1024  # for a row, in a batch on a GPU
_LONG_ROPE = ("phi3", "phimoe", "minicpm", "minicpm3")

Shape = tuple[int, KvTypes]  # of a context


@dataclass(frozen=True, kw_only=True)
class Requested:
    """None leaves the choice to the budget."""

    n_ctx: int | None = None
    n_gpu_layers: int | None = None
    type_k: str | None = None
    type_v: str | None = None
    sfi: SfiConfig | None = None
    rope: Rope = Rope()  # noqa: RUF009


class Capacity:
    """`limits` has the longest context for each choice of KV types, the preferred first. `vram` is free bytes."""

    def __init__(self, header: Header, wishes: Requested, ram: Ram, vram: int) -> None:
        self._header = header
        self._wishes = wishes
        self._ram = ram.available - ram.total // 4
        self._vram = vram
        self.trained = _scaled_length(header, wishes.rope)
        self._longest = wishes.n_ctx or self.trained
        choices = self._type_choices()
        self.n_gpu_layers = self._choose_layers(choices)
        self.limits = {types: self._limit(types) for types in choices}
        if wishes.n_ctx:  # settle on one type now, since a change reads the conversation again
            enough = [types for types in choices if self.limits[types] == wishes.n_ctx]
            if not enough:
                self._ram = ram.available  # whoever names a length may have the spare quarter too
                self._check_fits(wishes.n_ctx, choices[-1])
            self.limits = {(enough or choices[-1:])[0]: wishes.n_ctx}
        self.preferred = choices[0]
        self.n_ctx = max(self.limits.values())
        self.smallest = _smallest_size(header, self.n_ctx)

    def types_for(self, n_prompt: int) -> KvTypes:
        wanted = min(n_prompt + REPLY_ROOM, self.n_ctx)
        return next(types for types, limit in self.limits.items() if limit >= wanted)

    def size_for(self, n_tokens: int, types: KvTypes) -> int:
        """The cache to allocate for `n_tokens`, with room to grow."""
        limit = self.limits[types]
        size = max(n_tokens + n_tokens // 2 + _STEP, self.smallest)
        size += -size % 1024
        if n_tokens + _STEP <= SHORT and self.smallest <= SHORT:
            size = min(size, SHORT)
        # Growing holds a copy for a moment. Where the last such copy would not fit, take the last step early.
        crowded = size > limit // 3 and not self.fits([(limit, types), (size, types)])
        return limit if crowded and size > SHORT else min(size, limit)

    def fits(self, contexts: Sequence[Shape]) -> bool:
        host, gpu = self._needs(contexts, self.n_gpu_layers)
        return (host <= self._ram and gpu <= self._vram) or sum(size for size, _ in contexts) <= _FLOOR + SHORT

    def way_out(self, n_tokens: int) -> str:
        """What to do about a prompt that is too long."""
        wanted = n_tokens + REPLY_ROOM - (n_tokens + REPLY_ROOM) % -_STEP
        if n_tokens >= self.trained:
            return f"the model was trained on {self.trained:,}, so shorten it, or use YaRN (--rope-scaling) and -c"
        wanted = min(wanted, self.trained)
        if self._wishes.n_ctx:
            return f"shorten it, or raise the limit with -c {wanted} (n_ctx)"
        return f"shorten it, close other programs, or let it take more of the memory with -c {wanted} (n_ctx)"

    def _type_choices(self) -> list[KvTypes]:
        k, v = self._wishes.type_k, self._wishes.type_v
        fallback = [KvTypes("q8_0", "q8_0")] if is_quantizable(self._header) and not (k or v) else []
        return [KvTypes(k or "f16", v or "f16"), *fallback]

    def _choose_layers(self, choices: list[KvTypes]) -> int:
        every = n_layers(self._header) + 1  # the output layer counts
        asked = self._wishes.n_gpu_layers
        if not self._vram:
            return 0
        if asked is not None:
            return every if asked < 0 else min(asked, every)
        planned = self._wishes.n_ctx or min(self._longest, _PLANNED)

        def fit(n: int, types: KvTypes) -> bool:
            return self._needs([(planned, types), (SHORT, types)], n)[1] <= self._vram

        return every if fit(every, choices[-1]) else next(n for n in range(every, -1, -1) if fit(n, choices[0]))

    def _needs(self, contexts: Iterable[Shape], n_gpu_layers: int) -> tuple[int, int]:
        """Bytes of RAM and of VRAM. llama.cpp offloads the output layer first, then from the last layer down."""
        count = n_layers(self._header)
        first_on_gpu = count - max(n_gpu_layers - 1, 0)
        gpu = self._header.n_bytes * n_gpu_layers // (count + 1)
        host = self._header.n_bytes - gpu + _HOST_OVERHEAD
        for size, types in contexts:
            layers, forgetful, scratch = footprint(self._header, size, types, self._wishes.sfi)
            host += sum(layers[:first_on_gpu]) + min(checkpoints.MAX_COUNT * forgetful, checkpoints.MAX_BYTES)
            host += scratch if first_on_gpu else 0
            # A prompt shares the scratch. It needs a mask, and copies of a layer that is quantized or in host memory.
            copies = max(layers, default=0) * (2 * (types != KvTypes()) + (first_on_gpu > 0))
            gpu += sum(layers[first_on_gpu:]) + max(scratch, _MASK_BYTES * size + copies)
        if not n_gpu_layers:
            return host, 0
        return host + gpu * (sys.platform == "darwin"), gpu + _GPU_OVERHEAD  # a Mac's GPU uses its RAM

    def _limit(self, types: KvTypes) -> int:
        def too_long(n_steps: int) -> bool:
            return not self.fits([(n_steps * _STEP, types), (SHORT, types)])

        n_steps = bisect.bisect_left(range(1, self._longest // _STEP + 2), True, key=too_long)
        return min(n_steps * _STEP, self._longest)

    def _check_fits(self, n_ctx: int, types: KvTypes) -> None:
        if (limit := self._limit(types)) < n_ctx:
            sizes = footprint(self._header, n_ctx, types, self._wishes.sfi)
            raise InputError(
                f"a context of {n_ctx:,} tokens needs {(sum(sizes.layers) + sizes.scratch) / 1e9:,.1f} GB beside the "
                f"model with {types.k} KV, and there is room for {limit:,} tokens; use -c {limit} (n_ctx) or less"
            )


def _smallest_size(header: Header, n_ctx: int) -> int:
    """LongRoPE rotates keys by the size of the cache, so a cache must not grow across its threshold."""
    long = header.metadata["general.architecture"] in _LONG_ROPE or model_key(header, "rope.scaling.type") == "longrope"
    threshold = model_key(header, "rope.scaling.original_context_length") or 0
    return threshold + _STEP if long and 0 < threshold < n_ctx else 0


def _scaled_length(header: Header, rope: Rope) -> int:
    trained = trained_length(header)
    if not rope.scale or rope.scaling == "none":
        return trained
    original = rope.yarn_orig_ctx or model_key(header, "rope.scaling.original_context_length") or trained
    return max(trained, int(original * rope.scale))
