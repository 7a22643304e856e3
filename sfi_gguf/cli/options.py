"""Value types for argparse, shared by the commands."""

import argparse
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from sfi_gguf.durations import seconds_of

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

T = TypeVar("T")
N = TypeVar("N", int, float)

KV_TYPES = ("f16", "q8_0", "q4_0")
MODEL_HELP = "a GGUF file, a Hugging Face user/repo[:quant], or a name from `sfi-gguf list`"


def _between(kind: Callable[[str], N], noun: str, low: N, high: N) -> Callable[[str], N]:
    def parse(text: str) -> N:
        try:
            if low <= kind(text) <= high:
                return kind(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} from {low} to {high}")

    return parse


def int_between(low: int, high: int) -> Callable[[str], int]:
    return _between(int, "whole number", low, high)


def float_between(low: float, high: float) -> Callable[[str], float]:
    return _between(float, "number", low, high)


positive_int = int_between(1, 2**31 - 1)  # llama.cpp counts in 32 bits
thread_count = int_between(1, 512)  # GGML_MAX_N_THREADS
seed = int_between(0, 2**32 - 2)  # the next one tells llama.cpp to pick its own


def add_measured_gpu_layers(parser: argparse.ArgumentParser) -> None:
    """A measurement is on the CPU unless it is told otherwise, and never chooses a number itself."""

    def layers(text: str) -> int:
        return -1 if text == "all" else int_between(-1, 2**31 - 1)(text)

    parser.add_argument("-ngl", "--gpu-layers", "--n-gpu-layers", type=layers, default=0,
        metavar="N", help="layers on the GPU, for every engine: a number, or all (default: 0)")  # fmt: skip


def or_default(parse: Callable[[str], T], *spellings: str) -> Callable[[str], T | None]:
    """None for llama.cpp's ways of asking for the default, such as -1."""
    return lambda text: None if text in spellings else parse(text)


def filled(kind: Callable[..., T], args: argparse.Namespace, **others: Any) -> T:
    """`kind`, with the flags that have its parameters' names."""
    names = inspect.signature(kind).parameters
    return kind(**{name: value for name, value in vars(args).items() if name in names} | others)


def non_blank(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return text


def list_of(item: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    """Distinct values, with commas between them."""
    return lambda text: tuple(dict.fromkeys(item(part.strip()) for part in text.split(",")))


def one_of(*names: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")
        return text

    vars(parse)["choices"] = names  # for completion
    return parse


def duration(text: str) -> float:
    try:
        return seconds_of(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not seconds, or a time such as 10m or 1h30m") from None
