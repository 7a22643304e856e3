"""Converts a safetensors checkpoint to a GGUF file."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import gguf
import numpy as np

from sfi_gguf.atomic import temporary_for
from sfi_gguf.errors import ModelError
from sfi_gguf.models.convert import quants
from sfi_gguf.models.convert.architecture import Architecture, Unsupported, architecture_of
from sfi_gguf.models.convert.checkpoint import CONFIG, GENERATION, Tensor, read_json, read_tensors
from sfi_gguf.models.convert.tensors import choose_kinds, n_bytes, write_tensors
from sfi_gguf.models.convert.vocabulary import Vocabulary
from sfi_gguf.models.progress import OnProgress, log, quiet

FORMAT_VERSION = 1  # part of the cached file's path: raise it whenever the output changes
_SAMPLING = {"temperature": ("temp", float), "top_k": ("top_k", int), "top_p": ("top_p", float)}
_UNUSED = ("rotary_emb.inv_freq", "lm_head.weight")  # the second only where it is tied to the embedding


class Conversion:
    """Raises ModelError for a checkpoint that would be refused. It needs no weights until `write`."""

    def __init__(self, folder: Path, name: str, quant: str = quants.DEFAULT) -> None:
        self._folder, self._name, self._quant = folder, name, quant
        with _refusals(name), quiet():
            self._architecture = architecture_of(read_json(folder / CONFIG))
            self._vocabulary = Vocabulary(folder, self._architecture.n_vocab)
            self._sampling = _sampling(folder, self._architecture)
            self._kinds = choose_kinds(self._architecture, quant)
            self.n_bytes = n_bytes(self._kinds)  # of the file, without its header

    def write(self, target: Path, on_progress: OnProgress | None = None) -> Path:
        """Writes `target` whole or not at all."""
        tensors = read_tensors(self._folder)
        with _refusals(self._name):
            _check_tensors(self._architecture, tensors)
        log.info("converting %s to %s", self._name, self._quant)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with temporary_for(target) as temporary:
                self._write_header(temporary)
                with temporary.open("ab") as file:
                    write_tensors(file, self._architecture, self._kinds, tensors, on_progress)
                    file.flush()
                    os.fsync(file.fileno())
                temporary.replace(target)
        except OSError as error:
            way_out = "set SFI_GGUF_CACHE to another folder"
            raise ModelError(f"cannot write {target}: {error.strerror}; {way_out}") from error
        return target

    def _write_header(self, path: Path) -> None:
        with quiet(), closing(gguf.GGUFWriter(path, self._architecture.name)) as writer:
            writer.add_type("model")
            writer.add_name(self._name.rpartition("/")[2])
            writer.add_file_type(quants.file_type(self._quant))
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            for key, value in self._sampling.items():
                writer.add_key_value(f"general.sampling.{key}", value, gguf.GGUFValueType.get_type(value))
            self._architecture.write_keys(writer)
            self._vocabulary.write_keys(writer)
            for weight, kind in self._kinds.items():
                writer.add_tensor_info(weight.target, weight.shape, np.dtype(np.float32), n_bytes({weight: kind}), kind)
            if (divisors := self._architecture.rope_divisors) is not None:
                writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()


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
