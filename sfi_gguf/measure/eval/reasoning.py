"""Long chains of thought: KL along dense attention's own traces, and what each attention makes of a problem."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial

from pydantic import TypeAdapter, ValidationError

from sfi_gguf.chat.options import Options
from sfi_gguf.engine.notes import Notes
from sfi_gguf.measure.eval.drift import Drift
from sfi_gguf.measure.eval.estimates import looping
from sfi_gguf.measure.eval.feeder import Feeder
from sfi_gguf.measure.eval.policies import DENSE, Policy
from sfi_gguf.measure.eval.problems import Problem
from sfi_gguf.measure.eval.scorecard import AGAINST_DENSE, Scorecard
from sfi_gguf.measure.eval.thinking import Start, Thinking, Trace

TASK = "reasoning"
FORK_REACH = 400  # tokens before a trace's end
FORK_ROOM = 600  # tokens that a fork may write beyond that end
_TRACES = TypeAdapter(tuple[Trace])


@dataclass(eq=False)
class Posed:
    problem: Problem
    prompt: list[int]
    options: Options  # of the sampler, with a seed
    limit: int
    dense: Trace | None = None


class Reasoning:
    """`feeders` has a context for each KV type, beside those of `thinking`."""

    def __init__(
        self, posed: Sequence[Posed], thinking: dict[str, Thinking], feeders: dict[str, Feeder], card: Scorecard
    ) -> None:
        self._posed = posed
        self._thinking = thinking
        self._feeders = feeders
        self._card = card
        self._dense_forks: dict[tuple[Posed, int], Trace] = {}

    def write_dense(self, kept: Notes, fingerprint: str) -> None:
        """Unless an earlier run has `kept` the traces."""

        def key_of(posed: Posed) -> str:
            key = json.dumps([TASK, fingerprint, posed.prompt, posed.options, posed.limit], sort_keys=True)
            return hashlib.sha256(key.encode()).hexdigest()[:32]

        def keep(posed: Posed, trace: Trace, feeder: Feeder) -> None:
            posed.dense = trace
            kept.write(key_of(posed), frozenset({TASK}), [asdict(trace) | {"seconds": 0}])  # another run has its own
            feeder.keep_dense()

        for posed in self._posed:
            with suppress(ValidationError):
                (posed.dense,) = _TRACES.validate_python(kept.read(key_of(posed)))
        missing = [posed for posed in self._posed if not posed.dense]
        self._thinking[DENSE.kv_type].run(_whole(posed, DENSE, partial(keep, posed)) for posed in missing)
        for posed in self._posed:
            assert posed.dense
            self._score("whole", DENSE, posed, posed.dense, posed.dense)

    def follow(self, policies: Sequence[Policy], planned: int, n_forks: int) -> None:
        """Feeds each trace through steps. On the way, each attention finishes one that ended from places near there."""

        def ended(policy: Policy, posed: Posed, at: int, trace: Trace, _: Feeder) -> None:
            self._score("fork", policy, posed, trace, self._dense_forks.setdefault((posed, at), trace))

        def forks(policy: Policy, posed: Posed, drift: Drift) -> Iterator[Start]:
            assert posed.dense
            tokens, main = posed.dense.tokens, self._feeders[policy.kv_type]
            reach = min(FORK_REACH, len(tokens) - 1) * posed.dense.ended
            if policy != DENSE:
                drift.begin(main, policy)
            for at in sorted({len(tokens) - reach * n // n_forks for n in range(1, n_forks + 1)} - {len(tokens)}):
                history = posed.prompt + tokens[:at]
                if policy == DENSE:
                    prepare = partial(_begin, history, policy)
                else:
                    drift.follow(main, at - 1)
                    prepare = partial(Feeder.copy, other=main, config=policy.config)
                options = posed.options | {"seed": ((posed.options["seed"] or 0) + at) % 2**31}
                limit = len(tokens) - at + FORK_ROOM
                yield Start(history, limit, options, prepare, partial(ended, policy, posed, at))
            if policy != DENSE:
                drift.finish(main, self._card, TASK, policy)

        for posed in self._posed:
            assert posed.dense
            if posed.dense.tokens:
                (dense := self._feeders[DENSE.kv_type]).clear()
                drift = Drift(dense, posed.prompt, posed.dense.tokens, planned)
                for policy in [DENSE, *policies]:
                    self._thinking[policy.kv_type].run(forks(policy, posed, drift))

    def write(self, policy: Policy) -> None:
        """Whole traces, with dense attention's seeds."""

        def ended(posed: Posed, trace: Trace, _: Feeder) -> None:
            assert posed.dense
            self._score("whole", policy, posed, trace, posed.dense)

        self._thinking[policy.kv_type].run(_whole(posed, policy, partial(ended, posed)) for posed in self._posed)

    def _score(self, kind: str, policy: Policy, posed: Posed, trace: Trace, dense: Trace) -> None:
        def add(measure: str, value: object) -> None:
            self._card.add_to(posed, TASK, measure, policy.name, value)

        for measure in ("right: all", f"right: {kind}"):
            add(measure, trace.answer == posed.problem.answer)
        add(f"ended: {kind}", trace.ended)
        add(f"tokens: {kind}", len(trace.tokens))
        if trace.seconds:
            add(f"seconds: {kind}", trace.seconds)
        if kind == "whole":
            windows = looping(trace.tokens)
            add("replies that loop", any(windows[len(windows) // 2 :]))
        if policy != DENSE:
            add(f"same answer: {kind}", trace.answer == dense.answer)
        if policy != DENSE and dense.ended:
            add(f"{AGAINST_DENSE}: {kind}", (len(trace.tokens), max(len(dense.tokens), 1)))


def _whole(posed: Posed, policy: Policy, on_end: partial[None]) -> Start:
    return Start(posed.prompt, posed.limit, posed.options, partial(_begin, posed.prompt, policy), on_end)


def _begin(history: list[int], policy: Policy, feeder: Feeder) -> None:
    feeder.clear()  # its own rows may match, but steps wrote them
    feeder.begin(history[:-1], policy.config)
