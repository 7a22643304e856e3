"""What a chat in the terminal holds besides its messages: files to attach, settings, and where it is saved."""

import os
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, cast

from sfi_gguf.chat.conversation import Conversation, backlog, coverages, replace_documents, take_over
from sfi_gguf.chat.document import Document
from sfi_gguf.chat.events import Message, Result, Source
from sfi_gguf.chat.model import responder_of
from sfi_gguf.chat.options import Options, checked
from sfi_gguf.chat.pace import SKIM_TOKENS, Backlog
from sfi_gguf.chat.reply import Reply
from sfi_gguf.cli.model_options import reply_options, system_message
from sfi_gguf.cli.repl import recent, transcript
from sfi_gguf.cli.repl.background import Background
from sfi_gguf.cli.repl.changes import Changes, places
from sfi_gguf.cli.repl.keeper import Keeper
from sfi_gguf.cli.repl.models import Models
from sfi_gguf.cli.repl.turn import ReadingBar, ask_for_way, confirm, show_reply
from sfi_gguf.cli.terminal import note, warn
from sfi_gguf.errors import ContextError, FilesTooLong, InputError

_WORTH_ASKING = 10  # seconds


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
        quiet: bool = False,
    ) -> None:
        self.conversation = Conversation(models.current, **options)
        self.encoding, self.exclude = encoding, exclude
        self.listed_chats: list[Path] = []  # as /chats last numbered them
        self._models = models
        self.documents: list[Document] = []  # for the next message
        self.keeper = keeper
        self.stock = stock
        self.was_stopped = False  # whether Ctrl-C ended the last reply
        self._plain, self._quiet = plain, quiet
        self._changes = Changes(encoding, lambda: self.conversation.model.can_see)
        self._chosen: dict[str, Any] = keeper.options if keeper else {}  # by /set and /think
        self._has_reloaded = False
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

    def readable(self, documents: Sequence[Document]) -> list[Document]:
        return responder_of(self.conversation.model).sight.readable(documents)

    def attach(self, documents: Iterable[Document]) -> list[Document]:
        """To the next message. Returns those that are new to it."""
        pending = set(self.documents)
        new = [document for document in documents if document not in pending]
        paths = {each.origin.path for each in new if each.origin}
        self.documents = [*(old for old in self.documents if not (old.origin and old.origin.path in paths)), *new]
        return new

    def reload(self) -> list[Document]:
        """Takes the new text of the files that have changed, and returns them.

        The chat is saved with its next reply, for until then its saved KV has all that comes before the change.
        """
        changes = self._changes.among([*self.conversation_documents(), *self.documents])
        self.documents = [changes.get(each, each) for each in self.documents]
        replace_documents(self.conversation, changes)
        self._has_reloaded |= bool(changes)
        return list(changes)

    def remove_documents(self, unwanted: Collection[Document]) -> None:
        pending, self.documents = self.documents, [each for each in self.documents if each not in unwanted]
        if not set(unwanted).isdisjoint(self.conversation_documents()):
            replace_documents(self.conversation, dict.fromkeys(unwanted))
            self._last = None
            self.keep()
        self.forget({each.text for each in pending if each in unwanted})

    def backlog(self) -> Backlog | None:
        return backlog(self.conversation, self.conversation.messages, self.options)

    def set_option(self, name: str, value: object) -> None:
        """As the user's own choice, which is kept with the chat. None is the model's default."""
        self._apply({name: value})
        if self.keeper:
            self.keeper.save_options()

    def drop_documents(self) -> None:
        """Those for the next message. A reading that was stopped has left them in the prompt cache."""
        dropped, self.documents = self.documents, []
        self.forget({document.text for document in dropped})

    def set_system(self, text: str) -> None:
        self.conversation.messages[:] = self._with_system(text)

    def change_reasoning(self, on: bool) -> None:
        if self._accepts(self.conversation.messages, self.options | {"reasoning": on}):
            self.set_option("reasoning", on)

    def change_system(self, text: str) -> None:
        if not self._accepts(self._with_system(text), self.options):
            return
        old = self.system
        self.set_system(text)
        if (self.keeper and self.keeper.has_saved) or any(m["role"] == "user" for m in self.conversation.messages):
            self.keep()
        else:
            self.forget({old} - {""})

    def ask(self, text: str) -> Result:
        n_messages = len(self.conversation.messages)
        seed = self._draw_seed()
        if (
            not text
            and len(self.documents) == 1
            and self.options.get("overflow") == "drop"
            and not self.documents[0].pictures
        ):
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
                ),
                self.documents,
            )
        except InputError as error:
            if isinstance(error, ContextError) or any(each.pictures for each in self.documents):
                self.documents = []  # or no message would ever be taken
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

    def load(self, path: Path, given: Options | None = None) -> None:
        """`given` are options that beat those which were kept with it."""
        options: Options = {**self.options, "tool_choice": "none"}  # a program's chat may have tools, but we run none
        options.pop("tools", None)
        options.pop("overflow", None)  # so that the chat brings its own
        earlier, self.conversation = self.conversation, Conversation.load(path, self.conversation.model, **options)
        earlier.close()
        self.set_way(self.options.get("overflow", "drop") if self._first_way == "drop" else self._first_way)
        self._last = None
        if self.keeper:
            self.keeper.reopen(path, self.conversation)
        self._apply({name: (given or {}).get(name, value) for name, value in recent.kept_options(path).items()})

    def switch_model(self, name: str) -> None:
        messages, documents = self.conversation.messages, self.conversation_documents()
        self._background.close()
        try:
            before = self._models.switch(name)
        finally:
            if (model := self._models.current) is not self.conversation.model:
                heir = Conversation(model, messages=messages, documents=documents, **self.options)
                take_over(heir, self.conversation)
                self.conversation = heir
                self._last = None
        args, options = self._models.args, cast(dict[str, Any], self.options)
        if args.preset or before.preset:
            for option in reply_options(before):
                options.pop(option, None)
            options |= reply_options(args)
            self._apply(self._chosen)
            if args.attention != before.attention:
                options["dense"], self.stock = args.attention == "dense", args.attention == "stock"
            if self.system == (system_message(before) or ""):
                self.set_system(system_message(args) or "")
            elif args.preset and system_message(args):
                note("the chat's own system message stays in place of the preset's; /system changes it")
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
            if self._has_reloaded and self.conversation_documents():
                self.keep()
            with suppress(KeyboardInterrupt):  # the messages are saved, and the KV is only to save time
                self.keeper.leave(self.conversation)
        self.conversation.close()

    def _apply(self, chosen: dict[str, Any]) -> None:
        options = cast(dict[str, Any], self.options)
        for name in chosen:
            options.pop(name, None)
        options |= checked(chosen)
        self._chosen.update(chosen)

    def _with_system(self, text: str) -> list[Message]:
        messages = self.conversation.messages
        n_old = int(bool(messages) and messages[0]["role"] == "system")
        return ([{"role": "system", "content": text}] if text else []) + messages[n_old:]

    def _accepts(self, messages: list[Message], options: Options) -> bool:
        """Whether the user wants a change after which the chat has these. They are asked if it means a long wait."""
        now = self.backlog()
        if not (now and (then := backlog(self.conversation, messages, options))):
            return True
        return then.seconds - now.seconds < _WORTH_ASKING or confirm(f"this means reading the chat again: {then}")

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

    def _tell_changes(self, sent: Sequence[Document]) -> None:
        again = {each.origin.path for each in sent if each.origin}
        held = [each for each in self.conversation_documents() if not (each.origin and each.origin.path in again)]
        if changed := list(self._changes.among([*held, *sent])):
            verb = "has" if len(changed) == 1 else "have"
            warn(f"{places(changed)} {verb} changed on disk; this reply is about the old text; see /reload")
        if lost := self._changes.newly_lost(held):
            note(
                f"{transcript.names(lost)} can no longer be read from disk; the chat keeps the text, until /files drop"
            )

    def _run(self, start: Callable[[ReadingBar], Reply], sent: Sequence[Document] = ()) -> Result:
        self._tell_changes(sent)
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
            result = show_reply(
                start(bar), bar, n_ctx, plain=self._plain, dense=dense, sources=has_files, quiet=self._quiet
            )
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
