"""Builds the CUDA op's test programs, with nvcc or for the emulator, and plugs an emulated GPU into ggml.

With SFI_TEST_GPU=1 the tests use a real GPU instead. Any other value is a command to run its runner under.
"""

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path

import numpy as np
from kernel_runner import Runner, cmake, need
from locks import alone

import sfi_gguf

ROOT = Path(__file__).resolve().parents[2]
NATIVE = ROOT / "native"
KERNELS = sorted(path for path in (NATIVE / "cuda").glob("*.cu") if path.stem != "ggml-hooks")
EMULATED = ROOT / "build" / "cuda" / "emulated"
COMPILED = ROOT / "build" / "cuda" / "nvcc"
REAL_GPU = os.environ.get("SFI_TEST_GPU")

_PACKAGES = Path(sysconfig.get_path("platlib"), "nvidia", "cu13")  # NVIDIA's, which .ci/run pins


class CudaRunner(Runner):
    gaps = (16, 48)
    dtype = np.float16
    # The emulator truncates a sum once, and tensor cores each term. Their exp and log are coarser too.
    slack = 4 if REAL_GPU else 1


def _library(name):
    return next(sfi_gguf.llama_cpp._base_path.glob(f"*sfi-{name}.*"))


def build(target, upstream=None):
    """A target of tests/native/cuda/CMakeLists.txt. Those that use ggml need upstream's source."""
    need("Linux", sys.platform == "linux")
    options = []
    if upstream:
        options.append(f"-DGGML_SOURCE={upstream}/vendor/llama.cpp/ggml")
        options.append(f"-DGGML_LIBRARIES={_library('ggml')};{_library('ggml-base')}")
    with alone("cuda"):
        cmake(ROOT / "tests" / "native" / "cuda", EMULATED, options, target)
    return EMULATED / (f"lib{target}.so" if upstream else target)


def _nvcc(*arguments):
    nvcc = shutil.which("nvcc", path=_PACKAGES / "bin") or shutil.which("nvcc")
    need("nvcc", nvcc)
    COMPILED.mkdir(parents=True, exist_ok=True)
    command = [*filter(None, [shutil.which("ccache")]), nvcc, *arguments]
    result = subprocess.run(command, cwd=COMPILED, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout
    return result.stdout


def has_cublas():
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return any((folder / "include" / "cublas_v2.h").exists() for folder in (_PACKAGES, toolkit))


def compile_with_nvcc(source, architectures, *options):
    """With the options of upstream's build, into COMPILED. Returns what the compiler said."""
    targets = [f"-gencode=arch=compute_{a},code=sm_{a}" for a in architectures] or ["-arch=native"]
    folders = [f"-I{folder}" for folder in (NATIVE, NATIVE / "include", _PACKAGES / "include")]
    flags = ["-std=c++17", "-use_fast_math", "-extended-lambda", *targets, *folders, *options]
    return _nvcc(*flags, "-x", "cu", "-c", source, "-o", f"{source.stem}.o")


def build_with_nvcc(architectures=()):
    """The runner for a real GPU, by default this machine's, and the assembler's report on its kernels."""
    sources = [*KERNELS, ROOT / "tests" / "native" / "cuda" / "runner.cpp"]
    options = ("-O3", "-lineinfo", "-Xptxas=-v", "-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra")
    report = "".join(compile_with_nvcc(source, architectures, *options) for source in sources)
    _nvcc(*(f"{source.stem}.o" for source in sources), f"-L{_PACKAGES / 'lib'}", "-o", "runner")
    return COMPILED / "runner", report


def runner_command():
    if not REAL_GPU:
        return [build("runner")]
    return [*([] if REAL_GPU == "1" else shlex.split(REAL_GPU)), build_with_nvcc()[0]]


Fault = IntEnum(
    "Fault",
    "NONE WRONG_OUTPUT NAN_OUTPUT WRONG_ROW STALE_PACK RUN_FAILS TOO_OLD NO_FLASH NO_OP NO_ROW_LISTS WRONG_ROW_LISTS "
    "NO_IMAGE OLD_DRIVER",
    start=0,
)


class Controls(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("capacity", "fault", "integrated", "in_use", "n_allocations", "bytes_moved", "n_steps", "n_flash")
    )


@contextmanager
def emulated_gpu(upstream):
    """Yields its Controls. Models that were loaded meanwhile must be closed before the end."""
    path, ggml = build("device", upstream), ctypes.CDLL(str(_library("ggml")))
    controls = Controls.in_dll(ctypes.CDLL(str(path)), "emulated_gpu")
    registry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("ggml_backend_load", ggml))(bytes(path))
    assert registry
    try:
        yield controls
    finally:
        ggml.ggml_backend_unload(ctypes.c_void_p(registry))


def print_timings(upstream, rows, *, layers, repeats):
    timing = ctypes.CDLL(str(build("timing", upstream)))
    assert timing.print_timings(layers, repeats, (ctypes.c_int * len(rows))(*rows), len(rows)), "no GPU has the op"
