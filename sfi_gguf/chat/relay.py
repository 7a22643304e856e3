"""A reply that takes several of the model's, one after another."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from sfi_gguf.chat.events import Result
from sfi_gguf.chat.reply import UNSTARTED, Channel, Progress, Reply
from sfi_gguf.errors import ModelError
from sfi_gguf.threads import start_daemon

_POLL = 0.1  # seconds


class _Cancelled(Exception):
    pass


class Relay(Channel):
    """`run` has a thread of its own, so that it holds up no other reply. `first` is a step that has begun."""

    def __init__(self, run: Callable[[Relay], Result], first: Channel | None = None) -> None:
        super().__init__(waits=False)
        self._step = first
        try:
            start_daemon(lambda: self._serve(run), "sfi-gguf relay")
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        super().cancel()
        if self._step:
            self._step.cancel()

    def check(self) -> None:
        """Ends `run` if the reply has been cancelled."""
        if self.cancelled.value:
            raise _Cancelled

    def come_after(self, others: Iterable[Channel]) -> None:
        for other in others:
            while not other.ended.wait(_POLL):
                self.check()

    def wait_for(self, step: Channel, on_progress: Callable[[int, int], None]) -> Result:
        """A step that the reader does not see. `run` ends with it if it is cancelled, as when the model closes."""
        result = self._begin(step, on_progress).result()
        if result.finish_reason == "cancelled":
            raise _Cancelled
        return result

    def pass_on(self, step: Channel) -> Result:
        """A step whose progress and pieces are the reply's own."""

        def report(done: int, total: int) -> None:
            self.seconds_left, self.n_pictures = step.seconds_left, step.n_pictures
            self.put(Progress(done, total))

        reply = self._begin(step, report)
        for event in reply:
            if not isinstance(event, Result):
                self.put(event)
        return reply.result()

    def _begin(self, step: Channel, on_progress: Callable[[int, int], None]) -> Reply:
        self._step = step
        if self.cancelled.value:
            step.cancel()
        return Reply(step, on_progress, None)

    def _serve(self, run: Callable[[Relay], Result]) -> None:
        try:
            self.end(run(self))
        except BaseException as error:
            # After a cancel, the conversation or the model may have been closed under it.
            is_cancel = isinstance(error, _Cancelled) or (self.cancelled.value and isinstance(error, ModelError))
            self.end(UNSTARTED if is_cancel else error)
