"""Finds a model on disk, or else downloads it and converts it if need be."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

from sfi_gguf.atomic import remove_abandoned
from sfi_gguf.errors import ModelError
from sfi_gguf.models import hub, lmstudio, ollama
from sfi_gguf.models.check import check_model
from sfi_gguf.models.convert import checkpoint, quants
from sfi_gguf.models.convert.write import FORMAT_VERSION, Conversion
from sfi_gguf.models.disk import Need, check_room, spoken_size
from sfi_gguf.models.names import HubName, choose, is_bare_name, models_among, parse_name, parts_of, quant_of
from sfi_gguf.models.presets import Presets
from sfi_gguf.models.progress import OnProgress, log
from sfi_gguf.models.projectors import projector_among, projector_beside


def resolve(name: str | os.PathLike[str], on_download: OnProgress | None = None) -> Path:
    """The local GGUF file for a path, an Ollama name or `user/repo[:quant]`. One on disk makes no request.

    Prints nothing. `on_download(done, total)` hears the bytes of each large file that is downloaded or converted.
    """
    check_model(path := fetch(name, on_download))
    return path


def fetch(name: str | os.PathLike[str], on_download: OnProgress | None = None) -> Path:
    """`resolve`, for a file that need not be a whole model. The caller checks it."""
    name = os.fspath(name)
    target = _target(name)
    if isinstance(target, HubName):
        path = _cached(target) or _fetch(target, on_download)
    elif isinstance(target, ollama.Manifest):
        path = target.model()
    elif is_bare_name(name) and not os.path.lexists(target):
        raise ModelError(f"{name} is neither a file nor a model in Ollama's store; {ollama.why_missing(name)}")
    else:
        path = target
    return path


def find_local(name: str) -> Path | None:
    """The file that `resolve` would return without downloading or converting, unchecked."""
    target = _target(name)
    if isinstance(target, HubName):
        return _cached(target)
    if isinstance(target, ollama.Manifest):
        return target.model()
    return target if target.is_file() else None


def presets_of(name: str | os.PathLike[str]) -> Presets:
    """Only an Ollama name has any."""
    target = _target(os.fspath(name))
    return Presets.from_modelfile(*target.modelfile()) if isinstance(target, ollama.Manifest) else Presets()


def projector_of(name: str | os.PathLike[str]) -> Path | None:
    """The file on disk with which that model sees pictures, unchecked."""
    if not (path := find_local(os.fspath(name))):
        return None
    if path.parent.name == "blobs" and path.name.startswith("sha256-"):
        target = _target(os.fspath(name))
        manifest = _in_ollama(target) if isinstance(target, HubName) else target
        return manifest.projector() if isinstance(manifest, ollama.Manifest) else None
    parents = path.absolute().parents
    in_hub = next((folder for folder in parents if folder.match("models--*/snapshots/*")), None)
    return projector_beside(path, in_hub or next((each for _, each in lmstudio.repos() if each in parents), None))


def fetch_projector(name: str, on_download: OnProgress | None = None) -> None:
    """For a model that was downloaded without one. Its repository may have none."""
    target, path = _target(name), find_local(name)
    snapshots = _folders(target, hub.snapshots()) if isinstance(target, HubName) else []
    if path and any(folder in path.parents for folder in snapshots) and not projector_of(name):
        assert isinstance(target, HubName)
        with suppress(hub.Unavailable):
            files = hub.list_files(target.repo)
            if projector_among(files, path.name, are_one_family=True):
                _download(target.repo, files, choose(models_among(files), path.name) or path.name, on_download)


def needs_download(name: str) -> bool:
    """Whether `resolve` would download or convert anything."""
    return isinstance(target := _target(name), HubName) and not _cached(target)


def complete_models(folder: Path) -> list[str]:
    """The first file of each model below `folder` that has all its parts."""
    files = models_among(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    return [file for file in files if all((folder / part).is_file() for part in parts_of(file))]


def _target(name: str) -> Path | HubName | ollama.Manifest:
    if not name.strip():
        raise ModelError("the model name is empty; give a GGUF file or a Hugging Face name, user/repo[:quant]")
    # os.path, because pathlib raises for an unknown ~user and for a name that is too long.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if not os.path.isfile(path) and (manifest := ollama.find(name)):  # noqa: PTH113
        return manifest
    hub_name = parse_name(name)
    if hub_name and not os.path.exists(path):  # noqa: PTH110
        return hub_name
    if not hub_name and name.startswith(("http://", "https://", "hf.co/", "huggingface.co/")):
        raise ModelError(f"{name} is not a model name; write user/repo[:quant], or download the file and give its path")
    first = path.parent / parts_of(path.name)[0]  # llama.cpp opens a split model by its first part
    return first if path.is_file() and first.is_file() else path


def _folders(name: HubName, repos: list[tuple[str, Path]]) -> list[Path]:
    return [folder for repo, folder in repos if repo.lower() == name.repo.lower()]


def _in_ollama(name: HubName) -> ollama.Manifest | None:
    return ollama.find(f"hf.co/{name.repo}:{name.quant or 'latest'}")


def _cached(name: HubName) -> Path | None:
    complete: dict[str, Path] = {}
    for folder in _folders(name, hub.snapshots() + lmstudio.repos()):
        for file in complete_models(folder):
            complete.setdefault(file, folder / file)
    if chosen := choose(list(complete), name.quant):
        return complete[chosen]
    if manifest := _in_ollama(name):
        with suppress(ModelError):
            return manifest.model()
    quant = quants.find(name.quant)
    return path if quant and (path := _converted_path(name.repo, quant)).is_file() else None


def _fetch(name: HubName, on_download: OnProgress | None) -> Path:
    _remove_abandoned(name.repo)  # first, since it makes room
    if quants.find(name.quant) == quants.DEFAULT and _cached_checkpoint(name):
        return _convert(name, [], on_download)
    try:  # even with the checkpoint on disk, since the repository may have its own file of this type
        files = hub.list_files(name.repo)
    except hub.Unavailable:
        if not _cached_checkpoint(name):
            raise
        files = []
    if not (models := models_among(files)):
        return _convert(name, files, on_download)
    if not (chosen := choose(models, name.quant)):
        offered = ", ".join(sorted({quant_of(file) for file in models}))
        raise ModelError(f"{name.repo} has no {name.quant}; choose one of {offered}")
    return _download(name.repo, files, chosen, on_download)


def _download(repo: str, files: list[str], model: str, on_download: OnProgress | None) -> Path:
    """Its projector comes first, so that a model on disk has that too."""
    wanted = [*filter(None, [projector_among(files, model, are_one_family=True)]), *parts_of(model)]
    check_room(repo, need := hub.need_for(repo, wanted))
    what = model + " and its projector" * (len(wanted) > len(parts_of(model)))
    log.info("downloading %s from %s, %s", what, repo, spoken_size(need.n_bytes))
    return hub.download(repo, wanted, on_download) / model


def _convert(name: HubName, files: list[str], on_download: OnProgress | None) -> Path:
    """`files` are the repository's, and are needed only if its checkpoint is not on disk."""
    repo, cached = name.repo, _cached_checkpoint(name)
    if not cached and (checkpoint.CONFIG not in files or not {checkpoint.WEIGHTS, checkpoint.INDEX} & set(files)):
        raise ModelError(f"{repo} has no GGUF or safetensors model; look for a repository whose name ends in GGUF")
    quant = quants.require(repo, name.quant)
    folder = cached or hub.download(repo, [file for file in checkpoint.SMALL_FILES if file in files])
    conversion = Conversion(folder, repo, quant)  # before gigabytes of weights
    missing = [] if cached else checkpoint.weight_files(folder)
    need = hub.need_for(repo, missing)
    check_room(repo, need, Need(converted_folder(), conversion.n_bytes, "SFI_GGUF_CACHE"))
    if missing:
        sizes = spoken_size(need.n_bytes), spoken_size(conversion.n_bytes)
        log.info("downloading %s, %s, to convert it to %s", repo, *sizes)
        hub.download(repo, missing, on_download)
    return conversion.write(_converted_path(repo, quant), on_download)


def _cached_checkpoint(name: HubName) -> Path | None:
    return next(filter(checkpoint.is_complete, _folders(name, hub.snapshots())), None)


def _remove_abandoned(repo: str) -> None:
    hub.remove_abandoned(repo)
    for folder in converted_folder().glob("*"):
        remove_abandoned(folder)


def cache_folder() -> Path:
    """Where converted models, the prompt cache and the last chats go. It may not exist yet."""
    chosen = os.environ.get("SFI_GGUF_CACHE") or platformdirs.user_cache_dir("sfi-gguf", appauthor=False)
    return Path(chosen).expanduser().absolute()


def converted_folder() -> Path:
    return cache_folder() / f"converted-v{FORMAT_VERSION}"


def converted_models() -> Iterator[tuple[HubName, Path]]:
    for path in converted_folder().glob("*/*.gguf"):
        model, _, quant = path.stem.rpartition("-")
        if quant in quants.OFFERED and (name := parse_name(f"{path.parent.name}/{model}:{quant}")):
            yield name, path


def _converted_path(repo: str, quant: str) -> Path:
    return converted_folder() / f"{repo}-{quant}.gguf"
