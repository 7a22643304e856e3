"""Times one engine at one depth, as a chat drives it. The benchmark runs each of these in its own process."""

from __future__ import annotations

import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

from sfi_gguf.chat.output.writer import Writer, plain_writer
from sfi_gguf.engine.checkpoints import Checkpoints
from sfi_gguf.engine.config import ContextConfig
from sfi_gguf.engine.context import Context
from sfi_gguf.errors import ModelError
from sfi_gguf.measure.bench.machine import peak_memory
from sfi_gguf.measure.loading import open_context
from sfi_gguf.policy import Kind, SfiConfig
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import Weights

_MIN_STEPS = 4
_QUESTION_TOKENS = 16  # read before SFI's reply, so that its first selection pools as many queries as a real one


@dataclass(frozen=True)
class Engine:
    name: str
    sfi: SfiConfig | None
    flash_attn: bool = True
    kv_type: str = "f16"

    @property
    def is_sparse(self) -> bool:
        return self.sfi is not None and self.sfi.sparse

    @property
    def reading(self) -> str:
        """The same for engines whose caches hold the same after a prompt."""
        return f"{self.kv_type}-{self.flash_attn}-{self.sfi is not None and self.sfi.reads_sparsely}"


@dataclass(frozen=True, kw_only=True)
class Job:
    model: Path
    engine: Engine
    text: str
    depth: int
    config: ContextConfig
    gpu_layers: int = 0
    paged: bool = False
    steps: int
    seconds: float  # a dense engine's steps are all alike, so it stops after this long
    batches: tuple[int, ...]  # prompt batches to time
    state_file: Path | None  # None: fill the cache with random rows. Else read the prompt once, and keep it here.


@dataclass(frozen=True)
class Step:
    seconds: float
    native_seconds: float  # in llama.cpp's decode and sampler
    kind: Kind


@dataclass
class Timing:
    steps: list[Step] = field(default_factory=list)
    prompt_speeds: dict[int, float] = field(default_factory=dict)  # tokens a second, by batch size
    read_seconds: float | None = None  # for the whole prompt, if this run read it
    bytes_read: float = 0.0  # by the mean step: weights, rows and codes
    operations: int = 0  # in the weights' product, for a token of a prompt
    rows_read_share: float = 1.0
    kv_bytes: int = 0  # in the global layers, at this depth
    sfi_bytes: int = 0
    peak_memory: int = 0
    kernel: str | None = None


def run(job: Job) -> Timing:
    n_ctx = job.depth + max([*job.batches, _QUESTION_TOKENS + job.steps + 2])
    with (
        backend.logged(),
        closing(Weights(job.model, n_gpu_layers=job.gpu_layers, paged=job.paged)) as weights,
        closing(open_context(weights, job.config, n_ctx, job.engine.kv_type)) as context,
        closing(plain_writer(weights, {})) as writer,
    ):
        tokens = list(islice(cycle(weights.tokenize(job.text, special=False)), n_ctx))
        timing = Timing(kernel=context.stats.kernel)
        context.decode(tokens[:2])  # pages the weights in
        context.clear()
        timing.read_seconds = _reach_depth(context, tokens[: job.depth], job.state_file)
        if job.gpu_layers:
            _warm_up(context, tokens, job)
        for size in job.batches:
            timing.prompt_speeds[size] = size / _read(context, tokens[: job.depth + size])
            context.rewind(job.depth)

        _read(context, tokens[: job.depth + (_QUESTION_TOKENS if job.engine.is_sparse else 1)])
        before = context.stats
        # Every engine decodes the same tokens, whatever the length of its question.
        timing.steps = _write(context, writer, tokens[job.depth + _QUESTION_TOKENS :][: job.steps], job.seconds)
        timing.kv_bytes = job.depth * context.status.row_bytes
        done = context.stats - before
        codes = job.depth * context.status.code_bytes if done.fast_steps else 0
        timing.bytes_read = weights.work.weight_bytes + done.rows_read_share * timing.kv_bytes + codes
        timing.rows_read_share, timing.operations = done.rows_read_share, weights.work.operations
        timing.sfi_bytes = context.status.state_bytes
        timing.peak_memory = peak_memory()
    return timing


def _warm_up(context: Context, tokens: list[int], job: Job) -> None:
    """A GPU compiles each shader when it first needs it."""
    for size in job.batches:
        _read(context, tokens[: job.depth + size])
        context.rewind(job.depth)
    for token in tokens[job.depth :][:2]:
        context.step([token])
    context.rewind(job.depth)


def _read(context: Context, prompt: list[int]) -> float:
    start = time.perf_counter()
    deque(context.read(prompt), maxlen=0)
    return time.perf_counter() - start


def _write(context: Context, writer: Writer, tokens: list[int], seconds: float) -> list[Step]:
    """The model samples as usual, and is then made to say the text's next token instead."""
    steps, began = [], time.perf_counter()
    for token in tokens:
        start, decoding = time.perf_counter(), context.native_seconds
        writer.feed(token)
        (kind,) = context.step([token])
        decoded = time.perf_counter()
        writer.sample(context.ctx)
        end = time.perf_counter()
        steps.append(Step(end - start, context.native_seconds - decoding + end - decoded, kind))
        if kind == Kind.DENSE and len(steps) >= _MIN_STEPS and end - began > seconds:
            break
    return steps


def _reach_depth(context: Context, tokens: list[int], state_file: Path | None) -> float | None:
    """Returns the seconds spent on reading, if the prompt was really read."""
    if state_file and not state_file.exists():
        seconds = _read(context, tokens)
        if not context.save(state_file):
            raise OSError(f"cannot write {state_file}; free some disk space")
        return seconds
    if not (context.load(state_file, tokens, Checkpoints()) if state_file else context.fill(tokens)):
        raise ModelError("this model's cache cannot be filled in place; use --read all")
    return None
