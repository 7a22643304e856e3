"""The chats that are kept, for --continue and /chats.

Each has a folder. Messages are saved after every turn. The KV can be gigabytes, so it is saved only on leaving; after a
kill the prompt cache has the long parts.
"""

import argparse
import json
import os
import secrets
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import platformdirs

from sfi_gguf.atomic import write_atomic
from sfi_gguf.chat import storage
from sfi_gguf.chat.attachments import Attachments
from sfi_gguf.chat.conversation import Conversation
from sfi_gguf.chat.storage import kv_path
from sfi_gguf.cli.terminal import note, shortened
from sfi_gguf.errors import InputError, SfiError, StateError
from sfi_gguf.models import cache_folder, find_local

_FOLDER, _CHAT, _FLAGS, _ONCE = "chats-v1", "chat.json", "flags.json", "-once"
# Without these the same messages would give another KV, or would not fit.
MODEL_FLAGS = {
    "ctx_size": int,
    "cache_type_k": str,
    "cache_type_v": str,
    "rope_scaling": str,
    "rope_scale": float,
    "yarn_orig_ctx": int,
    "chat_template_file": str,
}


def folder() -> Path:
    chosen = os.environ.get("SFI_GGUF_DATA") or platformdirs.user_data_dir("sfi-gguf", appauthor=False)
    return Path(os.path.expanduser(chosen)).absolute() / _FOLDER  # noqa: PTH111  pathlib raises for an unknown ~user


def folders() -> list[Path]:
    """That, and where the first release kept them."""
    return list(dict.fromkeys([folder(), cache_folder() / _FOLDER]))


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
    with tempfile.TemporaryDirectory(prefix=".", dir=new.parent) as drafts:
        draft = Path(drafts, new.name)
        (shutil.copytree if old.is_dir() else shutil.copy2)(old, draft)
        draft.rename(new)
    (shutil.rmtree if old.is_dir() else os.unlink)(old)


def chats(*, with_once: bool = True) -> list[Path]:
    """The last first."""
    times = {}
    for path in (path for each in folders() for path in each.glob(f"*/{_CHAT}")):
        with suppress(OSError):
            if with_once or not _is_once(path):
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
    """Fills in those of the chat's flags that were not given again."""
    if chat.parent.parent not in folders():
        return
    with suppress(OSError, ValueError, TypeError):
        flags = dict(json.loads(chat.with_name(_FLAGS).read_bytes()))
        for name, kind in MODEL_FLAGS.items():
            if getattr(args, name) is None and isinstance(flags.get(name), kind):
                setattr(args, name, flags[name])


def _is_once(chat: Path) -> bool:
    return chat.parent.name.endswith(_ONCE)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


class Keeper:
    """Saves one run's chat. `once` is for a single answer, of which only the last is kept: a script makes many.

    A reopened chat is saved where it was. If another run has saved there meanwhile, this one goes on in a copy.
    """

    def __init__(self, args: argparse.Namespace, *, once: bool) -> None:
        self._args = args
        self._once = once and not args.resume
        self._with_kv = not args.no_cache and not self._once
        self._warned = False
        self.restart()

    def restart(self, earlier: Path | None = None) -> None:
        """What follows is another chat, which may go on from `earlier`."""
        if earlier and earlier.parent.parent == folder() and not (self._once or _is_once(earlier)):
            self._path = earlier
        else:
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}{_ONCE * self._once}"
            self._path = folder() / name / _CHAT
        self._seen = _stamp(self._path)
        self.has_saved = False

    def save(self, conversation: Conversation) -> None:
        if _stamp(self._path) != self._seen:
            self.restart()
        try:
            folder().mkdir(0o700, parents=True, exist_ok=True)
            write_atomic(self._path.with_name(_FLAGS), json.dumps(self._flags()).encode())
            conversation.save(self._path, kv=False)
        except (OSError, StateError) as error:
            self._warn(f"--continue will not find this chat: {error}")
            return
        self._seen, self.has_saved = _stamp(self._path), True
        for other in chats() if self._once else ():
            if _is_once(other) and other != self._path:
                shutil.rmtree(other.parent, ignore_errors=True)

    def save_kv(self, conversation: Conversation) -> None:
        """Only the last chat keeps its KV."""
        if not (self._with_kv and self.has_saved and _stamp(self._path) == self._seen):
            return
        try:
            conversation.save(self._path)
        except StateError as error:
            self._warn(f"--continue may read the chat again: {error}")
            return
        for other in chats():
            if other != self._path and kv_path(self._path).exists():
                with suppress(OSError):
                    kv_path(other).unlink()

    def _flags(self) -> dict[str, object]:
        flags = {name: getattr(self._args, name) for name in MODEL_FLAGS}
        if template := self._args.chat_template_file:
            flags["chat_template_file"] = str(Path(template).absolute())
        return flags

    def _warn(self, text: str) -> None:
        if not self._warned:
            self._warned = True
            note(text)
