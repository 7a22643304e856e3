"""Short replies that are written between the batches of another's long reading."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Protocol, runtime_checkable

from sfi_gguf.chat.reply import Channel
from sfi_gguf.chat.turn import Pause, Steps
from sfi_gguf.chat.worker import Worker
from sfi_gguf.kv.capacity import SHORT

LONGEST_PROMPT = SHORT * 3 // 4  # tokens
_SHARE = 4  # times as long as its host's last batch or step: what a guest may then take


@runtime_checkable
class Guest(Protocol):
    """A reply that no other depends on, so that it may be written out of turn."""

    def n_tokens(self) -> int: ...
    def steps(self, channel: Channel) -> Steps: ...


class Guests:
    """They come one at a time, since memory is kept for one short context. The reply that lets them in is their host.

    `has_room` says whether a context for so many tokens fits beside the host's.
    """

    def __init__(self, worker: Worker, has_room: Callable[[int], bool]) -> None:
        self._worker = worker
        self._has_room = has_room
        self._guest: tuple[Channel, Steps] | None = None
        self._outgrown = False  # it needs a long context, and so waits for its host to end
        self.start()

    def start(self) -> None:
        """The host is at work from now."""
        self._since = time.perf_counter()

    def serve(self, host: Pause) -> None:
        now = time.perf_counter()
        deadline = now + _SHARE * (now - self._since)
        while self._guest or self._admit(min(host.n_unread, LONGEST_PROMPT)):
            if not self._step(waits=self._outgrown) or time.perf_counter() > deadline:
                break
        self.start()

    def finish(self) -> None:
        """After the host has ended."""
        while self._guest:
            self._step(waits=False)

    def _admit(self, most: int) -> bool:
        for channel in self._worker.waiting() if most else ():
            if not isinstance(guest := channel.work, Guest):
                continue
            try:
                n_tokens = guest.n_tokens()
            except Exception as error:  # a bad request need not wait either
                if channel.claim():
                    channel.end(error)
                continue
            if n_tokens <= most and self._has_room(n_tokens) and channel.claim():
                self._guest, self._outgrown = (channel, guest.steps(channel)), False
                return True
        return False

    def _step(self, *, waits: bool) -> bool:
        assert self._guest
        channel, steps = self._guest
        if waits and not channel.cancelled.value:
            return False
        try:
            self._outgrown = next(steps).n_tokens >= SHORT
        except BaseException as end:
            self._guest = None
            channel.end(end.value if isinstance(end, StopIteration) else end)
        self._worker.run_errands()
        return True
