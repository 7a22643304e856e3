"""The unfinished files that killed runs left in the cache and data folders. Most hold a user's text."""

from contextlib import suppress
from pathlib import Path

from sfi_gguf import atomic
from sfi_gguf.cli.model_options import eval_cache_folder, prompt_cache_folder
from sfi_gguf.cli.repl import recent
from sfi_gguf.models.locate import converted_folder


def sizes() -> list[int]:
    """In bytes, one for each."""
    return [bytes_in([temporary]) for folder in _folders() for temporary in atomic.abandoned(folder)]


def remove() -> None:
    for folder in _folders():
        atomic.remove_abandoned(folder)


def bytes_in(paths: list[Path]) -> int:
    """Of these files, and all in these folders."""
    found = {}
    for path in (path for each in paths for path in (each, *each.rglob("*"))):
        with suppress(OSError):
            if path.is_file():
                found[path.stat().st_ino or path] = path.stat().st_size  # chats can share a KV file
    return sum(found.values())


def _folders() -> list[Path]:
    found = [prompt_cache_folder(), eval_cache_folder(), *recent.folders()]
    for folder in (converted_folder(), *recent.folders()):
        with suppress(OSError):
            found += [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(".")]
    return found
