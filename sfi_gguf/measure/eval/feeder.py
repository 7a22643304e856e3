"""Feeds given tokens to one context for an evaluation: a prompt is read, and a reply takes steps under a policy."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator

from sfi_gguf.engine import runner
from sfi_gguf.engine.context import Logits
from sfi_gguf.engine.kv_store import KvStore
from sfi_gguf.engine.prefix import common_length
from sfi_gguf.engine.request import Job
from sfi_gguf.engine.runner import Cancel
from sfi_gguf.engine.slots import Slot
from sfi_gguf.policy import Kind, SfiConfig

SCORED_BATCH = 64  # the context needs room for as many rows of logits, each as long as the vocabulary
_POOLED = 16  # a reply's first selection may hear this many of the prompt's last queries


class Feeder:
    """Logits that it returns are views, good until its next call. `store` keeps readings between runs."""

    def __init__(self, slot: Slot, on_tokens: Callable[[int], object], store: KvStore | None = None) -> None:
        self.context = slot.context
        self._slot = slot
        self._store = store
        self._on_tokens = on_tokens
        self._n_dense = 0  # the start of the cache that no slow or fast step wrote
        self._heard = 0  # where the last reading ended
        self._turn: tuple[list[int], SfiConfig] | None = None  # a prompt and reply in the cache, and what wrote them

    def begin(self, prompt: list[int], config: SfiConfig) -> None:
        """Leave the context as a user's would be after reading `prompt`."""
        self.context.configure(config)
        self._turn = None
        self._load(prompt)
        kept = min(common_length(self.context.tokens, prompt), self._n_dense)
        if config.sparse and not self.context.most_kept(kept) == self._heard == len(prompt):
            kept = max(min(kept, len(prompt) - _POOLED), 0)
        self._read(prompt, kept)
        self._offer()

    def go_on(self, prompt: list[int]) -> None:
        """As a chat does: whatever of `prompt` is in the cache stays, however it was written."""
        self._turn = None
        self._read(prompt, common_length(self.context.tokens, prompt))

    def clear(self) -> None:
        self.context.clear()
        self._n_dense, self._heard, self._turn = 0, 0, None

    def copy(self, other: Feeder, config: SfiConfig) -> None:
        """Takes the cache of `other` as it is."""
        self.clear()
        self.context.configure(config)
        self.context.copy_from(other.context, len(other.context.tokens))
        if not self.context.tokens:
            raise runner.failure()

    def keep_dense(self) -> None:
        """After a reply that dense steps wrote, which is as good as a reading."""
        self._n_dense = len(self.context.tokens)
        self._offer()

    def begin_after(self, prompt: list[int], reply: list[int], question: list[int], config: SfiConfig) -> None:
        """As after reading `prompt`, writing `reply` and reading `question`. Questions in a row share the writing."""
        history = prompt + reply
        if (history, config) != self._turn or self.context.most_kept(len(history)) < len(history):
            self.begin(prompt, config)
            deque(self.steps(reply), maxlen=0)
            self._turn = history, config
        self._read(history + question, len(history))

    def dense_logits(self, tokens: list[int]) -> Iterator[Logits]:
        """The logits after each token under dense attention, which a batch gives sooner than steps."""
        for start in range(0, len(tokens), SCORED_BATCH):
            batch = tokens[start : start + SCORED_BATCH]
            self.context.decode(batch, all_logits=True)
            self._count(len(batch), n_dense=len(batch))
            yield from map(self.context.logits, range(len(batch)))

    def steps(self, tokens: list[int], batch: int = SCORED_BATCH) -> Iterator[tuple[Logits, bool]]:
        """Feed tokens as if they had been sampled: the logits after each, and whether its step was fast."""
        while tokens:
            kinds = self.context.step(tokens[:batch])
            tokens = tokens[len(kinds) :]
            self._count(len(kinds), n_dense=kinds.count(Kind.DENSE))
            yield from ((self.context.logits(i), kind == Kind.FAST) for i, kind in enumerate(kinds))

    def _offer(self) -> None:
        if self._store:
            self._slot.n_prompt = len(self.context.tokens)
            self._store.offer(self._slot)

    def _load(self, prompt: list[int]) -> None:
        for file in self._store.better_than(self._slot, Job(prompt=prompt, sfi=SfiConfig())) if self._store else ():
            if self._store and len(file.tokens) <= self._slot.shape.size:
                self._n_dense = self._heard = 0
                if self._store.load(file, self.context, Cancel()):
                    self._n_dense = file.n_prompt
                    self._on_tokens(file.n_prompt)
                    return

    def _read(self, prompt: list[int], kept: int) -> None:
        self.context.rewind(kept)
        start = len(self.context.tokens)
        self._n_dense = min(self._n_dense, start)
        for end in self.context.read(prompt):
            self._count(end - start, n_dense=end - start)
            start = end

    def _count(self, n_tokens: int, n_dense: int) -> None:
        """Of the last batch, whose dense tokens come first."""
        start = len(self.context.tokens) - n_tokens
        if n_dense:
            self._heard = start + n_dense
            self._n_dense += n_dense * (self._n_dense == start)
        self._on_tokens(n_tokens)
