"""A shape's reading and its drafts, which `sfi-gguf bench --shape` is too slow for, or does not time.

Reading is timed for one batch at several depths, on a cache of random rows, and summed. A draft's guesses are given.
"""

import argparse
import statistics
import tempfile
from contextlib import closing
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from parallel import timed

from sfi_gguf.engine.config import ContextConfig
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.drafting import Drafting
from sfi_gguf.measure import corpus
from sfi_gguf.measure.bench import shapes
from sfi_gguf.measure.loading import open_context
from sfi_gguf.policy import SfiConfig
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import Weights


def reading(weights: Weights, tokens: list[int], depth: int, threads: int) -> None:
    """The engines take turns in the middle of each quarter. Stock has its default batch, and its better attention."""
    ours = ContextConfig(sfi=SfiConfig(), n_threads=threads)
    stock = [ContextConfig(sfi=None, n_threads=threads, n_batch=512, flash_attn=flash) for flash in (True, False)]
    seconds: dict[ContextConfig, list[float]] = {config: [] for config in (ours, *stock)}
    for start in range(depth // 8, depth, depth // 4):
        for config, each in seconds.items():
            with closing(open_context(weights, config, start + 512, "f16")) as context:
                assert context.fill(tokens[:start])
                sparse = range(start, depth) if config.sfi else range(0)
                batches = [tokens[at : at + context.n_batch] for at in range(start, start + 512, context.n_batch)]
                each.append(sum(timed(partial(context.decode, b, sparse=sparse, to_come=depth)) for b in batches) / 512)
        names = {ours: "ours", stock[0]: "stock with flash attention", stock[1]: "without"}
        print(f"at {start}, tokens/s:", ", ".join(f"{names[c]} {1 / s[-1]:.1f}" for c, s in seconds.items()))
        if len(seconds) > 2:
            both = sorted(stock, key=lambda config: sum(seconds[config]))
            if sum(seconds[both[1]]) > 1.3 * sum(seconds[both[0]]):  # it gets no more turns
                del seconds[both[1]]
    mine, *theirs = (depth * statistics.mean(each) for each in seconds.values())
    print(f"reading: {mine:.0f} s, {min(theirs) / mine:.2f}x stock's best", flush=True)


def copying(context: Context, tokens: list[int], depth: int, n: int, *, drafts: bool) -> float:
    """Seconds to write `n` tokens that quote the context, with the product's own chooser."""
    assert context.fill(tokens[:depth])
    quote, drafting = tokens[depth // 2 :], Drafting(context)
    drafting.step(quote[0], 0)
    seconds = sum(timed(partial(drafting.step, token, n * drafts)) for token in quote[1 : n + 1])
    drafting.settle()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shapes.SHAPES)
    parser.add_argument("what", nargs="+", choices=("reading", "copying"))
    parser.add_argument("--depth", type=int, default=32768)
    parser.add_argument("--tokens", type=int, default=150)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, backend.logged():
        path = shapes.write_model(Path(folder, "shape.gguf"), shapes.SHAPES[args.shape], text := corpus.prose())
        with closing(Weights(path)) as weights:
            tokens = list(islice(cycle(weights.tokenize(text, special=False)), args.depth + 512))
            if "reading" in args.what:
                reading(weights, tokens, args.depth, args.threads)
            if "copying" in args.what:
                config = ContextConfig(sfi=SfiConfig(), n_threads=args.threads)
                with closing(open_context(weights, config, args.depth + args.tokens + 32, "f16")) as context:
                    plain, drafted = (
                        copying(context, tokens, args.depth, args.tokens, drafts=d) for d in (False, True)
                    )
                    stats = context.stats
                print(f"copying: {plain / drafted:.2f}x, {stats.accepted} of {stats.drafted} guesses accepted")


if __name__ == "__main__":
    main()
