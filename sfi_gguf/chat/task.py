"""What a reply is made from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from sfi_gguf.chat.document import Document
from sfi_gguf.chat.events import Message
from sfi_gguf.chat.marks import marks_of, texts_of
from sfi_gguf.chat.messages import joined
from sfi_gguf.chat.options import Options
from sfi_gguf.chat.prompt.template import Prompt


@dataclass(eq=False)
class ConversationState:
    """What lasts from one turn to the next, beside the messages. The engine knows a conversation by this object."""

    saved_kv: Path | None = None
    today: date | None = None  # templates put the date before the document, so a chat keeps that of its first turn


@dataclass(frozen=True, kw_only=True)
class Task:
    """A prompt that fits, and all else that its reply needs. A plain completion has no `messages`."""

    prompt: Prompt
    options: Options
    messages: Sequence[Message] = ()
    documents: Sequence[Document] = ()  # that are in the messages
    only_reads: bool = False
    n_dropped: int = 0

    def marks(self, reply: Message | None = None) -> frozenset[str]:
        messages = list(self.messages)
        if reply and messages:
            messages.append(joined(messages.pop(), reply) if self.options.get("continue_final_message") else reply)
        return marks_of(texts_of(messages, self.documents))
