"""Converts a safetensors checkpoint to a GGUF file."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np
from numpy.typing import NDArray

from sfi_gguf.atomic import temporary_for
from sfi_gguf.errors import ModelError
from sfi_gguf.models.convert import quants
from sfi_gguf.models.convert.architecture import Architecture, SmolVlm, Unsupported, Weight, architecture_of
from sfi_gguf.models.convert.checkpoint import CONFIG, GENERATION, PREPROCESSOR, Tensor, read_json, read_tensors
from sfi_gguf.models.convert.encoder import Encoder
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
            self._encoder = _encoder(folder, self._architecture)
            self._encoder_kinds = self._encoder.kinds() if self._encoder else {}
            self.n_bytes = n_bytes(self._kinds | self._encoder_kinds)  # of the files, without their headers

    def write(self, target: Path, on_progress: OnProgress | None = None) -> Path:
        """Writes `target` whole or not at all, and before it the model's projector, if it has one."""
        tensors, architecture = read_tensors(self._folder), self._architecture
        with _refusals(self._name):
            _check_tensors([*self._kinds, *self._encoder_kinds], tensors)
        log.info("converting %s to %s", self._name, self._quant)
        if self._encoder:
            projector = target.with_name(f"{target.stem.removesuffix(f'-{self._quant}')}.mmproj.gguf")
            with _writing(projector, "clip", self._encoder.write_keys, self._encoder_kinds) as file:
                write_tensors(file, 0, self._encoder_kinds, tensors, None)
        divisors = architecture.rope_divisors
        with _writing(target, architecture.name, self._write_keys, self._kinds, divisors) as file:
            write_tensors(file, architecture.head_size, self._kinds, tensors, on_progress, divisors)
        return target

    def _write_keys(self, writer: gguf.GGUFWriter) -> None:
        writer.add_type("model")
        writer.add_name(self._name.rpartition("/")[2])
        writer.add_file_type(quants.file_type(self._quant))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self._sampling.items():
            writer.add_key_value(f"general.sampling.{key}", value, gguf.GGUFValueType.get_type(value))
        self._architecture.write_keys(writer)
        self._vocabulary.write_keys(writer)


@contextmanager
def _writing(
    target: Path,
    architecture: str,
    write_keys: Callable[[gguf.GGUFWriter], None],
    kinds: Mapping[Weight, gguf.GGMLQuantizationType],
    divisors: NDArray[np.float32] | None = None,
) -> Iterator[BinaryIO]:
    """A GGUF file that has its header, and takes the place of `target` once it has its tensors."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with temporary_for(target) as temporary:
            with quiet(), closing(gguf.GGUFWriter(temporary, architecture)) as writer:
                write_keys(writer)
                for w, kind in kinds.items():
                    writer.add_tensor_info(w.target, w.shape, np.dtype(np.float32), n_bytes({w: kind}), kind)
                if divisors is not None:
                    writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_ti_data_to_file()
            with temporary.open("ab") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
    except OSError as error:
        raise ModelError(f"cannot write {target}: {error.strerror}; set SFI_GGUF_CACHE to another folder") from error


def _encoder(folder: Path, architecture: Architecture) -> Encoder | None:
    if not isinstance(architecture, SmolVlm):
        return None
    if not (folder / PREPROCESSOR).is_file():
        raise Unsupported(f"it has no {PREPROCESSOR}")
    return Encoder(read_json(folder / CONFIG), read_json(folder / PREPROCESSOR), architecture.width)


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


def _check_tensors(weights: Iterable[Weight], tensors: dict[str, Tensor]) -> None:
    used = set()
    for weight in weights:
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
