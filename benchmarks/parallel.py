"""Several replies at once: against the same ones in turn, against stock's batches, and a short request's wait."""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from sfi_gguf import Model, Reply, SfiConfig, Text, llama_cpp
from sfi_gguf.chat.model import responder_of
from sfi_gguf.engine import runner
from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.measure import corpus
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import Weights

OPENINGS = ["In short,", "The next morning", "Nobody knew that", "A letter came:", "Years later", "It was said"]


class Replies:
    """Each has a cache of its own, with the same `depth` tokens and then other words."""

    def __init__(self, model: Model, text: str, n: int, depth: int, n_tokens: int) -> None:
        self.model, self.weights, self.n_tokens = model, responder_of(model).weights, n_tokens
        self.document = self.weights.tokenize(text, special=False)
        self.prompts = [
            self.document[:depth] + self.weights.tokenize(f"\n\n{i}. {OPENINGS[i % len(OPENINGS)]}", special=False)
            for i in range(n)
        ]
        self._endless = {token: -100.0 for token in range(self.weights.n_vocab) if self.weights.is_end(token)}
        self.together()

    def start(self, prompt: list[int], n_tokens: int | None) -> Reply:
        return self.model.complete(prompt, max_tokens=n_tokens, seed=1, logit_bias=self._endless)

    def together(self) -> list[str]:
        return [reply.result().text for reply in [self.start(prompt, self.n_tokens) for prompt in self.prompts]]

    def in_turn(self) -> list[str]:
        return [self.start(prompt, self.n_tokens).result().text for prompt in self.prompts]


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def stock_step(weights: Weights, replies: Replies, threads: int, *, flash: bool) -> float:
    """Seconds for one of upstream's batches, with a stream for each reply. Its caches have random rows."""
    n, depth = len(replies.prompts), len(replies.prompts[0])
    config = ContextConfig(sfi=None, n_threads=threads, flash_attn=flash, n_outputs=n)
    params = config.params(n * (depth + 256), KvTypes())
    params.n_seq_max, params.kv_unified = n, False
    with backend.logged(), closing(Context(weights.model, params, None, weights.piece)) as context:
        assert context.fill(replies.prompts[0])
        for other in range(1, n):
            llama_cpp.llama_memory_seq_cp(llama_cpp.llama_get_memory(context.ctx), 0, other, -1, -1)
        batch, seconds = llama_cpp.llama_batch_init(n, 0, 1), []
        for position in range(depth, depth + 7):
            batch.n_tokens = n
            for i in range(n):
                batch.token[i], batch.pos[i], batch.logits[i] = replies.document[position + i], position, True
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, i
            context.run(ran := runner.Batch(context.ctx, batch))
            assert ran.is_done
            seconds.append(ran.seconds)
        llama_cpp.llama_batch_free(batch)
    return statistics.median(seconds[1:])


def waits(replies: Replies) -> None:
    starts = iter(range(100, len(replies.document), 100))

    def first_token() -> float:
        at = next(starts)
        return timed(replies.start(replies.document[at : at + 30], 1).result)

    print(f"first token alone: {statistics.median(first_token() for _ in range(5)):.2f} s")
    long = replies.start(replies.prompts[0], None)
    events = iter(long)
    next(event for event in events if isinstance(event, Text))
    print(f"beside a long reply: at most {max(first_token() for _ in range(5)):.2f} s")
    long.cancel()
    one_batch = timed(replies.start(replies.document[5000:5129], 1).result)
    long, seconds = replies.start(replies.document[1 : replies.model.n_ctx // 2], 1), []
    for i in range(5):
        time.sleep(one_batch * (1 + i / 5))
        seconds.append(first_token())
    assert not long.done
    long.cancel()
    print(f"beside a long reading: at most {max(seconds):.2f} s; one batch of a prompt takes {one_batch:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, help="default: the built-in prose")
    parser.add_argument("--depth", type=int, default=20)
    parser.add_argument("--replies", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--stock", action="store_true", help="also time upstream's batches")
    parser.add_argument("--waits", action="store_true", help="also time a short request beside long ones")
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8") if args.text else corpus.prose()
    with Model(args.model, n_threads=args.threads, n_gpu_layers=0, parallel=args.replies, sfi=SfiConfig(draft=0)) as m:
        replies = Replies(m, text, args.replies, args.depth, args.tokens)
        print("the same texts:", replies.together() == replies.in_turn())
        for _ in range(args.rounds):
            together, in_turn = timed(replies.together), timed(replies.in_turn)
            speed = args.replies * args.tokens / together
            line = f"{speed:.1f} tokens/s together, {in_turn / together:.2f}x in turn"
            if args.stock:
                step = min(stock_step(replies.weights, replies, args.threads, flash=flash) for flash in (False, True))
                line += f", {speed * step / args.replies:.2f}x stock's best batches"
            print(line, flush=True)
        if args.waits:
            waits(replies)


if __name__ == "__main__":
    main()
