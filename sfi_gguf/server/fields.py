"""Request fields that have no effect here. Each is accepted only where it is a hint, or turns a feature off."""

from __future__ import annotations

import difflib
import json
from collections.abc import Collection, Mapping
from typing import Any

from sfi_gguf.server.errors import ApiError

# With any value. They are about accounts, storage, speed, reporting or style.
IGNORED = frozenset(
    {
        # OpenAI's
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
        "options",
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
        "mirostat_eta",
        "mirostat_tau",
        "xtc_threshold",
    }
)

# Only with a value that turns the feature off.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    # OpenAI's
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
    "ignore_eos": (False,),
    "include_reasoning": (True,),
    "min_tokens": (0,),
    "mirostat": (0,),
    "n_probs": (0,),
    "reasoning_format": ("auto", "deepseek"),
    "repeat_last_n": (64,),
    "tfs_z": (1,),
    "top_a": (0,),
    "typical_p": (1,),
    "xtc_probability": (0,),
}


def effective(
    body: dict[str, Any],
    supported: Collection[str],
    ignored: Collection[str],
    lacking: Mapping[str, tuple[Any, ...]] | None,
) -> dict[str, Any]:
    """The supported fields that are not null. Raises ApiError for any other that might change the answer.

    Those are the `lacking` ones, unless they have one of these values. With None, they are all that are not known here.
    """
    given = {name: value for name, value in body.items() if value is not None and name not in ignored}
    neutral = NEUTRAL if lacking is None else lacking
    for name in given.keys() - supported - IGNORED:
        if (lacking is None or name in lacking) and not _is_among(given[name], neutral.get(name, ())):
            raise _refusal(name[:100], supported, neutral.get(name, ()))
    return {name: value for name, value in given.items() if name in supported}


def _is_among(value: Any, others: tuple[Any, ...]) -> bool:
    return any(value == other and isinstance(value, bool) == isinstance(other, bool) for other in others)


def _refusal(name: str, supported: Collection[str], neutral: tuple[Any, ...]) -> ApiError:
    if neutral:
        code, problem = "unsupported_value", f"is supported only as {json.dumps(neutral[0])}"
    else:
        close = difflib.get_close_matches(name, supported, n=1, cutoff=0.8)
        code, problem = "unsupported_parameter", "is not supported" + (f" (but {close[0]!r} is)" if close else "")
    message = f"{name!r} {problem}. Leave it out, or name it in the server's --ignore-field."
    return ApiError(400, code, message, param=name, cause=message)
