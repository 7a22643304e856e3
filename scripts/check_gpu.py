"""Checks and times the CUDA op on this machine's GPU. It needs no network. docs/cuda.md says what to install first.

kernels    the op's cases, in a runner that nvcc builds on its own
sanitizer  some of them under each of compute-sanitizer's tools
models     tiny models on the GPU against the CPU; needs a CUDA build of the package
timings    each kind of step against upstream's flash attention; needs that too
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

KERNEL_TESTS = ("test_cuda_kernel.py", "test_cuda_scout.py")

# The sanitizer's tools slow a kernel down a hundredfold.
SOME_CASES = "d80 or d128-g4 or d96-g3 or q8_0 or two-jobs or slices or refresh or ties"

# With eight layers, a fast step does not find its rows in the L2 cache.
TIMINGS = """
import pathlib, sys, cuda_tools
cuda_tools.print_timings(pathlib.Path(sys.argv[1]), [8192, 32768, 131072], layers=8, repeats=50)
"""


def python(*arguments: str, gpu: str = "1") -> bool:
    # CI turns a missing tool from a skipped test into a failed one.
    env = {**os.environ, "SFI_TEST_GPU": gpu, "CI": "true", "PYTHONPATH": str(ROOT / "tests" / "support")}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT / "tests" / "native", env=env).returncode == 0


def kernels() -> bool:
    return python("-m", "pytest", "-q", "--tb=short", *KERNEL_TESTS)


def sanitizer() -> bool:
    if not shutil.which("compute-sanitizer"):
        print("compute-sanitizer is not on PATH; it comes with the CUDA toolkit", file=sys.stderr)
        return False
    # The runner's stdout is taken, so the reports go to files.
    logs = ROOT / "build" / "cuda"
    logs.mkdir(parents=True, exist_ok=True)
    passed = True
    for tool in ("memcheck", "racecheck", "synccheck"):
        log = logs / f"{tool}.log"
        log.write_text("")
        command = f"compute-sanitizer --tool {tool} --error-exitcode 1 --log-file '{log}'"
        passed &= python("-m", "pytest", "-qx", "--tb=short", *KERNEL_TESTS, "-k", SOME_CASES, gpu=command)
        print(f"{log}:", *log.read_text().splitlines()[-20:], sep="\n")
    return passed


def models() -> bool:
    return python("-m", "pytest", "-q", "--tb=short", "test_cuda_model.py")


def timings() -> bool:
    return python("-c", TIMINGS, str(ROOT / "build" / "native" / "upstream" / "source"))


PARTS: dict[str, Callable[[], bool]] = {part.__name__: part for part in (kernels, sanitizer, models, timings)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(PARTS)}")
    if not shutil.which("nvidia-smi") or subprocess.run(["nvidia-smi", "--list-gpus"]).returncode != 0:
        sys.exit("nvidia-smi finds no GPU. Without one, `pytest tests/native` runs the kernels in an emulator.")

    results = {name: PARTS[name]() for name in names}
    for name, passed in results.items():
        print(f"{name}: {'done' if passed else 'FAILED'}")
    return not all(results.values())


if __name__ == "__main__":
    sys.exit(main())
