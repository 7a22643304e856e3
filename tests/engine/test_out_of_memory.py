"""Running out of memory is an error that names it, and memory that was freed goes back to the system."""

import ctypes
import subprocess
import sys
import threading

import psutil
import pytest
from tqdm import tqdm

import sfi_gguf
from sfi_gguf.cli.main import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on addresses, and glibc's heap")

# Asks with more and more addresses to spare. Its threads alone need hundreds of MB for their stacks.
CAPPED = """
import resource, sys, psutil, sfi_gguf
from resource import RLIM_INFINITY, RLIMIT_AS

with sfi_gguf.Model(sys.argv[1], n_threads=24) as model:
    chat = sfi_gguf.Conversation(model, max_tokens=2)
    for spare in range(12, 1000, 6):
        resource.setrlimit(RLIMIT_AS, (psutil.Process().memory_info().vms + (spare << 20), RLIM_INFINITY))
        try:
            chat.ask("the cat")
            break
        except (sfi_gguf.SfiError, MemoryError) as error:
            print(type(error).__name__, error)
            assert chat.messages == []
    resource.setrlimit(RLIMIT_AS, (RLIM_INFINITY, RLIM_INFINITY))
    print(len(chat.messages))
"""


@pytest.mark.slow
def test_any_cap_gives_an_error_that_names_memory_and_the_chat_goes_on(tiny):
    done = subprocess.run([sys.executable, "-c", CAPPED, tiny()], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    *errors, n_messages = done.stdout.splitlines()
    assert n_messages == "2"
    assert all("memory" in error.lower() for error in errors), errors
    assert "DecodeError" in {error.split()[0] for error in errors}  # for its threads


def refuse_threads(monkeypatch, *, but=()):
    """As Python does where there is no room for a stack."""

    def start(thread, start=threading.Thread.start):
        if thread.name not in but:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start)


def test_so_does_a_thread_that_cannot_start(tiny, monkeypatch):
    def weather(city: str) -> str:
        return city

    with sfi_gguf.Model(tiny(), n_threads=1) as model:
        chat = sfi_gguf.Conversation(model, max_tokens=2)
        refuse_threads(monkeypatch)
        for attempt in (
            lambda: sfi_gguf.Model(tiny(), n_threads=1),
            lambda: chat.ask("the cat", tools=[weather]),
        ):
            with pytest.raises(sfi_gguf.ModelError, match="memory"):
                attempt()
        monkeypatch.undo()
        chat.ask("the cat")
        assert len(chat.messages) == 2


@pytest.mark.filterwarnings("error")
def test_the_reading_bar_needs_no_thread(tiny, monkeypatch):
    refuse_threads(monkeypatch, but=("sfi-gguf",))
    monkeypatch.setattr(tqdm, "monitor", None)
    monkeypatch.setattr(tqdm, "monitor_interval", 10)  # as in a new process
    assert main(["chat", str(tiny()), "-t", "1", "-n", "1", "--no-cache", "-p", "the cat " * 100]) == 0


def test_a_freed_buffer_goes_back_to_the_system():
    ggml = ctypes.CDLL(str(next(sfi_gguf.llama_cpp._base_path.glob("*sfi-ggml-base.*"))))
    take = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("ggml_aligned_malloc", ggml))
    free = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)(("ggml_aligned_free", ggml))
    size = 8 << 20
    free(take(2 * size), 2 * size)  # from here on, glibc would serve smaller ones from its heap
    buffers = [take(size) for _ in range(9)]
    for buffer in buffers:
        ctypes.memset(buffer, 1, size)
    before = psutil.Process().memory_info().rss
    for buffer in buffers[1::2]:
        free(buffer, size)
    assert before - psutil.Process().memory_info().rss > 3 * size
    for buffer in buffers[::2]:
        free(buffer, size)
