"""The fidelity evaluation: dense attention and SFI's policies on the same documents, through the real engine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from sfi_gguf.errors import InputError
from sfi_gguf.kv.footprint import trained_length
from sfi_gguf.measure.eval import policies, tasks
from sfi_gguf.measure.eval.probe import Probe
from sfi_gguf.measure.eval.scorecard import Scorecard
from sfi_gguf.measure.eval.trials import LONG_REPLY, Trials
from sfi_gguf.measure.loading import check_memory, load
from sfi_gguf.models import check_model
from sfi_gguf.policy import SfiConfig

FORMAT_VERSION = 1

_ROOM = 384  # tokens beyond the document, for the template, a question and its answer
_CODE_TASKS = {"code", "rename"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    depth: int
    seed: int
    policies: tuple[str, ...]
    tasks: tuple[str, ...]
    documents: int  # of prose and of code, and long replies
    cases: int  # for each task in a document
    enough: int | None  # right answers from dense attention, after which a task is asked no more
    tokens: int  # of a document's continuation
    reply: int
    threads: int


def run(model: Path, prose: str, settings: Settings, progress: Callable[[str, float], None]) -> dict[str, Any]:
    """The report that `--json` prints. `progress` hears what is running, and the share of the work that is done.

    Ctrl-C ends the run, and the report then has what was finished.
    """
    chosen = [policy for name in settings.policies for policy in policies.named(name, settings.depth)]
    kv_types = dict.fromkeys([policies.DENSE.kv_type, *(policy.kv_type for policy in chosen)])
    n_ctx = _context_length(model, settings, len(kv_types))
    most = max(policy.config.selected(n_ctx) for policy in chosen)

    card = Scorecard()
    meter = _Meter(progress)
    with ExitStack() as stack:
        probes = {}
        for kv_type in kv_types:
            roomy = SfiConfig(min_selected=most, max_selected=most)
            llm = load(model, sfi=roomy, n_ctx=n_ctx, kv_type=kv_type, threads=settings.threads)
            probes[kv_type] = Probe(stack.enter_context(closing(llm)), meter.count)
        work = _plan(Trials(probes, chosen, card), prose, settings, len(chosen))
        complete = False
        try:
            meter.run(work)
            complete = True
        except KeyboardInterrupt:
            if not card.results():
                raise

    return {
        "format_version": FORMAT_VERSION,
        "model": model.name,
        "depth": settings.depth,
        "seed": settings.seed,
        "complete": complete,
        "policies": [policies.DENSE.name, *(policy.name for policy in chosen)],
        "results": card.results(),
    }


def _context_length(model: Path, settings: Settings, n_contexts: int) -> int:
    header = check_model(model)
    beyond = max(_ROOM, settings.tokens + 128)
    if settings.depth + beyond > (trained := trained_length(header)):
        raise InputError(f"the model was trained on {trained:,} tokens; use --depth {trained - beyond} or less")
    n_ctx = max(settings.depth + beyond, settings.reply + _ROOM if LONG_REPLY in settings.tasks else 0)
    check_memory(header, n_ctx, n_contexts=n_contexts)
    return n_ctx


@dataclass(frozen=True)
class _Work:
    label: str
    tokens: int  # roughly, for the progress bar
    run: Callable[[], None]


def _plan(trials: Trials, prose: str, settings: Settings, n_policies: int) -> list[_Work]:
    """Makes every document first, so that a text that is too short is refused before the long part."""

    def ask(document: tasks.Document, cases: list[tasks.Case]) -> None:
        if settings.enough is None or trials.n_right(cases[0].task) < settings.enough:
            trials.ask(document, cases)

    def count(text: str) -> int:
        return len(trials.tokenize(text))

    wanted = set(settings.tasks)
    work = []
    for index in range(settings.documents):
        seed = settings.seed * 1000 + index
        makers = [partial(tasks.prose_document, prose)] if wanted - _CODE_TASKS - {LONG_REPLY} else []
        makers += [partial(tasks.code_document)] if wanted & _CODE_TASKS else []
        for make in makers:
            document = make(count=count, depth=settings.depth, seed=seed, cases_per_task=settings.cases)
            to_read = settings.depth
            if document.continuation_task in wanted:
                cost = to_read + (n_policies + 1) * settings.tokens
                work.append(
                    _Work(document.continuation_task, cost, partial(trials.continue_text, document, settings.tokens))
                )
                to_read = 0
            for cases in _in_turns([case for case in document.cases if case.task in wanted]):
                text = "".join(case.question + case.lead + case.answer for case in cases)
                cost = to_read + (n_policies + 1) * count(text)
                work.append(_Work(cases[0].task, cost, partial(ask, document, cases)))
                to_read = 0
        if LONG_REPLY in wanted:
            cost = (n_policies + 1) * settings.reply
            work.append(_Work(LONG_REPLY, cost, partial(trials.write_long_reply, settings.reply, seed)))
            given = tasks.given_reply(prose, count=count, tokens=settings.reply, seed=seed)
            work.append(_Work(LONG_REPLY, cost, partial(trials.follow_long_reply, given)))
    return work


def _in_turns(cases: Sequence[tasks.Case]) -> list[list[tasks.Case]]:
    """Tasks take turns, so that a run that is stopped has some of each. Cases after one earlier turn stay together."""
    asked: Counter[str] = Counter()
    ranked = []
    for _, same_turn in groupby(cases, lambda case: case.earlier or case):
        group = list(same_turn)
        ranked.append((asked[group[0].task], group))
        asked[group[0].task] += len(group)
    return [group for _, group in sorted(ranked, key=lambda item: item[0])]


class _Meter:
    """Turns the tokens that the contexts evaluate into progress."""

    def __init__(self, progress: Callable[[str, float], None]) -> None:
        self._progress = progress
        self._label = ""
        self._done = self._limit = self._total = 0

    def run(self, work: list[_Work]) -> None:
        self._total = sum(item.tokens for item in work)
        for item in work:
            self._label, self._done, self._limit = item.label, self._limit, self._limit + item.tokens
            item.run()

    def count(self, n_tokens: int) -> None:
        self._done = min(self._done + n_tokens, self._limit)
        self._progress(self._label, self._done / self._total)
