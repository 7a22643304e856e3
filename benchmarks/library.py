"""What an app feels beside decoding speed: the prompt cache, cancelling and a stalled GUI. Run it idle."""

from __future__ import annotations

import argparse
import multiprocessing
import random
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor

from sfi_gguf import Conversation, Model
from sfi_gguf.cli.options import MODEL_HELP, positive_int
from sfi_gguf.measure import corpus
from sfi_gguf.models import resolve
from sfi_gguf.runtime.host import default_threads
from sfi_gguf.runtime.weights import Weights

TICK = 0.01  # seconds


def first_token(model: str, cache: str, message: str, launched: float) -> tuple[float, float, int, int]:
    """Seconds since the process was launched, seconds since the question, and tokens in the prompt and cached."""
    with Model(model, cache_dir=cache) as loaded:
        asked = time.time()
        result = Conversation(loaded).ask(message, max_tokens=1)
        return time.time() - launched, time.time() - asked, result.prompt_tokens, result.cached_tokens


def prompt_cache(model: str, document: str) -> None:
    times = []
    with tempfile.TemporaryDirectory(prefix="sfi-gguf-") as cache:
        for question in ("What is this text about?", "Which names does it mention?"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                times.append(
                    process.submit(first_token, model, cache, f"{document}\n\n{question}", time.time()).result()
                )
            print("first token {:.2f} s after launch, {:.2f} s after asking; {} tokens, {} cached".format(*times[-1]))
    print(f"sooner: {times[0][0] / times[1][0]:.0f}x after launch, {times[0][1] / times[1][1]:.0f}x after asking")


def cancelling(model: str, document: str) -> None:
    """The main thread ticks as a GUI would, and another cancels at a random time."""
    rng = random.Random(0)
    with Model(model) as loaded:
        for phase, message in (("reading", document), ("writing", "Write a very long story.")):
            waits, stalls = [], []
            for _ in range(8):
                reply = Conversation(loaded).stream(message, seed=0)
                deadline = time.perf_counter() + rng.uniform(0.5, 2)
                while (before := time.perf_counter()) < deadline:
                    time.sleep(TICK)
                    stalls.append(time.perf_counter() - before - TICK)
                threading.Thread(target=reply.cancel).start()
                if reply.result().finish_reason == "cancelled":
                    waits.append(time.perf_counter() - before)
            longest = f"{1e3 * max(waits):.0f} ms at most of {len(waits)}"
            print(f"{phase}: a cancel takes {longest}; the main thread stalls {1e3 * max(stalls):.0f} ms at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--only", choices=("cache", "cancel"))
    add("--text", metavar="FILE", help="default: Python's documentation")
    add("--depth", type=positive_int, default=7000, metavar="N", help="tokens in the document (default: 7000)")
    args = parser.parse_args()

    prose, vocabulary = corpus.prose_from(args.text), Weights(resolve(args.model), vocab_only=True)
    document = vocabulary.text(vocabulary.tokenize(prose, special=False)[: args.depth]).decode(errors="ignore")
    print(f"{args.model}, {default_threads()} threads")
    if args.only in (None, "cache"):
        prompt_cache(args.model, document)
    if args.only in (None, "cancel"):
        cancelling(args.model, document)


if __name__ == "__main__":
    main()
