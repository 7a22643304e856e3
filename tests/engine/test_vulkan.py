"""Runs the portable form's tests on lavapipe, Mesa's Vulkan driver for CPUs, in a process that sees it as a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from kernel_runner import need

from sfi_gguf.runtime import backend

pytestmark = pytest.mark.slow

DRIVER = os.environ.get("SFI_TEST_LAVAPIPE")  # the path of its lvp_icd.*.json


def run_python(driver, *arguments):
    need("a build with Vulkan", "vulkan" in backend.built())
    # ggml passes over a device that is a CPU, unless it is named. A real GPU has no such need of the last setting.
    vulkan = {"VK_DRIVER_FILES": driver, "GGML_VK_VISIBLE_DEVICES": "0", "GGML_VK_DISABLE_COOPMAT": "1"}
    env = {**os.environ, **vulkan, "CUDA_VISIBLE_DEVICES": "", "SFI_TEST_VULKAN": "1"}
    result = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_the_portable_forms_tests_pass_on_lavapipe():
    need("lavapipe, named by SFI_TEST_LAVAPIPE", DRIVER)
    report = run_python(DRIVER, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("test_portable.py")).stdout
    assert "needs a GPU" not in report
    assert int(re.search(r"(\d+) passed", report)[1]) > 60


def test_the_tests_of_any_gpu_pass_on_lavapipe():
    need("lavapipe, named by SFI_TEST_LAVAPIPE", DRIVER)
    report = run_python(DRIVER, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("test_on_a_gpu.py")).stdout
    assert "skipped" not in report


def test_lavapipe_is_timed_once_and_left_for_the_cpu(tiny, tmp_path, monkeypatch):
    need("lavapipe, named by SFI_TEST_LAVAPIPE", DRIVER)
    monkeypatch.setenv("SFI_GGUF_CACHE", str(tmp_path))
    program = f"import sfi_gguf; print(sfi_gguf.Model({str(tiny())!r}).n_gpu_layers)"
    assert run_python(DRIVER, "-c", program).stdout == "0\n"
    assert re.search(r'llvmpipe.*\(Vulkan [1-9].*\s+"value": 0', (tmp_path / "devices.json").read_text())


def test_without_a_driver_a_vulkan_build_takes_fast_steps_on_the_cpu_and_says_nothing(tiny, tmp_path):
    program = f"""
import sfi_gguf
llm = sfi_gguf.Llama({str(tiny())!r}, n_ctx=2560, n_gpu_layers=-1, verbose=False)
llm.eval([300] * 2100), llm.eval([301]), llm.eval([302])
print(llm.sfi_stats.kernel == sfi_gguf.runtime.native.kernel_name().decode(), llm.sfi_stats.fast_steps)
"""
    result = run_python(str(tmp_path / "no-driver.json"), "-c", program)
    assert (result.stdout, result.stderr) == ("True 1\n", "")
