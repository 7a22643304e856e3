"""Reads a Hugging Face checkpoint folder. The safetensors package cannot give bf16 to NumPy."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sfi_gguf.errors import ModelError

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION = "generation_config.json"
PREPROCESSOR = "preprocessor_config.json"
_NEEDED = (CONFIG, TOKENIZER, "tokenizer_config.json")
SMALL_FILES = (*_NEEDED, "chat_template.jinja", "chat_template.json", GENERATION, PREPROCESSOR, INDEX)

_STORED: dict[str, np.dtype[Any]] = {"BF16": np.dtype("<u2"), "F16": np.dtype("<f2"), "F32": np.dtype("<f4")}


@dataclass(frozen=True)
class Tensor:
    file: Path
    offset: int  # bytes from the start of the file
    dtype: str
    shape: tuple[int, ...]

    def part(self, index: int, n_parts: int) -> "Tensor":
        """One of its equal parts along the first axis."""
        shape = (self.shape[0] // n_parts, *self.shape[1:])
        return replace(self, shape=shape, offset=self.offset + index * math.prod(shape) * _STORED[self.dtype].itemsize)

    def chunks(self, n_rows: int) -> Iterator[NDArray[np.float32]]:
        """The values, `n_rows` of the first axis at a time."""
        stored = _STORED[self.dtype]
        row_bytes = math.prod(self.shape[1:]) * stored.itemsize
        with self.file.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.shape[0], n_rows):
                data = file.read(min(n_rows, self.shape[0] - start) * row_bytes)
                values = np.frombuffer(data, stored).reshape(-1, *self.shape[1:])
                if self.dtype == "BF16":  # the upper half of a float32
                    yield (values.astype(np.uint32) << 16).view(np.float32)
                else:
                    yield values.astype(np.float32)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise ModelError(f"{path} is not a JSON object; delete it and try again") from None


def weight_files(folder: Path) -> list[str]:
    if not (folder / INDEX).is_file():
        return [WEIGHTS]
    files = sorted({str(file) for file in read_json(folder / INDEX).get("weight_map", {}).values()})
    if not files or any(Path(file).name != file for file in files):
        raise ModelError(f"{folder / INDEX} does not list weight files in its own folder; use a GGUF of the model")
    return files


def is_complete(folder: Path) -> bool:
    return all((folder / file).is_file() for file in (*_NEEDED, *weight_files(folder)))


def read_tensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name in weight_files(folder):
        try:
            tensors.update(_read_entries(folder / name))
        except ModelError:
            raise
        except (ValueError, KeyError, TypeError):
            raise ModelError(f"{folder / name} is cut short or damaged; delete it and try again") from None
    return tensors


def _read_entries(path: Path) -> Iterator[tuple[str, Tensor]]:
    size = path.stat().st_size
    with path.open("rb") as file:
        data_start = 8 + int.from_bytes(file.read(8), "little")
        if data_start > min(size, 100_000_000):  # the format's own limit
            raise ValueError
        entries = dict(json.loads(file.read(data_start - 8)))
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        dtype, shape, (begin, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        if dtype not in _STORED:
            raise ModelError(f"{path} holds {dtype} weights, and only BF16, F16 and F32 convert; use a GGUF of it")
        if begin < 0 or end - begin != math.prod(shape) * _STORED[dtype].itemsize or data_start + end > size:
            raise ValueError
        yield name, Tensor(path, data_start + begin, dtype, shape)
