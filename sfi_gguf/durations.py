"""A length of time, as Ollama's users write one."""

import math
import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"([0-9]{{1,20}}(?:\.[0-9]{{1,20}})?)({'|'.join(_UNITS)})")


def seconds_of(text: str) -> float:
    """Of a number of seconds, or of a time such as 1h30m. A negative one is for ever. Raises ValueError."""
    size = text.strip().removeprefix("-")
    is_time = bool(size) and not _PART.sub("", size)
    seconds = sum(float(n) * _UNITS[unit] for n, unit in _PART.findall(size)) if is_time else float(size)
    if not seconds >= 0:
        raise ValueError(text)
    return math.inf if seconds and text.strip().startswith("-") else seconds
