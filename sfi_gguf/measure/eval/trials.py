"""The kinds of trial: continuing a text, answering a question, naming its source, and writing a long reply."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from sfi_gguf.chat import document as attached
from sfi_gguf.chat.output.writer import plain_writer
from sfi_gguf.chat.sources import SourceFinder
from sfi_gguf.engine.context import Logits
from sfi_gguf.engine.prefix import common_length
from sfi_gguf.measure.eval.estimates import compact, kl_divergence, looping
from sfi_gguf.measure.eval.feeder import Feeder
from sfi_gguf.measure.eval.policies import DENSE, Policy
from sfi_gguf.measure.eval.scorecard import WORST_KL, Scorecard
from sfi_gguf.measure.eval.tasks import Case, Document
from sfi_gguf.measure.eval.turns import Turns
from sfi_gguf.runtime.weights import Weights

LONG_REPLY, SOURCES = "long-reply", "sources"
COPYING = ("quote", "rename")  # also scored token by token

LONG_PROMPT = "Write a very long story, with many chapters, about a cartographer who maps an unknown coast."
_SCORED_EVERY = 4  # of a long reply's tokens, since their logits are kept until dense attention has read them
_LOOP_WINDOW = 100
_WITH_PEAKS = 16  # of a batch's steps


def _compare(reference: list[Any], steps: Iterator[tuple[Logits, bool]]) -> tuple[list[float], list[bool], list[bool]]:
    """For each step: its KL from `reference`, whether both have the same likeliest token, and whether it was fast."""
    kl, agreed, fast = [], [], []
    for dense, (logits, is_fast) in zip(reference, steps, strict=True):
        kl.append(kl_divergence(dense, logits))
        agreed.append(dense.argmax() == logits.argmax())
        fast.append(is_fast)
    return kl, agreed, fast


class Trials:
    """`feeders` has a context for each `Policy.cache`. Dense attention over f16 is the reference."""

    def __init__(
        self, weights: Weights, feeders: dict[tuple[str, bool], Feeder], policies: list[Policy], card: Scorecard
    ) -> None:
        self._feeders = feeders
        self._policies = policies
        self._card = card
        self._weights = weights
        self._turns = Turns(weights)

    def tokenize(self, text: str) -> list[int]:
        return self._weights.tokenize(text, special=False)

    def continue_text(self, document: Document, n_tokens: int) -> None:
        whole = self._turns.first(document.text + document.continuation)
        start = common_length(whole, self._turns.first(document.text))
        prompt, tokens = whole[:start], whole[start : start + n_tokens]
        task = document.continuation_task

        reference = [compact(logits) for logits, _ in self._feed(DENSE, prompt, tokens)]
        for policy in self._policies:
            kl, agreed, fast = _compare(reference, self._feed(policy, prompt, tokens, task))
            for measure, values in (("mean KL", kl), ("p99 KL", kl), ("top-1", agreed), ("on fast steps", fast)):
                self._card.add_tokens(task, measure, policy.name, values)

    def ask(self, document: Document, cases: Sequence[Case]) -> None:
        """One case, or several that follow the same earlier turn."""
        # Dense goes last, because its reading would make the others read the question again.
        marks = {policy: [self._mark(policy, document, case) for case in cases] for policy in [*self._policies, DENSE]}
        for policy, of_policy in marks.items():
            for case, (right, fast, logits), (dense_right, _, dense) in zip(
                cases, of_policy, marks[DENSE], strict=True
            ):
                if case.task in COPYING:
                    self._card.add(case.task, "token accuracy", policy.name, right)
                self._card.add(case.task, "exact match", policy.name, [all(right)])
                if policy != DENSE:
                    shared = [all(right)] if all(dense_right) else []
                    self._card.add(case.task, "where dense is right", policy.name, shared)
                    kl = iter(map(kl_divergence, dense, logits))
                    of_values = [list(islice(kl, len(value))) for value in self._reply(case)[1] if value]
                    self._card.add(case.task, "mean KL on the answer", policy.name, list(chain(*of_values)))
                    self._card.add(case.task, WORST_KL, policy.name, list(map(np.mean, of_values)))
                self._card.add(case.task, "on fast steps", policy.name, fast)

    def trace(self, document: Document, case: Case) -> None:
        """For a look-up that a policy answers rightly: whether a source holds the whole of a fact that it asks for."""
        prompt = self._turns.first(f"{document.text}\n\n{case.question}")
        reply, values = self._reply(case)
        scored = set(chain(*values))
        for policy in self._policies:
            feeder = self._feeders[policy.cache]
            feeder.begin(prompt, policy.config)
            finder = SourceFinder(prompt, self._weights, [attached.Document("", document.text)])
            feeder.context.watch(finder.rows)
            before, right = feeder.context.stats, True
            for i, (logits, _) in enumerate(feeder.steps(reply[:-1], _WITH_PEAKS), 1):
                right &= i not in scored or bool(logits.argmax() == reply[i])
                finder.add(feeder.context.peaks(len(prompt) + i - 1), reply[i])
            feeder.context.watch(range(0))
            hits = [any(fact in source.text for fact in case.facts) for source in finder.sources()]
            self._card.add(SOURCES, "exact match", policy.name, [right])
            self._card.add(SOURCES, "first source", policy.name, [any(hits[:1])] * right)
            self._card.add(SOURCES, "any source", policy.name, [any(hits)] * right)
            self._card.add_cost(SOURCES, policy.name, feeder.context.stats - before)

    def n_right(self, task: str) -> int:
        """The cases that dense attention has answered exactly so far."""
        return self._card.total(task, "exact match", DENSE.name)

    def write_long_reply(self, n_tokens: int, seed: int) -> None:
        """Each policy writes its own reply with the chat's sampler, and dense attention then reads it."""
        prompt = self._turns.first(LONG_PROMPT)
        dense_reply, _ = self._write(DENSE, prompt, [], n_tokens, seed)

        # While the context fits its budget a policy is dense, so it takes over the dense reply from there.
        def takes_over(policy: Policy) -> int:
            n_dense = policy.config.budget(0) - len(prompt) if policy.kv_type == DENSE.kv_type else 0
            return min(max(n_dense, 0), n_tokens)

        replies = {DENSE: dense_reply}
        for policy in sorted(self._policies, key=takes_over, reverse=True):
            start = takes_over(policy)
            replies[policy], kept = self._write(policy, prompt, dense_reply[:start], n_tokens, seed)
            kl: list[list[float]] = [[], [], [], []]
            for at, (dense, _) in enumerate(self._feed(DENSE, prompt + dense_reply[:start], replies[policy][start:-1])):
                if (position := start + at + 1) in kept:
                    kl[4 * position // n_tokens].append(kl_divergence(dense, kept[position]))
            for quarter, values in enumerate(kl, 1):
                self._card.add_tokens(LONG_REPLY, f"mean KL, quarter {quarter}", policy.name, values)
        for policy, reply in replies.items():
            windows = looping(reply, window=_LOOP_WINDOW)
            late = windows[len(windows) // 2 :]
            self._card.add(LONG_REPLY, "replies that loop", policy.name, [any(late)])
            self._card.add(LONG_REPLY, "text in loops", policy.name, late)

    def follow_long_reply(self, text: str) -> None:
        """`text` is fed as the reply. A sampled one may loop, and a loop has next to no KL under any policy."""
        prompt, tokens = self._turns.first(LONG_PROMPT), self.tokenize(text)

        def last_quarter(policy: Policy) -> Iterator[tuple[Logits, bool]]:
            return islice(self._feed(policy, prompt, tokens), 3 * len(tokens) // 4, None, _SCORED_EVERY)

        reference = [compact(logits) for logits, _ in last_quarter(DENSE)]
        for policy in self._policies:
            kl, _, fast = _compare(reference, last_quarter(policy))
            self._card.add_tokens(LONG_REPLY, "mean KL, quarter 4 of given text", policy.name, kl)
            self._card.add_tokens(LONG_REPLY, "that quarter on fast steps", policy.name, fast)

    def _mark(self, policy: Policy, document: Document, case: Case) -> tuple[list[bool], list[bool], list[Any]]:
        """For each token of the answer: whether it is the likeliest, whether its step was fast, and that step's logits.

        Greedy decoding gives the answer exactly when all its tokens are the likeliest.
        """
        question = case.earlier[0] if case.earlier else case.question
        prompt = self._turns.first(f"{document.text}\n\n{question}")
        turn = (self.tokenize(case.earlier[1]), self._turns.next(case.question)) if case.earlier else None

        reply, values = self._reply(case)
        scored = set(chain(*values))
        right, fast, rows = [], [], []
        for i, (logits, is_fast) in enumerate(self._feed(policy, prompt, reply[:-1], case.task, turn), 1):
            if i in scored:
                right.append(bool(logits.argmax() == reply[i]))
                fast.append(is_fast)
                rows.append(compact(logits))
        return right, fast, rows

    def _reply(self, case: Case) -> tuple[list[int], list[range]]:
        """Its tokens, and for each value in the answer, the indexes of its own."""
        parts = [(case.lead, case.answer), *case.more]
        reply = self.tokenize("".join(lead + answer for lead, answer in parts))
        text = ""
        values = []
        for lead, answer in parts:
            first = common_length(reply, self.tokenize(text + lead))
            text += lead + answer
            values.append(range(first, common_length(reply, self.tokenize(text))))
        return reply, values

    def _feed(
        self,
        policy: Policy,
        prompt: list[int],
        tokens: list[int],
        task: str | None = None,
        turn: tuple[list[int], list[int]] | None = None,
    ) -> Iterator[tuple[Logits, bool]]:
        """The logits after each token, and whether its step was fast. `turn` is a reply and the next question."""
        feeder = self._feeders[policy.cache]
        if not policy.config.sparse:
            reply, question = turn or ([], [])
            feeder.begin(prompt + reply, policy.config)
            yield from (
                (logits, False) for logits in islice(feeder.dense_logits(question + tokens), len(question), None)
            )
            return

        if turn:
            feeder.begin_after(prompt, *turn, policy.config)
        else:
            feeder.begin(prompt, policy.config)
        before = feeder.context.stats
        yield from feeder.steps(tokens)
        if task:
            self._card.add_cost(task, policy.name, feeder.context.stats - before)

    def _write(
        self, policy: Policy, prompt: list[int], given: list[int], n_tokens: int, seed: int
    ) -> tuple[list[int], dict[int, Any]]:
        """The reply, continued from `given`, and by position the logits that some of its tokens were drawn from."""
        feeder = self._feeders[policy.cache]
        history = prompt + given
        feeder.begin(history[:-1], policy.config)
        before = feeder.context.stats
        writer = plain_writer(self._weights, {"seed": seed % (2**32 - 1)})
        ends = list(filter(self._weights.is_end, range(self._weights.n_vocab)))
        kept, fast = {}, []
        for position in range(len(given), n_tokens):
            logits, is_fast = next(feeder.steps(history[-1:]))
            fast.append(is_fast)
            if policy != DENSE and position % _SCORED_EVERY == 0:
                kept[position] = compact(logits)
            logits[ends] = -np.inf  # the sampler reads this very row
            history.append(writer.sample(feeder.context.ctx))
        if policy != DENSE:
            self._card.add_tokens(LONG_REPLY, "on fast steps", policy.name, fast)
            self._card.add_cost(LONG_REPLY, policy.name, feeder.context.stats - before)
        return history[len(prompt) :], kept
