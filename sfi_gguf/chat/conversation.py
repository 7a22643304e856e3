"""`Conversation`: a list of messages that a model adds to."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import weakref
from collections.abc import Iterable
from datetime import date
from functools import partial
from pathlib import Path

from typing_extensions import Self, Unpack

from sfi_gguf.chat import storage
from sfi_gguf.chat.document import Document, File, attach
from sfi_gguf.chat.events import Message, Result
from sfi_gguf.chat.messages import checked_messages
from sfi_gguf.chat.model import Model, responder_of
from sfi_gguf.chat.options import Options, checked
from sfi_gguf.chat.reply import Channel, OnProgress, Reply
from sfi_gguf.chat.responder import ConversationState
from sfi_gguf.errors import InputError, ModelError, SfiError
from sfi_gguf.kv import kv_file

_log = logging.getLogger("sfi_gguf")
_SETTLE = 5.0  # seconds to wait for a cancelled reply to end


class Conversation:
    """A chat with a model. Each turn reads only what has changed since the last.

    Args:
        model: A `Model` to share, or the name of one to load for this conversation alone.
        system: A system message to put first.
        messages: A history to go on from, as in OpenAI's chat API.
        **options: The defaults for each reply.

    Attributes:
        options: Edit them freely.
    """

    def __init__(
        self,
        model: Model | str | os.PathLike[str],
        *,
        system: str | None = None,
        messages: Iterable[Message] = (),
        **options: Unpack[Options],
    ) -> None:
        self.options = checked(options)
        self._messages = copy.deepcopy([*([{"role": "system", "content": system}] if system else []), *messages])
        checked_messages(self._messages)
        # The messages whose text the KV may hold: in memory, and in the saved file.
        self._in_context: list[Message] = []
        self._in_file: list[Message] = []
        self._owns_model = not isinstance(model, Model)
        self.model = model if isinstance(model, Model) else Model(model)
        self._state = ConversationState()
        self._responder = responder_of(self.model)
        self._worker = self._responder.worker
        self._channels: set[Channel] = set()
        self._release = weakref.finalize(self, self._worker.post, partial(self._responder.release, self._state))

    @property
    def messages(self) -> list[Message]:
        """Edit it freely between replies. A turn is added when its reply ends; this waits for a cancelled one."""
        self._settle()
        return self._messages

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        self._settle()
        self._messages = messages

    def stream(
        self,
        text: str | None = None,
        *,
        files: Iterable[File] = (),
        on_progress: OnProgress | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Sends a message, with the text of `files` before it. With neither, replies to `messages` as they stand.

        `on_progress(done, total)` counts the prompt's tokens as they are read, on the thread that reads the reply.
        A turn that fails, or is cancelled before its first word, leaves `messages` as they were.
        """
        if not isinstance(text, str | None):
            raise InputError(f"the message must be a string, not a {type(text).__name__}; give a list as `messages`")
        files = [files] if isinstance(files, str | os.PathLike | Document) else list(files)
        sent = [{"role": "user", "content": attach(files, text or "")}] if files or text is not None else []
        return self._turn(sent, options, on_progress, again=False)

    def ask(
        self,
        text: str | None = None,
        *,
        files: Iterable[File] = (),
        on_progress: OnProgress | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """`stream(...).result()`."""
        return self.stream(text, files=files, on_progress=on_progress, **options).result()

    def regenerate(self, *, on_progress: OnProgress | None = None, **options: Unpack[Options]) -> Reply:
        """Writes the last reply again. The old one stays if that fails."""
        return self._turn([], options, on_progress, again=True)

    def save(self, path: str | os.PathLike[str], *, kv: bool = True) -> None:
        """Writes the messages to `path`, and unless `kv` is False, the KV cache to `path` + ".kv".

        Raises:
            StateError: The messages could not be written. Failing to write the KV cache is only logged.
        """
        messages = checked_messages(self.messages)
        storage.write(path, storage.Saved(list(self._messages), self.model.name, self._state.today))
        beside = storage.kv_path(path)
        if kv and self._save_kv(beside, messages):
            self._state.saved_kv, self._in_file = beside, messages
        elif beside != self._state.saved_kv or not _starts_with(messages, self._in_file):
            with contextlib.suppress(OSError):
                beside.unlink()  # it holds text that the conversation does not

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: Model | str | os.PathLike[str] | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Opens what `save` wrote, with any model; by default the one that it was saved with.

        Raises:
            StateError: The file cannot be read.
        """
        saved = storage.read(path)
        if (model := model or saved.model) is None:
            raise ModelError(f"{path} names no model; give one")
        conversation = cls(model, messages=saved.messages, **options)
        conversation._state.saved_kv, conversation._state.today = storage.kv_path(path), saved.date
        conversation._in_file = checked_messages(saved.messages)
        return conversation

    def close(self) -> None:
        """Cancels its replies and frees its KV cache, and the model too if it was loaded for this conversation."""
        for channel in self._channels.copy():
            channel.cancel()
        self._release()
        if self._owns_model:
            self.model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _settle(self) -> None:
        for channel in self._channels.copy():
            if channel.cancelled.value:
                channel.ended.wait(_SETTLE)

    def _turn(self, sent: list[Message], options: Options, on_progress: OnProgress | None, *, again: bool) -> Reply:
        if not self._release.alive:
            raise ModelError("the conversation is closed; make a new one from its `messages`")
        chosen = checked({**self.options, **checked(options)})

        # On the worker, so that each of two turns sent at once sees the other whole.
        def write(channel: Channel) -> Result:
            history = list(self._messages)
            old = history.pop() if again and history and history[-1].get("role") == "assistant" else None
            shown = self._in_context = checked_messages(history + sent)
            if not (self._state.today and (old or any(message["role"] == "assistant" for message in shown))):
                self._state.today = date.today()
            result = self._responder.respond(shown, chosen, self._state, channel)
            if result.finish_reason != "cancelled" or result.text or result.reasoning or result.tool_calls:
                replaced = bool(self._messages) and self._messages[-1] is old
                self._messages[len(self._messages) - replaced :] = [*sent, result.message]
                self._in_context = [*shown, *checked_messages([result.message])]
            return result

        channel = self._worker.stream(write)
        self._channels -= {old for old in self._channels.copy() if old.ended.is_set()}
        self._channels.add(channel)
        return Reply(channel, on_progress, self.model)

    def _save_kv(self, path: Path, messages: list[Message]) -> bool:
        edited = None if _starts_with(messages, self._in_context) else messages
        earlier = self._state.saved_kv if _starts_with(messages, self._in_file) else None
        try:
            if self._worker.call(partial(self._responder.save, self._state, path, edited, checked(self.options))):
                return True
            if earlier and earlier != path and earlier.exists():
                kv_file.copy(earlier, path)
                return True
        except (OSError, SfiError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            _log.warning("the messages are saved, but not their KV cache (%s), so they will be read again", cause)
        return False


def _starts_with(messages: list[Message], start: list[Message]) -> bool:
    return messages[: len(start)] == start
