"""The whole time of `eval --tasks agent`'s chat, against stock llama.cpp. The engines take turns at each message.

Each reads what is new in a prompt, and then takes a step for each token of the script's reply. Stock has llama.cpp's
batch of 512, and runs with flash attention on and off. The better counts, separately for reading and for writing.

With `--every N`, stock takes only each Nth message, on a cache of random rows, and the ratio is over those messages.
"""

from __future__ import annotations

import argparse
import time
from collections import deque
from contextlib import ExitStack, closing

import numpy as np

from sfi_gguf.chat.prompt.template import Template
from sfi_gguf.engine.config import ContextConfig
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.drafting import Drafting
from sfi_gguf.engine.prefix import common_length
from sfi_gguf.measure.eval import agent, agent_script
from sfi_gguf.measure.loading import open_context
from sfi_gguf.models import resolve
from sfi_gguf.policy import SfiConfig
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import Weights


def take(context: Context, turn: agent.Turn) -> tuple[float, float]:
    """The seconds of reading, and of writing."""
    began = time.perf_counter()
    context.rewind(min(common_length(context.tokens, turn.prompt), len(turn.prompt) - 1))
    deque(context.read(turn.prompt), maxlen=0)
    read, drafting = time.perf_counter(), Drafting(context)
    for token in turn.reply:
        drafting.step(token, room=agent.ROOM)
    drafting.settle()
    return read - began, time.perf_counter() - read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--depth", type=int, default=24_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, metavar="N")
    parser.add_argument("-t", "--threads", type=int, default=2)
    args = parser.parse_args()
    with backend.logged(), closing(Weights(resolve(args.model))) as weights, ExitStack() as stack:
        script = agent_script.chat(
            count=lambda text: len(weights.tokenize(text, special=False)), depth=args.depth, seed=args.seed
        )
        chat = agent.turns(weights, stack.enter_context(closing(Template(weights))), script)
        n_ctx = len(chat[-1].prompt + chat[-1].reply) + 64
        configs = [ContextConfig(sfi=SfiConfig(), n_threads=args.threads)]
        configs += [ContextConfig(sfi=None, n_threads=args.threads, n_batch=512, flash_attn=on) for on in (True, False)]
        contexts = [stack.enter_context(closing(open_context(weights, config, n_ctx))) for config in configs]
        times, whole = [], 0.0
        for index, turn in enumerate(chat):
            n_held = common_length(contexts[0].tokens, turn.prompt)
            whole += sum(ours := take(contexts[0], turn))
            if index % args.every == args.every // 2:
                for stock in contexts[1:] if args.every > 1 else ():
                    stock.fill(turn.prompt[:n_held])
                times.append([ours, *(take(stock, turn) for stock in contexts[1:])])
    print(f"{len(chat[-1].prompt):,} tokens in {len(chat)} messages take {whole:.0f} s. In {len(times)} of them:")
    totals = np.sum(times, axis=0)
    names = ("ours", "stock, flash attention on", "stock, flash attention off")
    for name, (reading, writing) in zip(names, totals, strict=True):
        print(f"{name}: reads for {reading:.0f} s, and writes for {writing:.0f} s")
    print(f"{totals[1:].min(axis=0).sum() / totals[0].sum():.2f} times as fast")


if __name__ == "__main__":
    main()
