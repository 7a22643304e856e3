"""A scanned book, in as many pages as the model's context holds: time against stock, and KL from dense attention.

The pages are drawn from `--text`. Each is encoded once, and every engine reads the same embeddings. Dense attention
answers each question greedily. The others then take a step for each of its tokens, in turns and without drafts.
"""

from __future__ import annotations

import argparse
import functools
import io
import textwrap
import time
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sfi_gguf import Model, SfiConfig, read_files
from sfi_gguf.chat.attachments import attach
from sfi_gguf.chat.model import responder_of
from sfi_gguf.engine.config import ContextConfig
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.prefix import common_length
from sfi_gguf.engine.runner import Cancel
from sfi_gguf.engine.tiles import Tile
from sfi_gguf.files.read import read_document
from sfi_gguf.measure.loading import open_context
from sfi_gguf.runtime import backend

QUESTIONS = (
    "Transcribe the text of the first page.",
    "Transcribe the text of the last page.",
    "Transcribe the text of page 4.",
    "Summarize these pages in detail.",
    "Describe these pages in detail.",
    "List the names of the people in these pages, and say what each of them does.",
)
_LINES, _ANSWER = 24, 150


def scan(text: str, n_pages: int) -> bytes:
    lines, pages = textwrap.wrap(text[: 4000 * n_pages], 55), []
    for at in range(0, n_pages * _LINES, _LINES):
        pages.append(Image.new("L", (1131, 1600), 255))
        font = ImageFont.load_default(36)
        ImageDraw.Draw(pages[-1]).multiline_text((90, 100), "\n".join(lines[at : at + _LINES]), 0, font, spacing=22)
    pages[0].save(file := io.BytesIO(), "PDF", save_all=True, append_images=pages[1:])
    return file.getvalue()


def logprobs(context: Context) -> np.ndarray:
    logits = context.logits().astype(np.float64)
    return np.asarray(logits - np.logaddexp.reduce(logits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", required=True)
    parser.add_argument("--pages", type=int, default=9)
    parser.add_argument("-t", "--threads", type=int, default=2)
    args = parser.parse_args()
    text = read_document(args.text)
    documents = read_files(scan(text[len(text) // 2 :], args.pages))
    with Model(args.model, n_threads=args.threads) as model, backend.logged(), ExitStack() as stack:
        responder = responder_of(model)
        asked = ([{"role": "user", "content": attach(documents, question)}] for question in QUESTIONS)
        prompts = [responder.render(messages, {}, None, documents) for messages in asked]
        began, tiles = time.perf_counter(), dict[tuple[int, ...], Tile]()
        for rows, tile in (each for shown in prompts[0].pictures for each in shown.tiles.items()):
            encoded = tile.encode(tile.number, Cancel())
            tiles[rows] = tile._replace(encode=functools.partial(lambda kept, *_: kept, encoded))
        print(f"{args.pages} pages, {len(prompts[0].tokens):,} tokens, {len(tiles)} tiles")
        print(f"the encoder takes {time.perf_counter() - began:.0f} s", flush=True)

        ours = ContextConfig(sfi=SfiConfig(), n_threads=args.threads, n_whole=responder.pool.slots.config.n_whole)
        configs = {"dense": replace(ours, sfi=SfiConfig.dense()), "default": ours}
        for state, on in (("on", True), ("off", False)):
            configs[f"stock, flash attention {state}"] = replace(ours, sfi=None, n_batch=512, flash_attn=on)
        contexts = {
            name: stack.enter_context(closing(open_context(responder.weights, config, model.n_ctx)))
            for name, config in configs.items()
        }
        reading, writing, divergences = dict.fromkeys(contexts, 0.0), dict.fromkeys(contexts, 0.0), []
        for prompt in prompts:
            answer, expected = list[int](), list[np.ndarray]()
            for name, context in contexts.items():
                context.rewind(common_length(context.tokens, prompt.tokens))
                began = time.perf_counter()
                deque(context.read(prompt.tokens, tiles=tiles), maxlen=0)
                reading[name] = reading[name] or time.perf_counter() - began
                for at in range(min(_ANSWER, model.n_ctx - len(prompt.tokens)) if name == "dense" else len(answer)):
                    if name == "dense":
                        expected.append(logprobs(context))
                        answer.append(int(expected[-1].argmax()))
                    elif name == "default":  # with no dot product, whose threads would spin beside the next step
                        divergences.append(np.sum(np.exp(expected[at]) * (expected[at] - logprobs(context))))
                    began = time.perf_counter()
                    context.step([answer[at]])
                    writing[name] += time.perf_counter() - began
                    if responder.weights.is_end(answer[at]):
                        break
            print(f"{len(answer)} tokens: {responder.weights.text(answer)[:100]!r}", flush=True)
        for name in contexts:
            print(
                f"{name}: reads for {reading[name]:.1f} s, and writes {len(divergences) / writing[name]:.1f} tokens/s"
            )
        stats = contexts["default"].stats
        print(
            f"KL {np.mean(divergences):.4f} over {len(divergences)} tokens, of which {stats.fast_steps} took fast steps"
        )


if __name__ == "__main__":
    main()
