"""One reply: samples its tokens, and turns them into text, reasoning and tool calls."""

from __future__ import annotations

from dataclasses import dataclass

from sfi_gguf.chat import native
from sfi_gguf.chat.events import Piece, Text
from sfi_gguf.chat.options import NUMBERS, Options
from sfi_gguf.chat.output.splitter import Splitter
from sfi_gguf.chat.output.text import PLAIN, Chunk, ReplyText
from sfi_gguf.engine.weights import Weights
from sfi_gguf.errors import InputError

GRAMMAR_WORK = 500_000_000  # for one token: a few seconds, and at most as many bytes


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What a reply must look like."""

    weights: Weights
    handle: native.Handle  # an sfi_format
    options: Options
    parsed: bool  # False: all of it is text
    stops: tuple[str, ...] = ()  # the template's
    markers: tuple[str, ...] = ()  # what the parser looks for
    reasoning_ends: tuple[str, ...] = ()
    used_ids: frozenset[str] = frozenset()  # of earlier tool calls


class Writer:
    def __init__(self, form: ReplyFormat) -> None:
        self._weights = form.weights
        self.is_end = form.weights.is_end
        stops = (*(form.options.get("stop") or ()), *form.stops)
        self._text = ReplyText(stops)
        self._kept = "\0".join((*form.markers, *stops))  # other control tokens are left out
        request = {name: value for name, value in form.options.items() if name in NUMBERS and name != "max_tokens"}
        try:
            self._handle, _ = native.make("writer", form.handle.pointer, request | {"work": GRAMMAR_WORK})
        except native.NativeError as error:
            raise InputError(f"no grammar can be built ({error}); simplify the schema or the tools") from None
        self._splitter = Splitter(self._handle, form.reasoning_ends, form.used_ids) if form.parsed else None

    @property
    def stopped(self) -> bool:
        """Whether a stop string was met."""
        return self._text.stopped

    def sample(self, ctx: int) -> int:
        """Chooses a token from the last logits of a llama_context, and accepts it."""
        try:
            return native.sample(self._handle, ctx)
        except native.NativeError as error:
            raise InputError(f"the reply cannot go on ({error}); simplify the schema or the tools") from None

    def feed(self, token: int) -> list[Piece]:
        """Takes each sampled token but an end token."""
        piece = self._weights.piece(token)
        if self._weights.is_control(token) and piece.decode(errors="replace") not in self._kept:
            return []
        return self._pieces(self._text.feed(piece, token if self._weights.is_special(token) else PLAIN))

    def finish(self, complete: bool) -> list[Piece]:
        """What was held back, then the tool calls. `complete` is False for a reply that was cut."""
        pieces = self._pieces(self._text.flush())
        return pieces + self._splitter.finish(complete) if self._splitter else pieces

    def close(self) -> None:
        self._handle.close()

    def _pieces(self, chunks: list[Chunk]) -> list[Piece]:
        if not chunks:
            return []
        return self._splitter.feed(chunks) if self._splitter else [Text("".join(chunk.text for chunk in chunks))]


def plain_writer(weights: Weights, options: Options) -> Writer:
    """For a reply that is all text, with no grammar."""
    handle, _ = native.make("raw", weights.model, {})
    return Writer(ReplyFormat(weights=weights, handle=handle, options=options, parsed=False))
