"""Lets a model think freely about several problems at once, each on a context of its own."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from sfi_gguf.chat.options import Options
from sfi_gguf.chat.output.writer import Writer, plain_writer
from sfi_gguf.engine import runner
from sfi_gguf.engine.drafting import Drafting
from sfi_gguf.measure.eval.feeder import Feeder
from sfi_gguf.policy.config import MAX_DRAFT
from sfi_gguf.runtime.weights import Weights

_LEAD = "\n\nThe answer, as a number, is **"  # or a model would go through its steps once more
ROOM = 64  # tokens for the end of the reasoning, the lead and the answer
_ANSWER_TOKENS = 8


@dataclass(kw_only=True)
class Trace:
    """What a model wrote from the end of a prompt."""

    tokens: list[int] = field(default_factory=list)  # up to the end of its reasoning
    ended: bool = False  # by itself, and not at the limit
    answer: int | None = None
    seconds: float = 0.0  # its share of the steps' time


@dataclass(frozen=True)
class Start:
    """`prepare` leaves all of `history` but its last token in a context."""

    history: list[int]
    limit: int  # tokens of reasoning
    options: Options
    prepare: Callable[[Feeder], None]
    on_end: Callable[[Trace, Feeder], None]


class Thinking:
    """`closing` ends a model's reasoning, and is empty if it has none apart from its reply."""

    def __init__(
        self, weights: Weights, feeders: Sequence[Feeder], closing: str, on_tokens: Callable[[int], object]
    ) -> None:
        self._weights = weights
        self._feeders = feeders
        self._closing = closing
        self._on_tokens = on_tokens

    def run(self, starts: Iterable[Start]) -> None:
        """Each begins when a context is free."""
        waiting = iter(starts)
        running: dict[Feeder, tuple[Iterator[int], Drafting, Trace]] = {}
        next_tokens: dict[Feeder, int] = {}
        while True:
            for feeder in self._feeders:
                if feeder not in running and (start := next(waiting, None)):
                    start.prepare(feeder)
                    trace, drafting = Trace(), Drafting(feeder.context)
                    running[feeder] = self._tokens(start, feeder, drafting, trace), drafting, trace
                    next_tokens[feeder] = start.history[-1]
            if not (n := len(running)):
                return
            room = (MAX_DRAFT + 1) // n - 1
            batches = [drafting.begin(next_tokens[feeder], room, n) for feeder, (_, drafting, _) in running.items()]
            runner.run(batches)
            for batch, (feeder, (tokens, drafting, trace)) in zip(batches, list(running.items()), strict=True):
                drafting.end(batch, timed=n == 1)
                trace.seconds += batch.seconds / n
                if (token := next((each for each in tokens if not drafting.accept(each)), None)) is None:
                    del running[feeder]
                else:
                    next_tokens[feeder] = token

    def _tokens(self, start: Start, feeder: Feeder, drafting: Drafting, trace: Trace) -> Iterator[int]:
        """Each token in turn, once the context has the logits before it."""
        weights, ctx = self._weights, feeder.context.ctx
        with closing(plain_writer(weights, start.options)) as writer:
            yield from self._reasoning(writer, ctx, start.limit, trace)
        said = weights.text(trace.tokens[-ROOM:]).rstrip().endswith(self._closing.strip().encode())
        yield from weights.tokenize(_LEAD if said else self._closing + _LEAD, special=True)
        answer = b""
        for _ in range(_ANSWER_TOKENS):
            answer += weights.piece(token := int(feeder.context.logits().argmax()))
            if not re.fullmatch(rb"[\s\d,]*", answer):
                break
            yield token
        number = re.match(rb"\s*(\d+)", answer.replace(b",", b""))
        trace.answer = int(number[1]) if number else None
        drafting.settle()
        start.on_end(trace, feeder)

    def _reasoning(self, writer: Writer, ctx: int, limit: int, trace: Trace) -> Iterator[int]:
        tag = self._closing.strip().encode()
        tail: deque[int] = deque(maxlen=len(tag))  # bytes
        while len(trace.tokens) < limit and not trace.ended:
            token = writer.sample(ctx)
            if writer.is_end(token):
                trace.ended = True
                return
            trace.tokens.append(token)
            tail.extend(self._weights.piece(token).rstrip())
            trace.ended = bool(tag) and bytes(tail) == tag
            self._on_tokens(1)
            yield token
