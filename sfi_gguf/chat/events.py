"""What a reply is made of: pieces as they are written, then one result."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from sfi_gguf.engine.stats import SfiStats

# As in OpenAI's chat API: role, content, and perhaps reasoning_content, tool_calls, tool_call_id or name.
Message: TypeAlias = dict[str, Any]
FinishReason: TypeAlias = Literal["stop", "tool_calls", "length", "context", "cancelled"]


@dataclass(frozen=True)
class Text:
    """The next whole characters of the answer."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """The next whole characters of the model's reasoning."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """One complete call. `arguments` is a JSON object as a string."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class ToolCallPart:
    """The next characters of a call's arguments, in a reply that asked for `stream_calls`.

    A call's parts come together, before its `ToolCall`. Those of a call that is cut short never add up to JSON.
    """

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Logprob:
    """One token of a reply that asked for `logprobs`, with the likeliest in its place. It comes before its text."""

    token: int
    piece: bytes
    logprob: float
    best: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class Divergence:
    """A prompt shares only `shared` tokens with the most similar cached text, which has `cached`.

    `message` is the index of the last message that starts within what they share.
    """

    shared: int
    cached: int
    message: int | None = None


@dataclass(frozen=True)
class Source:
    """A passage where the model looked as it wrote a reply. That is no proof of the reply.

    `page` is a PDF's page or a slide. `lines` are the first and the last, from 1, in the text that was attached.
    A picture or a scanned page has no `text`.
    """

    file: str
    page: int | None
    lines: tuple[int, int]
    text: str

    def __str__(self) -> str:
        first, last = self.lines
        if self.page is not None:
            return f"{self.file} p. {self.page}"
        if not self.text:
            return self.file
        return f"{self.file}:{first}" + f"-{last}" * (last > first)


@dataclass(frozen=True)
class Coverage:
    """A reply that did not see its files whole. It saw `used` of their `total` passages, or notes on parts."""

    way: Literal["skim", "parts"]
    used: int
    total: int

    def __str__(self) -> str:
        if self.way == "parts":
            return f"from notes on {self.total:,} part{'s' * (self.total != 1)}"
        return f"from {self.used:,} of {self.total:,} passages"


@dataclass(frozen=True, kw_only=True)
class Result:
    """A whole reply, and the last event of its stream.

    Attributes:
        finish_reason: "stop" where the model or a stop string ended it, "tool_calls" where it then waits for results,
            "length" at `max_tokens`, "context" where the context is full, or "cancelled".
        prompt_tokens: All of the prompt, with `cached_tokens`, which did not have to be read.
        reply_tokens: With the reasoning.
        prompt_seconds: The model's work on this reply until its first token.
        reply_seconds: From the first token to the last.
        dropped_messages: The oldest messages that `overflow="drop"` left out of the prompt.
        sfi: The steps of this reply alone.
        stop: The stop string that ended it.
        logprobs: One for each token, if they were asked for.
        divergence: Why less was cached than might have been. None if the prompt only adds to a cached text.
        sources: Up to three passages where the model looked, the best first.
        parsed: The text as an instance of `json_schema`, if that is a class which the text fits.
        reasoning_tokens: Those of `reply_tokens` up to the last piece of reasoning.
        coverage: None if the files were read whole.
    """

    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int
    prompt_seconds: float
    reply_seconds: float
    dropped_messages: int
    sfi: SfiStats
    stop: str | None = None
    logprobs: tuple[Logprob, ...] = ()
    divergence: Divergence | None = None
    sources: tuple[Source, ...] = ()
    parsed: Any = None
    reasoning_tokens: int = 0
    coverage: Coverage | None = None

    @property
    def prompt_speed(self) -> float:
        """Tokens read per second. 0 if the reply was cancelled before its first token."""
        return (self.prompt_tokens - self.cached_tokens) / self.prompt_seconds if self.prompt_seconds else 0.0

    @property
    def reply_speed(self) -> float:
        """Tokens written per second. 0 for a reply too short to tell."""
        return (self.reply_tokens - 1) / self.reply_seconds if self.reply_seconds else 0.0

    @property
    def message(self) -> Message:
        """The reply as an assistant message."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


Piece: TypeAlias = Text | Reasoning | ToolCall | ToolCallPart | Logprob
Event: TypeAlias = Piece | Result
