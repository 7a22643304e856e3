"""The input items of OpenAI's Responses API, as messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, Discriminator, Field, Tag

from sfi_gguf.chat.document import Document
from sfi_gguf.chat.events import Message
from sfi_gguf.server.answers import Json
from sfi_gguf.server.protocols import media, shared
from sfi_gguf.server.protocols.toolbox import flat_name
from sfi_gguf.server.routes import Items


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class FilePart(BaseModel):
    type: Literal["input_file"]
    filename: str | None = None
    file_data: str | None = None


class MediaPart(BaseModel):
    type: Literal["input_image", "input_audio"]
    image_url: str | None = None


Part: TypeAlias = TextPart | RefusalPart | FilePart | MediaPart
Parts: TypeAlias = str | Items[Annotated[Part, Field(discriminator="type")]]


class MessageItem(BaseModel):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class CallItem(BaseModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str | None = None
    namespace: str | None = None
    name: str
    arguments: str = ""
    input: str = ""

    def call(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        return shared.call(self.call_id, flat_name(self.namespace, self.name), arguments)


class OutputItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Parts


class ToolsItem(BaseModel):
    type: Literal["additional_tools"]
    tools: Items[Json]


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Items[TextPart] | None = None
    summary: Items[TextPart] | None = None


class Reference(BaseModel):
    type: Literal["item_reference"] | None = None
    id: str


def _kind(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    return str(item.get("type") or ("message" if "role" in item else "item_reference"))


Item: TypeAlias = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[OutputItem, Tag("function_call_output")]
    | Annotated[CallItem, Tag("custom_tool_call")]
    | Annotated[OutputItem, Tag("custom_tool_call_output")]
    | Annotated[ToolsItem, Tag("additional_tools")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[Reference, Tag("item_reference")],
    Discriminator(_kind),
]


def messages_of(items: Sequence[Item], files: media.Files) -> list[Message]:
    """The reasoning, text and calls of one reply are separate items, and become one message."""
    messages: list[Message] = []

    def read(part: Part, is_new: bool) -> str | Document:
        if isinstance(part, FilePart):
            return files.decoded(part.filename, part.file_data, is_new=is_new)
        if isinstance(part, MediaPart):
            return (
                files.image(part.image_url, is_new=is_new) if part.type == "input_image" else media.audio(is_new=is_new)
            )
        return part.text

    def text(parts: Parts, *, is_new: bool = False) -> str:
        return parts if isinstance(parts, str) else media.content_of(read(part, is_new) for part in parts)

    def reply(*taken: str) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, taken)):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if isinstance(item, ReasoningItem):
            thought = "\n".join(part.text for part in item.content or item.summary or ())
            reply("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
        elif isinstance(item, CallItem):
            reply().setdefault("tool_calls", []).append(item.call())
        elif isinstance(item, OutputItem):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text(item.output)})
        elif isinstance(item, MessageItem) and item.role == "assistant":
            reply("content")["content"] = text(item.content)
        elif isinstance(item, MessageItem):
            messages.append({"role": item.role, "content": text(item.content, is_new=item is items[-1])})
    return messages
