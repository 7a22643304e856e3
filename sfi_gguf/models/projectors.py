"""Finds the file with which a model sees pictures."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sfi_gguf.errors import ModelError
from sfi_gguf.models.check import check_file
from sfi_gguf.models.names import choose, models_among, parts_of, quant_of

_LEAST_WORK = 256 << 20  # bytes for the encoder's graph
# These read a tile without a causal mask, and so in one batch. llama.cpp's own programs allow 512 rows.
_WHOLE = {"gemma3": 256} | dict.fromkeys(("gemma4v", "gemma4uv", "deepseek4v", "sensenova_u1"), 512)
_CAUSAL = (("gemma4v", 1536), ("gemma4v", 2560))  # but for the two small sizes of Gemma 4, by their width


@dataclass(frozen=True)
class ProjectorFile:
    path: Path
    n_bytes: int  # of memory, once it is in use
    n_whole: int  # the rows that a batch has to hold, or 0

    @classmethod
    def of(cls, path: Path) -> "ProjectorFile":
        metadata = (header := check_file(path)).metadata
        if not metadata.get("clip.has_vision_encoder"):
            raise ModelError(f"{path} is not a projector for pictures; give the model's file with mmproj in its name")
        kind = metadata.get("clip.projector_type") or metadata.get("clip.vision.projector_type")
        n_whole = 0 if (kind, metadata.get("clip.vision.projection_dim")) in _CAUSAL else _WHOLE.get(str(kind), 0)
        return cls(path, header.n_bytes + max(header.n_bytes // 2, _LEAST_WORK), n_whole)


def projector_among(files: Iterable[str], model: str, *, are_one_family: bool) -> str | None:
    """One that is named after the model. Failing that, any in its repository, or one with no name beside it alone."""
    listed = list(files)
    found = sorted(file for file in listed if "mmproj" in Path(file).name.lower() and file.lower().endswith(".gguf"))
    own = [file for file in found if _family(file) == _family(model)]
    is_alone = {_family(file) for file in models_among(listed)} <= {_family(model)}
    return choose(own or [file for file in found if are_one_family or (is_alone and not _family(file))], None)


def projector_beside(model: Path, repository: Path | None = None) -> Path | None:
    try:
        paths = repository.rglob("*") if repository else map(model.with_name, os.listdir(model.parent))  # noqa: PTH208
        files = [path.relative_to(repository or model.parent).as_posix() for path in paths]
    except OSError:
        return None
    chosen = projector_among(files, model.name, are_one_family=repository is not None)
    return (repository or model.parent) / chosen if chosen else None


def _family(file: str) -> str:
    name = re.sub(r"-\d{5}-of-\d{5}", "", Path(parts_of(file)[0]).name)
    name = name if quant_of(name) == name else name.upper().replace(quant_of(name), "")
    return re.sub(r"mmproj|model|gguf|[\W_]", "", name.lower())
