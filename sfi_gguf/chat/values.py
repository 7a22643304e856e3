"""JSON values from a caller, copied and kept within limits before native code sees them."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from sfi_gguf.errors import InputError

MAX_CHARACTERS = 40_000_000  # about 10 million tokens
MAX_VALUES = 500_000
MAX_KEYS = 2_000  # of one object: upstream's search is linear
MAX_DEPTH = 64


class BoundedCopy:
    """Makes plain copies, which count against the limits together."""

    def __init__(self, what: str, max_characters: int = MAX_CHARACTERS) -> None:
        self._what = what
        self._max_characters = max_characters
        self._characters = self._values = 0

    def copy(self, value: Any, where: str, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise InputError(f"{self._what} may hold at most {MAX_VALUES:,} values")
        if isinstance(value, str):
            return self._text(value)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):
            if not abs(value) <= math.nextafter(math.inf, 0):
                raise InputError(f"{where} holds a number that is not finite")
            return value
        if depth == MAX_DEPTH:
            raise InputError(f"{where} is nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, list | tuple):
            return [self.copy(item, where, depth + 1) for item in value]
        if not isinstance(value, Mapping):
            raise InputError(f"{where} holds a {type(value).__name__}, which is not a JSON value")
        if len(value) > MAX_KEYS or not all(isinstance(key, str) for key in value):
            raise InputError(f"an object in {where} must have at most {MAX_KEYS:,} keys, all of them strings")
        return {self._text(key): self.copy(item, where, depth + 1) for key, item in value.items()}

    def _text(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > self._max_characters:
            raise InputError(f"{self._what} may hold at most {self._max_characters:,} characters")
        # UTF-8 has no lone surrogates: each becomes U+FFFD.
        return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def json_object(text: str) -> dict[str, Any] | None:
    """A tool call's arguments, or None if they are no object within the limits."""
    try:
        value = BoundedCopy("a call").copy(json.loads(text.strip() or "{}"), "a call")
    except (ValueError, RecursionError):
        return None
    # Clients send null for a tool without parameters.
    return value if isinstance(value, dict) else {} if value is None else None
