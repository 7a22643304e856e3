"""Tokens per second streamed over HTTP, against the library's on the same loaded model. Use an idle machine.

The two take turns on the same greedy reply. Each is timed from its request to its last event, and the client runs in
a process of its own. The context is short, because a token is then cheapest and the server's share is largest.
"""

from __future__ import annotations

import argparse
import http.client
import json
import multiprocessing
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from sfi_gguf.chat.events import Result, Text
from sfi_gguf.chat.model import Model
from sfi_gguf.cli.options import MODEL_HELP, positive_int, thread_count
from sfi_gguf.measure import corpus
from sfi_gguf.measure.bench import machine, shapes
from sfi_gguf.runtime.host import default_threads
from sfi_gguf.server import Models, Offer, Server, Settings, listen

MESSAGES = [{"role": "user", "content": "Write a long story about a lighthouse."}]


class Turn(NamedTuple):
    text: str
    speed: float


def library_turn(model: Model, options: dict[str, Any]) -> Turn:
    text, n_tokens, start = "", 0, time.perf_counter()
    for event in model.respond(MESSAGES, **options):
        if isinstance(event, Text):
            text += event.text
        elif isinstance(event, Result):
            n_tokens = event.reply_tokens
    return Turn(text, n_tokens / (time.perf_counter() - start))


def http_turn(address: tuple[str, int], options: dict[str, Any]) -> Turn:
    body = {"messages": MESSAGES, "stream": True, "stream_options": {"include_usage": True}, **options}
    text, n_tokens, start = "", 0, time.perf_counter()
    connection = http.client.HTTPConnection(*address)
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(response.read().decode())
    for line in response:
        if line.startswith(b"data: {"):
            chunk = json.loads(line[6:])
            if chunk["usage"]:
                n_tokens = chunk["usage"]["completion_tokens"]
            else:
                text += chunk["choices"][0]["delta"].get("content", "")
    connection.close()
    return Turn(text, n_tokens / (time.perf_counter() - start))


def compare(model: Model, n_tokens: int, rounds: int) -> list[tuple[float, float]]:
    """(the library's speed, HTTP's) for each round."""
    options = {"max_tokens": n_tokens, "temperature": 0}
    settings = Settings(port=0)
    with listen(settings) as listener, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        server, address = Server(Models(settings, Offer.of(model)), listener), listener.getsockname()
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            client.submit(http_turn, address, options).result()  # warms both up, and caches the prompt
            speeds = []
            for index in range(rounds):
                # The order alternates, so that a drift in the machine's speed favours neither.
                before = library_turn(model, options) if index % 2 else None
                served = client.submit(http_turn, address, options).result()
                direct = before or library_turn(model, options)
                if served.text != direct.text:
                    raise SystemExit("the two replies differ, so their speeds cannot be compared")
                speeds.append((direct.speed, served.speed))
            return speeds
        finally:
            server.stop()
            thread.join()


def side_request(model: Model, n_tokens: int) -> str:
    """How long a short request takes alone, and when it comes at the start of another's long reading."""

    def short(number: int) -> float:
        start = time.perf_counter()
        model.respond([{"role": "user", "content": f"{number}. Name a river."}], max_tokens=8, temperature=0).result()
        return time.perf_counter() - start

    short(0)  # loads the weights
    alone, text = short(1), corpus.prose_from(None)[: 4 * n_tokens]
    reading = model.respond([{"role": "user", "content": text}], max_tokens=1)
    beside, read = short(2), reading.result()
    return (
        f"A short request took {alone:.1f} s alone, and {beside:.1f} s beside a reading of "
        f"{read.prompt_tokens:,} tokens that took {read.prompt_seconds:.1f} s."
    )


def render(speeds: list[tuple[float, float]]) -> str:
    figures = [(direct, served, served / direct) for direct, served in speeds]
    labelled = [*enumerate(figures, 1), ("median", tuple(map(statistics.median, zip(*figures, strict=True))))]
    rows = [[str(label), f"{direct:.1f}", f"{served:.1f}", f"{kept:.1%}"] for label, (direct, served, kept) in labelled]
    return tabulate(rows, ["Round", "Library tokens/s", "HTTP tokens/s", "Kept"], disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP} (default: random weights shaped like Qwen3-0.6B)")
    add("-n", "--tokens", type=positive_int, default=100, metavar="N", help="tokens in a turn (default: 100)")
    add("--rounds", type=positive_int, default=10, metavar="N", help="turns for each side (default: 10)")
    add("-t", "--threads", type=thread_count, default=default_threads(), metavar="N", help="default: physical cores")
    add(
        "--side",
        type=positive_int,
        metavar="N",
        help="instead, time a short request during a reading of about N tokens",
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="sfi-gguf-") as folder:
        path = Path(folder) / "qwen3-0.6b-shape.gguf"
        name = args.model or shapes.write_model(path, shapes.SHAPES["qwen3-0.6b"], corpus.prose_from(None))
        with Model(name, n_ctx=2 * (args.side or args.tokens) + 1024, n_threads=args.threads) as model:
            print(f"{model.path.name}, {args.threads} threads of {machine.cpu_name()}")
            print(side_request(model, args.side) if args.side else render(compare(model, args.tokens, args.rounds)))


if __name__ == "__main__":
    main()
