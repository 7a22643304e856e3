"""Request fields that have no effect here. One that asks for a feature is refused, and an unknown one is logged."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any

from sfi_gguf.server.errors import ApiError
from sfi_gguf.server.journal import log_ignored

# With any value. They are about accounts, storage, speed, reporting or style.
IGNORED = frozenset(
    {
        # OpenAI's
        "client_metadata",
        "include",
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
        "verbosity",
        # Other servers'
        "cache_control",
        "cache_prompt",
        "context_management",
        "id_slot",
        "keep_alive",
        "litellm_session_id",
        "n_ctx",
        "n_keep",
        "num_ctx",
        "return_progress",
        "session_id",
        "timings_per_token",
        "usage",
        # They tune samplers that NEUTRAL keeps off.
        "dry_allowed_length",
        "dry_base",
        "dry_penalty_last_n",
        "dry_sequence_breakers",
        "dynatemp_exponent",
        "xtc_threshold",
    }
)

# Only with a value that turns the feature off.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    # OpenAI's
    "audio": (),
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "top_logprobs": (0,),
    # Other servers'
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "ignore_eos": (False,),
    "include_reasoning": (True,),
    "min_tokens": (0,),
    "n_probs": (0,),
    "reasoning_format": ("auto", "deepseek"),
    "structured_outputs": (),
    "tfs_z": (1,),
    "top_a": (0,),
    "xtc_probability": (0,),
}


def effective(
    body: dict[str, Any], supported: Collection[str], ignored: Collection[str], lacking: Mapping[str, tuple[Any, ...]]
) -> dict[str, Any]:
    """The supported fields that are not null. Raises ApiError for a `lacking` one without one of its values."""
    given = {name: value for name, value in body.items() if value is not None and name not in ignored}
    others = [name for name in given if name not in supported and name not in IGNORED]
    for name in others:
        if name in lacking and not _is_among(given[name], lacking[name]):
            raise _refusal(name, lacking[name])
    log_ignored("field", [name for name in others if name not in lacking], supported)
    return {name: value for name, value in given.items() if name in supported}


def _is_among(value: Any, others: tuple[Any, ...]) -> bool:
    return any(value == other and isinstance(value, bool) == isinstance(other, bool) for other in others)


def _refusal(name: str, neutral: tuple[Any, ...]) -> ApiError:
    if neutral:
        code, problem = "unsupported_value", f"is supported only as {json.dumps(neutral[0])}"
    else:
        code, problem = "unsupported_parameter", "is not supported"
    message = f"{name!r} {problem}. Leave it out, or name it in the server's --ignore-field."
    return ApiError(400, code, message, param=name, cause=message)
