"""What a reply is made from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Literal, NamedTuple

from sfi_gguf.chat.document import Document
from sfi_gguf.chat.events import Coverage, Message
from sfi_gguf.chat.marks import marks_of, texts_of
from sfi_gguf.chat.messages import joined
from sfi_gguf.chat.options import Options
from sfi_gguf.chat.prompt.template import Prompt


class Picked(NamedTuple):
    """The passages that a skim chose for one message."""

    passages: list[int]
    n_tokens: int  # that they could have
    starts_over: bool = False  # the context was full, so those of earlier messages are no longer shown


class View(NamedTuple):
    """What the model is shown in place of a chat's messages."""

    messages: list[Message]
    documents: Sequence[Document] = ()  # that are in these, for sources
    coverage: Coverage | None = None


@dataclass(eq=False)
class ConversationState:
    """What lasts from one turn to the next, beside the messages. The engine knows a conversation by this object."""

    saved_kv: Path | None = None
    today: date | None = None  # templates put the date before the document, so a chat keeps that of its first turn
    picked: dict[str, Picked] = field(default_factory=dict)  # by `Asked.key`
    way: Literal["skim", "parts"] | None = None  # of the last reply's `Coverage`
    coverage: dict[str, Coverage] = field(default_factory=dict)  # by `Asked.key`


@dataclass(frozen=True, kw_only=True)
class Task:
    """A prompt that fits, and all else that its reply needs. A plain completion has no `messages`."""

    prompt: Prompt
    options: Options
    messages: Sequence[Message] = ()
    documents: Sequence[Document] = ()  # that are in the messages
    view: View | None = None
    only_reads: bool = False
    n_dropped: int = 0

    def marks(self, reply: Message | None = None) -> frozenset[str]:
        messages = list(self.messages)
        if reply and messages:
            messages.append(joined(messages.pop(), reply) if self.options.get("continue_final_message") else reply)
        return marks_of(texts_of(messages, self.documents))
