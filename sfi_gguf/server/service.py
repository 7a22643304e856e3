"""What the protocols are translated to: one kind of request, and the few things that can be done with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from sfi_gguf.chat.document import Document
from sfi_gguf.chat.events import Message, Result
from sfi_gguf.chat.messages import checked_messages
from sfi_gguf.chat.model import Model, responder_of
from sfi_gguf.chat.options import checked
from sfi_gguf.chat.prompt.infill import can_infill, infill_tokens
from sfi_gguf.chat.prompt.template import Prompt
from sfi_gguf.chat.reply import Reply
from sfi_gguf.engine.embedding import unit
from sfi_gguf.errors import InputError
from sfi_gguf.server.answers import Answer, Json
from sfi_gguf.server.errors import invalid, log, shutting_down
from sfi_gguf.server.jobs import Done, Job, Updates, Work
from sfi_gguf.server.settings import Settings
from sfi_gguf.threads import to_thread

SEEDS = 2**32 - 1  # OpenAI's have 64 bits
MAX_REPLIES = 128  # of one request
MAX_INPUTS = 2048  # to embed in one request

Vectors: TypeAlias = list[npt.NDArray[np.float32]]


@dataclass(frozen=True, kw_only=True)
class Ask:
    """`n` replies to `messages`, or to each of the plain `prompts`. `options` are the library's."""

    options: dict[str, Any]
    messages: list[Message] = field(default_factory=list)
    documents: Sequence[Document] = ()
    prompts: Sequence[str | list[int]] = ()
    n: int = 1


@dataclass(frozen=True)
class Plan:
    """Work that waits in the queue. With a `stream`, that tells it as it goes. Otherwise `whole` tells its outcome."""

    work: Work
    whole: Callable[[Any], Json]
    stream: Answer | None = None


class Service:
    """One loaded model. Its methods may block, so they are not for the event loop."""

    def __init__(self, name: str, model: Model, settings: Settings) -> None:
        self.name, self.model, self.settings = name, model, settings
        self._responder = responder_of(model)
        self._scheduler = self._responder.scheduler
        self.template, self.sight = self._responder.template, self._responder.sight
        self.can_infill = self._scheduler.call(partial(can_infill, self._responder.weights))
        self.has_own_gpu = self._responder.pool.capacity.has_own_gpu

    def count_bytes(self) -> int:
        """The RAM that it has now."""
        pool = self._responder.pool
        return (
            pool.capacity.fixed_bytes
            + self.sight.n_bytes
            + pool.capacity.ram_for([slot.shape for slot in pool.slots.all.copy()])
        )

    def reply(self, ask: Ask, answer: Answer, *, stream: bool) -> Plan:
        if ask.n * len(ask.prompts or "1") > MAX_REPLIES:
            raise invalid("n", f"a request may ask for at most {MAX_REPLIES} replies")
        documents = {"documents": ask.documents} if ask.documents else {}
        starts: list[Callable[..., Reply]] = [partial(self.model.complete, prompt) for prompt in ask.prompts]
        starts = starts or [partial(self.model.respond, ask.messages, **documents)]  # type: ignore[arg-type]
        options = ask.options | ({"stream_calls": True} if stream and answer.streams_calls else {})
        seed = ask.options.get("seed")
        seeds = [None if seed is None else (seed + number) % SEEDS for number in range(ask.n)]

        wanted = [partial(start, **options | {"seed": seed}) for start in starts for seed in seeds]

        async def work(job: Job) -> Updates:
            replies: list[Reply] = []
            results: list[Result] = []
            job.needs_model = lambda: len(replies) < len(wanted) or not all(reply.done for reply in replies)
            try:
                for index in range(len(wanted)):
                    # As many as can run, so that other clients need not wait for all of them.
                    for start in wanted[len(replies) : index + self.model.parallel]:
                        replies.append(start(on_progress=job.accept))
                    async for event in replies[index]:
                        if isinstance(event, Result):
                            if event.finish_reason == "cancelled":
                                raise shutting_down()  # the model was closed, and half an answer must not look whole
                            results.append(event)
                        if stream:
                            yield index, event
            finally:
                for reply in reversed(replies):
                    reply.cancel()
            yield Done(results)

        return Plan(work, answer.whole, answer if stream else None)

    def embed(
        self, texts: Sequence[str], width: int | None, whole: Callable[[Vectors, int], Json], *, truncate: bool = False
    ) -> Plan:
        """`whole` takes vectors of length 1, and the number of tokens."""
        embedder = self._responder.embedder
        if len(texts) > MAX_INPUTS:
            raise invalid("input", f"it may have at most {MAX_INPUTS} texts")
        if width is not None and not 0 < width <= embedder.width:
            raise invalid("dimensions", f"it must be from 1 to {embedder.width}")

        async def work(job: Job) -> Updates:
            vectors, n_tokens, n_cut = [], 0, 0
            for text in texts:
                vector, n, is_cut = await to_thread(
                    self._scheduler.call, partial(embedder.embed, text, truncate=truncate)
                )
                vectors.append(unit(vector[:width]))
                n_tokens, n_cut = n_tokens + n, n_cut + is_cut
            if n_cut:
                limit = f"{embedder.n_ctx:,}"
                log.warning("an embedding request had %d of its %d inputs cut to %s tokens", n_cut, len(texts), limit)
            yield Done((vectors, n_tokens))

        return Plan(work, lambda outcome: whole(*outcome))

    def forget(self, marks: frozenset[str], *, staying: frozenset[str]) -> None:
        """Takes texts out of the prompt cache, but for those that are `staying`."""
        self._scheduler.call(partial(self._scheduler.forget, marks - staying, staying))

    def prompt(self, ask: Ask) -> Prompt:
        render = partial(
            self._responder.render, checked_messages(ask.messages), checked(ask.options), None, ask.documents
        )
        return self._scheduler.call(render)

    def tokenize(self, text: str, *, special: bool, add_bos: bool) -> list[int]:
        def tokens() -> list[int]:
            self._responder.refuse_huge(text)
            return self._responder.weights.tokenize(text, special=special, add_bos=add_bos)

        return self._scheduler.call(tokens)

    def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        weights = self._responder.weights
        if not all(0 <= token < weights.n_vocab for token in tokens):
            raise InputError(f"tokens must be from 0 to {weights.n_vocab - 1}")
        return self._scheduler.call(lambda: [weights.piece(token) for token in tokens])

    def infill(self, prefix: str, suffix: str, middle: str = "", files: Sequence[tuple[str, str]] = ()) -> list[int]:
        def tokens() -> list[int]:
            self._responder.refuse_huge("".join([prefix, suffix, middle, *map("".join, files)]))
            return infill_tokens(self._responder.weights, prefix, suffix, middle, files)

        return self._scheduler.call(tokens)
