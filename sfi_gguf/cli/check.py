"""`sfi-gguf check`: whether SFI is right, and fast, on this machine's devices."""

from __future__ import annotations

import argparse
import platform
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from sfi_gguf import __version__
from sfi_gguf.cli import options
from sfi_gguf.cli.terminal import printable, progress_bar, size
from sfi_gguf.errors import InputError

if TYPE_CHECKING:
    from sfi_gguf.measure.check import Outcome

_LEAST_DEPTH, _MOST_DEPTH = 4096, 131072


def add_parser(subparsers: options.Subparsers) -> None:
    parser = subparsers.add_parser(
        "check",
        help="test and time SFI on this machine's CPU and GPU",
        description="Run each usable op against the CPU's on a small random model, and time it beside stock llama.cpp. "
        "Nothing is downloaded. The status is 1 if an op is wrong.",
    )
    add = parser.add_argument
    add("--depth", type=options.int_between(0, _MOST_DEPTH), default=32768, metavar="N",
        help="tokens in the timed context; 0 for no timing (default: 32768)")  # fmt: skip
    add("-t", "--threads", type=options.thread_count, metavar="N", help="default: the performance cores")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if 0 < args.depth < _LEAST_DEPTH:
        raise InputError(f"a short context takes no fast steps; use a --depth of {_LEAST_DEPTH} or more, or 0")

    from sfi_gguf.measure import check
    from sfi_gguf.runtime import host
    from sfi_gguf.runtime.unused_gpu import notice_unused_gpu

    threads = args.threads or host.default_threads()
    facts = _facts(threads)
    notice_unused_gpu()
    with tempfile.TemporaryDirectory(prefix="sfi-gguf-") as folder, progress_bar() as progress:
        outcomes = check.run(Path(folder), args.depth, threads, progress)
    print(printable("\n".join(["```text", *facts, "", *_table(outcomes, args.depth), "```"])))
    return int(any(outcome.problem for outcome in outcomes))


def pays_from(break_even: int) -> str:
    from sfi_gguf.engine.speeds import NEVER

    if break_even == NEVER:
        return "fast steps were timed as slower at any length, so it takes stock's"
    return f"fast steps were timed as quicker from {break_even:,} tokens, and it takes stock's until then"


def _facts(threads: int) -> list[str]:
    from sfi_gguf.measure.bench.machine import cpu_name
    from sfi_gguf.runtime import backend

    gpus = [
        f"{gpu.name}, {gpu.backend}, "
        + (f"not used: {gpu.problem}" if gpu.problem else f"{size(gpu.free)} free{', integrated' * gpu.integrated}")
        for gpu in backend.all_gpus()
    ]
    return [
        f"sfi-gguf {__version__}, Python {platform.python_version()}, {platform.platform()}",
        f"Back ends built: {', '.join(backend.built())}",
        f"CPU: {cpu_name()}, {backend.cpu_variant()} variant, {threads} threads",
        *(f"GPU: {gpu}" for gpu in gpus or ["none that this build can use"]),
    ]


def _table(outcomes: list[Outcome], depth: int) -> list[str]:
    from tabulate import tabulate

    rows, notes = [], []
    for outcome in outcomes:
        name = ["GPU" if outcome.place.on_gpu else "CPU", outcome.kernel or "portable" * outcome.place.portable]
        ours, stock = outcome.seconds, outcome.stock_seconds
        sound = "right, but slower" if ours and stock and ours > stock else "ok"
        verdict = "FAILED" if outcome.problem else "runs as stock" if outcome.unusable else sound
        error = "" if outcome.error is None else f"{outcome.error:.3f}"
        times = [f"{1e3 * ours:.2f}", f"{1e3 * stock:.2f}", f"{stock / ours:.1f}"] if ours and stock else []
        rows.append([*name, outcome.kv_type, verdict, error, *times])
        if note := outcome.problem or outcome.unusable or (outcome.break_even and pays_from(outcome.break_even)):
            notes.append(f"{' '.join(filter(None, name))}, {outcome.kv_type}: {note}")
    timed = any(outcome.seconds for outcome in outcomes)
    heading = ["device", "op", "KV", "result", "error", *["fast step ms", "stock ms", "x stock"] * timed]
    if timed:
        notes.append(f"Times are at {depth:,} tokens, where this model is nearly all attention. A real one gains less.")
    return [tabulate(rows, heading, disable_numparse=True), *([""] if notes else []), *notes]
