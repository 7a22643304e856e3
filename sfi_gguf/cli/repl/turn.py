"""One reply in the terminal: the bar while the prompt is read, the text, Ctrl-C and the statistics."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from tqdm import tqdm

from sfi_gguf.chat.events import Reasoning, Result, Text
from sfi_gguf.chat.pace import spoken
from sfi_gguf.chat.reply import Reply
from sfi_gguf.cli.repl.screen import PlainText, StyledText
from sfi_gguf.cli.terminal import new_bar, note, styled_console, tell, warn
from sfi_gguf.errors import FilesTooLong

_WORTH_A_BAR = 128  # tokens
_WORTH_TELLING, _WORTH_A_SKIM = 5, 120  # seconds
_ENDINGS = {
    "length": "the reply reached the -n limit",
    "context": "the context is full, so the reply is cut short; a larger -c holds more",
    "cancelled": "stopped",
}


class ReadingBar:
    """A reply's `on_progress`."""

    def __init__(self, *, offers_skim: bool = False) -> None:
        self.reply: Reply | None = None
        self._offers_skim, self._tells_time = offers_skim, False
        self._bar: Any = None

    def __call__(self, done: int, total: int) -> None:
        n_pictures = self.reply.pictures_to_read if self.reply else 0
        if done == 0 and (total > _WORTH_A_BAR or n_pictures) and self._bar is None:
            if n_pictures:
                self._offers_skim, self._tells_time = False, True
                note(f"reading {total:,} tokens, with {counted_pictures(n_pictures)}")
            elif not sys.stderr.isatty():
                note(f"reading {total:,} tokens")
            layout = "reading {n:,}/{total:,} tokens |{bar}| {desc}"
            self._bar = new_bar(total=total, bar_format=layout, dynamic_ncols=True)
        elif done == total:
            self.close()
        elif done and self._bar is not None:
            if self.reply and self.reply.seconds_left is not None:
                self._bar.set_description_str(f"{tqdm.format_interval(self.reply.seconds_left)} left", False)
                if self._tells_time and self.reply.seconds_left > _WORTH_TELLING:
                    self._bar.clear()
                    note(f"this takes about {spoken(self.reply.seconds_left)}")
                self._tells_time = False
                if self._offers_skim and self.reply.seconds_left > _WORTH_A_SKIM:
                    self._offers_skim = False
                    self._bar.clear()
                    note(f"this takes about {spoken(self.reply.seconds_left)}; --skim, or Ctrl-C and /skim, is sooner")
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar = self._bar.close()


def counted_pictures(n: int) -> str:
    return f"{n:,} picture{'s' * (n > 1)}"


def ask_for_way(error: FilesTooLong) -> str | None:
    """The `overflow` that the user chooses. None without a terminal, or if they want neither."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return None
    skim, parts = (f", about {spoken(error.seconds[way])}" if error.seconds else "" for way in ("skim", "parts"))
    warn(str(error).partition(";")[0])
    tell(f"  s  skim: answer from the passages that a search finds{skim}")
    tell(f"  w  whole: read it in parts, and answer from notes{parts} for each question")
    print("Which? [s/w, or Enter for neither] ", end="", file=sys.stderr, flush=True)
    return {"s": "skim", "w": "parts"}.get(sys.stdin.readline().strip().lower()[:1])


def confirm(cost: str) -> bool:
    """Without a terminal it is only said."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        note(cost)
        return True
    print(f"{cost[0].upper()}{cost[1:]}. Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def show_reply(
    reply: Reply, bar: ReadingBar, n_ctx: int, *, plain: bool, dense: bool, sources: bool, quiet: bool = False
) -> Result:
    """Ctrl-C stops the reply. Another before it has stopped is raised. If `quiet`, only the bar is shown."""
    bar.reply = reply
    with _keys_unseen(), closing(bar), closing(_Output(plain)) as output:
        try:
            for event in reply:
                if isinstance(event, Text | Reasoning):
                    bar.close()
                    if not quiet:
                        output.write(event)
        except KeyboardInterrupt:
            pass
        finally:
            reply.cancel()
            result = reply.result()
    if quiet:
        return result
    if result.finish_reason == "cancelled" and not (result.text or result.reasoning):
        note("stopped; what was read is kept, so asking again goes on from there")
        return result
    if result.finish_reason in _ENDINGS:
        note(_ENDINGS[result.finish_reason])
    if result.coverage:
        note(str(result.coverage))
    if sources and result.sources:
        note(f"looked at {', '.join(dict.fromkeys(map(str, result.sources)))}")
    note(statistics(result, n_ctx, dense=dense))
    return result


def statistics(result: Result, n_ctx: int, *, dense: bool) -> str:
    wrote = f"wrote {result.reply_tokens:,}" + (f" at {result.reply_speed:.1f} tokens/s" if result.reply_speed else "")
    steps = result.sfi
    if dense:
        attention = "dense"
    elif steps.reason:
        attention = "SFI off"
    elif steps.fast_steps or steps.slow_steps:
        attention = f"SFI {steps.rows_read_share:.0%} of KV"
    else:
        attention = "short, so dense"
    read = f"read {result.prompt_tokens - result.cached_tokens:,} in {result.prompt_seconds:.1f} s"
    return f"{read} | {wrote} | context {result.prompt_tokens + result.reply_tokens:,}/{n_ctx:,} | {attention}"


class _Output:
    """The answer goes to stdout and reasoning to stderr, so that a pipe gets the answer alone."""

    def __init__(self, plain: bool) -> None:
        self._plain = plain
        self._kind: type | None = None
        self._writer: PlainText | StyledText | None = None

    def write(self, piece: Text | Reasoning) -> None:
        if type(piece) is not self._kind or self._writer is None:
            if self._writer:
                self._writer.close()
                print(file=sys.stderr, flush=True)
            self._kind, thinking = type(piece), isinstance(piece, Reasoning)
            file = sys.stderr if thinking else sys.stdout
            console = None if self._plain and not thinking else styled_console(file)
            self._writer = StyledText(console, dim=thinking) if console else PlainText(file)
        self._writer.write(piece.text)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


@contextmanager
def _keys_unseen() -> Iterator[None]:
    """The echo of a key would move the cursor under the draft. What is typed meanwhile waits for the next prompt."""
    if sys.platform == "win32" or not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield
        return
    import termios

    descriptor, before = sys.stdin.fileno(), None
    with suppress(termios.error, OSError):
        if os.tcgetpgrp(descriptor) == os.getpgrp():  # a job in the background would be stopped
            before = termios.tcgetattr(descriptor)
            termios.tcsetattr(descriptor, termios.TCSANOW, [*before[:3], before[3] & ~termios.ECHO, *before[4:]])
    try:
        yield
    finally:
        if before:
            with suppress(termios.error):
                termios.tcsetattr(descriptor, termios.TCSANOW, before)
