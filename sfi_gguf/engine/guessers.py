"""What guesses for one reply: a small model that reads its last tokens, or a head that hears the model's own states.

Each sees only a window, so that a long context costs it nothing, and starts afresh for each reply, so that edits,
rewinds and loads need no care.
"""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.prefix import common_length
from sfi_gguf.errors import ModelError
from sfi_gguf.policy.config import MAX_DRAFT
from sfi_gguf.runtime import backend, native, speculative
from sfi_gguf.runtime.weights import catching_aborts

WINDOW = 1024  # tokens, at most
LOOK_BACK = 384  # tokens with which a window starts
SIZE = WINDOW + 256  # of a guesser's context
_SINK = 16  # a head's first rows, which stay

Release = Callable[[Context], None]


class Guesser(ABC):
    """`own` is its context, which goes to `release` in the end. `kind` is a name of upstream's --spec-type.

    Its methods raise ModelError if it cannot go on.
    """

    def __init__(self, target: Context, own: Context, kind: str, release: Release = Context.close) -> None:
        self._release = release
        self._own, self._memory = own, llama_cpp.llama_get_memory(own.ctx)
        with backend.logged() as errors, catching_aborts():
            self._pointer: int | None = speculative.open_guesser(target.ctx, own.ctx, kind.encode())
        if not self._pointer:
            own.close()
            raise ModelError(backend.cause(errors))

    @abstractmethod
    def count_unread(self, history: list[int]) -> int | None:
        """The tokens that it would have to read before it guesses. None if it cannot guess now."""

    @abstractmethod
    def catch_up(self, history: list[int]) -> None: ...

    @abstractmethod
    def guess(self, token: int, goes_on: Callable[[float], bool]) -> list[int]:
        """What follows the history and `token`. After each guess, `goes_on` gets its confidence."""

    def hear(self, tokens: Sequence[int]) -> None:  # noqa: B027
        """The model has just evaluated these in one batch."""

    def take_back(self, n_kept: int, n_dropped: int) -> None:  # noqa: B027
        """Of the drafted tokens in that batch."""

    def skip(self) -> None:  # noqa: B027
        """The model has evaluated a batch that it need not `hear`."""

    def close(self) -> None:
        pointer, self._pointer = self._pointer, None
        if pointer:
            with backend.logged():
                speculative.free(pointer)
            self._release(self._own)

    def _follow(self, tokens: Sequence[int], position: int) -> None:
        with backend.logged() as errors:
            if not speculative.follow(self._pointer, (ctypes.c_int32 * len(tokens))(*tokens), len(tokens), position):
                raise ModelError(backend.cause(errors))

    def _guess(self, token: int, position: int, goes_on: Callable[[float], bool], unread: int = -1) -> list[int]:
        guesses, callback = (ctypes.c_int32 * MAX_DRAFT)(), speculative.GoesOn(goes_on)
        with backend.logged() as errors:
            if not (n := speculative.guess(self._pointer, unread, token, position, callback, guesses)):
                raise ModelError(backend.cause(errors))
        return guesses[:n]


class SmallModel(Guesser):
    """Its context has the history's first token, and then those from `_start` on. It reads them only to guess."""

    def __init__(self, target: Context, own: Context, kind: str, release: Release = Context.close) -> None:
        super().__init__(target, own, kind, release)
        self._start = 1
        self._held: list[int] = []
        self._unread = -1  # the last of them, if it is left for the batch of the next guess

    def count_unread(self, history: list[int]) -> int:
        seen = self._seen(history)
        return len(seen) - common_length(self._held, seen)

    def catch_up(self, history: list[int]) -> None:
        seen, own = self._seen(history), self._own
        n_same = min(common_length(self._held, seen), len(self._held) - (self._unread >= 0))
        if own.is_recurrent:  # its guesses cannot be taken back, so it goes back to before them
            n_same = own.checkpoints.last_within(n_same)
            n_same *= n_same > 0 and own.checkpoints.restore(own.ctx, n_same)
        n_read = len(seen) - (n_same == len(seen) - 1 and not own.is_recurrent)
        for at in range(n_same, n_read, own.n_batch):
            self._follow(seen[at : at + own.n_batch], at)
        self._held, self._unread = seen, seen[-1] if n_read < len(seen) else -1
        if own.is_recurrent:
            own.checkpoints.drop_after(0)
            own.checkpoints.take(own.ctx, len(seen))

    def guess(self, token: int, goes_on: Callable[[float], bool]) -> list[int]:
        guesses = self._guess(token, len(self._held), goes_on, self._unread)
        self._held, self._unread = [*self._held, token, *guesses[:-1]], -1
        return guesses

    def _seen(self, history: list[int]) -> list[int]:
        if len(history) - self._start > (WINDOW if self._held else LOOK_BACK):
            self._start, self._held, self._unread = len(history) - LOOK_BACK, [], -1
        return [token for token in history[:1] + history[self._start :] if token >= 0]  # it cannot see pictures


class Head(Guesser):
    """It hears each batch as the model runs it, since the states are gone afterwards. Its rows count from its first."""

    def __init__(self, target: Context, own: Context, kind: str) -> None:
        super().__init__(target, own, kind)
        self._target, self._n_heard = target, 0
        with backend.logged() as errors:
            if not native.note_new_outputs(target.ctx):
                super().close()
                raise ModelError(backend.cause(errors))

    def close(self) -> None:
        if self._pointer:
            super().close()
            with backend.logged():
                native.note_new_outputs(self._target.ctx)

    def count_unread(self, history: list[int]) -> int | None:
        return 0 if self._n_heard else None

    def catch_up(self, history: list[int]) -> None:
        pass

    def guess(self, token: int, goes_on: Callable[[float], bool]) -> list[int]:
        return self._guess(token, self._n_heard, goes_on)

    def hear(self, tokens: Sequence[int]) -> None:
        if self._n_heard > WINDOW:
            llama_cpp.llama_memory_seq_rm(self._memory, 0, _SINK, self._n_heard - WINDOW + _SINK)
        self._follow(tokens, self._n_heard)
        self._n_heard += len(tokens)

    def take_back(self, n_kept: int, n_dropped: int) -> None:
        if self._n_heard:
            speculative.keep(self._pointer, n_kept)
            self._n_heard -= n_dropped

    def skip(self) -> None:
        self._n_heard = 0
