"""What Windows' standard streams need to behave as they do elsewhere."""

import ctypes
import io
import os
import sys
import time

_STD_OUTPUT_HANDLE = -11
_POLL = 0.02  # seconds

if sys.platform == "win32":
    import _winapi
    import msvcrt

    def prepare_streams() -> None:
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and not stream.isatty() and not os.environ.get("PYTHONIOENCODING"):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)  # in place of the ANSI code page
        # prompt_toolkit and rich ask this handle about the console, whichever stream they are given.
        # `sys.stdout` keeps the file, since it writes to the handle that descriptor 1 had at the start.
        if sys.stderr.isatty() and not sys.stdout.isatty():
            console = ctypes.c_void_p(msvcrt.get_osfhandle(sys.stderr.fileno()))
            ctypes.windll.kernel32.SetStdHandle(_STD_OUTPUT_HANDLE, console)

    def has_input(descriptor: int, seconds: float) -> bool:
        """`select` takes only sockets."""
        deadline = time.monotonic() + seconds
        try:
            while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0]:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_POLL)
        except OSError:  # it is a file, or a pipe that has been closed
            pass
        return True
