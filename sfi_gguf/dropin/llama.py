"""The drop-in `Llama`."""

from __future__ import annotations

import inspect
import logging
import os
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

from sfi_gguf._llama_cpp import llama as upstream
from sfi_gguf.dropin.state import restore, take
from sfi_gguf.engine import cpu, native
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.engine.stepper import Stepper
from sfi_gguf.engine.unused_gpu import notice_unused_gpu
from sfi_gguf.policy import SfiConfig, Vocabulary

_log = logging.getLogger("sfi_gguf")
_DEFAULT = SfiConfig()


class Llama(upstream.Llama):  # type: ignore[misc]
    """`llama_cpp.Llama` with Slow-Fast Inference.

    Args:
        model_path: A GGUF file.
        sfi: The settings, or None for upstream's attention.
        **kwargs: As for `llama_cpp.Llama`.
    """

    n_tokens: int

    def __init__(self, model_path: str | os.PathLike[str], *, sfi: SfiConfig | None = _DEFAULT, **kwargs: Any) -> None:
        if sfi is not None and not isinstance(sfi, SfiConfig):
            raise TypeError(f"sfi must be an SfiConfig or None, not {sfi!r}")
        if unknown := sorted(kwargs.keys() - inspect.signature(upstream.Llama.__init__).parameters.keys()):
            _log.warning("Llama ignores these arguments: %s", ", ".join(unknown))  # old apps pass some, and must run
        self._sfi = sfi
        self._stepper: Stepper | None = None
        self._prompt_is_next = False
        self._off_reason: str | None = None
        if sfi is None:
            self._off_reason = "sfi=None asks for upstream's attention"
        elif kwargs.get("draft_model") is not None:
            self._off_reason = "a draft model decodes in batches"
        with upstream.suppress_stdout_stderr(disable=kwargs.get("verbose", True)):
            cpu.variant()  # llama.cpp would abort without one
        super().__init__(os.fspath(model_path), **kwargs)

        if kwargs.get("n_gpu_layers") != 0 and not kwargs.get("vocab_only"):
            notice_unused_gpu()
        # Nobody who loads a vocabulary or embeds expects fast steps.
        if sfi is not None and self._off_reason is not None:
            expected = kwargs.get("vocab_only") or kwargs.get("embedding")
            _log.log(logging.INFO if expected else logging.WARNING, "SFI is off: %s", self._off_reason)

    def _init_from_model(self, model: int, params: Any) -> Any:
        if self._sfi is None or self._off_reason is not None:
            return upstream.llama_cpp.llama_init_from_model(model, params)

        ctx, self._off_reason = native.make_context(model, params, self._sfi)
        if self._off_reason is None:
            self._stepper = Stepper(ctx, self._sfi, Vocabulary(partial(self._model.token_to_piece, special=True)))
        return ctx

    @property
    def sfi_stats(self) -> SfiStats:
        """The steps taken so far, the kernel in use, and the reason if SFI is off."""
        return self._stepper.stats() if self._stepper else SfiStats(reason=self._off_reason)

    def eval(self, tokens: Sequence[int]) -> None:
        """Evaluate tokens. Several are a prompt, and are read densely. One alone is a step of a reply."""
        is_prompt, self._prompt_is_next = self._prompt_is_next, False
        self._check_open()
        if self._ctx.memory and not self._ctx.kv_cache_seq_rm(0, self.n_tokens, -1):
            # `n_tokens` was lowered, and a recurrent state cannot be rewound.
            tokens, is_prompt, self.n_tokens = [*self._input_ids.tolist(), *tokens], True, 0
            self._ctx.kv_cache_clear()
        if self._stepper is None:
            super().eval(tokens)
        elif len(tokens) == 1 and not is_prompt and 0 <= tokens[0] < self._n_vocab:
            with self._stepper.step(self._input_ids, int(tokens[0])):
                super().eval(tokens)
        else:
            self._stepper.restart()
            try:
                super().eval(tokens)
            finally:
                self._stepper.refresh()

    def generate(self, tokens: Sequence[int], *args: Any, **kwargs: Any) -> Generator[int, Sequence[int] | None, None]:
        """Generate tokens after a prompt, as `llama_cpp.Llama.generate` does."""
        # After a cache hit, what is left of the prompt may be a single token.
        self._prompt_is_next = True
        try:
            yield from super().generate(tokens, *args, **kwargs)
        finally:
            self._prompt_is_next = False

    def save_state(self) -> Any:
        """Copy the tokens and the KV cache. The selection is not saved: the next step makes a new one."""
        self._check_open()
        return take(self)

    def load_state(self, state: Any) -> None:
        """Restore what `save_state` returned.

        Raises:
            StateError: It does not fit. The model stays usable, though its context may now be empty.
        """
        self._check_open()
        if self._stepper:
            self._stepper.restart()
        restore(self, state)

    def close(self) -> None:
        """Free the model."""
        if hasattr(self, "_stack"):  # __del__ also runs after a refused argument
            super().close()

    def _check_open(self) -> None:
        if self.ctx is None:
            raise RuntimeError("the model is closed")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "sfi": self._sfi}


def _with_upstreams_options(init: Any) -> None:
    """Editors show the signature, and some apps filter their options by it."""
    ours = list(inspect.signature(init).parameters.values())
    theirs = list(inspect.signature(upstream.Llama.__init__).parameters.values())
    init.__signature__ = inspect.Signature([*ours[:-1], *theirs[2:]])


_with_upstreams_options(Llama.__init__)
