"""Builds tests/native/kernel/runner.cpp for an instruction set, and calls the op through it."""

import ctypes
import functools
import os
import platform
import shutil
import struct
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import pytest
from locks import alone
from numpy._core._multiarray_umath import __cpu_features__ as CPU

from sfi_gguf.runtime.native import MAX_ECHO, PEAK, Selector

ROOT = Path(__file__).resolve().parents[2]
KV_TYPES = {
    "f16": gguf.GGMLQuantizationType.F16,
    "q8_0": gguf.GGMLQuantizationType.Q8_0,
    "q4_0": gguf.GGMLQuantizationType.Q4_0,
}
DENSE, SLOW, FAST = range(3)

_ARM = platform.machine().lower() in ("aarch64", "arm64")
_AVX2 = "-mavx2 -mfma -mf16c"
_SANITIZE = "-O1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


@dataclass(frozen=True)
class Build:
    kernel: str
    flags: str
    compiler: str | None = None
    emulator: str | None = None
    needs: str | None = None  # a file


def _builds():
    if sys.platform == "win32":
        return {"plain": Build("plain", "/O2"), "avx2": Build("avx2", "/O2 /arch:AVX2")}
    plain = Build("plain", "-O2 -DSFI_SIMD_HEADER='<cpu/simd-plain.h>'")
    if _ARM:
        foreign = Build("avx2", f"-O2 -static {_AVX2}", "x86_64-linux-gnu-g++", "qemu-x86_64")
        return {"plain": plain, "neon": Build("neon", "-O3"), "sanitized": Build("neon", _SANITIZE), "avx2": foreign}

    def avx512(has, flags, emulated_flags):
        if has:
            return Build("avx512", f"-O3 {_AVX2} -mavx512f -mavx512bw {flags}")
        emulate = f"-Wno-psabi -DSFI_SIMD_HEADER='<emulated-avx512.h>' {emulated_flags}"
        return Build("avx512", f"-O1 {_AVX2} {emulate}", needs="/usr/include/simde/x86/avx512.h")

    return {
        "plain": plain,
        "avx2": Build("avx2", f"-O3 {_AVX2}"),
        "avx512": avx512(CPU.get("AVX512BW"), "", ""),
        "vnni": avx512(CPU.get("AVX512VNNI"), "-mavx512vnni -mavx512vl", "-DSFI_EMULATE_VNNI"),
        "sanitized": Build("avx2", f"{_SANITIZE} {_AVX2}"),
        "neon": Build("neon", "-O2 -static", "aarch64-linux-gnu-g++", "qemu-aarch64"),
        "dotprod": Build("neon", "-O2 -static -march=armv8.2-a+dotprod", "aarch64-linux-gnu-g++", "qemu-aarch64"),
    }


BUILDS = _builds()
if os.environ.get("SFI_GGUF_TEST_WINE"):  # by scripts/check_release.py
    BUILDS["wine"] = Build("avx2", f"-O3 -static {_AVX2}", "x86_64-w64-mingw32-g++-posix", "wine")
QUICK = "neon" if _ARM else "avx2"
PARAMS = [name if name == QUICK else pytest.param(name, marks=pytest.mark.slow) for name in BUILDS]
# Not in PARAMS. With it, Runner.counts has each thread's work and then the time of the whole call: see lockstep.h.
BUILDS["counting"] = Build(QUICK, f"-O2 -DSFI_COUNT_WORK {'' if _ARM else _AVX2}")


def need(what, present):
    """Skips where something is missing, except in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def cmake(source, folder, options, target=None):
    env = {**os.environ, "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    program = shutil.which("cmake", path=env["PATH"])
    options = [*options, *(["-DCMAKE_CXX_COMPILER_LAUNCHER=ccache"] if shutil.which("ccache") else [])]
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count()))
    subprocess.run([program, "-S", source, "-B", folder, *options], check=True, env=env)
    targets = ["--target", target] if target else []
    subprocess.run([program, "--build", folder, "--parallel", jobs, *targets], check=True, env=env)


@functools.cache
def build(name):
    """The command that starts the runner."""
    spec = BUILDS[name]
    for tool in filter(None, (spec.compiler, spec.emulator)):
        need(tool, shutil.which(tool))
    need(spec.needs, not spec.needs or Path(spec.needs).exists())

    folder = ROOT / "build" / "kernel" / name
    options = [f"-DCMAKE_CXX_FLAGS={spec.flags}"]
    options += [f"-DCMAKE_CXX_COMPILER={spec.compiler}"] if spec.compiler else []
    options += ["-DCMAKE_SYSTEM_NAME=Windows"] if name == "wine" else []
    with alone(f"kernel-{name}"):
        cmake(ROOT / "tests" / "native" / "kernel", folder, options)
    return [*filter(None, [spec.emulator]), folder / ("runner.exe" if name == "wine" else "runner")]


class Step(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("kind", "n_rows", "recent_start", "n_held")),
        ("selector", Selector),
        ("n_echo", ctypes.c_int32),
        ("echo", ctypes.c_int32 * MAX_ECHO),
        ("reply_query", ctypes.c_int32),
        ("n_coded", ctypes.c_int32),
        ("sparse_begin", ctypes.c_int32),
        ("sparse_end", ctypes.c_int32),
        ("watch_begin", ctypes.c_int32),
        ("watch_end", ctypes.c_int32),
    )


class Cache:
    """K or V, [rows][KV heads][head size]: `stored` in the cache's type, and `values` as that type holds them."""

    def __init__(self, values, kv_type="f16", dtype=np.float32):
        self.type = kv_type
        stored = gguf.quants.quantize(values.astype(np.float32), KV_TYPES[kv_type])
        self.unrounded = gguf.quants.dequantize(stored, KV_TYPES[kv_type]).astype(np.float64)  # as the codes take them
        self.values = self.unrounded.astype(dtype).astype(np.float64)
        self.stored = stored.view(np.uint8)

    def poison(self, where):
        """Make the rows or (row, head) pairs NaN for the op, but not for the reference."""
        self.stored[where] = 0xFF


class Runner:
    gaps = (2, 6)  # bytes after each row of K and of V
    dtype = np.float32  # that the op reads quantized values as
    slack = 1  # a factor on the tolerances

    def __init__(self, command):
        self._counts_work = "counting" in Path(command[0]).parts
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.kernel = self._receive().decode()

    def close(self):
        self._process.stdin.close()
        self._process.stdout.close()
        assert self._process.wait() == 0

    def attend(
        self, q, k, v, *, threads, scale, softcap=0.0, visible=None, sinks=None, step=None, layer=(0, 0, 0), new=True
    ):
        """Returns the output and the slots. q: [tokens][heads][head size]; layer: (n_ctx, max_selected, codes).

        With codes it also sets `found` ([KV heads][rows], bool), `ladder` and `n_read`. A watch sets `peaks`.
        """
        n_tokens, n_head, d_k = q.shape
        n_kv, n_head_kv, d_v = v.values.shape

        # Views in a real graph are strided, so every array here has a gap after each row.
        def gapped(rows, gap):
            flat = np.pad(rows.view(np.uint8), ((0, 0), (0, gap)), constant_values=0xFF)
            return flat.ravel()[:-gap], flat.shape[1]

        q_bytes, q_stride = gapped(q.astype(np.float32).reshape(-1, d_k), 16)
        k_bytes, k_stride = gapped(k.stored.reshape(n_kv, -1), self.gaps[0])
        v_bytes, v_stride = gapped(v.stored.reshape(n_kv, -1), self.gaps[1])
        types = [list(KV_TYPES).index(cache.type) for cache in (k, v)]
        shape = (n_tokens, n_head, n_head_kv, d_k, d_v, *types, n_kv, *layer[:2], scale, softcap, layer[2])
        self._request(
            struct.pack("10i2f6i", *shape, threads, new, q_stride, k_stride, v_stride),
            q_bytes.tobytes(),
            k_bytes.tobytes(),
            v_bytes.tobytes(),
            b"" if visible is None else np.where(visible, 0, -np.inf).astype(np.float16).tobytes(),
            b"" if sinks is None else sinks.astype(np.float32).tobytes(),
            b"" if step is None else bytes(step),
        )
        out = np.frombuffer(self._receive(), np.float32).reshape(n_tokens, n_head, d_v)
        slots = np.frombuffer(self._receive(), np.int32).reshape(n_head_kv, -1)
        if layer[2]:
            self.found = np.unpackbits(np.frombuffer(self._receive(), np.uint8), bitorder="little").view(bool)
            self.found = self.found.reshape(n_head_kv, -1)
            self.ladder = np.frombuffer(self._receive(), np.int64).reshape(-1, 3) / 2**32
            (self.n_read,) = struct.unpack("q", self._receive())
        if getattr(step, "watch_end", 0):
            self.peaks = np.frombuffer(self._receive(), PEAK)
        return out, slots

    def multiply(self, weight_type, weights, n_rows, x, threads, choices=None, n_experts=1):
        """For a runner started with an argument. x: [tokens][columns], or with experts [tokens][uses][columns].

        `choices` is [tokens][uses], and the result then [tokens][uses][rows].
        """
        n_used = 1 if choices is None else choices.shape[1]
        header = struct.pack("7i", weight_type, n_rows, x.shape[-1], len(x), threads, n_experts, n_used)
        gapped = b"" if choices is None else np.pad(choices.astype(np.int32), ((0, 0), (0, 3))).tobytes()
        self._request(header, weights.tobytes(), x.astype(np.float32).tobytes(), gapped)
        return np.frombuffer(self._receive(), np.float32).reshape(*([len(x)] if choices is None else choices.shape), -1)

    def _request(self, *arrays):
        for data in arrays:
            self._process.stdin.write(struct.pack("Q", len(data)) + data)
        self._process.stdin.flush()
        if self._counts_work:
            self.counts = np.frombuffer(self._receive(), np.int64)

    def _receive(self):
        size = self._process.stdout.read(8)
        assert size, f"the runner died with status {self._process.wait()}"
        return self._process.stdout.read(struct.unpack("Q", size)[0])
