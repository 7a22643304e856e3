"""The tokens that a chat template puts around the questions of a trial."""

from __future__ import annotations

from sfi_gguf.chat.prompt.template import Template
from sfi_gguf.engine.prefix import common_length
from sfi_gguf.runtime.weights import Weights


class Turns:
    def __init__(self, weights: Weights) -> None:
        self._template = Template(weights)

    def first(self, question: str) -> list[int]:
        """From the start of a chat to the start of the first reply."""
        return self._render(question)

    def next(self, question: str) -> list[int]:
        """From the end of one reply's text to the start of the next: what follows any reply."""
        one, other = (self._render("Hello", reply, question)[::-1] for reply in ("Yes", "No"))
        return one[: common_length(one, other)][::-1]

    def _render(self, *texts: str) -> list[int]:
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
        return self._template.render(messages, {}).tokens
