"""Makes a prompt that fits the context, or says why it cannot."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence

from sfi_gguf.chat.events import Message
from sfi_gguf.chat.messages import plain
from sfi_gguf.chat.prompt.template import Prompt
from sfi_gguf.engine.memory import REPLY_ROOM, Capacity
from sfi_gguf.errors import ContextError
from sfi_gguf.files.pictures import MARK

_LEAST_ROOM = 64
_DROPPED = "(This result was dropped to make room.)"
_PICTURE = 4000  # bytes of text with about as many tokens
_SAMPLE = 1 << 16  # characters
_QUICK = 1 << 20  # characters that are tokenized without a thought


def check_fits(n_tokens: int, capacity: Capacity, *, about: str = "") -> None:
    if n_tokens >= capacity.n_ctx:
        raise ContextError(
            f"the prompt is {about}{n_tokens:,} tokens, and the context holds {capacity.n_ctx:,}; "
            + capacity.way_out(n_tokens),
            n_tokens,
            capacity.n_ctx,
        )


def refuse_huge(text: str, count_tokens: Callable[[str], int], capacity: Capacity) -> None:
    """Tokenizing megabytes takes long and cannot be cancelled, so a text far too long is refused on a sample."""
    if len(text) > _QUICK:
        starts = range(0, len(text), len(text) // 16)
        sample = "".join(text[start : start + _SAMPLE // 16] for start in starts)
        if (estimate := count_tokens(sample) * len(text) // len(sample)) > 2 * capacity.n_ctx:
            check_fits(estimate, capacity, about="about ")


def drop_oldest(
    messages: Sequence[Message], render: Callable[[list[Message]], Prompt], capacity: Capacity
) -> tuple[Prompt, int]:
    """Leaves out whole turns, but never the system messages at the start or the last turn. Returns how many messages.

    A first turn that is the longest, and a good part of the context, is what the chat is about, so it goes last.
    """
    n_system = sum(1 for _ in itertools.takewhile(lambda m: m["role"] in ("system", "developer"), messages))
    offsets = _offsets(messages)
    turns = [n_system, *(i for i in range(n_system + 1, len(messages)) if messages[i]["role"] == "user")]
    sizes = [offsets[end] - offsets[start] for start, end in itertools.pairwise([*turns, len(messages)])]

    @functools.cache
    def rendered(head: int, tail: int) -> Prompt | ContextError:
        try:
            return render([*messages[:head], *messages[max(head, tail) :]])
        except ContextError as error:
            return error

    def length(head: int, tail: int) -> int:
        prompt = rendered(head, tail)
        return prompt.n_tokens if isinstance(prompt, ContextError) else len(prompt.tokens)

    def cut(head: int, space: int) -> int:
        """Each new cut has the rest read again. So cuts lie about a quarter of the space apart (a token is about
        4 bytes), measured from the start, and the same one serves many turns."""
        later = [i for i in turns if i > head]
        stretches = itertools.groupby(later, key=lambda i: (offsets[i] - offsets[head]) // space)
        cuts = sorted({head, *(next(group) for stretch, group in stretches if stretch), *later[-1:]})
        most = capacity.n_ctx - min(REPLY_ROOM, space // 4)
        return cuts[min(bisect.bisect_left(cuts, True, key=lambda tail: length(head, tail) <= most), len(cuts) - 1)]

    head = tail = 0
    if length(0, 0) > capacity.n_ctx - reply_room(capacity):
        has_subject = len(turns) > 1 and sizes[0] == max(sizes) > capacity.n_ctx
        if has_subject and length(turns[1], turns[-1]) < capacity.n_ctx - _LEAST_ROOM:
            head = turns[1]
            tail = cut(head, capacity.n_ctx - length(n_system + 1, len(messages)))
        else:
            head, tail = n_system, cut(n_system, capacity.n_ctx)
    if max(head, tail) >= turns[-1] and length(head, tail) > capacity.n_ctx - reply_room(capacity):
        kept = [*messages[:head], *messages[max(head, tail) :]]
        if shortened := _drop_results(kept, render, capacity):
            return shortened[0], tail - head + shortened[1]
    if isinstance(prompt := rendered(head, tail), ContextError):
        raise prompt
    return prompt, tail - head


def _drop_results(
    messages: list[Message], render: Callable[[list[Message]], Prompt], capacity: Capacity
) -> tuple[Prompt, int] | None:
    """In a last turn that is too long by itself, the oldest tool results give way to a note, and then their calls go.

    The last calls and their results stay. None if there are no others.
    """
    start = max((i + 1 for i, message in enumerate(messages) if message["role"] == "user"), default=0)
    rounds = [i for i in range(start, len(messages)) if messages[i].get("tool_calls")]
    if len(rounds) < 2:
        return None
    noted = [message | {"content": _DROPPED} if message["role"] == "tool" else message for message in messages]
    first, last = rounds[0], rounds[-1]

    def places(measured: list[Message]) -> list[int]:
        """About a quarter of the context apart, as in `drop_oldest`."""
        offsets = _offsets(measured)
        stretches = itertools.groupby(rounds, key=lambda i: (offsets[i] - offsets[first]) // capacity.n_ctx)
        return sorted({*(next(group) for stretch, group in stretches if stretch), last})

    @functools.cache
    def rendered(cut: tuple[int, int]) -> Prompt | ContextError:
        """The rounds before the first index are gone, and the results before the second."""
        try:
            return render([*messages[:first], *noted[cut[0] : cut[1]], *messages[cut[1] :]])
        except ContextError as error:
            return error

    def fits(cut: tuple[int, int]) -> bool:
        prompt = rendered(cut)
        return isinstance(prompt, Prompt) and len(prompt.tokens) <= capacity.n_ctx - reply_room(capacity)

    cuts = [*((first, end) for end in places(messages)), *((gone, last) for gone in places(noted))]
    gone, end = cut = cuts[min(bisect.bisect_left(cuts, True, key=fits), len(cuts) - 1)]
    if isinstance(prompt := rendered(cut), ContextError):
        raise prompt
    return prompt, gone - first + sum(message["role"] == "tool" for message in messages[gone:end])


def size_of(text: str) -> int:
    """In bytes, where a picture counts as a page of text."""
    return len(text.encode(errors="replace")) + _PICTURE * len(MARK.findall(text))


def _offsets(messages: Sequence[Message]) -> list[int]:
    texts = ((plain(message)["content"], message) for message in messages)
    sizes = (size_of(text if MARK.search(text) else str(message)) for text, message in texts)
    return list(itertools.accumulate(sizes, initial=0))


def reply_room(capacity: Capacity) -> int:
    return min(REPLY_ROOM, capacity.n_ctx // 4)
