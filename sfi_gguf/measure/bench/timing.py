"""Times one engine at one depth, through `create_completion`. The benchmark runs each of these in its own process."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.engine import Llama, native
from sfi_gguf.errors import ModelError
from sfi_gguf.measure.bench.machine import peak_memory
from sfi_gguf.measure.loading import load
from sfi_gguf.policy import SfiConfig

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


@dataclass(frozen=True, kw_only=True)
class Job:
    model: Path
    engine: Engine
    text: str
    depth: int
    threads: int
    steps: int
    seconds: float  # a dense engine's steps are all alike, so it stops after this long
    batches: tuple[int, ...]  # prompt batches to time
    state_file: Path | None  # None: fill the cache with random rows. Else read the prompt once, and keep it here.


@dataclass(frozen=True)
class Step:
    seconds: float
    native_seconds: float  # in llama.cpp's decode and sampler
    kind: str


@dataclass
class Timing:
    steps: list[Step] = field(default_factory=list)
    prompt_speeds: dict[int, float] = field(default_factory=dict)  # tokens a second, by batch size
    read_seconds: float | None = None  # for the whole prompt, if this run read it
    kv_bytes_read: float = 0.0  # in the mean step
    kv_bytes: int = 0  # in the global layers, at this depth
    sfi_bytes: int = 0
    peak_memory: int = 0
    kernel: str | None = None


class _Script:
    """Lets the model sample as usual, then makes it say the text's next token instead, and notes the times."""

    def __init__(self, llm: Llama, tokens: list[int]) -> None:
        self.steps: list[Step] = []
        self._llm = llm
        self._tokens = iter(tokens)
        self._sample, self._decode = llm.sample, llm._ctx.decode
        self._native = 0.0
        self._last: tuple[float, Any] | None = None
        llm.sample, llm._ctx.decode = self.sample, self.decode

    def decode(self, batch: Any) -> None:
        start = time.perf_counter()
        self._decode(batch)
        self._native += time.perf_counter() - start

    def sample(self, **options: Any) -> int:
        start = time.perf_counter()
        self._sample(**options)
        now = time.perf_counter()
        stats = self._llm.sfi_stats
        if self._last:
            taken = stats - self._last[1]
            kind = "fast" if taken.fast_steps else "slow" if taken.slow_steps else "dense"
            self.steps.append(Step(now - self._last[0], self._native + now - start, kind))
        self._native, self._last = 0.0, (time.perf_counter(), stats)
        return next(self._tokens)


def run(job: Job) -> Timing:
    engine = job.engine
    n_prompt = job.depth + (_QUESTION_TOKENS if engine.is_sparse else 1)
    n_ctx = job.depth + max([*job.batches, _QUESTION_TOKENS + job.steps + 2])
    options = {"sfi": engine.sfi, "flash_attn": engine.flash_attn, "n_ctx": n_ctx}
    llm = load(job.model, threads=job.threads, kv_type=engine.kv_type, **options)
    if engine.sfi and llm.sfi_stats.kernel is None:
        raise ModelError(f"SFI does not cover {job.model.name} ({llm.sfi_stats.reason}), so there is nothing to time")

    tokens = list(islice(cycle(llm.tokenize(job.text.encode(), add_bos=False)), n_ctx))
    timing = Timing(kernel=llm.sfi_stats.kernel)
    llm.eval(tokens[:2])  # pages the weights in
    llm._ctx.kv_cache_clear()
    llm.reset()
    timing.read_seconds = _reach_depth(llm, tokens[: job.depth], job.state_file)

    for size in job.batches:
        start = time.perf_counter()
        llm.eval(tokens[job.depth : job.depth + size])
        timing.prompt_speeds[size] = size / (time.perf_counter() - start)
        llm.n_tokens = job.depth

    # Every engine decodes the same tokens, whatever the length of its question.
    script = _Script(llm, tokens[job.depth + _QUESTION_TOKENS :])
    before = llm.sfi_stats
    for _ in llm.create_completion(tokens[:n_prompt], max_tokens=job.steps + 1, stream=True):
        all_alike = len(script.steps) >= _MIN_STEPS and script.steps[-1].kind == "dense"
        if all_alike and sum(step.seconds for step in script.steps) > job.seconds:
            break

    timing.steps = script.steps
    if llm._stepper:
        status = llm._stepper.status
        timing.kv_bytes = job.depth * status.row_bytes
        timing.kv_bytes_read = (llm.sfi_stats - before).rows_read_share * timing.kv_bytes
        timing.sfi_bytes = status.state_bytes
    timing.peak_memory = peak_memory()
    llm.close()
    return timing


def _reach_depth(llm: Llama, tokens: list[int], state_file: Path | None) -> float | None:
    """Returns the seconds spent on reading, if the prompt was really read."""
    if llama_cpp.llama_model_is_hybrid(llm.model):
        raise ModelError("bench has to rewind the context, which a hybrid model cannot do; time it with `chat`")
    if state_file and not state_file.exists():
        start = time.perf_counter()
        llm.eval(tokens)
        seconds = time.perf_counter() - start
        if not llama_cpp.llama_state_save_file(llm.ctx, bytes(state_file), None, 0):
            raise OSError(f"cannot write {state_file}; free some disk space")
        return seconds

    if state_file:
        n_loaded = llama_cpp.ctypes.c_size_t()
        reached = llama_cpp.llama_state_load_file(llm.ctx, bytes(state_file), None, 0, n_loaded)
    else:
        reached = native.fill_cache(llm.ctx, len(tokens))
    if not reached:
        raise ModelError("this model's cache cannot be filled in place; use --read all")
    llm.input_ids[: len(tokens)] = tokens
    llm.n_tokens = len(tokens)
    return None
