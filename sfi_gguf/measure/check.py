"""Tries each op that this machine can use on a random model: against the CPU op's logits, and against stock's time."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import numpy.typing as npt

from sfi_gguf.engine import speeds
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
LATE_TOLERANCE = 0.25  # there, rounding also moves the weakest of the rows that are read; wrong rows give 1

# Attention is sharp enough to matter to the logits, and most of a long context's work.
_SHAPE = shapes.Shape(
    architecture="qwen3", layers=2, width=512, feed_forward=512, heads=16, kv_heads=4, vocabulary=4096, sharpness=2.0
)
_PROMPT, _STEPS = 2296, 24  # the cache passes a multiple of 256 rows, where graphs are built again
_LONG = 32000  # rows: Metal and Vulkan take their radix top-k, and a fast step reads a sixth of them at most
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
    is_long: bool = False  # whether to take steps in a long context too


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
    break_even: int = 0  # of a GPU's own choice of op


@dataclass(frozen=True)
class Logits:
    kernel: str | None
    off_reason: str | None
    values: npt.NDArray[np.float32]
    late: npt.NDArray[np.float32] | None = None  # of fast steps in a long context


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
    late: dict[tuple[str, bool], Logits] = {}  # on the CPU, by KV type and whether the form is the portable one
    stock: dict[bool, float] = {}
    for i, job in enumerate(
        Job(model, place, kv_type, threads, bool(gpus)) for place in places for kv_type in KV_TYPES
    ):
        progress("GPU" if job.place.on_gpu else "CPU", i / (len(places) * len(KV_TYPES)))
        outcomes.append(outcome := Outcome(job.place, job.kv_type))
        try:
            with _forcing(job.place.portable):
                got = in_own_process(_logits, job)
                judge(outcome, got, expected.setdefault(job.kv_type, got))
                if job.place.on_gpu:
                    judge_late(outcome, got, late.get((job.kv_type, got.kernel == "portable"), got))
                else:
                    late[job.kv_type, job.place.portable] = got
                if depth and job.kv_type == "f16" and not (outcome.problem or outcome.unusable):
                    if job.place.on_gpu not in stock:
                        stock[job.place.on_gpu] = min(_time(job, engine, text, depth) for engine in STOCK)
                    outcome.stock_seconds = stock[job.place.on_gpu]
                    outcome.seconds = _time(job, timing.Engine("sfi", SfiConfig()), text, depth)
            if outcome.seconds and job.place == Place(on_gpu=True, portable=False):
                outcome.break_even = in_own_process(_break_even, job)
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


def judge_late(outcome: Outcome, got: Logits, twin: Logits) -> None:
    """Each form scouts in its own way, so here `twin` is the same form on the CPU."""
    if not outcome.problem and got.late is not None and twin.late is not None:
        error = float((got.late - twin.late).std() / twin.late.std())
        outcome.error = max(error, outcome.error or 0)
        if not error <= LATE_TOLERANCE:
            outcome.problem = f"at {_LONG:,} tokens its logits differ from the CPU's by {error:.3f} of their spread"


@contextmanager
def _forcing(portable: bool) -> Iterator[None]:
    """For the processes that start meanwhile: that form of the op, and fast steps wherever they can be."""
    with patch.dict(os.environ, {native.OP_VARIABLE: "portable" if portable else "auto", speeds.VARIABLE: "0"}):
        yield


@contextmanager
def _opened(job: Job, sfi: SfiConfig, size: int) -> Iterator[Context]:
    config = ContextConfig(sfi=sfi, n_threads=job.threads, on_gpu=job.place.on_gpu, n_batch=None if size < _LONG else 8)
    with (
        backend.logged(),
        closing(Weights(job.model, n_gpu_layers=-job.place.on_gpu)) as weights,
        closing(Context.open(weights, config, size, KvTypes(job.kv_type, job.kv_type))) as context,
    ):
        yield context


def _break_even(job: Job) -> int:
    with _opened(job, SfiConfig(), 256) as context:
        return context.break_even()


def _late_logits(job: Job) -> npt.NDArray[np.float32]:
    """A slow step, a fast one, and a draft's."""
    tokens, rows = np.random.default_rng(1).integers(_SHAPE.vocabulary, size=_LONG + 5).tolist(), []
    with _opened(job, SfiConfig(), len(tokens)) as context:
        context.fill(tokens[:_LONG])
        for n in (1, 1, 3):
            kinds = context.step(tokens[len(context.tokens) :][:n])
            rows += [context.logits(i).copy() for i, kind in enumerate(kinds) if kind == Kind.FAST]
    if len(rows) < 4:
        raise SfiError("a step that should have been fast was not")
    return np.array(rows)


def _logits(job: Job) -> Logits:
    tokens = np.random.default_rng(0).integers(_SHAPE.vocabulary, size=_PROMPT + _STEPS).tolist()
    rows = []
    with _opened(job, replace(_ALL_SELECTED, scout=_ALL_SCOUTED.scout), len(tokens)) as context:
        for sfi in () if context.off_reason else (_ALL_SELECTED, _ALL_SCOUTED):
            context.rewind(_PROMPT if context.tokens else 0)
            context.configure(sfi)
            list(context.read(tokens[:_PROMPT]))
            for token in tokens[_PROMPT:]:
                if context.step([token]) == [Kind.DENSE]:
                    raise SfiError("a step that should have been sparse was dense")
                rows.append(context.logits().copy())
    late = _late_logits(job) if job.is_long and not context.off_reason else None
    return Logits(context.stats.kernel, context.off_reason, np.array(rows), late)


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
