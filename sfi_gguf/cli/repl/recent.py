"""The chats that are kept, for --continue and /chats. Each has a folder."""

import argparse
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
from filelock import Timeout

from sfi_gguf.atomic import locked, temporary_for, write_atomic
from sfi_gguf.chat import storage
from sfi_gguf.chat.attachments import Attachments
from sfi_gguf.chat.options import NUMBERS, checked
from sfi_gguf.cli.terminal import shortened
from sfi_gguf.errors import InputError, SfiError, StateError
from sfi_gguf.models import cache_folder, find_local

_FOLDER, _CHAT, _FLAGS, _ONCE = "chats-v1", "chat.json", "flags.json", "-once"
_PATIENCE = 10.0  # seconds to wait for the lock
# Without these the same messages would give another KV, or would not fit.
MODEL_FLAGS = {
    "ctx_size": int,
    "cache_type_k": str,
    "cache_type_v": str,
    "rope_scaling": str,
    "rope_scale": float,
    "yarn_orig_ctx": int,
    "chat_template_file": str,
    "mmproj": str,
    "lora": str,
    "lora_scale": float,
}
_SETTABLE = (*NUMBERS, "reasoning")


class Busy(StateError):
    """Another run keeps the lock, as a suspended one may."""


def folder() -> Path:
    chosen = os.environ.get("SFI_GGUF_DATA") or platformdirs.user_data_dir("sfi-gguf", appauthor=False)
    return Path(os.path.expanduser(chosen)).absolute() / _FOLDER  # noqa: PTH111  pathlib raises for an unknown ~user


def folders() -> list[Path]:
    """That, and where the first release kept them."""
    return list(dict.fromkeys([folder(), cache_folder() / _FOLDER]))


@contextmanager
def lock() -> Iterator[None]:
    """For whatever changes a kept chat or the typed history. It is held only for a moment."""
    try:
        with locked(folder().with_suffix(".lock"), _PATIENCE):
            yield
    except Timeout:
        raise Busy("another run of sfi-gguf is changing the chats; let it go on or end it, and try again") from None


def move_out_of_cache() -> None:
    """What is not moved is still found where it is."""
    if os.environ.get("SFI_GGUF_DATA") and not os.environ.get("SFI_GGUF_CACHE"):
        return  # a folder for one run, as a test's is, must not take the user's chats with it
    for old in (path for each in folders()[1:] for path in each.glob("*")):
        with suppress(OSError):
            if not (folder() / old.name).exists():
                folder().mkdir(0o700, parents=True, exist_ok=True)
                _move(old, folder() / old.name)


def _move(old: Path, new: Path) -> None:
    """To another disk it is a copy, which a full disk or Ctrl-C may cut short. So it gets its name last."""
    with suppress(OSError):
        old.rename(new)
        return
    with temporary_for(new) as temporary:
        (shutil.copytree if old.is_dir() else shutil.copy2)(old, temporary)
        temporary.rename(new)
    (shutil.rmtree if old.is_dir() else os.unlink)(old)


def chats(*, with_once: bool = True) -> list[Path]:
    """The last first."""
    times = {}
    for path in (path for each in folders() for path in each.glob(f"[!.]*/{_CHAT}")):
        with suppress(OSError):
            if with_once or not is_once(path):
                times[path] = path.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def last() -> Path:
    """A single answer counts only if there is no chat."""
    if found := chats(with_once=False) or chats():
        return found[0]
    raise InputError("there is no chat to continue; start one without --continue")


def last_model() -> str | None:
    """That of the last chat or single answer, if it is still on this machine."""
    with suppress(SfiError, OSError):
        for path in chats()[:1]:
            if (name := storage.read(path).model) and find_local(name):
                return name
    return None


def title(chat: Path) -> str:
    """Its first question, and its first file."""
    try:
        saved = storage.read(chat)
    except StateError:
        return "(damaged)"
    for message in saved.messages:
        if message["role"] == "user":
            placed, words = Attachments(saved.documents).split(message)
            files = f" ({shortened(placed[0].document.name, 30)}{', ...' * (len(placed) > 1)})" if placed else ""
            return (shortened(last_paragraph(words), 50) + files).strip()
    return "(empty)"


def last_paragraph(words: str) -> str:
    """A question follows what was pasted, and in the first release's chats, the files."""
    return words.strip().rpartition("\n\n")[2]


def last_used(chat: Path) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(chat.stat().st_mtime))


def saved_path(name: str) -> Path:
    """The file for /save and /load. `sfi-gguf cache` lists the names of the chats that are kept."""
    given = Path(name)
    has_moved = given.name == _CHAT and given.parent.parent.name == _FOLDER and not os.path.lexists(name)
    if recent := [path for path in chats() if path.parent.name == (given.parent.name if has_moved else name)]:
        return recent[0]
    path = storage.expanded(name)
    return path if path.suffix or os.path.isfile(path) else Path(f"{path}.json")  # noqa: PTH113  a long name raises


def restore_flags(chat: Path, args: argparse.Namespace) -> None:
    """Gives `args` the chat's preset and flags, but for those that were given again. They beat the settings."""
    flags = _flags_of(chat)
    if not args.preset and isinstance(preset := flags.get("preset"), str) and preset in args.settings.presets:
        args.settings.take(preset, args, args.given)
        has_new_preset = False
    else:
        has_new_preset = args.preset not in (None, flags.get("preset"))
    for name, kind in () if has_new_preset else MODEL_FLAGS.items():
        if name not in args.given and isinstance(flags.get(name), kind):
            setattr(args, name, flags[name])


def kept_options(chat: Path) -> dict[str, Any]:
    """What /set and /think changed in it. None stands for the model's default."""
    with suppress(InputError, AttributeError):
        options = {name: value for name, value in _flags_of(chat).get("options", {}).items() if name in _SETTABLE}
        checked(options)
        return options
    return {}


def save_flags(chat: Path, args: argparse.Namespace, options: Mapping[str, Any]) -> None:
    flags = {name: getattr(args, name) for name in (*MODEL_FLAGS, "preset")}
    for name in ("chat_template_file", "lora", "mmproj"):
        if flags[name] and os.path.exists(flags[name]):  # noqa: PTH110
            flags[name] = str(Path(flags[name]).absolute())
    write_atomic(chat.with_name(_FLAGS), json.dumps(flags | {"options": options}).encode())


def save_options(chat: Path, options: Mapping[str, Any]) -> None:
    write_atomic(chat.with_name(_FLAGS), json.dumps(_flags_of(chat) | {"options": options}).encode())


def _flags_of(chat: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        if chat.parent.parent in folders():
            return dict(json.loads(chat.with_name(_FLAGS).read_bytes()))
    return {}


def path_of(name: str, *, once: bool) -> Path:
    return folder() / (name + _ONCE * once) / _CHAT


def is_once(chat: Path) -> bool:
    return chat.parent.name.endswith(_ONCE)
