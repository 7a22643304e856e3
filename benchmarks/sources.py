"""What sources cost: steps with and without them take turns in one context, which is filled with random rows."""

import argparse
import statistics
import time
from contextlib import closing

from sfi_gguf import Document, SfiConfig
from sfi_gguf.chat.sources import SourceFinder
from sfi_gguf.engine.config import ContextConfig
from sfi_gguf.measure import corpus
from sfi_gguf.measure.loading import open_context
from sfi_gguf.models import resolve
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.host import default_threads
from sfi_gguf.runtime.weights import Weights


def measure(weights: Weights, depth: int, n_steps: int, threads: int) -> str:
    tokens = weights.tokenize(corpus.prose()[: 8 * (depth + 2 * n_steps)], special=False)
    prompt, reply = tokens[:depth], tokens[depth : depth + 2 * n_steps]
    document = Document("text", weights.text(prompt).decode(errors="ignore"))
    config = ContextConfig(sfi=SfiConfig(), n_threads=threads)
    with closing(open_context(weights, config, depth + len(reply) + 1)) as context:
        if not context.fill(prompt):
            raise SystemExit("this model's cache cannot be filled with random rows")
        began = time.perf_counter()
        finder = SourceFinder(prompt, weights, [document])
        fixed = time.perf_counter() - began
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for i, token in enumerate(reply):
            context.watch(finder.rows if (watches := i % 4 in (1, 2)) else range(0))
            began = time.perf_counter()
            context.step([token])
            if watches:
                finder.add(context.peaks(depth + i), token)
            seconds[watches].append(time.perf_counter() - began)
    began = time.perf_counter()
    finder.sources()
    fixed += time.perf_counter() - began
    extra = statistics.median(on / off for on, off in zip(seconds[True], seconds[False], strict=True)) - 1
    step = statistics.median(seconds[False])
    return (
        f"{depth:>7,} tokens: {1e3 * step:.1f} ms a step, {extra:+.1%} with sources, and {1e3 * fixed:.1f} ms a reply"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--depths", type=int, nargs="+", default=[1000, 8000, 32000])
    parser.add_argument("--steps", type=int, default=200, help="of each kind")
    parser.add_argument("-t", "--threads", type=int, default=default_threads())
    args = parser.parse_args()
    with backend.logged(), closing(Weights(resolve(args.model))) as loaded:
        for each in args.depths:
            print(measure(loaded, each, args.steps, args.threads), flush=True)
