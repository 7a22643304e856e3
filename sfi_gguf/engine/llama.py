"""A released name of the drop-in, which programs import and pickles hold."""

from sfi_gguf.dropin.llama import Llama

__all__ = ["Llama"]
