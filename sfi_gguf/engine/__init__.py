"""The one driver of llama.cpp: weights, and contexts that decode, rewind, save and load."""

from typing import TYPE_CHECKING, Any

from sfi_gguf.engine.stats import SfiStats

if TYPE_CHECKING:
    from sfi_gguf.engine.llama import Llama

__all__ = ["Llama", "SfiStats"]


def __getattr__(name: str) -> Any:
    if name != "Llama":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sfi_gguf.engine.llama import Llama  # late, since the drop-in is built on this package

    return Llama
