"""Running out of memory is an error that names it, and memory that was freed goes back to the system."""

import ctypes
import subprocess
import sys

import psutil
import pytest

import sfi_gguf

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


def test_any_cap_gives_an_error_that_names_memory_and_the_chat_goes_on(tiny):
    done = subprocess.run([sys.executable, "-c", CAPPED, tiny()], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    *errors, n_messages = done.stdout.splitlines()
    assert n_messages == "2"
    assert all("memory" in error.lower() for error in errors), errors
    assert {"ModelError", "DecodeError"} <= {error.split()[0] for error in errors}  # a context, and then its threads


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
