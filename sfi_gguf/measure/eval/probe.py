"""Drives one context for an evaluation: reads prompts densely, reusing the cache, and takes steps under a policy."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.engine import Llama
from sfi_gguf.errors import ModelError
from sfi_gguf.kv.prefix import common_length
from sfi_gguf.policy import Kind, SfiConfig

Logits = npt.NDArray[np.float32]

_POOLED = 16  # a reply's first selection may hear this many of the prompt's last queries
_SCORED_BATCH = 64  # each row of logits is as long as the vocabulary


class Probe:
    """Logits that it returns are views, good until its next call."""

    def __init__(self, llm: Llama, on_tokens: Callable[[int], None]) -> None:
        if llm._stepper is None:
            raise ModelError(f"SFI does not cover this model ({llm.sfi_stats.reason}), so it runs as stock does")
        self.llm = llm
        self._stepper = llm._stepper
        self._on_tokens = on_tokens
        self._dense: list[int] = []  # the start of the cache that dense attention wrote
        self._heard = 0  # where the last dense reading ended
        self._turn: tuple[list[int], SfiConfig] | None = None  # a prompt and reply in the cache, and what wrote them

    def begin(self, prompt: list[int], config: SfiConfig) -> None:
        """Leave the context as a user's would be after reading `prompt`."""
        self._stepper.configure(config)
        self._turn = None
        kept = common_length(self._dense, prompt)
        if config.sparse and not kept == self._heard == len(prompt):
            kept = max(min(kept, len(prompt) - _POOLED), 0)
        if not self._rewind(kept):
            self.llm.reset()
            kept, self._dense = 0, []
        for start in range(kept, len(prompt), self.llm.n_batch):
            self.read(prompt[start : start + self.llm.n_batch])

    def begin_after(self, prompt: list[int], reply: list[int], question: list[int], config: SfiConfig) -> None:
        """As after reading `prompt`, writing `reply` and reading `question`. Questions in a row share the writing."""
        turn = (prompt + reply, config)
        if turn != self._turn or not self._rewind(len(prompt) + len(reply)):
            self.begin(prompt, config)
            deque(self.steps(reply), maxlen=0)
            self._turn = turn
        self.read(question)

    def read(self, tokens: list[int], *, all_logits: bool = False) -> None:
        """One dense batch, also where it is a single token."""
        start = self.llm.n_tokens
        self._decode(tokens, all_logits=all_logits)
        self._stepper.restart()
        self._stepper.refresh()
        self._note_dense(start, tokens)

    def dense_logits(self, tokens: list[int]) -> Iterator[Logits]:
        """The logits after each token under dense attention, which a batch gives sooner than steps."""
        for start in range(0, len(tokens), _SCORED_BATCH):
            batch = tokens[start : start + _SCORED_BATCH]
            self.read(batch, all_logits=True)
            yield from map(self._logits, range(len(batch)))

    def steps(self, tokens: list[int]) -> Iterator[tuple[Logits, bool]]:
        """Feed tokens as if they had been sampled: the logits after each, and whether its step was fast.

        Each takes the step that it would take alone, but a batch of them reads the weights once.
        """
        for at in range(0, len(tokens), _SCORED_BATCH):
            start, batch = self.llm.n_tokens, tokens[at : at + _SCORED_BATCH]
            with self._stepper.steps(self.llm.input_ids[:start], batch) as kinds:
                self._decode(batch, all_logits=True)
            if n_dense := kinds.count(Kind.DENSE):
                self._note_dense(start, batch[:n_dense])
            yield from ((self._logits(i), kind == Kind.FAST) for i, kind in enumerate(kinds))

    def _decode(self, tokens: list[int], *, all_logits: bool) -> None:
        llm, start = self.llm, self.llm.n_tokens
        llm._batch.set_batch(tokens, start, all_logits)
        llm._ctx.decode(llm._batch)
        llm.input_ids[start : start + len(tokens)] = tokens
        llm.n_tokens = start + len(tokens)
        self._on_tokens(len(tokens))

    def _note_dense(self, start: int, tokens: list[int]) -> None:
        self._heard = start + len(tokens)
        if len(self._dense) == start:
            self._dense += tokens

    def _rewind(self, n_tokens: int) -> bool:
        """False for a hybrid model, which cannot."""
        if not self.llm._ctx.kv_cache_seq_rm(0, n_tokens, -1):
            return False
        self.llm.n_tokens, self._dense = n_tokens, self._dense[:n_tokens]
        return True

    def _logits(self, index: int) -> Logits:
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.llm.ctx, index), (self.llm.n_vocab(),))
