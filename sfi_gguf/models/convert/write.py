"""Converts a safetensors checkpoint to a Q8_0 GGUF file, a few rows at a time."""

import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from sfi_gguf.atomic import drafting
from sfi_gguf.errors import ModelError
from sfi_gguf.models.convert.architecture import Architecture, Unsupported, Weight, architecture_of
from sfi_gguf.models.convert.checkpoint import CONFIG, GENERATION, Tensor, read_json, read_tensors
from sfi_gguf.models.convert.vocabulary import Vocabulary
from sfi_gguf.models.progress import OnProgress, log, quiet

FORMAT_VERSION = 1  # part of the cached file's path: raise it whenever the output changes
QUANT = "Q8_0"
_CHUNK_VALUES = 1 << 18
_SAMPLING = {"temperature": ("temp", float), "top_k": ("top_k", int), "top_p": ("top_p", float)}
_UNUSED = ("rotary_emb.inv_freq", "lm_head.weight")  # the second only where it is tied to the embedding


def check_convertible(folder: Path, name: str) -> tuple[Architecture, Vocabulary]:
    """Raises ModelError for a checkpoint that would be refused. Needs no weights."""
    with _refusals(name), quiet():
        architecture = architecture_of(read_json(folder / CONFIG))
        return architecture, Vocabulary(folder, architecture.n_vocab)


def convert(folder: Path, target: Path, name: str, on_progress: OnProgress | None = None) -> Path:
    """Writes `target` whole or not at all."""
    architecture, vocabulary = check_convertible(folder, name)
    tensors = read_tensors(folder)
    with _refusals(name):
        _check_tensors(architecture, tensors)
        sampling = _sampling(folder, architecture)
    log.info("converting %s to %s", name, QUANT)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with drafting(target) as draft:
            _write_header(draft, name, architecture, vocabulary, sampling)
            with draft.open("ab") as file:
                _write_tensors(file, architecture, tensors, on_progress)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise ModelError(f"cannot write {target}: {error.strerror}; set SFI_GGUF_CACHE to another folder") from error
    return target


@contextmanager
def _refusals(name: str) -> Iterator[None]:
    way_out = "use a repository with GGUF files, or llama.cpp's convert_hf_to_gguf.py"
    try:
        yield
    except Unsupported as error:
        raise ModelError(f"cannot convert {name}: {error}; {way_out}") from None
    except ModelError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise ModelError(f"cannot convert {name}: its JSON files are malformed ({error!r}); {way_out}") from error


def _check_tensors(architecture: Architecture, tensors: dict[str, Tensor]) -> None:
    used = set()
    for weight in architecture.weights():
        tensor = tensors.get(weight.source)
        if tensor is None:
            raise Unsupported(f"it lacks {weight.source}")
        if tensor.shape != (shape := (weight.shape[0] * weight.n_parts, *weight.shape[1:])):
            raise Unsupported(f"{weight.source} has the shape {tensor.shape}, and its config says {shape}")
        used.add(weight.source)
    if unknown := [name for name in tensors if name not in used and not name.endswith(_UNUSED)]:
        raise Unsupported(f"it has the unknown tensor {unknown[0]}")


def _sampling(folder: Path, architecture: Architecture) -> dict[str, float]:
    """What the model's makers advise, which a chat takes as its defaults. A Llama file of version 1 has none."""
    if architecture.name == "llama" or not (folder / GENERATION).is_file():
        return {}
    advised = read_json(folder / GENERATION)
    return {key: kind(advised[name]) for name, (key, kind) in _SAMPLING.items() if advised.get(name) is not None}


def _kind(weight: Weight) -> Kind:
    if len(weight.shape) == 1:
        return Kind.F32
    return Kind.F16 if weight.shape[1] % gguf.GGML_QUANT_SIZES[Kind.Q8_0][0] else Kind.Q8_0


def _n_bytes(weight: Weight) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(weight.shape, _kind(weight)))


def _write_header(
    path: Path, name: str, architecture: Architecture, vocabulary: Vocabulary, sampling: dict[str, float]
) -> None:
    with quiet(), closing(gguf.GGUFWriter(path, architecture.name)) as writer:
        writer.add_type("model")
        writer.add_name(name.rpartition("/")[2])
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in sampling.items():
            writer.add_key_value(f"general.sampling.{key}", value, gguf.GGUFValueType.get_type(value))
        architecture.write_keys(writer)
        vocabulary.write_keys(writer)
        for weight in architecture.weights():
            writer.add_tensor_info(weight.target, weight.shape, np.dtype(np.float32), _n_bytes(weight), _kind(weight))
        if (divisors := architecture.rope_divisors) is not None:
            writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _write_tensors(
    file: BinaryIO, architecture: Architecture, tensors: dict[str, Tensor], on_progress: OnProgress | None
) -> None:
    """GGUFWriter takes only whole tensors, and an embedding can be gigabytes in float32."""
    head = architecture.head_size
    done, total = 0, sum(map(_n_bytes, architecture.weights()))
    for weight in architecture.weights():
        _align(file)
        n_rows = head if weight.rotary else max(1, _CHUNK_VALUES // math.prod(weight.shape[1:]))
        for rows in tensors[weight.source].part(weight.part, weight.n_parts).chunks(n_rows):
            if weight.rotary:  # Hugging Face rotates rows i and i + head/2 together; llama.cpp, 2i and 2i + 1
                rows = np.stack([rows[: head // 2], rows[head // 2 :]], axis=1).reshape(rows.shape)
            done += file.write(gguf.quantize(rows, _kind(weight)).tobytes())
            if on_progress:
                on_progress(done, total)
    if architecture.rope_divisors is not None:
        _align(file)
        file.write(architecture.rope_divisors.tobytes())
    _align(file)


def _align(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
