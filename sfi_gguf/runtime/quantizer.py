"""The two halves of llama.cpp's quantizer: the choice of each tensor's type, and the rounding of its rows.

`llama_model_quantize` joins them too, but it reads a full-precision GGUF file, and cannot be followed or stopped.
"""

import ctypes
import math
from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.errors import ModelError
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import catching_aborts


class _Outline(ctypes.Structure):
    _fields_ = (("architecture", c_char_p), ("n_layers", c_int32), ("n_heads", c_int32), ("n_kv_heads", c_int32))


class _Tensor(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("n_columns", c_int64), ("n_rows", c_int64), ("type", c_int32))


_choose_types = ctypes.CFUNCTYPE(c_int32, POINTER(_Outline), c_int32, POINTER(_Tensor), c_int32)(
    ("sfi_choose_types", llama_cpp._lib)
)
_quantize_rows = ctypes.CFUNCTYPE(c_int32, c_int32, c_void_p, c_int64, c_int64, c_void_p)(
    ("sfi_quantize_rows", llama_cpp._lib)
)


def choose_kinds(
    file_type: gguf.LlamaFileType,
    shapes: Mapping[str, tuple[int, ...]],
    *,
    architecture: str,
    n_layers: int,
    n_heads: int,
    n_kv_heads: int,
) -> dict[str, Kind]:
    """For all the tensors of a model without experts, in the order of their layers. A mix gives some more bits."""
    backend.start()
    outline = _Outline(architecture.encode(), n_layers, n_heads, n_kv_heads)
    listed = [_Tensor(name.encode(), shape[-1], math.prod(shape[:-1])) for name, shape in shapes.items()]
    tensors = (_Tensor * len(listed))(*listed)
    with backend.logged() as errors, catching_aborts():
        if not _choose_types(outline, file_type, tensors, len(tensors)):
            raise ModelError(f"llama.cpp cannot quantize this model ({backend.cause(errors)}); try another model")
    return {name: Kind(tensor.type) for name, tensor in zip(shapes, tensors, strict=True)}


def quantize(rows: NDArray[np.float32], kind: Kind) -> NDArray[np.uint8] | None:
    """None if a value is not finite, or too large for `kind`. It releases the interpreter lock, so threads help."""
    rows = np.ascontiguousarray(rows.reshape(-1, rows.shape[-1]), np.float32)
    if not np.isfinite(rows).all():  # some of ggml's searches abort on these
        return None
    stored = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    return stored if _quantize_rows(kind, rows.ctypes.data, *rows.shape, stored.ctypes.data) else None
