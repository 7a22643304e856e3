"""The benchmark of drafts: a `Model` writes freely with them and without, in turns. Forced text has no acceptance."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from sfi_gguf.chat.events import Result
from sfi_gguf.chat.model import Model
from sfi_gguf.engine.config import ContextConfig
from sfi_gguf.errors import InputError
from sfi_gguf.measure.bench import machine
from sfi_gguf.measure.bench.requests import MAKERS
from sfi_gguf.measure.eval.estimates import looping
from sfi_gguf.measure.eval.turns import Turns
from sfi_gguf.measure.loading import check_memory, warn_if_paged
from sfi_gguf.models import check_model
from sfi_gguf.policy import SfiConfig
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import Weights

FORMAT_VERSION = 2
TEMPERATURES = (0.0, 0.8)

_LOOP_WINDOW = 40
_LEAST = 10  # tokens in a reply whose speed means anything
_QUESTION = 1536  # tokens, at most
_GRAM = 4  # tokens in a row that count as copied


@dataclass(frozen=True, kw_only=True)
class Writing:
    depths: tuple[int, ...]
    tasks: tuple[str, ...]
    threads: int
    tokens: int  # the most in a reply
    rounds: int  # requests for each task
    seed: int = 0
    draft_model: str | None = None


@dataclass(frozen=True)
class Pair:
    prompt: list[int]
    reply: list[int]  # without drafts
    plain: Result
    drafted: Result
    loops: bool  # either of them

    @property
    def counts(self) -> bool:
        """A reply that loops or ends at once has failed, and adds nothing to a speed."""
        return not self.loops and min(self.plain.reply_tokens, self.drafted.reply_tokens) >= _LEAST


def run(
    model: Path, text: str, writing: Writing, scratch: Path, progress: Callable[[str, float], None]
) -> dict[str, Any]:
    """The report that `--json` prints."""
    longest = check_model(model).trained_length - _QUESTION - writing.tokens
    if longest <= 0:
        raise InputError("the model's context has no room for a question and such a reply; use a smaller -n")
    config = ContextConfig(sfi=SfiConfig(), n_threads=writing.threads)
    paged = check_memory(model, config, max(writing.depths), ["f16"] * 2)  # each `Model` decides for itself
    warn_if_paged(paged)
    depths = []
    with backend.logged(), closing(Weights(model, paged=paged)) as weights:
        all_tokens = weights.tokenize(text, special=False)
        for i, depth in enumerate(min(depth, longest) for depth in writing.depths):

            def tell(label: str, done: float, i: int = i, depth: int = depth) -> None:
                progress(f"{depth:,} tokens: {label}", (i + done) / len(writing.depths))

            tokens = all_tokens[:depth]
            if len(tokens) < depth:
                raise InputError(f"the text has {len(tokens):,} tokens; use a smaller --depth or a longer --text")
            pairs = write_pairs(model, weights, tokens, writing, scratch, tell)
            rows = [{"task": task, "temperature": t, **summarize(each)} for (task, t), each in pairs.items()]
            depths.append({"depth": depth, "tasks": rows})
    about = {"model": model.name, "cpu": machine.cpu_name(), "threads": writing.threads}
    return {"format_version": FORMAT_VERSION, **about, "depths": depths}


def summarize(pairs: Sequence[Pair]) -> dict[str, Any]:
    good = [pair for pair in pairs if pair.counts]
    plain, drafted = _speed([pair.plain for pair in good]), _speed([pair.drafted for pair in good])
    n_steps = sum(len(pair.reply) - 1 for pair in good)
    return {
        "replies": len(pairs),
        "loops": sum(pair.loops for pair in pairs),
        "same": sum(pair.plain.text == pair.drafted.text for pair in pairs),
        "tokens": sum(pair.drafted.reply_tokens for pair in good),
        "copied": sum(map(_n_copied, good)) / n_steps if n_steps else None,
        "drafted": sum(pair.drafted.sfi.drafted for pair in good),
        "accepted": sum(pair.drafted.sfi.accepted for pair in good),
        "tokens_per_second": drafted,
        "without_drafts": plain,
        "ratio": drafted / plain if drafted and plain else None,
    }


def _n_copied(pair: Pair) -> int:
    """Of the reply's tokens after its first: those that end a run which the prompt has too."""
    tokens, n_prompt = pair.prompt + pair.reply, len(pair.prompt)
    grams = [tuple(tokens[max(end - _GRAM, 0) : end]) for end in range(1, len(tokens) + 1)]
    return sum(map(set(grams[:n_prompt]).__contains__, grams[n_prompt + 1 :]))


def _speed(results: Sequence[Result]) -> float | None:
    seconds = sum(result.reply_seconds for result in results)
    return sum(result.reply_tokens - 1 for result in results) / seconds if seconds else None


def write_pairs(
    path: Path, weights: Weights, tokens: list[int], writing: Writing, scratch: Path, tell: Callable[[str, float], None]
) -> dict[tuple[str, float], list[Pair]]:
    """The replies to requests about the document in `tokens`, by task and temperature."""
    document = b"".join(map(weights.piece, tokens)).decode(errors="ignore")
    turns, rng = Turns(weights), random.Random(writing.seed)
    requests = [(task, MAKERS[task](document, rng)) for _ in range(writing.rounds) for task in writing.tasks]
    pairs: dict[tuple[str, float], list[Pair]] = {}
    with ExitStack() as stack:
        models = []
        opened = partial(Model, path, n_threads=writing.threads, n_gpu_layers=0, cache_dir=scratch)
        drafting = stack.enter_context(opened(draft_model=writing.draft_model))  # first, since it may be refused
        for model in (stack.enter_context(opened(sfi=SfiConfig(draft=0))), drafting):  # they share the prompt cache
            tell("reading", 0)
            model.complete(turns.first(f"{document}\n\nHello"), max_tokens=2).result()
            model.sfi_status()  # waits until the cache is written
            models.append(model)
        for i, ((task, request), temperature) in enumerate(product(requests, TEMPERATURES)):
            tell(task, i / (len(requests) * len(TEMPERATURES)))
            prompt = turns.first(f"{document}\n\n{request.question}") + weights.tokenize(request.lead, special=False)
            results = []
            for model in models:
                reply = model.complete(prompt, max_tokens=writing.tokens, temperature=temperature, seed=i)
                results.append(reply.result())
                model.sfi_status()
            plain, drafted = (weights.tokenize(result.text, special=False) for result in results)
            loops = any(any(looping(reply, window=_LOOP_WINDOW)) for reply in (plain, drafted))
            pairs.setdefault((task, temperature), []).append(Pair(prompt, plain, results[0], results[1], loops))
    return pairs
