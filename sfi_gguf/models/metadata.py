"""Finds the values in a header that llama.cpp, or our own arithmetic, would crash or spin on."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from sfi_gguf.models.header import Header

MAX_LAYERS = 512
MAX_LENGTH = 1 << 27  # tokens; the longest real context is a twelfth of it
_WIDE = 1 << 20

# The architecture's whole numbers, with the least and the most of each. A layer without attention has no heads.
_NUMBERS = {
    "block_count": (1, MAX_LAYERS),
    "context_length": (1, MAX_LENGTH),
    "embedding_length": (1, _WIDE),
    "full_attention_interval": (1, _WIDE),
    "attention.key_length": (0, _WIDE),
    "attention.value_length": (0, _WIDE),
    "attention.sliding_window": (0, MAX_LENGTH),
    "rope.scaling.original_context_length": (0, MAX_LENGTH),
}
_BY_LAYER = {"attention.head_count": (0, 4096), "attention.head_count_kv": (0, 4096)}
_IN_TEXT = [byte for byte in range(0xF5) if byte not in b" \xc0\xc1"]  # of UTF-8; a space is spelled otherwise


def fault_in(header: Header, overridden: Collection[str] = ()) -> str | None:
    """Keys that are absent are left to llama.cpp, which knows what each architecture needs."""
    return next(_faults(header, overridden), None)


def _faults(header: Header, overridden: Collection[str]) -> Iterator[str]:
    architecture = header.metadata.get("general.architecture", "")
    if not isinstance(architecture, str):
        yield f"general.architecture is {architecture!r:.40}, not a name"
    for name, (low, high) in (_NUMBERS | _BY_LAYER).items():
        key = f"{architecture}.{name}"
        if key in header.metadata and key not in overridden:
            value = header.metadata[key]
            if not all(type(n) is int and low <= n <= high for n in (_each(value) if name in _BY_LAYER else [value])):
                yield f"{key!r:.80} is {value!r:.40}, not a whole number from {low} to {high:,}"
    for key, value in header.metadata.items():  # these are asserted in the middle of a decode
        is_negative = key.endswith("epsilon") and isinstance(value, float) and not value >= 0
        is_empty = key.startswith("qwen") and key.endswith("rope.dimension_sections") and not any(_each(value)[:3])
        if (is_negative or is_empty) and key not in overridden:
            yield f"{key!r:.80} is {value!r:.40}"
    yield from _vocabulary_faults(header)


def _vocabulary_faults(header: Header) -> Iterator[str]:
    tokens = list(filter(None, header.tokens))  # llama.cpp gives each empty one a name
    if len(known := set(tokens)) < len(tokens):
        yield f"the token {Counter(tokens).most_common(1)[0][0].decode(errors='replace')!r:.40} is listed twice"
    if tokens and header.metadata.get("tokenizer.ggml.model") == "llama":
        for byte in _IN_TEXT:
            if known.isdisjoint((b"<0x%02X>" % byte, bytes([byte]))):
                yield f"its SentencePiece vocabulary has no token for the byte 0x{byte:02X}"


def _each(value: Any) -> list[Any]:
    return value if isinstance(value, list) and value else [value]
