"""A prompt that asks a code model for what lies between two texts."""

from __future__ import annotations

from collections.abc import Sequence

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.errors import InputError
from sfi_gguf.runtime.weights import Weights


def can_infill(weights: Weights) -> bool:
    return all(_marker(weights, name) for name in ("pre", "suf", "mid"))


def infill_tokens(
    weights: Weights, prefix: str, suffix: str, middle: str = "", files: Sequence[tuple[str, str]] = ()
) -> list[int]:
    """`middle` is the start of the answer. `files` are the names and texts of others in the same project."""
    if not can_infill(weights):
        raise InputError("the model has no fill-in-the-middle tokens; leave the suffix out, or use a code model")

    def text(text: str) -> list[int]:
        return weights.tokenize(text, special=False)

    tokens = weights.tokenize("", special=False, add_bos=True)
    separator = _marker(weights, "sep")
    if files and (project := _marker(weights, "rep")):
        tokens += project + text("project\n")
    for name, content in files:
        tokens += separator + text(f"{name}\n{content}\n")
    if files and separator:
        tokens += separator + text("current\n")
    for name, part in (("pre", prefix), ("suf", suffix), ("mid", middle)):
        tokens += _marker(weights, name) + text(part)
    return tokens


def _marker(weights: Weights, name: str) -> list[int]:
    token = getattr(llama_cpp, f"llama_vocab_fim_{name}")(weights.vocab)
    return [token] if token >= 0 else []
