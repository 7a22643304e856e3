"""The fidelity evaluation: dense attention and SFI's policies on the same documents, through the real engine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.kv_file import fingerprint
from sfi_gguf.engine.kv_store import KvStore
from sfi_gguf.engine.memory import Shape, smallest_size
from sfi_gguf.engine.prompt_cache import PromptCache
from sfi_gguf.engine.slots import Slot
from sfi_gguf.errors import InputError
from sfi_gguf.measure.eval import policies, tasks
from sfi_gguf.measure.eval.feeder import SCORED_BATCH, Feeder
from sfi_gguf.measure.eval.gathering import GATHERING
from sfi_gguf.measure.eval.scorecard import Scorecard
from sfi_gguf.measure.eval.trials import LONG_REPLY, SOURCES, Trials
from sfi_gguf.measure.eval.turns import Turns
from sfi_gguf.measure.loading import check_memory, open_context, warn_if_paged
from sfi_gguf.models import check_model
from sfi_gguf.policy import SfiConfig, reading
from sfi_gguf.runtime import backend, native
from sfi_gguf.runtime.weights import Weights

FORMAT_VERSION = 1

_ROOM = 384  # tokens beyond the document and the template's own, for a question and its answer
_CODE_TASKS = {"code", "rename"}


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    depth: int
    seed: int
    policies: tuple[policies.Policy, ...]  # beside dense attention
    tasks: tuple[str, ...]
    documents: int  # of prose and of code, and long replies
    cases: int  # for each task in a document
    enough: int | None  # right answers from dense attention, after which a task is asked no more
    tokens: int  # of a document's continuation
    reply: int | None  # the most tokens in a long one
    threads: int
    cache: Path | None  # a folder for the documents' KV
    gpu_layers: int = 0

    @property
    def story(self) -> int:
        return self.reply or 2600


def run(model: Path, prose: str, evaluation: Evaluation, progress: Callable[[str, float], None]) -> dict[str, Any]:
    """The report that `--json` prints. `progress` hears what is running, and the share of the work that is done.

    Ctrl-C ends the run, and the report then has what was finished.
    """
    chosen = list(evaluation.policies)
    if evaluation.gpu_layers or native.forces_portable():  # these read densely, so they share dense attention's cache
        chosen = [replace(policy, config=replace(policy.config, sparse_reading=False)) for policy in chosen]
    caches = dict.fromkeys(policy.cache for policy in [policies.DENSE, *chosen])
    n_ctx = _context_length(model, evaluation)
    most = max(policy.config.selected(n_ctx) for policy in chosen)
    roomy = SfiConfig(min_selected=most, max_selected=most)
    config = ContextConfig(
        sfi=roomy, n_threads=evaluation.threads, n_outputs=SCORED_BATCH, on_gpu=evaluation.gpu_layers != 0
    )
    paged = check_memory(model, config, n_ctx, [kv_type for kv_type, _ in caches], n_gpu_layers=evaluation.gpu_layers)
    warn_if_paged(paged)

    card = Scorecard()
    label, done, limit, total = "", 0, 0, 0

    def count(n_tokens: int) -> None:
        nonlocal done
        done = min(done + n_tokens, limit)
        progress(label, done / total)

    with (
        backend.logged(),
        closing(Weights(model, n_gpu_layers=evaluation.gpu_layers, paged=paged)) as weights,
        ExitStack() as stack,
    ):
        feeders = {}
        for name, is_sparse in caches:
            context = stack.enter_context(closing(open_context(weights, config, n_ctx, name)))
            store = store_in(folder, model, config, n_ctx, is_sparse) if (folder := evaluation.cache) else None
            feeders[name, is_sparse] = Feeder(Slot(context, Shape(n_ctx, KvTypes(name, name)), None), count, store)
        kernel = next(iter(feeders.values())).context.stats.kernel
        work = _plan(Trials(weights, feeders, chosen, card), prose, evaluation, len(chosen), len(caches))
        total, complete = sum(item.tokens for item in work), False
        try:
            for item in work:
                label, done, limit = item.label, limit, limit + item.tokens
                item.run()
            complete = True
        except KeyboardInterrupt:
            if not card.results():
                raise

    return report(model, evaluation, card, complete=complete) | ({"kernel": kernel} if evaluation.gpu_layers else {})


def report(model: Path, evaluation: Evaluation, card: Scorecard, *, complete: bool) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "model": model.name,
        "depth": evaluation.depth,
        "seed": evaluation.seed,
        "complete": complete,
        "policies": [policies.DENSE.name, *(policy.name for policy in evaluation.policies)],
        "results": card.results(),
    }


def store_in(folder: Path, model: Path, config: ContextConfig, n_ctx: int, is_sparse: bool) -> KvStore:
    """Sparse readings are kept apart: a chat would take a dense one in their place, and that would flatter them."""
    name = fingerprint(model) + (f" sparse {reading.VERSION}" if is_sparse else "")
    return KvStore(str(model), name, smallest_size(check_model(model), n_ctx), config.rope, PromptCache(folder))


def _context_length(model: Path, evaluation: Evaluation) -> int:
    trained = check_model(model).trained_length
    with closing(Weights(model, vocab_only=True)) as vocabulary:
        n_template = len(Turns(vocabulary).first("Hello"))  # some have a system prompt of hundreds of tokens
    beyond = n_template + max(_ROOM, evaluation.tokens + 128)
    if evaluation.depth + beyond > trained:
        raise InputError(f"the model was trained on {trained:,} tokens; use --depth {trained - beyond} or less")
    return max(
        evaluation.depth + beyond, n_template + evaluation.story + _ROOM if LONG_REPLY in evaluation.tasks else 0
    )


@dataclass(frozen=True)
class _Work:
    label: str
    tokens: int  # roughly, for the progress bar
    run: Callable[[], None]


def _plan(trials: Trials, prose: str, evaluation: Evaluation, n_policies: int, n_readings: int) -> list[_Work]:
    """Makes every document first, so that a text that is too short is refused before the long part."""

    def ask(document: tasks.Document, cases: list[tasks.Case]) -> None:
        if evaluation.enough is None or trials.n_right(cases[0].task) < evaluation.enough:
            trials.ask(document, cases)

    def count(text: str) -> int:
        return len(trials.tokenize(text))

    wanted = set(evaluation.tasks)
    work = []
    for index in range(evaluation.documents):
        seed = evaluation.seed * 1000 + index
        of_prose = partial(tasks.prose_document, prose, gathering=not wanted.isdisjoint(GATHERING))
        makers = [of_prose] if wanted - _CODE_TASKS - {LONG_REPLY} else []
        makers += [partial(tasks.code_document)] if wanted & _CODE_TASKS else []
        for make in makers:
            document = make(count=count, depth=evaluation.depth, seed=seed, cases_per_task=evaluation.cases)
            to_read = n_readings * evaluation.depth
            if document.continuation_task in wanted:
                cost = to_read + (n_policies + 1) * evaluation.tokens
                work.append(
                    _Work(document.continuation_task, cost, partial(trials.continue_text, document, evaluation.tokens))
                )
                to_read = 0
            for cases in _in_turns([case for case in document.cases if case.task in wanted]):
                text = "".join(case.question + case.lead + case.answer for case in cases)
                cost = to_read + (n_policies + 1) * count(text)
                work.append(_Work(cases[0].task, cost, partial(ask, document, cases)))
                to_read = 0
            for case in document.cases if SOURCES in wanted else ():
                if case.facts and not case.earlier:
                    cost = to_read + n_policies * count(case.question + case.lead + case.answer)
                    work.append(_Work(SOURCES, cost, partial(trials.trace, document, case)))
                    to_read = 0
        if LONG_REPLY in wanted:
            cost = (n_policies + 1) * evaluation.story
            work.append(_Work(LONG_REPLY, cost, partial(trials.write_long_reply, evaluation.story, seed)))
            given = tasks.given_reply(prose, count=count, tokens=evaluation.story, seed=seed)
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
