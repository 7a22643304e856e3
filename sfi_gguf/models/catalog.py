"""The models that are on this machine already, each under a name that opens it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sfi_gguf.errors import ModelError
from sfi_gguf.models import hub, lmstudio, locate, ollama
from sfi_gguf.models.names import parts_of, quant_of


@dataclass(frozen=True)
class LocalModel:
    name: str
    store: str
    path: Path
    n_bytes: int  # of all parts


def local_models() -> list[LocalModel]:
    """Makes no request, and opens no model."""
    found = []
    for store, path, names in _candidates():
        name = next((name for name in names if _opens(name, path)), str(path))
        with suppress(OSError):
            n_bytes = sum(path.with_name(part).stat().st_size for part in parts_of(path.name))
            found.append(LocalModel(name, store, path, n_bytes))
    return sorted(found, key=lambda model: model.name.lower())


def store_folders() -> list[Path]:
    return [*hub.cache_folders(), *ollama.stores(), lmstudio.folder()]


def _candidates() -> Iterator[tuple[str, Path, list[str]]]:
    """A store, a file, and the names that may lead to it, best first."""
    for store, repos in (("Hugging Face", hub.snapshots()), ("LM Studio", lmstudio.repos())):
        seen = set()
        for repo, folder in repos:
            for file in locate.complete_models(folder):
                if (repo, file) not in seen:  # else it is an older revision
                    seen.add((repo, file))
                    yield store, folder / file, [f"{repo}:{quant_of(file)}", f"{repo}:{Path(file).name}"]
    for manifest in ollama.manifests():
        with suppress(ModelError):
            yield "Ollama", manifest.model(), [manifest.name]
    for name, path in locate.converted_models():
        yield "converted", path, [name.repo, f"{name.repo}:{name.quant}"]


def _opens(name: str, path: Path) -> bool:
    try:
        return locate.find_local(name) == path
    except ModelError:
        return False
