"""What a model's header and the machine say about sizes: of a KV cache, of the memory, of a thread pool."""

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from sfi_gguf.models import Header
from sfi_gguf.policy import SfiConfig

KV_TYPES = {"f16": 2.0, "q8_0": 34 / 32, "q4_0": 18 / 32}  # bytes for a value
# Of every so many layers, the last is global. llama.cpp knows these, so their files do not say.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4}
_WINDOW_SLACK = 768  # rows of a sliding-window cache beyond its window: a batch, and padding
_SCRATCH_FLOATS = 20  # SFI's, for each row and query head; layers share it
# The limit, and the counter of memory that is not page cache, in cgroups 2 and 1.
_CGROUPS = (("/sys/fs/cgroup", "memory.max", "anon"), ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"))


class Ram(NamedTuple):
    total: int
    available: int


class Footprint(NamedTuple):
    """Bytes of one context."""

    layers: list[int]  # the cache, with SFI's packed rows
    forgetful: int  # the part that a checkpoint copies: windows and recurrent states
    scratch: int


def ram() -> Ram:
    """The machine's memory, or the container's if that is less."""
    memory = psutil.virtual_memory()
    for folder, limit_file, counter in _CGROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):
            limit = int(Path(folder, limit_file).read_text())
            if limit < memory.total:
                used = dict(line.split() for line in Path(folder, "memory.stat").read_text().splitlines())[counter]
                return Ram(limit, min(memory.available, limit - int(used)))
    return Ram(memory.total, memory.available)


def default_threads() -> int:
    """The physical cores that this process may use: a second thread on a core only waits for the same memory."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else _windows_affinity() or logical
    return min(allowed, int(psutil.cpu_count(logical=False) or logical))


def _windows_affinity() -> int:
    return len(psutil.Process().cpu_affinity()) if psutil.WINDOWS else 0


def trained_length(header: Header) -> int:
    return int(model_key(header, "context_length") or 4096)


def kv_bytes(header: Header, n_tokens: int, kv_type: str = "f16") -> int:
    """The memory that a conversation of `n_tokens` takes beside the weights."""
    sizes = footprint(header, n_tokens, (kv_type, kv_type), SfiConfig())
    return sum(sizes.layers) + sizes.scratch


def kv_bytes_per_token(header: Header) -> int:
    """The size of an f16 KV cache that keeps every row in every layer, as the drop-in `Llama`'s does."""
    return sum(_row_bytes(header, layer, ("f16", "f16")) for layer in range(n_layers(header)))


def footprint(header: Header, n_tokens: int, kv_types: tuple[str, str], sfi: SfiConfig | None) -> Footprint:
    sparse = sfi is not None and sfi.sparse
    packed = min(sfi.selected(n_tokens), n_tokens) if sfi and sparse else 0
    window = min((model_key(header, "attention.sliding_window") or 0) + _WINDOW_SLACK, n_tokens)
    recurrent = 4 * (model_key(header, "ssm.inner_size") or 0) * (model_key(header, "ssm.state_size") or 0)
    layers, forgetful = [], 0
    for layer in range(n_layers(header)):
        row = _row_bytes(header, layer, kv_types)
        if row and not _is_windowed(header, layer):
            layers.append(row * (n_tokens + packed))
        else:
            layers.append(row * window if row else recurrent)
            forgetful += layers[-1]
    return Footprint(layers, forgetful, 4 * _SCRATCH_FLOATS * n_heads(header) * n_tokens if sparse else 0)


def n_layers(header: Header) -> int:
    return int(model_key(header, "block_count") or 0)


def n_heads(header: Header) -> int:
    heads = model_key(header, "attention.head_count") or 0
    return int(max(heads) if isinstance(heads, list) else heads)


def head_sizes(header: Header, suffix: str = "") -> list[int]:
    """Of keys and of values."""
    usual = (model_key(header, "embedding_length") or 0) // n_heads(header) if n_heads(header) else 0
    names = ("attention.key_length", "attention.value_length")
    return [model_key(header, name + suffix) or model_key(header, name) or usual for name in names]


def is_quantizable(header: Header) -> bool:
    """Whether its keys and values come in whole blocks."""
    return all(size % 32 == 0 for size in head_sizes(header))


def model_key(header: Header, name: str) -> Any:
    return header.metadata.get(f"{header.metadata['general.architecture']}.{name}")


def _row_bytes(header: Header, layer: int, kv_types: tuple[str, str]) -> int:
    """0 for a recurrent layer, and for one that reads another's cache."""
    shared = layer >= n_layers(header) - (model_key(header, "attention.shared_kv_layers") or 0)
    if shared or (layer + 1) % (model_key(header, "full_attention_interval") or 1):
        return 0
    heads = _in_layer(model_key(header, "attention.head_count_kv") or n_heads(header), layer)
    sizes = head_sizes(header, "_swa" if _is_windowed(header, layer) else "")
    return int(heads * sum(size * KV_TYPES[name] for size, name in zip(sizes, kv_types, strict=True)))


def _is_windowed(header: Header, layer: int) -> bool:
    if not model_key(header, "attention.sliding_window"):
        return False
    usual = _WINDOW_PERIODS.get(header.metadata["general.architecture"], 1)
    pattern = model_key(header, "attention.sliding_window_pattern") or usual
    return bool(_in_layer(pattern, layer) if isinstance(pattern, list) else (layer + 1) % pattern)


def _in_layer(value: int | list[int], layer: int) -> int:
    return value[layer % len(value)] if isinstance(value, list) else value
