"""The sampling that a model's makers advise on its card, where a GGUF file does not say it all."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from gguf import LlamaFileType

from sfi_gguf.models.header import Header

Sampling: TypeAlias = Mapping[str, float]

_QWEN3_ON = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0}
_QWEN3_OFF = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0}
_UNQUANTIZED = (LlamaFileType.ALL_F32, LlamaFileType.MOSTLY_F16, LlamaFileType.MOSTLY_BF16)
_KEYS = {"temperature": "temp"}  # of general.sampling, where they differ from our names


class Advice(NamedTuple):
    with_reasoning: Sampling
    without: Sampling


NO_ADVICE = Advice({}, {})


def advice_for(header: Header) -> Advice:
    """There is none for a file that names other values than the card, as a fine-tune may."""
    advice = _card(header)
    return advice if any(_agrees(header, sampling) for sampling in advice) else NO_ADVICE


def _card(header: Header) -> Advice:
    name = str(header.metadata.get("general.name")).lower()
    if not re.match(r"qwen3[ _-][\d.]+b\b", name) or "base" in name:
        return NO_ADVICE
    if "2507" in name:  # these have one mode each, and their cards leave the penalty to the user
        only = _QWEN3_ON if "thinking" in name else _QWEN3_OFF
        return Advice(only, only)
    is_quantized = header.metadata.get("general.file_type", LlamaFileType.ALL_F32) not in _UNQUANTIZED
    penalty = {"presence_penalty": 1.5} if is_quantized else {}
    return Advice(_QWEN3_ON | penalty, _QWEN3_OFF | penalty)


def _agrees(header: Header, sampling: Sampling) -> bool:
    for name, advised in sampling.items():
        own = header.metadata.get(f"general.sampling.{_KEYS.get(name, name)}", advised)
        if not (isinstance(own, int | float) and math.isclose(own, advised, abs_tol=1e-6)):
            return False
    return True
