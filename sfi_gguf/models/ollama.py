"""Reads Ollama's store in place: a manifest at HOST/NAMESPACE/MODEL/TAG names a GGUF file in blobs/ by its digest."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sfi_gguf.errors import ModelError

_TREES = ("manifests-v2", "manifests")  # where both have a name, Ollama reads the first
_IMPLIED = re.compile(r"^(?:https?://)?(?:(?:registry\.ollama\.ai|ollama\.com)/)?(?:library/)?", re.I)
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})", re.I)
_LAYER = "application/vnd.ollama.image."
_MAX_MANIFEST_BYTES = 8 << 20
# Of the service that Ollama's script installs, and of those that distributions package.
_SERVICE_STORES = (
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama",
    "/var/lib/ollama/models",
    "/var/lib/ollama/.ollama/models",
)


@dataclass(frozen=True)
class Manifest:
    name: str  # as `ollama list` shows it
    path: Path
    store: Path

    def model(self) -> Path:
        """The GGUF file. Raises ModelError where there is none that gives this model by itself."""
        layers = self._layers()
        blobs = layers.get("model", [])
        if not blobs:
            raise ModelError(f"Ollama has no GGUF file for {self.name} (a cloud or MLX model); use another tag")
        if len(blobs) > 1 or "adapter" in layers:
            kind = "split into parts" if len(blobs) > 1 else "a base model with a LoRA adapter"
            raise ModelError(f"Ollama's {self.name} is {kind}, which cannot be read in place; use a GGUF file of it")
        if not blobs[0].is_file():
            raise ModelError(f"Ollama's {self.name} lacks its weights; run `ollama pull {self.name}`")
        return blobs[0]

    def projector(self) -> Path | None:
        return next(iter(self._layers().get("projector", ())), None)

    def modelfile(self) -> tuple[dict[str, Any], str]:
        """Its parameters and its system message."""
        layers = self._layers()
        with self._explained():
            parameters = dict(_read(layers["params"][-1]) or {}) if "params" in layers else {}
            return parameters, _bytes(layers["system"][-1]).decode(errors="replace") if "system" in layers else ""

    def _layers(self) -> dict[str, list[Path]]:
        layers: dict[str, list[Path]] = {}
        with self._explained():
            for layer in self._for_llama_cpp(_read(self.path)).get("layers") or []:
                layers.setdefault(layer["mediaType"].removeprefix(_LAYER), []).append(self._blob(layer["digest"]))
        return layers

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise ModelError(f"cannot read {error.filename}; join the group that owns Ollama's store") from None
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ModelError(f"Ollama's manifest {self.path} is damaged; run `ollama pull {self.name}`") from None

    def _for_llama_cpp(self, manifest: Any) -> Any:
        """A manifest may list one for each of Ollama's runners, of which only some were pulled."""
        children = [child for child in manifest.get("manifests") or [] if child.get("runner") != "mlx"]
        for child in sorted(children, key=lambda child: child.get("runner") != "llamacpp"):
            if child.get("layers"):
                return child
            if (blob := self._blob(child["digest"])).is_file():
                return _read(blob)
        return manifest

    def _blob(self, digest: str) -> Path:
        if not (match := _DIGEST.fullmatch(digest)):
            raise ValueError(digest)
        return self.store / "blobs" / f"sha256-{match[1].lower()}"


def stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    return [Path.home() / ".ollama" / "models", *map(Path, _SERVICE_STORES if sys.platform == "linux" else ())]


def manifests() -> list[Manifest]:
    found: dict[str, Manifest] = {}
    for store in stores():
        for tree in _TREES:
            for path in _files(store / tree):
                name = _IMPLIED.sub("", "/".join(path.parts[-4:-1])) + ":" + path.name
                found.setdefault(_key(name), Manifest(name, path, store))
    return list(found.values())


def find(name: str) -> Manifest | None:
    return next((manifest for manifest in manifests() if _key(manifest.name) == _key(name)), None)


def why_missing(name: str) -> str:
    """The way out for a name that `find` does not know."""
    model = _key(name).rpartition(":")[0]
    if others := [other.name for other in manifests() if _key(other.name).rpartition(":")[0] == model]:
        return f"Ollama has {', '.join(others)}"
    for store in stores():
        try:
            next(store.iterdir(), None)
        except PermissionError:
            return f"you may not read {store}, so join the group that owns it"
        except OSError:
            continue
    return f"see `sfi-gguf list`, run `ollama pull {name}`, or give a Hugging Face name, user/repo[:quant]"


def _key(name: str) -> str:
    name = _IMPLIED.sub("", name).lower().replace("huggingface.co/", "hf.co/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _files(tree: Path) -> list[Path]:
    try:
        return sorted(path for path in tree.glob("*/*/*/[!.]*") if path.is_file())
    except OSError:
        return []


def _read(path: Path) -> Any:
    return json.loads(_bytes(path))


def _bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MAX_MANIFEST_BYTES)
