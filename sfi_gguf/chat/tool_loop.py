"""A reply that goes on through the calls of Python functions, until the model answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from sfi_gguf.chat.events import Message, Result
from sfi_gguf.chat.options import Options
from sfi_gguf.chat.reply import Channel, Progress, Reply
from sfi_gguf.chat.typed import functions_of
from sfi_gguf.threads import start_daemon

MAX_ROUNDS = 20  # of calls; then the model has to answer


class ToolLoop(Channel):
    """The functions run on a thread of its own, so that they hold up no other reply, and may use the model.

    `first` is the turn's first reply. `go_on` starts the next, and `tell` adds a tool's message before it.
    """

    def __init__(
        self, first: Channel, options: Options, go_on: Callable[[Options], Channel], tell: Callable[[Message], None]
    ) -> None:
        super().__init__(waits=False)
        self._round = first
        self._options = options
        self._go_on = go_on
        self._tell = tell
        try:
            start_daemon(self._serve, "sfi-gguf tools")
        except BaseException:
            first.cancel()
            raise

    def cancel(self) -> None:
        super().cancel()
        self._round.cancel()

    def _serve(self) -> None:
        try:
            self.end(self._run())
        except BaseException as error:
            self.end(error)

    def _run(self) -> Result:
        functions, n_rounds = functions_of(self._options), 0
        while True:
            result, n_rounds = self._relay(), n_rounds + 1
            ours = [call for call in result.tool_calls if call.name in functions]
            for call in ours:  # a call without an answer would spoil the history
                answer = "Cancelled." if self.cancelled.value else functions[call.name].run(call.arguments)
                self._tell({"role": "tool", "tool_call_id": call.id, "name": call.name, "content": answer})
            if ours and self.cancelled.value:
                return replace(result, finish_reason="cancelled")
            if result.finish_reason != "tool_calls" or len(ours) < len(result.tool_calls) or n_rounds > MAX_ROUNDS:
                return result
            choice = "auto" if n_rounds < MAX_ROUNDS else "none"
            self._round = self._go_on({**self._options, "tool_choice": choice, "continue_final_message": False})
            if self.cancelled.value:
                self._round.cancel()

    def _relay(self) -> Result:
        def report(done: int, total: int) -> None:
            self.seconds_left = self._round.seconds_left
            self.put(Progress(done, total))

        reply = Reply(self._round, report, None)
        for event in reply:
            if not isinstance(event, Result):
                self.put(event)
        return reply.result()
