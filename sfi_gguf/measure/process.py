"""Two deep caches would not fit in memory, a fresh process has its own peak, and a GPU's fault ends a process."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from sfi_gguf.errors import SfiError

T = TypeVar("T")


class Killed(SfiError):
    pass


def in_own_process(function: Callable[[Any], T], argument: Any) -> T:
    try:
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, argument).result()
    except BrokenProcessPool as error:
        raise Killed("a benchmark process was killed, most likely for memory; use a smaller --depth") from error
