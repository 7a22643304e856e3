"""The notice for a machine whose NVIDIA GPU goes unused."""

import pytest
from engine_tools import load

from sfi_gguf.runtime import unused_gpu


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A driver, no GPU in use, and a CPU build. Its folder holds the driver's file and the libraries."""
    (tmp_path / "driver").touch()
    monkeypatch.setattr(unused_gpu, "_DRIVER_FILES", [tmp_path / "driver"])
    monkeypatch.setattr(unused_gpu.llama_cpp, "_base_path", tmp_path)
    monkeypatch.setattr(unused_gpu.backend, "all_gpus", list)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    unused_gpu.notice_unused_gpu.cache_clear()
    return tmp_path


def test_a_cpu_build_says_once_how_to_get_the_cuda_build(machine, tiny, caplog):
    load(tiny(), n_gpu_layers=0)
    assert caplog.messages == []
    load(tiny())
    load(tiny(), n_gpu_layers=-1)
    assert ["-DSFI_CUDA=ON" in message for message in caplog.messages] == [True]


def test_a_cuda_build_that_did_not_start_names_what_it_needs(machine, caplog):
    (machine / "libsfi-ggml-cuda.so").touch()
    unused_gpu.notice_unused_gpu()
    assert "sfi-gguf[cuda]" in caplog.text


@pytest.mark.parametrize("why", ["no driver", "in use", "hidden"])
def test_otherwise_nothing_is_said(machine, monkeypatch, caplog, why):
    if why == "no driver":
        (machine / "driver").unlink()
    elif why == "in use":
        monkeypatch.setattr(unused_gpu.backend, "all_gpus", lambda: [unused_gpu.backend.Gpu("a GPU", 1)])
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    unused_gpu.notice_unused_gpu()
    assert caplog.messages == []
