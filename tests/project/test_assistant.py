"""The desktop example on a virtual screen, from source and frozen."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1]
EXAMPLES = TESTS.parent / "examples"
# Our dependencies import these if they can. In a developer's environment, they would triple the time to freeze.
INCIDENTAL = ("fastapi", "fsspec", "matplotlib", "openai", "pydantic", "pygments", "pypdf", "pytest", "rich")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Xvfb")


@pytest.fixture(scope="module")
def screen():
    """The environment of a program that draws on a display of its own."""
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs xvfb and xdotool")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield {**os.environ, "DISPLAY": f":{int(server.stdout.readline())}"}
        server.terminate()


def test_it_reads_a_file_streams_stops_and_resumes(screen, smol, tmp_path):
    command = [sys.executable, TESTS / "support" / "drive_assistant.py", smol]
    env = {**screen, "PYTHONPATH": str(EXAMPLES)}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "done\n", "")


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    """The app's folder, frozen and then moved. The release script's environment needs no flags."""
    flags = [f"--exclude-module={name}" for name in INCIDENTAL] if importlib.util.find_spec("matplotlib") else []
    folder = tmp_path_factory.mktemp("frozen")
    subprocess.run([sys.executable, "-m", "PyInstaller", *flags, EXAMPLES / "assistant.py"], cwd=folder, check=True)
    return (folder / "dist" / "assistant").rename(folder / "Zoë's apps")


def test_frozen_it_answers_what_is_typed(frozen, screen, smol, tmp_path):
    history = tmp_path / "chat.json"
    command = [frozen / "assistant", smol, "--history", history, "-t", "1"]

    def xdotool(*arguments):
        subprocess.run(["xdotool", *arguments], env=screen, check=True, timeout=120)

    app = subprocess.Popen(command, cwd=tmp_path, env={"DISPLAY": screen["DISPLAY"]})
    try:
        xdotool("search", "--sync", "--onlyvisible", "--name", "^Assistant$", "windowfocus", "--sync")
        xdotool("sleep", "0.5", "type", "Hello")
        deadline = time.monotonic() + 120
        while not history.exists() and app.poll() is None and time.monotonic() < deadline:
            xdotool("key", "Return", "sleep", "0.3")  # it does nothing until the model is loaded
    finally:
        app.kill()
        app.wait()
    question, answer = json.loads(history.read_text(encoding="utf-8"))["messages"]
    assert (question["content"], answer["role"]) == ("Hello", "assistant")


@pytest.mark.slow
def test_frozen_it_has_the_licences_and_only_the_library(frozen):
    assert (frozen / "_internal/sfi_gguf/_llama_cpp/licenses/llama.cpp.txt").is_file()
    for reader in (
        "PIL/_imaging.*",
        "sfi_gguf/_llama_cpp/lib/*sfi-mtmd.*",
        "anydoc/_anydoc.*",
        "pypdfium2_raw/*pdfium.*",
        "pypdfium2_raw/version.json",
        "pypdfium2/version.json",
    ):
        assert list(frozen.glob(f"_internal/{reader}"))
    modules = (frozen.parent / "build/assistant/PYZ-00.toc").read_text(encoding="utf-8")
    assert "'sfi_gguf.llama_cpp'" in modules
    assert [name for name in ("cli", "measure", "server") if f"'sfi_gguf.{name}'" in modules] == []
