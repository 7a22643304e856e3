"""Shows the model the passages that each question needs, and none of them twice."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import suppress

from sfi_gguf.chat.events import Coverage
from sfi_gguf.chat.long import search
from sfi_gguf.chat.long.aside import Aside
from sfi_gguf.chat.long.index import Index
from sfi_gguf.chat.long.passages import excerpts
from sfi_gguf.chat.long.shelf import Shelf, quoted
from sfi_gguf.chat.task import Picked, View
from sfi_gguf.errors import ContextError
from sfi_gguf.files.read import first_few

_HEAD = "The attached text is long, so here are only the passages that a search found for my question."
_TAIL = "--- End of passages ---"
_NAMES = 500  # characters in the list of files
_SMALLEST = 20  # tokens that a passage is taken to have at least


def skimmed(aside: Aside, shelf: Shelf, index: Index, picked: MutableMapping[str, Picked], n_tokens: int) -> View:
    """`picked` has the choices of earlier turns, so that their prompts stay as they were read. This one's is added."""
    key = shelf.turns[-1].key
    if key not in picked or picked[key].n_tokens != n_tokens:
        query = ""
        with suppress(ContextError):  # in a tiny context, the question's own words have to do
            if shelf.request:
                query = aside.ask(View(search.query_prompt(shelf.request, shelf.exchange)), search.QUERY_OPTIONS).text
        picked[key] = Picked(choose(shelf, index, query, n_tokens, aside.count), n_tokens)
    view = shown(shelf, index, picked)
    if aside.room_beside(view.messages) < 0:
        picked[key] = picked[key]._replace(starts_over=True)
        view = shown(shelf, index, picked)
    return view


def choose(
    shelf: Shelf, index: Index, query: str, n_tokens: int, count: Callable[[Sequence[str]], list[int]]
) -> list[int]:
    """The best passages that fit, and an opening. The very best is taken even if it does not fit."""
    best = search.ranked(index, shelf.request, query, shelf.exchange)
    opening = _opening(shelf, index, n_tokens)
    numbers = list(dict.fromkeys([*best[:1], *opening, *best]))[: n_tokens // _SMALLEST + 1]
    texts = [quoted(excerpts(index.documents, [index.passages[number]])) for number in numbers]
    frame, *sizes = count(["\n\n".join([_HEAD, _names(shelf), _TAIL]), *texts])
    chosen, left = numbers[:1], n_tokens - frame - sum(sizes[:1])
    for number, size in zip(numbers[1:], sizes[1:], strict=True):
        if size < left:
            chosen.append(number)
            left -= size + 1
    return sorted(chosen)


def _opening(shelf: Shelf, index: Index, n_tokens: int) -> list[int]:
    """The first passage of a single file. "Summarise this" means the files that came with it, so all of short ones."""
    files = set(shelf.turns[-1].files or shelf.documents)
    wanted = {at for at, each in enumerate(index.documents) if each in files}
    numbers = [number for number, passage in enumerate(index.passages) if passage.document in wanted]
    is_short = sum(len(each.text) for each in files) <= 3 * n_tokens
    return numbers if is_short and len(files) < len(shelf.documents) else numbers[: len(files) == 1]


def shown(shelf: Shelf, index: Index, picked: MutableMapping[str, Picked]) -> View:
    turns = [(turn, choice) for turn in shelf.turns if (choice := picked.get(turn.key))]
    first = max((i for i, (_, choice) in enumerate(turns) if choice.starts_over), default=0)
    inserts: dict[int, str] = {}
    quotes, seen, n_named = list(shelf.short), set[int](), 0
    for turn, choice in turns[first:]:
        new = [number for number in choice.passages if number not in seen and 0 <= number < len(index.passages)]
        seen.update(new)
        quotes += (found := excerpts(index.documents, (index.passages[number] for number in new)))
        names = list(_names_until(shelf, turn.at))
        if found:
            listed = _listed(names[n_named:]) if len(names) > 1 else ""
            inserts[turn.at] = "\n\n".join(filter(None, [_HEAD * (not inserts), listed, quoted(found), _TAIL]))
            n_named = len(names)
    return View(shelf.with_inserts(inserts), quotes, Coverage("skim", len(seen), len(index.passages)))


def _names_until(shelf: Shelf, at: int) -> Iterator[str]:
    return (each.name for turn in shelf.turns if turn.at <= at for each in turn.files)


def _names(shelf: Shelf) -> str:
    return _listed([each.name for each in shelf.documents]) if len(shelf.documents) > 1 else ""


def _listed(names: list[str]) -> str:
    """Where they are many, those nearest the top of their folder."""
    names = sorted(names, key=lambda name: name.count("/") + name.count("\\"))
    return f"The files: {first_few(names, ', '.join(names)[:_NAMES].count(', ') + 1)}" if names else ""
