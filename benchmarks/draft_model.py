"""Free prose with a draft model, against the same without drafts, and against stock with that draft model."""

import argparse
import shutil
import struct
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from sfi_gguf import Message, Model, Result, SfiConfig, llama_cpp
from sfi_gguf.chat.model import responder_of
from sfi_gguf.chat.output.writer import plain_writer
from sfi_gguf.engine.checkpoints import Checkpoints
from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.draft_model import MODEL
from sfi_gguf.engine.guessers import SmallModel
from sfi_gguf.models import resolve
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import Weights

PROMPTS = [
    "Write a story about a lighthouse keeper who finds a letter.",
    "Explain why the sky is blue, in flowing prose.",
    "Write a letter to a friend about moving to a new city.",
    "Describe a market on a rainy morning.",
    "Argue, in an essay, that cities should plant more trees.",
    "Tell how bread is made, as a grandmother would.",
    "Write a speech for a teacher's retirement.",
    "Why did the Roman Empire fall? Answer in paragraphs.",
    "Write a review of an imaginary film about chess.",
    "Describe what it is like to learn to swim as an adult.",
    "Write a fable about a crow and a clock.",
    "Explain to a child how vaccines work.",
]


def compare(plain: Model, drafted: Model, chats: list[list[Message]], temperature: float, n_tokens: int) -> float:
    """Prints the ratio, and returns the tokens a second with drafts."""
    results: dict[Model, list[Result]] = {plain: [], drafted: []}
    for seed, messages in enumerate(chats):
        for model in list(results)[:: 1 if seed % 2 else -1]:
            reply = model.respond(messages, temperature=temperature, seed=seed, max_tokens=n_tokens)
            results[model].append(reply.result())
    without, with_drafts = (
        sum(r.reply_tokens - 1 for r in each) / sum(r.reply_seconds for r in each) for each in results.values()
    )
    n_same = sum(a.text == b.text for a, b in zip(*results.values(), strict=True))
    accepted, guessed = (sum(getattr(r.sfi, name) for r in results[drafted]) for name in ("accepted", "drafted"))
    print(
        f"temperature {temperature}: {with_drafts / without:.2f}x ({with_drafts:.1f} to {without:.1f} tokens/s), "
        f"{accepted} of {guessed} accepted, {n_same} of {len(chats)} the same text",
        flush=True,
    )
    return with_drafts


def spoiled(path: Path, folder: str) -> Path:
    """A copy that is as quick and as sure of itself, and nearly always wrong."""
    copy = Path(shutil.copy(path, folder))
    norm = next(each.data for each in gguf.GGUFReader(copy, "r+").tensors if each.name == "output_norm.weight")
    norm *= np.random.default_rng(0).choice(np.array([-1, 1], np.float32), norm.shape)
    return copy


def transposed(state: bytes, n_rows: int, n_layers: int, width: int) -> bytes:
    """An f16 cache as stock holds it without flash attention, so that the prompt need not be read again."""
    layer = 12 + 2 * n_rows * width  # a type, a size and the rows
    keys, values = len(state) - 2 * n_layers * layer, len(state) - n_layers * layer
    parts = [state[: keys - 16], struct.pack("<I", 1), state[keys - 12 : values]]
    for at in range(values, len(state), layer):
        rows = np.frombuffer(state, np.uint16, n_rows * width, at + 12).reshape(n_rows, width)
        parts += [state[at : at + 4], struct.pack("<II", 2, width), rows.T.tobytes()]
    return b"".join(parts)


class WholeContext(SmallModel):
    """As llama-server's drafter, it reads everything."""

    def _seen(self, history: list[int]) -> list[int]:
        return list(history)


def stock_speed(target: Context, weights: Weights, guesser: SmallModel, n_max: int, p_min: float, n: int) -> float:
    """Greedy, in llama-server's loop, but without its second pass of the drafter over each batch."""
    start = len(target.tokens)
    target.rewind(start - 1)
    with closing(plain_writer(weights, {"temperature": 0})) as writer:
        target.decode([weights.tokenize("\n", special=False)[-1]])
        token = writer.sample(target.ctx)
    guesser.catch_up(target.tokens)
    began = time.perf_counter()
    while len(target.tokens) < start + n:
        sure: list[bool] = []

        def goes_on(p: float, sure: list[bool] = sure) -> bool:
            sure.append(p >= p_min)
            return sure[-1] and len(sure) < n_max

        if n_max:
            guesser.catch_up(target.tokens)
        draft = guesser.guess(token, goes_on)[: sum(sure)] if n_max else []
        target.decode([token, *draft], all_logits=True)
        best = [int(target.logits(i).argmax()) for i in range(len(draft) + 1)]
        n_right = next((i for i, guess in enumerate(draft) if guess != best[i]), len(draft))
        target.rewind(len(target.tokens) - len(draft) + n_right)
        token = best[n_right]
    speed = (len(target.tokens) - start) / (time.perf_counter() - began)
    target.rewind(start)
    return speed


def against_stock(args: argparse.Namespace, model: Model, ours: float) -> None:
    responder = responder_of(model)
    weights, slot = responder.weights, responder.pool.slots.all[-1]
    slot.context.rewind(slot.n_prompt)
    tokens, best = list(slot.context.tokens), 0.0
    with tempfile.TemporaryDirectory() as folder, backend.logged(), closing(Weights(resolve(args.draft))) as small:
        slot.context.save(file := Path(folder, "state"))
        width = slot.context.status.row_bytes // 4 // (n_layers := args.layers)
        for flash in (True, False):
            if not flash:
                file.write_bytes(transposed(file.read_bytes(), len(tokens), n_layers, width))
            config = ContextConfig(sfi=None, n_threads=args.threads, flash_attn=flash, n_outputs=16)
            with closing(Context.open(weights, config, len(tokens) + 256, KvTypes(), n_committed=None)) as target:
                assert target.load(file, list(tokens), Checkpoints())
                own = Context.open(small, replace(config, n_batch=512), len(tokens) + 256, KvTypes(), n_committed=None)
                with closing(WholeContext(target, own, MODEL)) as guesser:
                    for n_max, p_min in [(0, 0.0), (1, 0.0), (3, 0.0), (8, 0.75)]:
                        speed = stock_speed(target, weights, guesser, n_max, p_min, args.stock)
                        print(f"stock, flash {flash}, up to {n_max} over {p_min}: {speed:.1f} tokens/s", flush=True)
                        best = max(best, speed)
    print(f"{ours / best:.2f}x stock's best")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("--text", type=Path, help="to put before each prompt")
    parser.add_argument("--depth", type=int, default=7000, help="tokens of that text")
    parser.add_argument("--prompts", type=int, nargs=2, default=(2, 12), metavar=("FIRST", "END"))
    parser.add_argument("--temperatures", type=float, nargs="+", default=(0, 0.8))
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--stock", type=int, default=0, metavar="N", help="also time N tokens of each stock setting")
    parser.add_argument("--spoil", action="store_true", help="make the draft model guess badly")
    args = parser.parse_args()

    opened = partial(Model, args.model, n_threads=args.threads, n_gpu_layers=0)
    with (
        tempfile.TemporaryDirectory() as cache,  # so that the text is read once
        opened(cache_dir=cache, sfi=SfiConfig(draft=0)) as plain,
        opened(
            cache_dir=cache, draft_model=spoiled(resolve(args.draft), cache) if args.spoil else args.draft
        ) as drafted,
    ):
        weights, before = responder_of(plain).weights, ""
        args.layers = llama_cpp.llama_model_n_layer(weights.model)
        if args.text:
            tokens = weights.tokenize(args.text.read_text(encoding="utf-8"), special=False)[: args.depth]
            before = weights.text(tokens).decode(errors="ignore") + "\n\nNow for something else. "
        chats = [[{"role": "user", "content": before + prompt}] for prompt in PROMPTS[slice(*args.prompts)]]
        for model in (plain, drafted):
            model.respond(chats[0], max_tokens=1).result()
            model.count_tokens("")  # it waits for the prompt cache
        speeds = [compare(plain, drafted, chats, temperature, args.tokens) for temperature in args.temperatures]
        if args.stock:
            against_stock(args, plain, speeds[0])


if __name__ == "__main__":
    main()
