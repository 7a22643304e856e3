"""Python's time for a token late in a long reply, against the first thousand, in the terminal and over HTTP.

A tiny random model takes real steps, and is made to write a text: half as reasoning, and half as the answer.
The time is the process's CPU time, less that inside llama.cpp's decode. The parser never rests. The first thousand
steps are dense, and so plan no echo. The fourth thousand are fast ones, as all later ones are.
"""

from __future__ import annotations

import argparse
import io
import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from rich.console import Console

from sfi_gguf import Model, SfiConfig
from sfi_gguf.chat.model import responder_of
from sfi_gguf.chat.output import splitter
from sfi_gguf.chat.output.writer import Writer
from sfi_gguf.cli.repl import turn
from sfi_gguf.measure import corpus
from sfi_gguf.measure.bench.shapes import Shape, write_model
from sfi_gguf.runtime import native
from sfi_gguf.server import Models, Offer, Server, Settings, listen

SHAPE = Shape(architecture="llama", layers=1, width=128, feed_forward=128, heads=1, kv_heads=1, vocabulary=32_000)
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
MESSAGES = [{"role": "user", "content": "Go on."}]
WINDOW = 1000
CLIENT = "import sys, urllib.request as u; u.urlopen(u.Request(sys.argv[1], sys.argv[2].encode(), {'Content-Type': 'application/json'})).read()"  # noqa: E501


@contextmanager
def scripted(tokens: Sequence[int], clock: list[float]) -> Iterator[None]:
    """The next reply is `tokens`. `clock` gets the time at each."""
    sample, decode, script, in_decode = Writer.sample, native.decode, iter(tokens), 0.0

    def timed_decode(*arguments: Any) -> None:
        nonlocal in_decode
        began = time.thread_time()
        decode(*arguments)
        in_decode += time.thread_time() - began
        time.sleep(0.0005)  # readers keep up, as they do with a real model

    def next_token(writer: Writer, ctx: int) -> int:
        sample(writer, ctx)
        clock.append(time.process_time() - in_decode)
        return next(script)

    with patch.object(Writer, "sample", next_token), patch.object(native, "decode", timed_decode):
        yield


def in_terminal(model: Model, n_tokens: int) -> None:
    def console(file: Any) -> Console:
        return Console(file=file, force_terminal=True, width=100, height=40)

    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), patch.object(turn, "styled_console", console):
        reply = model.respond(MESSAGES, max_tokens=n_tokens)
        result = turn.show_reply(reply, turn.ReadingBar(), model.n_ctx, plain=False, dense=False, sources=False)
    assert result.reasoning and result.text


def over_http(path: str, **fields: Any) -> Callable[[Model, int], None]:
    def run(model: Model, n_tokens: int) -> None:
        with closing(listen(settings := Settings(port=0))) as listener:
            server = Server(Models(settings, Offer.of(model)), listener)
            (thread := threading.Thread(target=server.run)).start()
            body = {"model": "", "messages": MESSAGES, "max_tokens": n_tokens, "stream": True, **fields}
            subprocess.run([sys.executable, "-c", CLIENT, server.url + path, json.dumps(body)], check=True)
            server.stop()
            thread.join()

    return run


WAYS = {
    "chat": in_terminal,
    "OpenAI's stream, with logprobs": over_http("/v1/chat/completions", logprobs=True, top_logprobs=5),
    "Anthropic's stream": over_http("/v1/messages"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=30_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    prose, splitter.REST = corpus.prose()[:200_000], 0
    with (
        tempfile.TemporaryDirectory() as folder,
        Model(
            write_model(Path(folder) / "tiny.gguf", SHAPE, prose),
            n_ctx=args.tokens + 1024,
            n_threads=1,
            chat_template=TEMPLATE,
            sfi=SfiConfig(draft=0),
        ) as model,
    ):
        weights = responder_of(model).weights
        start, end, text = (weights.tokenize(each, special=False) for each in ("<think>", "</think>", prose))
        # The first and last windows have the same words.
        middle = itertools.islice(itertools.cycle(text[WINDOW:]), args.tokens // 2 - 2 * WINDOW)
        half = [*text[:WINDOW], *middle, *text[:WINDOW]]
        for name, way in WAYS.items():
            rounds = []
            for _ in range(args.rounds):
                clock: list[float] = []
                with scripted(tokens := [*start[1:], *half, *end, *half], clock):
                    way(model, len(tokens))
                firsts = (len(start), 3 * WINDOW, len(half) - WINDOW, len(clock) - len(half), len(clock) - WINDOW)
                rounds.append([1e6 * (clock[at + WINDOW - 1] - clock[at]) / WINDOW for at in firsts])
            first, fourth, half_way, answer, last = map(median, zip(*rounds, strict=True))
            print(
                f"{name}: reasoning {first:.0f} µs a token, {fourth:.0f} and {half_way:.0f}; answer {answer:.0f} and "
                f"{last:.0f}. The last against the first: {last / first:.2f}; against the fourth: {last / fourth:.2f}"
            )


if __name__ == "__main__":
    main()
