"""Tries each op that this machine can use on a random model: against the CPU op's logits, and against stock's time."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import numpy.typing as npt

from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.errors import SfiError
from sfi_gguf.measure import corpus
from sfi_gguf.measure.bench import shapes, timing
from sfi_gguf.measure.bench.run import STOCK
from sfi_gguf.measure.process import Killed, in_own_process
from sfi_gguf.policy import Kind, SfiConfig
from sfi_gguf.runtime import backend, native
from sfi_gguf.runtime.weights import Weights

KV_TYPES = ("f16", "q8_0")
# Of the logits' spread. Devices round differently, which moves them by 0.01 to 0.04. Steps that lose a tenth of their
# rows move them by 0.4.
TOLERANCE = 0.1

# Attention is sharp enough to matter to the logits, and most of a long context's work.
_SHAPE = shapes.Shape(
    architecture="qwen3", layers=2, width=512, feed_forward=512, heads=16, kv_heads=4, vocabulary=4096, sharpness=2.0
)
_PROMPT, _STEPS = 2296, 24  # the cache passes a multiple of 256 rows, where graphs are built again
_TIMED_STEPS, _TIMED_SECONDS = 16, 1.0

# Each op may settle a near tie in its own way, so these let it read all but the weakest few rows. The self-check,
# which runs when a context is made, holds the choice itself to the CPU's.
_ALL_SELECTED = SfiConfig(recent=16, min_selected=_PROMPT - 20, echo=0, scout=0, min_span=_STEPS, max_span=_STEPS)
_ALL_SCOUTED = SfiConfig(recent=16, min_selected=736, echo=0, min_span=_STEPS, max_span=_STEPS)


@dataclass(frozen=True)
class Place:
    """Where the model runs, and whether the portable form is forced there."""

    on_gpu: bool
    portable: bool


@dataclass(frozen=True)
class Job:
    model: Path
    place: Place
    kv_type: str
    threads: int


@dataclass
class Outcome:
    place: Place
    kv_type: str
    kernel: str | None = None
    error: float | None = None  # of its logits; None for the CPU op itself
    problem: str | None = None  # it gave wrong results, or none
    unusable: str | None = None  # why it runs as stock, if that is no fault
    seconds: float | None = None  # of a fast step
    stock_seconds: float | None = None


@dataclass(frozen=True)
class Logits:
    kernel: str | None
    off_reason: str | None
    values: npt.NDArray[np.float32]


def run(scratch: Path, depth: int, threads: int, progress: Callable[[str, float], None]) -> list[Outcome]:
    """`depth` is that of the timings, or 0 for none."""
    text = corpus.prose_from(None)
    model = shapes.write_model(scratch / "check.gguf", _SHAPE, text)
    gpus = backend.gpus()
    places = [Place(on_gpu=False, portable=False), Place(on_gpu=False, portable=True)]
    places += [Place(on_gpu=True, portable=False)] if gpus else []
    places += [Place(on_gpu=True, portable=True)] if any(gpu.backend == "CUDA" for gpu in gpus) else []

    outcomes: list[Outcome] = []
    expected: dict[str, Logits] = {}
    stock: dict[bool, float] = {}
    for i, job in enumerate(Job(model, place, kv_type, threads) for place in places for kv_type in KV_TYPES):
        progress("GPU" if job.place.on_gpu else "CPU", i / (len(places) * len(KV_TYPES)))
        outcomes.append(outcome := Outcome(job.place, job.kv_type))
        try:
            with _forcing(job.place.portable):
                got = in_own_process(_logits, job)
                judge(outcome, got, expected.setdefault(job.kv_type, got))
                if depth and job.kv_type == "f16" and not (outcome.problem or outcome.unusable):
                    if job.place.on_gpu not in stock:
                        stock[job.place.on_gpu] = min(_time(job, engine, text, depth) for engine in STOCK)
                    outcome.stock_seconds = stock[job.place.on_gpu]
                    outcome.seconds = _time(job, timing.Engine("sfi", SfiConfig()), text, depth)
        except SfiError as error:
            outcome.problem = "its process crashed" if isinstance(error, Killed) else str(error)
    return outcomes


def judge(outcome: Outcome, got: Logits, expected: Logits) -> None:
    outcome.kernel = got.kernel
    if got.off_reason and "self-check" in got.off_reason:
        outcome.problem = got.off_reason
    elif got.off_reason:
        outcome.unusable = got.off_reason
    elif got is not expected:
        outcome.error = float((got.values - expected.values).std() / expected.values.std())
        if not outcome.error <= TOLERANCE:  # a NaN too
            outcome.problem = f"its logits differ from the CPU op's by {outcome.error:.3f} of their spread"


@contextmanager
def _forcing(portable: bool) -> Iterator[None]:
    """For the processes that start meanwhile."""
    before = os.environ.get(native.OP_VARIABLE, "")
    os.environ[native.OP_VARIABLE] = "portable" if portable else "auto"
    try:
        yield
    finally:
        os.environ[native.OP_VARIABLE] = before


def _logits(job: Job) -> Logits:
    tokens = np.random.default_rng(0).integers(_SHAPE.vocabulary, size=_PROMPT + _STEPS).tolist()
    config = ContextConfig(
        sfi=replace(_ALL_SELECTED, scout=_ALL_SCOUTED.scout), n_threads=job.threads, on_gpu=job.place.on_gpu
    )
    rows = []
    with (
        backend.logged(),
        closing(Weights(job.model, n_gpu_layers=-job.place.on_gpu)) as weights,
        closing(Context.open(weights, config, len(tokens), KvTypes(job.kv_type, job.kv_type))) as context,
    ):
        for sfi in () if context.off_reason else (_ALL_SELECTED, _ALL_SCOUTED):
            context.rewind(_PROMPT if context.tokens else 0)
            context.configure(sfi)
            list(context.read(tokens[:_PROMPT]))
            for token in tokens[_PROMPT:]:
                if context.step([token]) == [Kind.DENSE]:
                    raise SfiError("a step that should have been sparse was dense")
                rows.append(context.logits().copy())
        return Logits(context.stats.kernel, context.off_reason, np.array(rows))


def _time(job: Job, engine: timing.Engine, text: str, depth: int) -> float:
    """Of the median step, which for SFI is a fast one."""
    config = ContextConfig(sfi=engine.sfi, n_threads=job.threads, n_batch=16, flash_attn=engine.flash_attn)
    timed = timing.Job(
        model=job.model,
        engine=engine,
        text=text,
        depth=depth,
        config=config,
        gpu_layers=-job.place.on_gpu,
        steps=_TIMED_STEPS,
        seconds=_TIMED_SECONDS,
        batches=(),
        state_file=None,
    )
    return statistics.median(step.seconds for step in in_own_process(timing.run, timed).steps)
