"""A reply that goes on through the calls of Python functions, until the model answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from sfi_gguf.chat.events import Message, Result
from sfi_gguf.chat.options import Options
from sfi_gguf.chat.relay import Relay
from sfi_gguf.chat.reply import Channel
from sfi_gguf.chat.typed import functions_of

MAX_ROUNDS = 20  # of calls; then the model has to answer


def tool_loop(
    first: Channel, options: Options, go_on: Callable[[Options], Channel], tell: Callable[[Message], None]
) -> Channel:
    """The functions run on a thread of its own, so that they hold up no other reply, and may use the model.

    `first` is the turn's first reply. `go_on` starts the next, and `tell` adds a tool's message before it.
    """

    def run(relay: Relay) -> Result:
        functions, step, n_rounds = functions_of(options), first, 0
        while True:
            result, n_rounds = relay.pass_on(step), n_rounds + 1
            ours = [call for call in result.tool_calls if call.name in functions]
            for call in ours:  # a call without an answer would spoil the history
                answer = "Cancelled." if relay.cancelled.value else functions[call.name].run(call.arguments)
                tell({"role": "tool", "tool_call_id": call.id, "name": call.name, "content": answer})
            if ours and relay.cancelled.value:
                return replace(result, finish_reason="cancelled")
            if result.finish_reason != "tool_calls" or len(ours) < len(result.tool_calls) or n_rounds > MAX_ROUNDS:
                return result
            choice = "auto" if n_rounds < MAX_ROUNDS else "none"
            step = go_on({**options, "tool_choice": choice, "continue_final_message": False})

    return Relay(run, first)
