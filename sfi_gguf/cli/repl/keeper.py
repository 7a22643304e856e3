"""Saves one run's chat.

Messages are saved after every turn. The KV can be gigabytes, so it is saved only on leaving; after a kill the prompt
cache has the long parts.
"""

import argparse
import copy
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from sfi_gguf.chat import storage
from sfi_gguf.chat.conversation import Conversation, forget_cached, save_kv, texts_in
from sfi_gguf.chat.events import Message
from sfi_gguf.cli.repl import recent, traces, typed
from sfi_gguf.cli.terminal import note
from sfi_gguf.errors import StateError


class Keeper:
    """`once` is for a single answer, of which only the last is kept: a script makes many.

    A reopened chat is saved where it was. If another run has changed it meanwhile, this one goes on in a copy.
    """

    def __init__(self, args: argparse.Namespace, *, once: bool) -> None:
        self._args = args
        self._once = once and not args.resume
        self._with_kv = not args.no_cache and not self._once
        self._warned = False
        self.options: dict[str, Any] = {}  # that /set and /think have changed
        self._seen: list[Message] | None = None  # what this run knows to be in its chat's file
        self.restart()

    def restart(self) -> None:
        """What follows is another chat."""
        self._take_new_path()
        self._texts: set[str] = set()  # of the chat, as it was last saved or loaded
        self.has_saved = False

    def reopen(self, earlier: Path, conversation: Conversation) -> None:
        """What follows goes on from `conversation`, which has just been loaded from `earlier`."""
        self.restart()
        self._texts = texts_in(conversation)
        if earlier.parent.parent == recent.folder() and not (self._once or recent.is_once(earlier)):
            self._path, self._seen = earlier, copy.deepcopy(conversation.messages)

    def save(self, conversation: Conversation) -> None:
        """What the chat no longer holds is forgotten."""
        try:
            recent.folder().mkdir(0o700, parents=True, exist_ok=True)
            try:
                with recent.lock():
                    self._save(conversation, in_place=self._in_file() == self._seen)
            except recent.Busy:  # its holder is suspended, and may write when it wakes
                self._save(conversation, in_place=self._seen is None)
        except (OSError, StateError) as error:
            self._warn(f"--continue will not find this chat: {error}")

    def save_options(self) -> None:
        if self._seen is not None:
            with suppress(OSError, recent.Busy), recent.lock():
                if self._path.exists():
                    recent.save_options(self._path, self.options)

    def forget(self, texts: set[str], conversation: Conversation) -> None:
        """For texts that the user has deleted from elsewhere than this chat's file."""
        if deleted := texts - (staying := texts_in(conversation)):
            with recent.lock():
                forget_cached(conversation, traces.forget(deleted, staying=staying))

    def leave(self, conversation: Conversation) -> None:
        """Saves the KV, which only the last chat keeps. That takes long, so other runs are not locked out meanwhile."""
        if not (self._with_kv and self.has_saved and self._in_file() == self._seen):
            return
        with suppress(OSError, recent.Busy):
            os.utime(self._path)  # so that it is the one to continue
            save_kv(conversation, self._path)
            with recent.lock():
                self._settle_kv(conversation.messages)

    def typed_before(self) -> list[str]:
        with suppress(OSError):
            return [entry.text for entry in typed.read(recent.folder() / typed.NAME)]
        return []

    def add_typed(self, text: str) -> None:
        with suppress(OSError, recent.Busy), recent.lock():
            recent.folder().mkdir(0o700, parents=True, exist_ok=True)
            typed.append(recent.folder() / typed.NAME, typed.Entry(self._path.parent.name, text))

    def _save(self, conversation: Conversation, *, in_place: bool) -> None:
        if not in_place:
            note("another run has changed or locked this chat, so it goes on in a copy")
            self._take_new_path()
        texts = texts_in(conversation)
        if deleted := self._texts - texts:  # first, so that after a kill the text is still there to delete
            forget_cached(conversation, traces.forget(deleted, staying=texts, chat=self._path))
        recent.save_flags(self._path, self._args, self.options)
        conversation.save(self._path, kv=False)
        self._seen, self._texts, self.has_saved = copy.deepcopy(conversation.messages), texts, True
        for other in recent.chats() if self._once else ():
            if recent.is_once(other) and other != self._path:
                with suppress(OSError):
                    traces.remove_folder(other)

    def _settle_kv(self, messages: list[Message]) -> None:
        """While the KV was written, another run may have deleted the chat or some of its text."""
        if not self._path.exists():
            traces.remove_folder(self._path)
        elif (self._in_file() or [])[: len(messages)] != messages:
            storage.kv_path(self._path).unlink(missing_ok=True)
        elif storage.kv_path(self._path).exists():
            for other in set(recent.chats()) - {self._path}:
                with suppress(OSError):
                    storage.kv_path(other).unlink()

    def _take_new_path(self) -> None:
        self._path = recent.path_of(f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}", once=self._once)
        self._seen = None

    def _in_file(self) -> list[Message] | None:
        with suppress(StateError):
            return storage.read(self._path).messages
        return None

    def _warn(self, text: str) -> None:
        if not self._warned:
            self._warned = True
            note(text)
