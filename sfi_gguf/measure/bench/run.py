"""The speed benchmark: stock at its best, our dense kernel and SFI take turns, and are set against the limit."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sfi_gguf.engine.config import ContextConfig
from sfi_gguf.measure.bench import machine, timing
from sfi_gguf.measure.bench.timing import Engine, Job, Timing
from sfi_gguf.measure.eval.policies import CONFIGS
from sfi_gguf.measure.loading import check_memory, warn_if_paged
from sfi_gguf.measure.process import in_own_process
from sfi_gguf.models import check_model
from sfi_gguf.policy import Kind, SfiConfig

FORMAT_VERSION = 1
BASE_DEPTH = 64  # a short context
STOCK = (Engine("stock, flash attention off", None, flash_attn=False), Engine("stock, flash attention on", None))

_STOCK_BATCH = 512  # llama.cpp's default
_HOPELESS = 1.5  # a stock setting this much slower than the other in its first turn gets no more turns


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    depths: tuple[int, ...]
    kv_types: tuple[str, ...]
    batches: tuple[int, ...]
    threads: int
    tokens: int  # in a turn
    rounds: int
    read: str  # which engines really read the prompt: "none", "ours" or "all"
    policies: tuple[str, ...] = ()  # beside the default and dense
    seconds: float = 3.0
    gpu_layers: int = 0

    def reads(self, engine: Engine) -> bool:
        return self.read == "all" or (self.read == "ours" and engine.flash_attn)

    def config(self, engine: Engine) -> ContextConfig:
        """Ours is a chat's. Stock may hold a logit for each row, head and token of a batch, so its batch is cut."""
        ours = ContextConfig(sfi=engine.sfi, n_threads=self.threads, on_gpu=self.gpu_layers != 0)
        if engine.sfi:
            return ours
        n_batch = _STOCK_BATCH if self.reads(engine) else max([2, *self.batches])
        return replace(ours, on_gpu=False, n_batch=n_batch, flash_attn=engine.flash_attn)  # on_gpu would turn it on


def engines(kv_types: tuple[str, ...], policies: tuple[str, ...] = ()) -> list[Engine]:
    """Ours come first: where a prompt is really read, stock with flash attention takes over our dense reading."""
    configs = {"sfi": SfiConfig(), **{name: CONFIGS[name] for name in policies}, "dense": SfiConfig.dense()}
    ours = [
        Engine(name if kv == "f16" else f"{name}, {kv} KV", config, kv_type=kv)
        for kv in kv_types
        for name, config in configs.items()
    ]
    return [*ours, *STOCK]


def run(
    model: Path, text: str, benchmark: Benchmark, scratch: Path, progress: Callable[[str, float], None]
) -> dict[str, Any]:
    """The report that `--json` prints. `progress` hears what is running, and the share of the work that is done."""
    check_model(model)
    field = engines(benchmark.kv_types, benchmark.policies)
    paged = False  # for all engines or none, so that their weights are alike
    for engine in field:
        config = benchmark.config(engine)
        paged |= check_memory(model, config, max(benchmark.depths), [engine.kv_type], benchmark.gpu_layers)
    warn_if_paged(paged)
    n_turns = benchmark.rounds * (len(benchmark.depths) * len(field) + len(STOCK))
    turns_done = itertools.count()

    def take_turns(depth: int, players: list[Engine], batches: tuple[int, ...]) -> dict[Engine, list[Timing]]:
        results: dict[Engine, list[Timing]] = {engine: [] for engine in players}
        for turn in range(benchmark.rounds):
            for engine in players:
                progress(f"{depth:,} tokens: {engine.name}", next(turns_done) / n_turns)
                if turn == 0 or not _is_hopeless(engine, results):
                    state_file = scratch / f"{depth}-{engine.reading}.kv"
                    job = Job(
                        model=model,
                        engine=engine,
                        text=text,
                        depth=depth,
                        config=benchmark.config(engine),
                        gpu_layers=benchmark.gpu_layers,
                        paged=paged,
                        steps=benchmark.tokens,
                        seconds=benchmark.seconds,
                        batches=batches if turn == 0 and not engine.is_sparse else (),
                        state_file=state_file if benchmark.reads(engine) else None,
                    )
                    results[engine].append(in_own_process(timing.run, job))
        for state_file in scratch.glob("*.kv"):
            state_file.unlink()
        return results

    read_bandwidth = machine.read_gpu_bandwidth if benchmark.gpu_layers else machine.read_bandwidth
    bandwidth = in_own_process(read_bandwidth, benchmark.threads)
    base_seconds = min(1 / _speed(turns) for turns in take_turns(BASE_DEPTH, list(STOCK), ()).values())
    measured = {depth: take_turns(depth, field, benchmark.batches) for depth in benchmark.depths}
    bandwidth = max(bandwidth, in_own_process(read_bandwidth, benchmark.threads))
    peak = None if benchmark.gpu_layers else in_own_process(machine.peak_operations, benchmark.threads)
    return {
        "format_version": FORMAT_VERSION,
        "model": model.name,
        "cpu": machine.cpu_name(),
        **({"gpu": machine.gpu_names(), "gpu_layers": benchmark.gpu_layers} if benchmark.gpu_layers else {}),
        "threads": benchmark.threads,
        "kernel": next(iter(measured[benchmark.depths[0]].values()))[0].kernel,
        "read": benchmark.read,
        "bandwidth": bandwidth,
        "peak_operations": peak,
        "base_seconds": base_seconds,
        "depths": [summarize(depth, results, bandwidth, peak) for depth, results in measured.items()],
    }


def summarize(depth: int, results: dict[Engine, list[Timing]], bandwidth: float, peak: float | None) -> dict[str, Any]:
    """Every ratio is against whichever stock setting was best at that same thing."""
    best = max(_speed(results[engine]) for engine in STOCK)
    prompts = [results[engine][0].prompt_speeds for engine in STOCK]
    best_prompt = {size: max(speeds[size] for speeds in prompts) for size in prompts[0]}

    rows = []
    for engine, turns in results.items():
        first = turns[0]
        steps = [step for turn in turns for step in turn.steps]
        seconds = np.array([step.seconds for step in steps])
        slow = [step.seconds for step in steps if step.kind == Kind.SLOW]
        fast = [step for step in steps if step.kind == Kind.FAST]
        speed, speeds = _speed(turns), [_speed([turn]) for turn in turns]
        limit = bandwidth / first.bytes_read if engine.sfi else None
        rows.append(
            {
                "engine": engine.name,
                "steps": len(steps),
                "tokens_per_second": speed,
                "spread": [min(speeds), max(speeds)],
                "ratio": speed / best,
                "limit_tokens_per_second": limit,
                "share_of_limit": limit and speed / limit,
                "rows_read_share": first.rows_read_share,
                "slow_share": len(slow) / len(steps),
                "median_ms": 1e3 * float(np.median(seconds)),
                "p99_ms": 1e3 * float(np.percentile(seconds, 99)),
                "slow_step_ms": 1e3 * float(np.median(slow)) if slow else None,
                "python_share": float(np.mean([1 - s.native_seconds / s.seconds for s in fast])) if fast else None,
                "prompt": [
                    {"batch": size, "tokens_per_second": value, "ratio": value / best_prompt[size]}
                    for size, value in first.prompt_speeds.items()
                ],
                "reading_limit": peak and peak / first.operations,
                "read_seconds": first.read_seconds,
                "peak_memory": max(turn.peak_memory for turn in turns),
                "sfi_memory_share": first.sfi_bytes / first.kv_bytes if fast else None,
            }
        )
    return {"depth": depth, "engines": rows}


def _speed(turns: list[Timing]) -> float:
    return sum(len(turn.steps) for turn in turns) / sum(step.seconds for turn in turns for step in turn.steps)


def _is_hopeless(engine: Engine, results: dict[Engine, list[Timing]]) -> bool:
    return engine in STOCK and _HOPELESS * _speed(results[engine]) < max(_speed(results[other]) for other in STOCK)
