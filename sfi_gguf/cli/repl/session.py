"""What a chat in the terminal holds besides its messages: files to attach, settings, and where it is saved."""

import os
import random
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from sfi_gguf.chat.conversation import Conversation, coverages, take_over
from sfi_gguf.chat.document import Document
from sfi_gguf.chat.events import Result, Source
from sfi_gguf.chat.options import Options
from sfi_gguf.chat.pace import SKIM_TOKENS
from sfi_gguf.chat.reply import Reply
from sfi_gguf.cli.repl.background import Background
from sfi_gguf.cli.repl.keeper import Keeper
from sfi_gguf.cli.repl.models import Models
from sfi_gguf.cli.repl.turn import ReadingBar, ask_for_way, show_reply
from sfi_gguf.cli.terminal import note
from sfi_gguf.errors import ContextError, FilesTooLong, InputError


class Session:
    def __init__(
        self,
        models: Models,
        options: Options,
        keeper: Keeper | None,
        *,
        plain: bool,
        stock: bool,
        encoding: str | None,
        exclude: list[str],
    ) -> None:
        self.conversation = Conversation(models.current, **options)
        self.encoding, self.exclude = encoding, exclude
        self.listed_chats: list[Path] = []  # as /chats last numbered them
        self._models = models
        self.documents: list[Document] = []  # for the next message
        self.keeper = keeper
        self.stock = stock
        self.was_stopped = False  # whether Ctrl-C ended the last reply
        self._plain = plain
        self._seed = 0
        self._last: Result | None = None
        self._last_was_dense = False
        self.way_before_parts = "drop"
        self._first_way = options.get("overflow")  # as the flags gave it
        self._background = Background()
        self._reads_on = False  # whether the last reply skimmed files that fit

    @property
    def options(self) -> Options:
        return self.conversation.options

    @property
    def system(self) -> str:
        first = self.conversation.messages[:1]
        return str(first[0].get("content") or "") if first and first[0]["role"] == "system" else ""

    @property
    def sources(self) -> tuple[Source, ...]:
        return self._last.sources if self._last else ()

    def describe_model(self) -> str:
        model = self.conversation.model
        return f"{model.path.name if model.name == str(model.path) else model.name} | up to {model.n_ctx:,} tokens"

    def conversation_documents(self) -> list[Document]:
        return [each for message in self.conversation.messages for each in self.conversation.split(message)[0]]

    def attach(self, documents: Iterable[Document]) -> list[Document]:
        """To the next message. Returns those that are new to it."""
        pending = set(self.documents)
        new = [document for document in documents if document not in pending]
        self.documents += new
        return new

    def drop_documents(self) -> None:
        """Those for the next message. A reading that was stopped has left them in the prompt cache."""
        dropped, self.documents = self.documents, []
        self.forget({document.text for document in dropped})

    def set_system(self, text: str) -> None:
        messages = self.conversation.messages
        n_old = int(bool(messages) and messages[0]["role"] == "system")
        messages[:n_old] = [{"role": "system", "content": text}] if text else []

    def change_system(self, text: str) -> None:
        old = self.system
        self.set_system(text)
        if (self.keeper and self.keeper.has_saved) or any(m["role"] == "user" for m in self.conversation.messages):
            self.keep()
        else:
            self.forget({old} - {""})

    def ask(self, text: str) -> Result:
        n_messages = len(self.conversation.messages)
        seed = self._draw_seed()
        if not text and len(self.documents) == 1 and self.options.get("overflow") == "drop":
            # As llama.cpp's -f, the file is the prompt, with nothing after it. One that is too long stays a file.
            file = self.documents.pop()
            try:
                return self.ask(file.text)
            except ContextError:
                self.documents = [file]
        try:
            result = self._run(
                lambda bar: self.conversation.stream(
                    text, files=self.documents, on_progress=bar, seed=seed, skim=self._skims(self.documents)
                )
            )
        except ContextError:
            self.documents = []  # or no message would ever fit
            raise
        if len(self.conversation.messages) > n_messages:
            self.documents = []
        return result

    def ask_instead(self, text: str) -> None:
        """In place of the last message, with its files. The old turn stays if no new one comes of it."""
        messages, pending = self.conversation.messages, self.documents
        at = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=len(messages))
        old = messages[at:]
        self.documents = list(dict.fromkeys([*(self.conversation.split(old[0])[0] if old else ()), *pending]))
        del messages[at:]
        try:
            self.ask(text)
        finally:
            if len(self.conversation.messages) == at:
                messages += old
                self.documents = pending

    def resume(self) -> None:
        if not any(message["role"] == "assistant" for message in self.conversation.messages[-1:]):
            raise InputError("there is no reply to go on with yet")
        skim = self._reads_on and self.options.get("overflow") == "skim"  # as the reply began
        self._run(lambda bar: self.conversation.resume(on_progress=bar, skim=skim))

    def regenerate(self) -> None:
        """After a change of attention the seed stays, so that any difference is the attention's."""
        if not any(message["role"] == "assistant" for message in self.conversation.messages[-1:]):
            raise InputError("there is no reply to write again yet")
        earlier = self._last if self._last_was_dense != bool(self.options.get("dense")) else None
        seed = self._seed if earlier else self._draw_seed()
        result = self._run(lambda bar: self.conversation.regenerate(on_progress=bar, seed=seed, skim=self._skims([])))
        if earlier and "cancelled" not in (earlier.finish_reason, result.finish_reason):
            note(_comparison(earlier, result, "SFI" if self._last_was_dense else "dense attention"))

    def undo(self) -> None:
        messages = self.conversation.messages
        asked = [i for i, message in enumerate(messages) if message["role"] == "user"]
        if not asked:
            raise InputError("there is no turn to take back")
        del messages[asked[-1] :]
        self._last = None
        self.keep()

    def clear(self) -> None:
        del self.conversation.messages[int(bool(self.system)) :]
        self.documents = []
        self._last = None
        self.set_way(self._first_way)
        if self.keeper:
            self.keeper.restart()

    def load(self, path: Path) -> None:
        options: Options = {**self.options, "tool_choice": "none"}  # a program's chat may have tools, but we run none
        options.pop("tools", None)
        options.pop("overflow", None)  # so that the chat brings its own
        earlier, self.conversation = self.conversation, Conversation.load(path, self.conversation.model, **options)
        earlier.close()
        self.set_way(self.options.get("overflow", "drop") if self._first_way == "drop" else self._first_way)
        self._last = None
        if self.keeper:
            self.keeper.reopen(path, self.conversation)

    def switch_model(self, name: str) -> None:
        messages, documents = self.conversation.messages, self.conversation_documents()
        self._background.close()
        try:
            self._models.switch(name)
        finally:
            if (model := self._models.current) is not self.conversation.model:
                heir = Conversation(model, messages=messages, documents=documents, **self.options)
                take_over(heir, self.conversation)
                self.conversation = heir
                self._last = None
        if any(message["role"] == "user" for message in messages):
            self.keep()

    def set_way(self, way: Any) -> None:
        """An `overflow`: what to do about long files. Those that were skimmed so far are refused, not dropped."""
        way = "error" if way == "drop" and coverages(self.conversation) else way
        self.options["overflow"], self._reads_on = way, False
        self._background.close()

    def waiting(self) -> AbstractContextManager[None]:
        """For the time that the user takes over the next entry."""
        return self._background.reading(self.conversation) if self._reads_on else nullcontext()

    def keep(self) -> None:
        if self.keeper:
            self.keeper.save(self.conversation)

    def forget(self, texts: set[str]) -> None:
        if self.keeper:
            self.keeper.forget(texts, self.conversation)

    def close(self) -> None:
        self._background.close()
        if self.keeper:
            with suppress(KeyboardInterrupt):  # the messages are saved, and the KV is only to save time
                self.keeper.leave(self.conversation)
        self.conversation.close()

    def _draw_seed(self) -> int:
        seed = self.options.get("seed")
        self._seed = random.randrange(2**31) if seed is None else seed
        return self._seed

    def _skims(self, pending: list[Document]) -> bool:
        """Whether files that fit are skimmed for this reply: only until nearly all of them has been read."""
        is_read = self._last and not self._last.coverage and not (pending or self._reads_on)
        if self.options.get("overflow") != "skim" or is_read or not (pending or self.conversation_documents()):
            return False
        n_unread, was_reading = self._background.n_unread(self.conversation, pending), self._reads_on
        self._reads_on = (n_unread or 0) > (self.options.get("skim_tokens") or SKIM_TOKENS)
        if was_reading and n_unread and not self._reads_on:
            note("answers now come from the whole text")
        return self._reads_on or n_unread is None

    def _run(self, start: Callable[[ReadingBar], Reply]) -> Result:
        try:
            return self._show(start)
        except FilesTooLong as error:
            if not (way := ask_for_way(error)):
                raise
        self.set_way(way)
        return self._show(start)

    def _show(self, start: Callable[[ReadingBar], Reply]) -> Result:
        before = list(self.conversation.messages)
        dense = bool(self.options.get("dense"))
        has_files, n_ctx = bool(self.documents or self.conversation_documents()), self.conversation.model.n_ctx
        bar = ReadingBar(offers_skim=has_files and self.options.get("overflow") == "drop")
        try:
            result = show_reply(start(bar), bar, n_ctx, plain=self._plain, dense=dense, sources=has_files)
        finally:  # also when the window closes in the middle of a reply
            if self.conversation.messages != before:
                self.keep()
        if result.prompt_tokens and not result.coverage:
            self._reads_on = False
            self._background.close()  # the chat has all that it had read
            if self.options.get("overflow") == "error":  # the files fit after all
                self.options["overflow"] = "drop"
        self.was_stopped = result.finish_reason == "cancelled"
        if result.text or result.reasoning:
            self._last, self._last_was_dense = result, dense
        return result


def _comparison(earlier: Result, result: Result, other: str) -> str:
    old, new = earlier.reasoning + earlier.text, result.reasoning + result.text
    same = len(os.path.commonprefix([old, new]))  # noqa: RUF071  these are not paths
    text = "the same text as" if old == new else f"the first {same:,} of {len(new):,} characters are the same as"
    speed = f", which wrote {earlier.reply_speed:.1f} tokens/s" if earlier.reply_speed else ""
    return f"{text} with {other}{speed}"
