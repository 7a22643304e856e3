"""What stock llama.cpp would take for a reply with its `ngram-simple` drafts, at their best settings for that reply.

Its batches are timed at the same depth, and the rule is played through the reply. Finding drafts counts as free.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import product
from pathlib import Path

import numpy as np
from tabulate import tabulate

from sfi_gguf.cli import options
from sfi_gguf.cli.terminal import progress_bar
from sfi_gguf.engine.config import ContextConfig
from sfi_gguf.engine.prefix import common_length
from sfi_gguf.measure import corpus
from sfi_gguf.measure.bench import replies
from sfi_gguf.measure.bench.requests import MAKERS
from sfi_gguf.measure.loading import open_context
from sfi_gguf.models import resolve
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.host import default_threads
from sfi_gguf.runtime.weights import Weights

Costs = Mapping[int, float]  # seconds, by the tokens in a batch

_SIZES = {False: (1, 2, 3, 4, 8, 16, 32, 64), True: (1, 64)}  # by flash attention, which is slow on anything shorter
_NGRAMS = (1, 2, 3, 4, 6, 8, 12)
_DRAFTS = (0, 1, 2, 3, 7, 15, 31, 48, 63)


def time_batches(weights: Weights, tokens: list[int], threads: int) -> list[Costs]:
    """With flash attention off and on. Empty if the model's cache cannot be filled in place."""
    settings: list[Costs] = []
    for flash_attn, sizes in _SIZES.items():
        config = ContextConfig(sfi=None, n_threads=threads, n_batch=64, flash_attn=flash_attn, n_outputs=64)
        with closing(open_context(weights, config, len(tokens) + 64)) as context:
            if not context.fill(tokens):
                return []
            costs: dict[int, float] = {}
            for size in (*sizes, *[size for size in sizes if size <= 8] * 2):
                began = time.perf_counter()
                context.decode(tokens[-size:], all_logits=True)
                costs[size] = min(time.perf_counter() - began, costs.get(size, np.inf))
                context.rewind(len(tokens))
            settings.append(costs)
    return settings


def speed(pairs: Sequence[replies.Pair], settings: Sequence[Costs]) -> float | None:
    """Stock's tokens a second on the replies that count."""
    texts = [(pair.prompt, pair.reply) for pair in pairs if pair.counts]
    if not (texts and settings):
        return None
    return sum(len(reply) - 1 for _, reply in texts) / least_seconds(texts, settings)


def least_seconds(texts: Sequence[tuple[list[int], list[int]]], settings: Sequence[Costs]) -> float:
    """For prompts and their replies, under the one setting that suits them best."""
    totals = []
    for ngram in _NGRAMS:
        sources = [_sources(prompt + reply, len(prompt), ngram) for prompt, reply in texts]
        for most, costs in product(_DRAFTS, settings):
            sizes = [
                size
                for (prompt, reply), found in zip(texts, sources, strict=True)
                for size in batches(prompt + reply, len(prompt), found, most)
            ]
            totals.append(float(np.interp(sizes, list(costs), list(costs.values())).sum()))
    return min(totals)


def batches(tokens: list[int], start: int, sources: Mapping[int, int], most: int) -> list[int]:
    """Their sizes, from the reply's first token, which is at `start`, to its last."""
    sizes, at = [], start + 1
    while at < len(tokens):
        draft = tokens[sources[at] : min(sources[at] + most, at)] if at in sources else []
        sizes.append(1 + len(draft))
        at += 1 + common_length(draft, tokens, 0, at)
    return sizes


def _sources(tokens: list[int], start: int, ngram: int) -> dict[int, int]:
    """For each position after `start`: the last earlier one that follows the same n-gram."""
    last: dict[tuple[int, ...], int] = {}
    found = {}
    for at in range(ngram, len(tokens)):
        key = tuple(tokens[at - ngram : at])
        if at > start and key in last:
            found[at] = last[key]
        last[key] = at
    return found


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, number = parser.add_argument, options.positive_int
    add("model", help=options.MODEL_HELP)
    add("--depth", type=number, default=8192, help="tokens in the document")
    add("--tasks", type=options.list_of(options.one_of(*MAKERS)), default=tuple(MAKERS))
    add("--seed", type=options.seed, default=0)
    add("--text", help="the document (default: Python's documentation)")
    add("-n", "--tokens", type=number, default=500, help="the most in a reply")
    add("--rounds", type=number, default=2, help="requests for each task")
    add("-t", "--threads", type=options.thread_count, default=default_threads())
    args = parser.parse_args(arguments)

    model, writing = resolve(args.model), options.filled(replies.Writing, args, depths=(args.depth,))
    with backend.logged(), closing(Weights(model)) as weights, tempfile.TemporaryDirectory() as scratch:
        tokens = weights.tokenize(corpus.prose_from(args.text), special=False)[: args.depth]
        with progress_bar() as progress:
            pairs = replies.write_pairs(model, weights, tokens, writing, Path(scratch), progress)
        settings = time_batches(weights, tokens, args.threads)
    rows = [
        (task, temperature, replies.summarize(each)["tokens_per_second"], speed(each, settings))
        for (task, temperature), each in pairs.items()
    ]
    heading = (f"{len(tokens):,} tokens", "temp", "ours, tok/s", "stock, tok/s")
    print(tabulate(rows, heading, floatfmt=".1f", missingval="-"))


if __name__ == "__main__":
    main()
