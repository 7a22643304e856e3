"""One reply: samples its tokens, and turns them into text, reasoning and tool calls."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from sfi_gguf.chat import native
from sfi_gguf.chat.events import Piece, Text
from sfi_gguf.chat.options import NUMBERS, Options
from sfi_gguf.chat.output.calls import Calls
from sfi_gguf.chat.output.logprobs import logprob_of
from sfi_gguf.chat.output.splitter import Splitter
from sfi_gguf.chat.output.text import PLAIN, Chunk, ReplyText
from sfi_gguf.engine.context import Logits
from sfi_gguf.errors import InputError
from sfi_gguf.runtime.weights import Weights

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
    reasoning_start: str = ""
    reasoning_ends: tuple[str, ...] = ()
    closing: str = ""  # is written when the reasoning's budget is spent
    used_ids: frozenset[str] = frozenset()  # of earlier tool calls


class Writer:
    def __init__(self, form: ReplyFormat) -> None:
        self._weights = form.weights
        self._options = form.options
        self._way_out = "change the grammar" if form.options.get("grammar") else "simplify the schema or the tools"
        self.is_end = form.weights.is_end
        given = form.options.get("stop") or ()
        anywhere = [*form.stops, *(stop for stop in given if not form.parsed or _leaves_the_format(stop, form))]
        in_answer = [stop for stop in given if stop not in anywhere]
        self._text, self._answer = ReplyText(anywhere), ReplyText(in_answer)  # before the splitter, and after it
        self._kept = "\0".join((*form.markers, *anywhere))  # other control tokens are left out
        request = {name: value for name, value in form.options.items() if name in (*NUMBERS, "grammar")}
        biases = form.options.get("logit_bias") or {}
        if any(token >= form.weights.n_vocab for token in biases):
            raise InputError(f"the tokens in logit_bias must be from 0 to {form.weights.n_vocab - 1}")
        request |= {"logit_bias": list(biases.items()), "work": GRAMMAR_WORK, "closing": form.closing}
        try:
            self._handle, _ = native.make("writer", form.handle.pointer, request)
        except native.NativeError as error:
            raise InputError(f"no grammar can be built ({error}); {self._way_out}") from None
        tags = (form.reasoning_start, *form.reasoning_ends)
        calls = Calls(form.used_ids, streams=bool(form.options.get("stream_calls")))
        self._splitter = Splitter(self._handle, tags, in_answer, calls) if form.parsed else None
        self._starts: list[int] = []  # of each token, in the splitter's bytes
        if self._splitter and form.options.get("continue_final_message"):
            self._splitter.skip_prefill()

    @property
    def stopped(self) -> bool:
        """Whether a stop string was met."""
        return self._text.stopped or self._answer.stopped

    @property
    def stop(self) -> str | None:
        """Which, if it was one of the caller's."""
        stop = self._answer.stop or self._text.stop
        return stop if stop in (self._options.get("stop") or ()) else None

    @property
    def n_reasoning(self) -> int:
        """The tokens up to the last one of reasoning."""
        return bisect_left(self._starts, self._splitter.reasoning_end) if self._splitter else 0

    def logprobs(self, token: int, logits: Callable[[], Logits]) -> list[Piece]:
        """Of the token just sampled, if they are wanted."""
        n_best = self._options.get("logprobs")
        return [] if n_best is None else [logprob_of(token, logits(), n_best, self._weights.piece)]

    def sample(self, ctx: int) -> int:
        """Chooses a token from the last logits of a llama_context, and accepts it."""
        try:
            return native.sample(self._handle, ctx)
        except native.NativeError as error:
            raise InputError(f"the reply cannot go on ({error}); {self._way_out}") from None

    def feed(self, token: int) -> list[Piece]:
        """Takes each sampled token but an end token."""
        if self._splitter:
            self._starts.append(self._splitter.n_bytes)
        piece = self._weights.piece(token)
        if self._weights.is_control(token) and piece.decode(errors="replace") not in self._kept:
            return []
        return self._pieces(self._text.feed(piece, token if self._weights.is_special(token) else PLAIN))

    def finish(self, complete: bool) -> list[Piece]:
        """What was held back, then the tool calls. `complete` is False for a reply that was cut."""
        pieces = self._pieces(self._text.flush())
        if self._splitter:
            pieces += self._until_stop(self._splitter.finish(complete and not self._answer.stopped))
        return pieces + _as_text(self._answer.flush())

    def close(self) -> None:
        self._handle.close()

    def _pieces(self, chunks: list[Chunk]) -> list[Piece]:
        if not chunks:
            return []
        return self._until_stop(self._splitter.feed(chunks)) if self._splitter else _as_text(chunks)

    def _until_stop(self, pieces: list[Piece]) -> list[Piece]:
        kept: list[Piece] = []
        for piece in pieces:
            if isinstance(piece, Text):
                kept += _as_text(self._answer.feed(piece.text.encode()))
            else:
                kept += [*_as_text(self._answer.flush()), piece]
        return kept


def _leaves_the_format(stop: str, form: ReplyFormat) -> bool:
    """Whether it has a control token that the parser does not know, such as the start of the user's turn."""
    weights, markers = form.weights, "\0".join(form.markers)
    controls = filter(weights.is_control, weights.tokenize(stop, special=True))
    return any(weights.piece(token).decode(errors="replace") not in markers for token in controls)


def _as_text(chunks: list[Chunk]) -> list[Piece]:
    return [Text("".join(chunk.text for chunk in chunks))] if chunks else []


def plain_writer(weights: Weights, options: Options) -> Writer:
    """For a reply that is all text, with no grammar."""
    handle, _ = native.make("raw", weights.model, {})
    return Writer(ReplyFormat(weights=weights, handle=handle, options=options, parsed=False))
