"""Tells the owner of a GPU that this installation cannot use it."""

from __future__ import annotations

import functools
import logging
import os
from pathlib import Path

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.runtime import backend

_log = logging.getLogger("sfi_gguf")

# Linux, WSL and Windows. Loading the driver to ask it would wake a laptop's GPU.
_DRIVER_FILES = (
    Path("/proc/driver/nvidia/version"),
    Path("/usr/lib/wsl/lib/libcuda.so.1"),
    Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32", "nvcuda.dll"),
)


@functools.cache
def notice_unused_gpu() -> None:
    """Warns once, for a GPU that this build cannot run on, or an NVIDIA driver with no back end."""
    found = backend.all_gpus()
    for gpu in found:
        if gpu.problem:
            _log.warning("%s is not used with %s: %s", gpu.name, gpu.backend, gpu.problem)
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not any(map(os.path.exists, _DRIVER_FILES)) or found:
        return
    if any(llama_cpp._base_path.glob("*sfi-ggml-cuda.*")):
        _log.warning(
            "CUDA did not start, so the CPU is used. It needs cuBLAS (pip install 'sfi-gguf[cuda]') "
            "and a driver as new as the toolkit that built it: see docs/cuda.md"
        )
    else:
        _log.warning(
            "This machine has an NVIDIA driver, but this build has no CUDA. For the GPU, install the CUDA toolkit and "
            "install sfi-gguf again with CMAKE_ARGS=-DSFI_CUDA=ON and pip's --no-cache-dir: see docs/cuda.md"
        )
