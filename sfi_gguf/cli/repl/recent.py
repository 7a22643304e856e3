"""The recent chats, for --continue.

Each run of `chat` writes to a folder of its own, so two at once never touch the same file. Messages are saved after
every turn. The KV can be gigabytes, so it is saved only on leaving; after a kill the prompt cache has the long parts.
"""

import argparse
import json
import os
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path

from sfi_gguf.atomic import write_atomic
from sfi_gguf.chat import storage
from sfi_gguf.chat.conversation import Conversation
from sfi_gguf.chat.events import Message
from sfi_gguf.chat.storage import kv_path
from sfi_gguf.cli.terminal import note
from sfi_gguf.errors import InputError, StateError
from sfi_gguf.models import cache_folder

MAX_CHATS = 20
_CHAT, _FLAGS, _ONCE = "chat.json", "flags.json", "-once"
# Without these the same messages would give another KV, or would not fit.
_KEPT_FLAGS = {
    "ctx_size": int,
    "cache_type_k": str,
    "cache_type_v": str,
    "rope_scaling": str,
    "rope_scale": float,
    "yarn_orig_ctx": int,
    "chat_template_file": str,
}


def folder() -> Path:
    return cache_folder() / "chats-v1"


def chats() -> list[Path]:
    """The last first."""
    times = {}
    for path in folder().glob(f"*/{_CHAT}"):
        with suppress(OSError):
            times[path] = path.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def last() -> Path:
    if found := chats():
        return found[0]
    raise InputError("there is no chat to continue; start one without --continue")


def saved_path(name: str) -> Path:
    """The file for /save and /load. `sfi-gguf cache` lists the names of the recent chats."""
    if recent := [path for path in chats() if path.parent.name == name]:
        return recent[0]
    name = os.path.expanduser(name)  # noqa: PTH111  pathlib raises for an unknown ~user
    return Path(name if Path(name).suffix or Path(name).is_file() else f"{name}.json")


def restore_flags(chat: Path, args: argparse.Namespace) -> None:
    """Fills in those of the chat's flags that were not given again."""
    if chat.parent.parent != folder():
        return
    with suppress(OSError, ValueError, TypeError):
        flags = dict(json.loads(chat.with_name(_FLAGS).read_bytes()))
        for name, kind in _KEPT_FLAGS.items():
            if getattr(args, name) is None and isinstance(flags.get(name), kind):
                setattr(args, name, flags[name])


def _carried_on(paths: list[Path]) -> set[Path]:
    """Those chats that a later one starts with, message for message. `paths` has the last first."""
    carried = set()
    later: list[list[Message]] = []
    for path in paths:
        with suppress(StateError):
            messages = storage.read(path).messages
            if any(other[: len(messages)] == messages for other in later):
                carried.add(path)
            else:
                later.append(messages)
    return carried


class Keeper:
    """Saves one run's chat. `once` is for a single answer: a script's many must not push out the real chats."""

    def __init__(self, args: argparse.Namespace, *, once: bool) -> None:
        self._flags = {name: getattr(args, name) for name in _KEPT_FLAGS}
        if args.chat_template_file:
            self._flags["chat_template_file"] = str(Path(args.chat_template_file).absolute())
        self._once = once and not args.resume
        self._with_kv = not args.no_cache and not self._once
        self._warned = False
        self.restart()

    def restart(self, earlier: Path | None = None) -> None:
        """What follows is another chat, which may go on from `earlier`."""
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}{_ONCE * self._once}"
        self._path = folder() / name / _CHAT
        self._earlier = earlier

    @property
    def has_saved(self) -> bool:
        return self._path.exists()

    def save(self, conversation: Conversation) -> None:
        try:
            if is_new := not self.has_saved:
                folder().mkdir(0o700, parents=True, exist_ok=True)
                write_atomic(self._path.with_name(_FLAGS), json.dumps(self._flags).encode())
            conversation.save(self._path, kv=False)
        except (OSError, StateError) as error:
            self._warn(f"--continue will not find this chat: {error}")
        else:
            self._inherit_kv()
            if is_new:
                self._prune()

    def save_kv(self, conversation: Conversation) -> None:
        """Only the last chat keeps its KV."""
        if not (self._with_kv and self.has_saved):
            return
        try:
            conversation.save(self._path)
        except StateError as error:
            self._warn(f"--continue may read the chat again: {error}")
            return
        self._inherit_kv()  # if there has been no turn since
        for other in chats():
            if other != self._path and kv_path(self._path).exists():
                with suppress(OSError):
                    kv_path(other).unlink()

    def _inherit_kv(self) -> None:
        """The earlier KV is a prefix of ours, so it still serves after a kill. A link takes no room."""
        if self._earlier and self._with_kv:
            with suppress(OSError):
                os.link(kv_path(self._earlier), kv_path(self._path))

    def _prune(self) -> None:
        peers = [path for path in chats() if path.parent.name.endswith(_ONCE) == self._once and path != self._path]
        n_kept = 0 if self._once else MAX_CHATS - 1
        if 0 < n_kept < len(peers):  # reopening one chat many times must not push out the others
            peers.sort(key=_carried_on([self._path, *peers]).__contains__)
        for path in peers[n_kept:]:
            shutil.rmtree(path.parent, ignore_errors=True)

    def _warn(self, text: str) -> None:
        if not self._warned:
            self._warned = True
            note(text)
