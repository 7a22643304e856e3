"""All use of huggingface_hub: its cache, its requests, and its errors as one-line causes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from filelock import FileLock
from huggingface_hub import constants, errors
from tqdm import tqdm

from sfi_gguf.errors import ModelError
from sfi_gguf.models.disk import Need
from sfi_gguf.models.progress import OnProgress, quiet


class Unavailable(ModelError):
    """A request or a download failed."""


def cache_folders() -> list[Path]:
    """llama.cpp downloads into Hugging Face's cache too, or into one of the same layout at LLAMA_CACHE."""
    return [Path(folder) for folder in dict.fromkeys([constants.HF_HUB_CACHE, os.environ.get("LLAMA_CACHE")]) if folder]


def snapshots() -> list[tuple[str, Path]]:
    """The repository and the folder of each revision on disk, newest first. Makes no request."""
    folders = [path for root in cache_folders() for path in root.glob("models--*/snapshots/*") if path.is_dir()]
    folders.sort(key=lambda folder: folder.stat().st_mtime, reverse=True)
    return [(folder.parts[-3].removeprefix("models--").replace("--", "/"), folder) for folder in folders]


def list_files(repo: str) -> list[str]:
    with _explained(repo):
        return list(huggingface_hub.list_repo_files(repo))


def need_for(repo: str, files: list[str]) -> Need:
    """The room that `download` would take. It asks for the sizes only."""
    with _explained(repo):
        found = [huggingface_hub.hf_hub_download(repo, file, dry_run=True) for file in files]
    return Need(Path(constants.HF_HUB_CACHE), sum(f.file_size or 0 for f in found if f.will_download), "HF_HUB_CACHE")


def remove_abandoned(repo: str) -> None:
    """Deletes what killed downloads left. Its writer holds a blob's lock, and only ETAG.incomplete is ever resumed."""
    root, folder = Path(constants.HF_HUB_CACHE), f"models--{repo.replace('/', '--')}"
    for part in (root / folder / "blobs").glob("*.*.incomplete"):
        lock = root / ".locks" / folder / f"{part.name.partition('.')[0]}.lock"
        with suppress(OSError, NotImplementedError), FileLock(lock, timeout=0):
            part.unlink()


def download(repo: str, files: list[str], on_progress: OnProgress | None = None) -> Path:
    """Returns the folder that the names in `files` are relative to."""
    bar = _bar_class(on_progress)
    with _explained(repo):
        paths = [Path(huggingface_hub.hf_hub_download(repo, file, tqdm_class=bar)) for file in files]
    return paths[0].parents[files[0].count("/")]


def _bar_class(on_progress: OnProgress | None) -> Any:
    """huggingface_hub tells its progress only to a progress bar, so this one draws nothing and passes it on."""

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # no thread

        def __init__(self, *, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, disable=True)
            self._written = self._received = initial

        def update(self, n: float | None = 1) -> None:
            self._written += int(n or 0)
            self._report()

        def update_transfer(self, n: float | None = 1) -> None:
            """Xet writes in large bursts, long after the bytes arrive. With this method it makes no second bar."""
            self._received += int(n or 0)
            self._report()

        def set_postfix_str(self, *_: Any, **__: Any) -> None:
            pass

        set_transfer_postfix_str = set_postfix_str

        def _report(self) -> None:
            if on_progress and self.total:
                on_progress(int(min(max(self._written, self._received), self.total)), int(self.total))

    return Bar


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except Exception as error:  # the transport's exception classes differ between versions of huggingface_hub
        raise Unavailable(_cause(repo, error)) from error


def _cause(repo: str, error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated; accept its terms at https://huggingface.co/{repo} and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        return f"{repo} is neither a file nor a Hugging Face repository; check the name, or set HF_TOKEN if private"
    if status in (401, 403):
        return f"Hugging Face refused access to {repo} (HTTP {status}); check the name, HF_TOKEN and your proxy"
    if status is not None:
        return f"Hugging Face answered HTTP {status} for {repo}; try again later"
    if constants.HF_HUB_OFFLINE:
        return f"{repo} is not on disk, and HF_HUB_OFFLINE is set; unset it to download the model"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return f"cannot save {repo} in {constants.HF_HUB_CACHE}: {error.strerror}; set HF_HOME to use another folder"
    detail = str(error).partition("\n")[0][:120] or type(error).__name__
    return f"{repo} is not on disk, and Hugging Face cannot be reached ({detail}); check the connection"
