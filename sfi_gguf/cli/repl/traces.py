"""Where a chat's text lies besides its own file, and how it is removed from there.

Call `forget` and `delete` with `recent.lock()` held.
"""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from sfi_gguf.chat import storage
from sfi_gguf.chat.marks import marks_of, texts_of
from sfi_gguf.cli.model_options import prompt_cache_folder
from sfi_gguf.cli.repl import recent, typed
from sfi_gguf.engine.prompt_cache import PromptCache
from sfi_gguf.errors import StateError


def texts_in(chat: Path) -> set[str] | None:
    """None if it cannot be read."""
    with suppress(StateError):
        saved = storage.read(chat)
        return texts_of(saved.messages, saved.documents)
    return None


def forget(texts: set[str], *, staying: set[str], chat: Path | None = None) -> frozenset[str]:
    """Takes `texts` out of the prompt cache and the typed history, and returns the marks that went.

    What is in `staying` is left, and so is what a kept chat other than `chat` holds.
    """
    return _forget(marks_of(texts) - marks_of(staying), _gists(texts) - _gists(staying), [chat] if chat else [])


def delete(chats: Collection[Path]) -> None:
    """With all that was typed in them. Their files go last, so that after a kill they can be deleted again."""
    names = {chat.parent.name for chat in chats}
    entries = [entry for folder in recent.folders() for entry in typed.read(folder / typed.NAME)]
    marks, gists = frozenset[str](), {typed.gist(entry.text) for entry in entries if entry.chat in names}
    for texts in map(texts_in, chats):
        # A damaged chat may have held anything.
        marks |= PromptCache(prompt_cache_folder()).marks() if texts is None else marks_of(texts)
        gists |= _gists(texts or set())
    _forget(marks, gists, chats)
    for chat in chats:
        remove_folder(chat)


def remove_folder(chat: Path) -> None:
    """The KV goes first: without its messages, nothing would list it."""
    storage.kv_path(chat).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(chat.parent)


def _forget(marks: frozenset[str], gists: set[str], ignored: Collection[Path]) -> frozenset[str]:
    for other in recent.chats():
        if (marks or gists) and other not in ignored and (held := texts_in(other)):
            marks, gists = marks - marks_of(held), gists - _gists(held)
    PromptCache(prompt_cache_folder()).forget(marks)
    for folder in recent.folders():
        typed.remove(folder / typed.NAME, lambda entry: typed.gist(entry.text) in gists)
    return marks


def _gists(texts: set[str]) -> set[str]:
    return {typed.gist(text) for text in texts if len(text) <= typed.LONGEST}
