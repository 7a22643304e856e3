"""Quantizes a checkpoint's tensors into a GGUF file, a few rows at a time on each core."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from sfi_gguf.errors import ModelError
from sfi_gguf.models.convert import quants
from sfi_gguf.models.convert.architecture import Architecture, Weight
from sfi_gguf.models.convert.checkpoint import Tensor
from sfi_gguf.models.progress import OnProgress
from sfi_gguf.runtime import host
from sfi_gguf.threads import starting

_CHUNK_VALUES = 1 << 18  # Ctrl-C waits for one chunk


def choose_kinds(architecture: Architecture, quant: str) -> dict[Weight, Kind]:
    """Each weight's type, in the file's order."""
    from sfi_gguf.runtime import quantizer  # late, since finding a model should not load llama.cpp

    weights = list(architecture.weights())
    kinds = quantizer.choose_kinds(
        quants.file_type(quant),
        {weight.target: weight.shape for weight in weights},
        architecture=architecture.name,
        n_layers=architecture.n_layers,
        n_heads=architecture.n_heads,
        n_kv_heads=architecture.n_kv_heads,
    )
    return {weight: kinds[weight.target] for weight in weights}


def n_bytes(kinds: Mapping[Weight, Kind]) -> int:
    return sum(math.prod(gguf.quant_shape_to_byte_shape(weight.shape, kind)) for weight, kind in kinds.items())


def write_tensors(
    file: BinaryIO,
    head_size: int,
    kinds: Mapping[Weight, Kind],
    tensors: Mapping[str, Tensor],
    on_progress: OnProgress | None,
    last: NDArray[np.float32] | None = None,
) -> None:
    """GGUFWriter takes only whole tensors, and an embedding can be gigabytes in float32."""
    done, total, n_threads = 0, n_bytes(kinds), host.default_threads()
    pool = ThreadPoolExecutor(n_threads, "sfi-quantize")
    try:
        for weight, kind in kinds.items():
            _align(file)
            tensor = tensors[weight.source]
            for stored in _quantized(pool, _chunks(weight, tensor, head_size), kind, 2 * n_threads):
                if stored is None:
                    fault = f"values that are not finite, or too large for {kind.name}"
                    raise ModelError(f"{weight.source} in {tensor.file} has {fault}; get another copy of the model")
                done += file.write(stored.data)
                if on_progress:
                    on_progress(done, total)
    finally:
        pool.shutdown(cancel_futures=True)
    if last is not None:
        _align(file)
        file.write(last.tobytes())
    _align(file)


def _chunks(weight: Weight, tensor: Tensor, head: int) -> Iterator[NDArray[np.float32]]:
    n_rows = head if weight.rotary else max(1, _CHUNK_VALUES // math.prod(weight.shape[1:]))
    for rows in tensor.part(weight.part, weight.n_parts).chunks(n_rows):
        if weight.rotary:  # Hugging Face rotates rows i and i + head/2 together; llama.cpp, 2i and 2i + 1
            rows = np.stack([rows[: head // 2], rows[head // 2 :]], axis=1).reshape(rows.shape)
        yield rows


def _quantized(
    pool: ThreadPoolExecutor, chunks: Iterator[NDArray[np.float32]], kind: Kind, n_ahead: int
) -> Iterator[NDArray[np.uint8] | None]:
    """In order. The pool's own `map` would read all chunks first."""
    from sfi_gguf.runtime.quantizer import quantize

    pending: deque[Future[NDArray[np.uint8] | None]] = deque()
    for rows in chunks:
        with starting():
            pending.append(pool.submit(quantize, rows, kind))
        if len(pending) > n_ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _align(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
