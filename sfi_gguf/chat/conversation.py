"""`Conversation`: a list of messages that a model adds to."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from typing_extensions import Self, Unpack

from sfi_gguf.atomic import remove_abandoned
from sfi_gguf.chat import storage
from sfi_gguf.chat.attachments import Attachments, is_shown
from sfi_gguf.chat.document import Document, File, checked_documents, read_files
from sfi_gguf.chat.events import Coverage, Message, Result
from sfi_gguf.chat.long.aside import Aside
from sfi_gguf.chat.long.reader import may_cut
from sfi_gguf.chat.long.shelf import Shelf
from sfi_gguf.chat.marks import marks_of, texts_of
from sfi_gguf.chat.messages import checked_messages, joined
from sfi_gguf.chat.model import Model, reader_of, responder_of
from sfi_gguf.chat.options import Options, checked
from sfi_gguf.chat.pace import Backlog
from sfi_gguf.chat.relay import Relay
from sfi_gguf.chat.reply import UNSTARTED, Channel, OnProgress, Reply
from sfi_gguf.chat.task import ConversationState, Task, View
from sfi_gguf.chat.tool_loop import tool_loop
from sfi_gguf.chat.typed import functions_of
from sfi_gguf.engine import kv_file
from sfi_gguf.errors import ContextError, InputError, ModelError, SfiError
from sfi_gguf.threads import to_thread

_log = logging.getLogger("sfi_gguf")
_SETTLE = 5.0  # seconds to wait for a cancelled reply to end


class _Sent(NamedTuple):
    documents: list[Document]
    words: str


class Conversation:
    """A chat with a model. Each turn reads only what has changed since the last.

    Args:
        model: A `Model` to share, or the name of one to load for this conversation alone.
        system: A system message to put first.
        messages: A history to go on from, as in OpenAI's chat API.
        documents: Those that are attached to that history, as `split` gave them.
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
        documents: Iterable[Document] = (),
        **options: Unpack[Options],
    ) -> None:
        self.options = checked(options)
        self._messages = copy.deepcopy([*([{"role": "system", "content": system}] if system else []), *messages])
        checked_messages(self._messages)
        self._attachments = Attachments(checked_documents(documents))
        self._last_tools: Sequence[Any] = ()
        # The messages whose text the KV may hold: in memory, where None is unknown, and in the saved file.
        self._in_context: list[Message] | None = []
        self._in_file: list[Message] = []
        self._owns_model = not isinstance(model, Model)
        self.model = model if isinstance(model, Model) else Model(model)
        self._state = ConversationState()
        self._responder = responder_of(self.model)
        self._scheduler = self._responder.scheduler
        self._channels: set[Channel] = set()
        self._queued: list[Channel] = []  # the model's replies that have not ended, or the relays that lead to them
        release = partial(self._responder.pool.slots.release, self._state)
        self._release = weakref.finalize(self, self._scheduler.post, release)

    @property
    def messages(self) -> list[Message]:
        """Edit it freely between replies. A turn is added when its reply ends; this waits for a cancelled one."""
        self._settle()
        return self._messages

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        self._settle()
        self._messages = messages

    def split(self, message: Message) -> tuple[list[Document], str]:
        """The documents that are attached to one of `messages`, and the rest of its content: the user's own words."""
        placed, words = self._attachments.split(checked_messages([message])[0])
        return [each.document for each in placed], words

    def stream(
        self,
        text: str | None = None,
        *,
        files: Iterable[File] = (),
        on_progress: OnProgress | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Sends a message, with `files` before it. With neither, replies to `messages` as they stand.

        A file that an earlier message has stays there, with its new text, and only what follows a change is read.
        `on_progress(done, total)` counts the prompt's tokens as they are read, on the thread that reads the reply.
        A turn that fails, or is cancelled before its first word, leaves `messages` as they were.
        """
        return self._turn(self._message(text, files), options, on_progress, again=False)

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
        return self._turn(None, options, on_progress, again=True)

    def resume(self, *, on_progress: OnProgress | None = None, **options: Unpack[Options]) -> Reply:
        """Goes on with a reply that was stopped or cut short. Its message grows, and the `Result` has what is new."""
        return self._turn(None, {**options, "continue_final_message": True}, on_progress, again=False)

    def read_ahead(
        self, files: Iterable[File], *, on_progress: OnProgress | None = None, **options: Unpack[Options]
    ) -> Reply:
        """Starts to read the files that the next message will have. It writes nothing, and adds no message.

        That message may be sent at any time: it goes on from what has been read.
        """
        sent, chosen = self._message("", files), self._chosen(options)
        return Reply(self._start(sent, chosen, only_reads=True), on_progress, self.model)

    def count_tokens(self, text: str | None = None, *, files: Iterable[File] = (), **options: Unpack[Options]) -> int:
        """Of the whole prompt that `stream` would make."""
        messages = checked_messages(self._with(self.messages, self._message(text, files)))
        documents = self._attachments.with_pictures(messages)
        return self.model.count_tokens(messages, documents=documents, **self._chosen(options))

    def save(self, path: str | os.PathLike[str], *, kv: bool = True) -> None:
        """Writes the messages and the tools to `path`, and unless `kv` is False, the KV cache to `path` + ".kv".

        Raises:
            StateError: The messages could not be written. Failing to write the KV cache is only logged.
        """
        messages = checked_messages(self.messages)
        documents, tools = self._attachments.with_pictures(self._messages), checked(self.options).get("tools")
        state, tools = self._state, tools or self._last_tools
        keys = [turn.key for turn in Shelf(messages, documents).turns] if state.picked or state.coverage else []
        picked = {key: state.picked[key] for key in keys if key in state.picked}
        way = state.way if documents else None
        coverage = {key: state.coverage[key] for key in keys if key in state.coverage}
        saved = storage.Saved(
            list(self._messages), self.model.name, state.today, documents, tools, way, picked, coverage
        )
        storage.write(path, saved)
        beside = storage.kv_path(path)
        if not _starts_with(messages, self._in_file):
            _remove(beside)  # at once, since it holds deleted text and the next takes long to write
        if not (kv and self._save_kv(beside, messages)) and beside != self._state.saved_kv:
            _remove(beside)  # it is another conversation's

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: Model | str | os.PathLike[str] | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Opens what `save` wrote, with any model; by default the one that it was saved with.

        Unless `tools` is given, it has the definitions of those that were saved, without their Python functions.

        Raises:
            StateError: The file cannot be read.
        """
        saved = storage.read(path, with_pictures=True)
        if (model := model or saved.model) is None:
            raise ModelError(f"{path} names no model; give one")
        remove_abandoned(storage.kv_path(path).parent, storage.expanded(path).name)
        if saved.tools:
            options.setdefault("tools", saved.tools)
        if saved.overflow:
            options.setdefault("overflow", saved.overflow)
        conversation = cls(model, messages=saved.messages, **options)
        conversation._attachments.add(saved.documents)
        conversation._state.saved_kv, conversation._state.today = storage.kv_path(path), saved.date
        conversation._state.way, conversation._state.picked = saved.overflow, dict(saved.picked)
        conversation._state.coverage = dict(saved.coverage)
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

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await to_thread(self.close)

    def _settle(self) -> None:
        for channel in self._channels.copy():
            if channel.cancelled.value:
                channel.ended.wait(_SETTLE)

    def _message(self, text: str | None, files: Iterable[File]) -> _Sent | None:
        if not isinstance(text, str | None):
            raise InputError(f"the message must be a string, not a {type(text).__name__}; give a list as `messages`")
        self._attachments.add(documents := self._responder.sight.readable(read_files(files)))
        return _Sent(documents, text or "") if documents or text is not None else None

    def _with(self, history: list[Message], sent: _Sent | None, unseen: Sequence[Document] = ()) -> list[Message]:
        if sent and sent.documents:
            checked_messages(history)  # it is about to be looked through
        return self._attachments.sent(history, *sent, unseen) if sent else history

    def _chosen(self, options: Options) -> Options:
        return checked({**self.options, **checked(options)})

    def _turn(self, sent: _Sent | None, options: Options, on_progress: OnProgress | None, *, again: bool) -> Reply:
        chosen = self._chosen(options)
        channel = self._start(sent, chosen, again=again)
        if functions_of(chosen):
            channel = tool_loop(
                channel, chosen, partial(self._start, None), lambda message: self._messages.append(message)
            )
            self._channels.add(channel)
        return Reply(channel, on_progress, self.model)

    def _start(self, sent: _Sent | None, options: Options, *, again: bool = False, only_reads: bool = False) -> Channel:
        """Each of two turns that are sent at once sees the other whole: its history is taken once that has ended."""
        if not self._release.alive:
            raise ModelError("the conversation is closed; make a new one from its `messages`")
        replaced: Message | None = None  # by the reply
        history: list[Message] = []
        asked: list[Message] = []  # that, with what is sent

        def current(unseen: Sequence[Document] = ()) -> list[Message]:
            nonlocal replaced, history, asked
            history = list(self._messages)
            if again and history and history[-1].get("role") == "assistant":
                replaced = history.pop()
            elif options.get("continue_final_message") and history:
                replaced = history[-1]
            return checked_messages(asked := self._with(history, sent, unseen))

        def submit(shown: Callable[[], list[Message]], view: View | None = None) -> Channel:
            def make_task() -> Task:
                task = self._task(shown(), options, view, has_replied=again and replaced is not None)
                if sent and sent.documents and task.n_dropped and not view:
                    unseen = [each for each in task.documents if not is_shown(each, task.prompt.text)]
                    if (moved := current(unseen)) != task.messages:
                        task = self._task(moved, options, None, has_replied=False)
                return replace(task, only_reads=only_reads)

            def keep(task: Task, result: Result) -> None:
                self._keep(history, asked, replaced, task, result)

            return self._responder.submit(make_task, self._state, keep)

        def run(relay: Relay) -> Result:
            relay.come_after(earlier)
            shown, view = current(), None
            if may_cut(options) and (documents := self._attachments.with_pictures(shown)):
                aside = Aside(self._responder, relay, shown, documents, options)
                if not only_reads:
                    view = reader_of(self.model).view(aside, self._state)
                elif aside.room_beside(shown) < 0:  # what to read depends on the question
                    return replace(UNSTARTED, finish_reason="length")
            return relay.pass_on(submit(lambda: shown, view))

        earlier = [each for each in self._queued if not each.ended.is_set()]
        is_relayed = may_cut(options) or any(isinstance(each, Relay) for each in earlier)
        channel = Relay(run) if is_relayed else submit(current)
        self._queued = [*earlier, channel]
        self._channels -= {old for old in self._channels.copy() if old.ended.is_set()}
        self._channels.add(channel)
        return channel

    def _task(self, shown: list[Message], options: Options, view: View | None, *, has_replied: bool) -> Task:
        if not (self._state.today and (has_replied or any(message["role"] == "assistant" for message in shown))):
            self._state.today = date.today()
        task = self._responder.chat_task(shown, options, self._state, self._attachments.with_pictures(shown), view)
        self._in_context, self._last_tools = None, options.get("tools") or ()
        return task

    def _keep(
        self, history: list[Message], asked: list[Message], replaced: Message | None, task: Task, result: Result
    ) -> None:
        shown = self._in_context = list(task.messages)
        is_empty = result.finish_reason == "cancelled" and not (result.text or result.reasoning or result.tool_calls)
        if task.only_reads or is_empty:
            return
        message, self._state.way = result.message, result.coverage.way if result.coverage else None
        if result.coverage or self._state.coverage:
            for turn in Shelf(shown, task.documents).turns[-1:]:
                if result.coverage:
                    self._state.coverage[turn.key] = result.coverage
                else:
                    self._state.coverage.pop(turn.key, None)
        if task.options.get("continue_final_message"):
            message, shown = joined(shown[-1], message), shown[:-1]
        n_replaced = bool(self._messages) and self._messages[-1] is replaced
        self._messages[len(self._messages) - n_replaced :] = [*asked[len(history) :], message]
        for index, (old, new) in enumerate(zip(history, asked, strict=False)):  # with a file's new text
            if new is not old and self._messages[index : index + 1] == [old]:
                self._messages[index] = new
        self._in_context = [*shown, *checked_messages([message])]

    def _save_kv(self, path: Path, messages: list[Message]) -> bool:
        edited = None if self._in_context is not None and _starts_with(messages, self._in_context) else messages
        if edited and self._state.way:  # its prompts lack the files, so nothing tells how much of the KV still holds
            return False
        earlier = self._state.saved_kv if _starts_with(messages, self._in_file) else None
        options = checked({"tools": self._last_tools, **checked(self.options)})
        try:
            documents = self._attachments.with_pictures(edited or [])
            if not self._scheduler.call(partial(self._responder.save, self._state, path, edited, options, documents)):
                if not (earlier and earlier != path and earlier.exists()):
                    return False
                kv_file.copy(earlier, path)
        except (OSError, SfiError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            _log.warning("the messages are saved, but not their KV cache (%s), so they will be read again", cause)
            return False
        self._state.saved_kv, self._in_file = path, messages
        return True


# These are for the command line. They are no methods, since those are public.


def save_kv(conversation: Conversation, path: Path) -> None:
    """Only the KV cache, beside the messages that are already saved as `path`."""
    conversation._save_kv(storage.kv_path(path), checked_messages(conversation.messages))  # noqa: SLF001


def follow(follower: Conversation, leader: Conversation) -> None:
    """Gives `follower` all that makes the prompt of `leader`. It keeps a KV cache of its own."""
    follower.messages, follower._attachments = list(leader.messages), leader._attachments  # noqa: SLF001
    follower._state.today, follower._state.saved_kv = leader._state.today, leader._state.saved_kv  # noqa: SLF001


def take_over(heir: Conversation, earlier: Conversation) -> None:
    """For another model: how the earlier replies saw their files."""
    ours, theirs = heir._state, earlier._state  # noqa: SLF001
    ours.way, ours.picked, ours.coverage = theirs.way, theirs.picked, theirs.coverage


def replace_documents(conversation: Conversation, changes: Mapping[Document, Document | None]) -> None:
    conversation.messages[:] = conversation._attachments.replaced(conversation.messages, changes)  # noqa: SLF001


def backlog(conversation: Conversation, messages: list[Message], options: Options) -> Backlog | None:
    """What its next reply would read, if it had these messages and options. None where files are skimmed."""
    responder, state = responder_of(conversation.model), conversation._state  # noqa: SLF001
    asked = checked_messages([*messages, {"role": "user", "content": "?"}])
    with contextlib.suppress(ContextError):
        if not state.way:
            documents = conversation._attachments.with_pictures(asked)  # noqa: SLF001
            return responder.scheduler.call(partial(responder.backlog, asked, checked(options), state, documents))
    return None


def coverages(conversation: Conversation) -> dict[int, Coverage]:
    """Of the replies that did not see their files whole, by the index of the message that they answer."""
    known = conversation._state.coverage  # noqa: SLF001
    turns = Shelf(checked_messages(conversation.messages), ()).turns if known else []
    return {turn.at: known[turn.key] for turn in turns if turn.key in known}


def texts_in(conversation: Conversation) -> set[str]:
    messages = conversation.messages
    return texts_of(messages, (each for message in messages for each in conversation.split(message)[0]))


def forget_cached(conversation: Conversation, marks: frozenset[str]) -> None:
    """`Scheduler.forget`, once the model has stored what it is storing. This does not wait."""
    scheduler = responder_of(conversation.model).scheduler
    scheduler.post(partial(scheduler.forget, marks, marks_of(texts_in(conversation))))


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _starts_with(messages: list[Message], start: list[Message]) -> bool:
    return messages[: len(start)] == start
