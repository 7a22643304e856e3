"""`sfi-gguf rm`: delete a downloaded model, or a chat."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from sfi_gguf.cli import options
from sfi_gguf.cli.terminal import note, printable, size
from sfi_gguf.errors import ModelError

if TYPE_CHECKING:
    from sfi_gguf.models.catalog import LocalModel


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "rm",
        help="delete a model or a chat",
        description="Delete models that were downloaded or converted, or chats. Ollama's and LM Studio's are left.",
    )
    parser.add_argument("names", nargs="+", metavar="NAME", help="one or more from `sfi-gguf list` or `sfi-gguf cache`")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from sfi_gguf.cli import leftovers
    from sfi_gguf.cli.repl import recent, traces

    chats = [path for path in recent.chats() if path.parent.name in args.names]
    names = dict.fromkeys(path.parent.name for path in chats)
    # A typo in any name deletes nothing.
    models = dict.fromkeys(_find(name) for name in args.names if name not in names)
    leftovers.remove()
    if chats:
        with recent.lock():
            traces.delete(chats)
    for name in names:
        print(printable(f"Deleted the chat {name}."))
    for model in models:
        _delete(model)
        print(printable(f"Deleted {model.name}, {size(model.n_bytes)}."))
        if model.store == "converted":
            note(f"`hf cache rm model/{model.name.partition(':')[0]}` deletes the files that it was made from")


def _find(name: str) -> LocalModel:
    from sfi_gguf.models import find_local, local_models

    models, path = local_models(), find_local(name)
    found = [model for model in models if model.name == name]
    if not found and len(tagged := [m.name for m in models if m.name.lower().startswith(f"{name.lower()}:")]) > 1:
        raise ModelError(f"{name} could be {' or '.join(tagged)}; give one of those")
    if not (found := found or [model for model in models if model.path == path]):
        cause = "is a file of your own; delete it yourself" if path else "is not here; see `sfi-gguf list`"
        raise ModelError(f"{name} {cause}")
    if (model := found[0]).store == "Ollama":
        raise ModelError(f"{name} is Ollama's; run `ollama rm {model.name}`")
    if model.store not in ("Hugging Face", "converted"):
        raise ModelError(f"{name} is {model.store}'s; delete it there")
    return model


def _delete(model: LocalModel) -> None:
    """With its projector, unless another model has that too."""
    from sfi_gguf.models import local_models
    from sfi_gguf.models.locate import projector_of
    from sfi_gguf.models.names import parts_of

    files = [model.path.with_name(part) for part in parts_of(model.path.name)]
    others = (projector_of(other.path) for other in local_models() if other.path != model.path)
    if (projector := projector_of(model.path)) and _in_any_revision(projector) not in map(_in_any_revision, others):
        files.append(projector)
    for file in files:
        if model.store == "Hugging Face":
            _delete_from_hub_cache(file)
        else:
            file.unlink()


def _in_any_revision(file: Path | None) -> str:
    return re.sub(r"/snapshots/[^/]+/", "/", file.as_posix()) if file else ""


def _delete_from_hub_cache(file: Path) -> None:
    """Each revision has a link to a blob, or on Windows a copy. A blob goes with its last link."""
    snapshots = next(parent for parent in reversed(file.parents) if parent.match("models--*/snapshots"))
    name = Path(*file.relative_to(snapshots).parts[1:])
    links = [revision / name for revision in snapshots.iterdir() if revision.is_dir()]
    blobs = {link.resolve() for link in links if link.is_symlink()}
    for link in links:
        link.unlink(missing_ok=True)
    for blob in blobs - {other.resolve() for other in snapshots.rglob("*")}:
        if blob.parent == (snapshots.parent / "blobs").resolve():
            blob.unlink(missing_ok=True)
