"""Windows' standard streams, with mocks in place of its API."""

import ctypes
import io
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from sfi_gguf.cli import windows


@pytest.fixture
def api(monkeypatch):
    api = Mock(get_osfhandle=lambda descriptor: 100 + descriptor)
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(ctypes, "windll", api, raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        for name in ("_winapi", "msvcrt"):
            patch.setitem(sys.modules, name, api)
        api.ours = SimpleNamespace(**runpy.run_path(windows.__file__))
    return api


def test_a_file_gets_utf8_and_the_prompt_gets_the_console(api, monkeypatch):
    streams = {
        "stdin": io.TextIOWrapper(io.BytesIO("大".encode()), "cp1252"),
        "stdout": io.TextIOWrapper(io.BytesIO(), "cp1252"),
        "stderr": SimpleNamespace(isatty=lambda: True, fileno=lambda: 2),
    }
    with monkeypatch.context() as patch:
        for name, stream in streams.items():
            patch.setattr(sys, name, stream)
        api.ours.prepare_streams()
        print(sys.stdin.read(), end="", flush=True)
    assert streams["stdout"].buffer.getvalue() == "大".encode()
    which, handle = api.kernel32.SetStdHandle.call_args.args
    assert (which, handle.value) == (-11, 102)


@pytest.mark.parametrize(("peeks", "expected"), [([(0, 0), (5, 0)], True), ([BrokenPipeError], True), (None, False)])
def test_an_idle_pipe_is_not_waited_for(api, peeks, expected):
    api.PeekNamedPipe = Mock(side_effect=peeks, return_value=(0, 0))
    assert api.ours.has_input(0, 60 if expected else 0.05) is expected
