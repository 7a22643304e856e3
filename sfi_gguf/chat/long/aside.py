"""What a reply asks of the model before it is written: short replies that the user does not see, and counts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from sfi_gguf.chat.document import Document
from sfi_gguf.chat.events import Message, Result
from sfi_gguf.chat.options import Options
from sfi_gguf.chat.relay import Relay
from sfi_gguf.chat.responder import Responder
from sfi_gguf.chat.sight import with_parts
from sfi_gguf.chat.task import Task, View
from sfi_gguf.errors import ContextError

GREEDY: Options = {"temperature": 0, "reasoning": False, "presence_penalty": 0, "repeat_penalty": 1, "mirostat": 0}
_NEW_REPLY: Options = {"continue_final_message": False}


@dataclass(frozen=True)
class Aside:
    """For the thread of `relay`. The other fields are those of the reply that it prepares."""

    responder: Responder
    relay: Relay
    messages: list[Message]
    documents: Sequence[Document]
    options: Options

    def ask(self, view: View, options: Options, on_progress: Callable[[int, int], None] = lambda *_: None) -> Result:
        """Its task has the chat's messages, so that deleting one of those also takes it out of the prompt cache."""
        shared = {name: value for name, value in self.options.items() if name in ("dense", "template_kwargs")}
        chosen = cast(Options, shared) | GREEDY | options

        def make_task() -> Task:
            return self.responder.chat_task(self.messages, chosen, None, self.documents, view)

        return self.relay.wait_for(self.responder.submit(make_task), on_progress)

    def count(self, texts: Sequence[str]) -> list[int]:
        self.relay.check()
        tokenize = self.responder.weights.tokenize
        return self.responder.scheduler.call(lambda: [len(tokenize(text, special=False)) for text in texts])

    def room_beside(self, messages: list[Message]) -> int:
        """The tokens that could be added to their prompt, and still leave room for a reply. Negative if it is over."""
        options = self.options if messages[-1]["role"] == "assistant" else self.options | _NEW_REPLY
        documents = with_parts(self.documents, self.messages)
        try:
            prompt = self.responder.scheduler.call(lambda: self.responder.render(messages, options, None, documents))
        except ContextError:
            return -1
        return self.responder.longest_prompt - len(prompt.tokens)
