"""What comes with a model's name, beside its file: defaults for its replies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sfi_gguf.models.advice import NO_ADVICE, Advice

# Ollama's parameters by our names for them. Its num_ctx would only shorten a context that grows as it fills.
_SAME = ("temperature", "top_k", "top_p", "min_p", "typical_p", "mirostat", "mirostat_tau", "mirostat_eta", "seed")
_PENALTIES = ("repeat_penalty", "presence_penalty", "frequency_penalty", "repeat_last_n")
_PARAMETERS = {name: name for name in (*_SAME, *_PENALTIES, "stop")} | {"max_tokens": "num_predict"}


@dataclass(frozen=True)
class Presets:
    options: Mapping[str, Any] = field(default_factory=dict)  # unchecked
    system: str = ""
    advice: Advice = NO_ADVICE

    @classmethod
    def from_modelfile(cls, parameters: Mapping[str, Any], system: str) -> Presets:
        return cls({ours: parameters[theirs] for ours, theirs in _PARAMETERS.items() if theirs in parameters}, system)

    def defaults(self, *, reasons: bool) -> dict[str, Any]:
        return {**(self.advice.with_reasoning if reasons else self.advice.without), **self.options}

    def with_system(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A system message of the caller's own takes its place."""
        if not self.system or (messages and messages[0]["role"] in ("system", "developer")):
            return messages
        return [{"role": "system", "content": self.system}, *messages]
