"""The way out when a file from Ollama's library is in a layout that only Ollama's own build of llama.cpp reads."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sfi_gguf.errors import ModelError
from sfi_gguf.models.header import Header

# By architecture, and then by billions of parameters, with those for images and sound.
_REPOSITORIES: dict[str, dict[float, str]] = {
    "gemma3": {0.27: "ggml-org/gemma-3-270m-it"} | {n: f"ggml-org/gemma-3-{n}b-it" for n in (1, 4, 12, 27)},
    "gemma4": {
        5: "ggml-org/gemma-4-E2B-it",
        8: "ggml-org/gemma-4-E4B-it",
        12: "unsloth/gemma-4-12b-it",
        26: "ggml-org/gemma-4-26B-A4B-it",
        31: "ggml-org/gemma-4-31B-it",
    },
    "gptoss": {n: f"ggml-org/gpt-oss-{n}b" for n in (20, 120)},
    "lfm2": {1.2: "LiquidAI/LFM2.5-1.2B-Thinking"},
    "mistral3": {n: f"unsloth/Ministral-3-{n}B-Instruct-2512" for n in (3, 8, 14)}
    | {24: "unsloth/Mistral-Small-3.2-24B-Instruct-2506"},
    "qwen35": {n: f"unsloth/Qwen3.5-{n}B" for n in (0.8, 2, 4, 9, 27)},
    "qwen35moe": {35: "unsloth/Qwen3.5-35B-A3B", 122: "unsloth/Qwen3.5-122B-A10B"},
}
_NEAR = 1.35  # times
_SEARCH = "search Hugging Face for the model's name and GGUF, and give what you find as user/repo"


@contextmanager
def naming_another_copy(path: Path, header: Header) -> Iterator[None]:
    """Around the first load. Ollama's files of one family do not all fail, so none is refused before that."""
    try:
        yield
    except ModelError as error:
        if not (path.parent.name == "blobs" and path.name.startswith("sha256-")):
            raise
        repository = _repository(header)
        way_out = f"use {repository}-GGUF, from Hugging Face" if repository else _SEARCH
        cause = str(error).rsplit("; ", 1)[0]
        raise ModelError(f"{cause}. Ollama has files of some models that only Ollama reads; {way_out}") from error


def _repository(header: Header) -> str | None:
    sizes = _REPOSITORIES.get(str(header.metadata.get("general.architecture")), {})
    distances = {name: abs(math.log(max(header.n_parameters, 1) / (size * 1e9))) for size, name in sizes.items()}
    nearest = min(distances, key=distances.__getitem__, default=None)
    return nearest if nearest and distances[nearest] < math.log(_NEAR) else None
