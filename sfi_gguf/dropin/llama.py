"""The drop-in `Llama`."""

from __future__ import annotations

import ctypes
import inspect
import logging
import operator
import os
import secrets
from collections.abc import Callable, Collection, Generator, Sequence
from functools import partial, wraps
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from sfi_gguf._llama_cpp import llama as upstream
from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.dropin.embedding import Embedding, normalized
from sfi_gguf.dropin.messages import Formatter, with_text
from sfi_gguf.dropin.state import check_state
from sfi_gguf.dropin.turns import Turns
from sfi_gguf.engine import tiles
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.drafting import Drafting
from sfi_gguf.engine.kv_file import version_of
from sfi_gguf.engine.runner import DecodeError
from sfi_gguf.engine.stats import SfiStats
from sfi_gguf.errors import ModelError, StateError
from sfi_gguf.models.check import check_metadata, check_model
from sfi_gguf.models.header import Header, read_header
from sfi_gguf.models.ollama_only import naming_another_copy
from sfi_gguf.policy import SfiConfig
from sfi_gguf.runtime import backend, host
from sfi_gguf.runtime.unused_gpu import notice_unused_gpu
from sfi_gguf.runtime.weights import Weights, catching_aborts

_log = logging.getLogger("sfi_gguf")
_DEFAULT = SfiConfig()
_RANDOM = (-1, llama_cpp.LLAMA_DEFAULT_SEED)
_LOAD_FAILURES = ("Failed to load model", "Failed to create llama_context")  # how upstream's messages start

Method = TypeVar("Method", bound=Callable[..., Any])


class _WithPictures(list[int]):
    """A prompt. A stream may start to read it after another has been made."""

    tiles: tiles.Tiles


def _in_turn(method: Method) -> Method:
    """For whatever touches the context."""

    @wraps(method)
    def call(self: Llama, *args: Any, **kwargs: Any) -> Any:
        with self._turns.take():
            self._check_open()
            return method(self, *args, **kwargs)

    return cast(Method, call)


def _while_open(method: Method) -> Method:
    """For what only asks about the model, and need not wait."""

    @wraps(method)
    def call(self: Llama) -> Any:
        self._check_open()
        return method(self)

    return cast(Method, call)


class Llama(upstream.Llama):  # type: ignore[misc]
    """`llama_cpp.Llama` with Slow-Fast Inference. Threads that share one take turns.

    Args:
        model_path: A GGUF file.
        sfi: The settings, or None for upstream's attention.
        **kwargs: As for `llama_cpp.Llama`.
    """

    n_tokens: int
    _sampler: Any
    _seed: int
    _chat_formatter = Formatter

    reset = _in_turn(upstream.Llama.reset)
    sample = _in_turn(upstream.Llama.sample)
    n_ctx = _while_open(upstream.Llama.n_ctx)
    n_embd = _while_open(upstream.Llama.n_embd)
    pooling_type = _while_open(upstream.Llama.pooling_type)

    def __init__(self, model_path: str | os.PathLike[str], *, sfi: SfiConfig | None = _DEFAULT, **kwargs: Any) -> None:
        if sfi is not None and not isinstance(sfi, SfiConfig):
            raise TypeError(f"sfi must be an SfiConfig or None, not {sfi!r}")
        if unknown := sorted(kwargs.keys() - inspect.signature(upstream.Llama.__init__).parameters.keys()):
            _log.warning("Llama ignores these arguments: %s", ", ".join(unknown))  # old apps pass some, and must run
        for name in ("n_threads", "n_threads_batch"):  # upstream counts all of the machine's CPUs
            kwargs[name] = kwargs.get(name) or host.default_threads()
        self._sfi = sfi
        self._turns = Turns()
        self._first_seed = secrets.randbits(31)  # of the completions, unless a seed is given
        self._prompt_is_next = False
        self._tiles: tiles.Tiles = {}  # of the pictures in the last chat
        self._drafting: Drafting | None = None  # while `generate` runs
        with upstream.suppress_stdout_stderr(disable=kwargs.get("verbose", True)):
            backend.cpu_variant()  # llama.cpp would abort without one
        header = _checked_header(Path(model_path), kwargs.get("kv_overrides") or ())
        self._may_stretch = not (header and header.has_position_weights)
        try:
            with catching_aborts():
                super().__init__(os.fspath(model_path), **kwargs)
        except ValueError as error:
            if not str(error).startswith(_LOAD_FAILURES):
                raise
            is_plain = not (kwargs.get("kv_overrides") or kwargs.get("vocab_only") or hasattr(self, "_model"))
            cause = _why_not(Path(model_path)) if is_plain else None
            raise ModelError(f"{error}: {cause or 'verbose=True shows the cause'}") from None

        if kwargs.get("n_gpu_layers") != 0 and not kwargs.get("vocab_only"):
            notice_unused_gpu()
        # Nobody who loads a vocabulary or embeds expects fast steps.
        if sfi is not None and self._context.off_reason is not None:
            expected = kwargs.get("vocab_only") or kwargs.get("embedding")
            _log.log(logging.INFO if expected else logging.WARNING, "SFI is off: %s", self._context.off_reason)
        if self.draft_model is not None and (reason := self.sfi_stats.draft_reason):
            _log.warning("draft_model is not used: %s; sfi=None leaves it to upstream", reason)

    def _init_from_model(self, model: int, params: Any) -> int | None:
        """Upstream's hook. It owns the context from here on, and frees it."""
        piece = partial(self._model.token_to_piece, special=True)
        try:
            self._context = Context(model, params, self._sfi, piece, quiet=False)
        except ModelError:
            return None  # upstream raises its own error
        self._checks_drafts = self._context.off_reason is None  # or upstream does
        return self._context.ctx

    @property
    def sfi_stats(self) -> SfiStats:
        """The steps taken so far, the kernel in use, and the reason if SFI is off."""
        return self._context.stats

    @_in_turn
    def eval(self, tokens: Sequence[int]) -> None:
        """Evaluate tokens. Several are a prompt. One alone is a step of a reply."""
        is_step = len(tokens) == 1 and not self._prompt_is_next and 0 <= tokens[0] < self._n_vocab
        # A batch rounds otherwise than one token, and a cached prompt's last token is read alone. So every prompt's is.
        last_alone = self._prompt_is_next and self._context.off_reason is None
        self._prompt_is_next, context = False, self._context
        drafting = self._drafting
        if drafting and not (is_step and drafting.n_tokens == self.n_tokens):
            drafting.settle()
        if not (drafting and drafting.is_ahead) and not context.follow(self._input_ids, edited=not is_step):
            tokens, is_step, self.n_tokens = [*self._input_ids.tolist(), *tokens], False, 0
        reads_sparsely = self._sfi is not None and self._sfi.reads_sparsely and not self._logits_all
        if not reads_sparsely and context.first_sparse is not None:  # in a state that another configuration saved
            history = self._input_ids.tolist()
            context.rewind(context.first_sparse)
            self.n_tokens, is_step = len(context.tokens), False
            tokens = [*history[self.n_tokens :], *tokens]
        tokens = [operator.index(token) for token in tokens]
        try:
            if is_step:
                drafting.step(tokens[0], self.n_ctx() - self.n_tokens - 1) if drafting else context.step(tokens)
                self._note(tokens)
                return
            prompt = [*context.tokens, *tokens]
            sparse = context.sparse_positions(len(prompt)) if reads_sparsely else range(0)
            for end in context.batches(
                prompt, [len(prompt) - last_alone], sparse, all_logits=self._logits_all, tiles=self._tiles
            ):
                self._note(prompt[self.n_tokens : end], is_last=end == len(prompt))
        except DecodeError as error:
            raise RuntimeError(f"llama_decode returned {error.status}") from None

    def _note(self, batch: list[int], *, is_last: bool = True) -> None:
        """Upstream's own account of a batch that has been evaluated."""
        self.input_ids[self.n_tokens : self.n_tokens + len(batch)] = batch
        for i in range(len(batch) if self._logits_all else 0):
            self.scores[self.n_tokens + i] = self._context.logits(i)
        self.n_tokens += len(batch)
        self._requires_eval = not is_last  # only the last batch is sure to have logits

    def generate(self, tokens: Sequence[int], *args: Any, **kwargs: Any) -> Generator[int, Sequence[int] | None, None]:
        """Generate tokens after a prompt, as `llama_cpp.Llama.generate` does."""
        return self._turns.through(self._reply_to(tokens, *args, **kwargs))

    @_in_turn
    @wraps(upstream.Llama.create_chat_completion)
    def create_chat_completion(self, messages: list[Any], *args: Any, **kwargs: Any) -> Any:
        if self.chat_handler is None and self.chat_format not in self._chat_handlers:  # one of upstream's own formats
            messages = with_text(messages, null_calls=True)
        return super().create_chat_completion(messages, *args, **kwargs)

    @_in_turn
    def embed(
        self, input: str | list[str], normalize: bool = False, truncate: bool = True, return_count: bool = False
    ) -> Any:
        """Embed a text or several, each up to the model's own limit. Past that, it is cut if `truncate`.

        Raises:
            ContextError: A text is past the limit, and `truncate` is False.
        """
        if not self.context_params.embeddings:
            raise RuntimeError("this model was not loaded for embeddings; give Llama embedding=True")
        embedding = Embedding(self.model, self._context, self.context_params, self._open_like)
        texts = [self.tokenize(text.encode()) for text in ([input] if isinstance(input, str) else input)]
        limit = max(self._model.n_ctx_train(), self.context_params.n_ctx if self._may_stretch else 0)
        texts = [embedding.fitted(tokens, limit, truncate=truncate) for tokens in texts]
        self._settle()
        try:
            vectors = [(normalized(each) if normalize else each).tolist() for each in embedding.of(texts)]
        except DecodeError as error:
            raise RuntimeError(str(error)) from None
        finally:
            self._context.clear()
            self.reset()
        output = vectors[0] if isinstance(input, str) else vectors
        return (output, sum(map(len, texts))) if return_count else output

    @_in_turn
    def save_state(self) -> Any:
        """Copy the tokens and the KV cache. The selection is not saved: the next step makes a new one."""
        self._settle()
        if not (data := self._context.to_bytes()):
            raise StateError("llama.cpp could not copy the KV cache")
        state = upstream.LlamaState(
            self.input_ids.copy(), self._scores.copy(), self.n_tokens, data, len(data), self._seed
        )
        state.sfi_first_sparse = self._context.first_sparse
        state.sfi_format_version = version_of(self._context)
        return state

    @_in_turn
    def load_state(self, state: Any) -> None:
        """Restore what `save_state` returned.

        Raises:
            StateError: It does not fit. The model stays usable, though its context may now be empty.
        """
        check_state(state, self.n_ctx(), self._n_vocab)
        self._settle()
        tokens = [int(token) for token in state.input_ids[: state.n_tokens]]
        first_sparse = getattr(state, "sfi_first_sparse", None)
        if not self._context.from_bytes(bytes(state.llama_state), state.llama_state_size, tokens, first_sparse):
            self.reset()
            raise StateError(
                "the saved KV cache is damaged, or is from another model, KV type or V layout (stock's without "
                "flash_attn=True); the context is now empty, so evaluate the prompt again"
            )
        n_scores = min(len(state.scores), len(self.scores))
        self.scores[:n_scores] = state.scores[:n_scores]
        self.input_ids[: len(tokens)] = tokens
        self.n_tokens, self._requires_eval = len(tokens), True
        self._seed = state.seed

    def set_seed(self, seed: int) -> None:
        """Set the random seed. -1 draws a new one."""
        self._seed = seed
        if seed in _RANDOM:
            self._first_seed = secrets.randbits(31)

    def close(self) -> None:
        """Free the model."""
        if hasattr(self, "_stack"):  # __del__ also runs after a refused argument
            self._turns.between_calls(super().close)

    def _create_completion(self, *args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        self._check_open()
        return self._turns.through(self._complete(*args, **kwargs))

    def _complete(self, *args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        if self._seed in _RANDOM:  # each seed follows from the last, so a loaded state repeats what came after it
            self._seed = self._first_seed
        self._tiles = getattr(kwargs.get("prompt"), "tiles", self._tiles)
        yield from super()._create_completion(*args, **kwargs)

    def _reply_to(self, tokens: Sequence[int], *args: Any, **kwargs: Any) -> Generator[int, Sequence[int] | None, None]:
        self._check_open()
        self._settle()
        self._prompt_is_next = True  # after a cache hit, what is left of it may be a single token
        drafting = self._drafting = Drafting(self._context, None if self.draft_model is None else self._ask_draft_model)
        steps, sent = super().generate(tokens, *args, **kwargs), None
        history: list[int] = []
        pictures = self._tiles
        try:
            while True:
                try:
                    token = steps.send(sent)
                except StopIteration:
                    return
                del history[self.n_tokens :]
                history += self.input_ids[len(history) : self.n_tokens].tolist()
                sampler, n_taken_over = self._sampler, self._turns.n_taken_over
                sent = yield token
                self._check_open()
                if self._drafting is not drafting or self._turns.n_taken_over != n_taken_over:
                    self._tiles = pictures
                    self._go_back_to(history)
                    self._sampler, self._drafting = sampler, drafting
        finally:
            if self._drafting is drafting:  # an abandoned generator may be closed during a later one
                with self._turns.take(urgent=True):
                    if self._drafting is drafting:
                        self._settle()
                        self._prompt_is_next, self._drafting = False, None

    def _prompt_of_chunks(self, mtmd: int, chunks: int) -> list[int]:
        """The hook of upstream's multimodal chat handlers. As with text, only what is not cached is then read."""
        from sfi_gguf.runtime import projector

        listed, path = projector.chunks_in(mtmd, chunks), getattr(self.chat_handler, "clip_model_path", mtmd)
        tokens, found = tiles.tokens_of(listed, str(path), lambda i, _: projector.encode(mtmd, self.model, listed[i]))
        (prompt := _WithPictures(tokens)).tiles = found
        return prompt

    def _open_like(self, params: Any) -> Context:
        """Another context, with upstream's attention and this one's adapter."""
        context = Context(self.model, params, None, self._model.token_to_piece, quiet=not self.verbose)
        if self._lora_adapter:
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(self._lora_adapter)
            llama_cpp.llama_set_adapters_lora(context.ctx, adapters, 1, (ctypes.c_float * 1)(self.lora_scale))
        return context

    def _go_back_to(self, history: list[int]) -> None:
        """For a reply that goes on after the context has served another."""
        self._settle()
        self._drafting = None
        n_same = self.longest_token_prefix(self._input_ids.tolist(), history)
        self.n_tokens, self._prompt_is_next = min(n_same, len(history) - 1), True
        self.eval(history[self.n_tokens :])

    def _settle(self) -> None:
        if self._drafting and self.ctx is not None:
            self._drafting.settle()

    def _ask_draft_model(self, tokens: list[int]) -> list[int]:
        draft = map(int, self.draft_model(np.array(tokens, np.intc)))
        return list(takewhile(range(self._n_vocab).__contains__, draft))

    def _check_open(self) -> None:
        if self.ctx is None:
            raise RuntimeError("the model is closed")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "sfi": self._sfi}


def _checked_header(path: Path, overridden: Collection[str]) -> Header | None:
    """Only for what would crash. A bare vocabulary loads here, and upstream has its own error for other files."""
    try:
        header = read_header(path)
    except (OSError, EOFError, ValueError):
        return None
    check_metadata(path, header, overridden)
    return header


def _why_not(path: Path) -> str | None:
    """What `Model` would say of a file that did not load. Upstream only prints the cause, and only if verbose."""
    try:
        with naming_another_copy(path, check_model(path)), backend.logged():
            Weights(path, no_alloc=True).close()
    except ModelError as error:
        return str(error)
    return None


def _with_upstreams_options(init: Any) -> None:
    """Editors show the signature, and some apps filter their options by it."""
    ours = list(inspect.signature(init).parameters.values())
    theirs = list(inspect.signature(upstream.Llama.__init__).parameters.values())
    init.__signature__ = inspect.Signature([*ours[:-1], *theirs[2:]])


_with_upstreams_options(Llama.__init__)
