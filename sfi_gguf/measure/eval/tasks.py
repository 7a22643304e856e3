"""Seeded documents with questions about them. Text in, text out: the only view of a model is `count`."""

import random
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from sfi_gguf.errors import InputError
from sfi_gguf.measure import corpus
from sfi_gguf.measure.eval.cases import Case, Document
from sfi_gguf.measure.eval.copying import WORD_END, quotes, renames
from sfi_gguf.measure.eval.gathering import MAX_GATHERINGS, gatherings
from sfi_gguf.measure.eval.lookups import MAX_LOOKUPS, Lookup, later_turns, lookups

__all__ = ["MIN_DEPTH", "Case", "Document", "code_document", "given_reply", "prose_document"]

Count = Callable[[str], int]

MIN_DEPTH = 1200
# No answer lies in the head or the tail, where sink and recent would hold it without any selection.
_HEAD_TOKENS = 50
_TAIL_TOKENS = 600
_CONTINUATION_TOKENS = 1000
_SLACK_TOKENS = 60  # for ending on a whole sentence or line, and for counts that do not add up across a cut
_MAX_PLANTED_SHARE = 0.5

_SENTENCE_END = re.compile(r"(?<=[a-z\"”)]{3}[.?!])(?<!Mrs\.)(?= [A-Z\"“])|(?<=\S)(?=\n)|(?<=[。？！।؟])(?=\s|\w)")
_LINE_END = re.compile(r"(?<=\S)(?=\n)")


def prose_document(
    prose: str, *, count: Count, depth: int, seed: int, cases_per_task: int, gathering: bool = False
) -> Document:
    """Just under `depth` tokens of `prose` and planted facts, with the quoting and look-up cases.

    `prose` has one paragraph a line (see `corpus.unwrap`). A task gets fewer cases than asked for if they do not fit.
    `gathering` adds the "commonest" and "chain" cases.
    """
    _check(depth, cases_per_task)
    rng = random.Random(seed)
    source = _excerpt(prose, _source_tokens(depth), count, rng)
    planted = _lookups_that_fit(cases_per_task, gathering, depth, count, rng)
    facts = [fact for lookup in planted for fact in lookup.facts]
    sites = _sites(source, facts, (_SENTENCE_END, WORD_END), count, depth)

    # Passages are chosen in all that will be read, so that a lead is not repeated in the tail.
    quote_limit = min(cases_per_task, depth // 200)
    passages = quotes(source[: _fit(source, depth, count)], sites, count=count, rng=rng, limit=quote_limit)
    free = [site for site in sites if not any(span.start < site < span.stop for span in passages)]
    insertions: list[tuple[int, str]] = []
    for lookup in planted:
        places = sorted(_spread(free, len(lookup.facts), rng))
        insertions += zip(places, lookup.facts, strict=True)
    text, continuation = _assemble(source, insertions, (_SENTENCE_END, WORD_END), count, depth)

    needles = [lookup for lookup in planted if lookup.cases[0].task == "needle"]
    needles.sort(key=lambda lookup: text.index(lookup.facts[0]))
    cases = [*passages.values(), *(case for lookup in planted for case in lookup.cases)]
    cases += later_turns(needles)
    return Document(text, _first_of_each_task(cases, cases_per_task), continuation, "prose")


def code_document(*, count: Count, depth: int, seed: int, cases_per_task: int) -> Document:
    """Just under `depth` tokens of the standard library, with short functions planted for the "rename" cases."""
    _check(depth, cases_per_task)
    rng = random.Random(seed)
    source = corpus.code(count=count, tokens=_source_tokens(depth), seed=seed)
    source = source[: _fit(source, _source_tokens(depth), count)]
    chosen = list(islice(renames(source, count=count, rng=rng), min(cases_per_task, (depth - _TAIL_TOKENS) // 200)))
    functions = [f"\n\n\n{function}" for function, _ in chosen]
    sites = _sites(source, functions, (corpus.DEFINITION_GAP, _LINE_END), count, depth)
    insertions = zip(_spread(sites, len(functions), rng), functions, strict=True)
    text, continuation = _assemble(source, insertions, (_LINE_END, WORD_END), count, depth)
    return Document(text, tuple(case for _, case in chosen), continuation, "code")


def given_reply(prose: str, *, count: Count, tokens: int, seed: int) -> str:
    """`tokens` tokens of `prose` to stand for a long reply, or all of it if it is shorter."""
    try:
        return _excerpt(prose, tokens, count, random.Random(seed))
    except InputError:
        return prose


def _check(depth: int, cases_per_task: int) -> None:
    if depth < MIN_DEPTH:
        raise InputError(f"A depth of {depth:,} tokens leaves no room for questions. Use {MIN_DEPTH:,} or more.")
    if cases_per_task < 1:
        raise InputError(f"Each task needs at least one case, not {cases_per_task}.")


def _source_tokens(depth: int) -> int:
    return depth + _CONTINUATION_TOKENS + 2 * _SLACK_TOKENS


def _fit(text: str, tokens: int, count: Count) -> int:
    """The length of a start of `text` that fills `tokens` tokens, or of all of it if it is shorter."""
    fits, too_long = 0, len(text) + 1
    end = min(4 * tokens, len(text))
    while too_long - fits > 1:
        found = count(text[:end])
        if found == tokens:
            return end
        fits, too_long = (end, too_long) if found < tokens else (fits, end)
        # Counting 128k tokens takes seconds, so aim by the characters per token before falling back on halving.
        end = min(end * tokens // max(found, 1), len(text))
        if not fits < end < too_long:
            end = (fits + too_long) // 2
    return fits


def _excerpt(prose: str, tokens: int, count: Count, rng: random.Random) -> str:
    """`tokens` tokens of `prose`, from a seeded sentence on."""
    starts = [0, *(match.start() for match in _SENTENCE_END.finditer(prose))]
    index = rng.randrange(len(starts))
    while True:
        rest = prose[starts[index] :].lstrip()
        end = _fit(rest, tokens, count)
        if end < len(rest):
            return rest[:end]
        if index == 0:
            raise InputError(
                f"The text has {count(rest):,} tokens, and this depth needs more than {tokens:,}. "
                "Pass a longer --text or a smaller --depth."
            )
        index = rng.randrange(index)


def _lookups_that_fit(
    cases_per_task: int, gathering: bool, depth: int, count: Count, rng: random.Random
) -> list[Lookup]:
    def plant(n: int, n_gatherings: int) -> list[Lookup]:
        return lookups(rng, n) + (gatherings(rng, min(n_gatherings, MAX_GATHERINGS)) if gathering else [])

    # In a short document the tail is most of the prose, and the facts still need some between them.
    budget = min(_MAX_PLANTED_SHARE * depth, 0.6 * (depth - _TAIL_TOKENS - _SLACK_TOKENS))
    for n in range(min(cases_per_task, MAX_LOOKUPS), 2, -1):
        planted = plant(n, n)
        if _cost((fact for lookup in planted for fact in lookup.facts), count) <= budget:
            return planted
    return plant(2, 1)  # one key would be no choice, and a later turn needs another needle


def _cost(pieces: Iterable[str], count: Count) -> int:
    return sum(count(piece) + 1 for piece in pieces)  # a piece may split a token of the source


def _sites(source: str, pieces: Sequence[str], cuts: Sequence[re.Pattern[str]], count: Count, depth: int) -> list[int]:
    """Offsets between the head and the tail where `pieces` may go, by the first of `cuts` that finds any."""
    first = _fit(source, _HEAD_TOKENS + 1, count)
    last = _fit(source, max(1, depth - _cost(pieces, count) - _TAIL_TOKENS - _SLACK_TOKENS), count)
    for cut in cuts:
        if sites := [match.start() for match in cut.finditer(source) if first <= match.start() <= last]:
            return sites
    raise InputError("The text has no break between words to put a fact in. Pass another --text or a larger --depth.")


def _spread(sites: Sequence[int], n: int, rng: random.Random) -> list[int]:
    """`n` of `sites`, with no repeat until all are used."""
    order = rng.sample(sites, min(n, len(sites)))
    return [order[i % len(order)] for i in range(n)]


def _assemble(
    source: str, insertions: Iterable[tuple[int, str]], cuts: Sequence[re.Pattern[str]], count: Count, depth: int
) -> tuple[str, str]:
    """Insert each (offset, piece), and split the result into a text of `depth` tokens and its continuation."""
    parts = []
    done = 0
    for offset, piece in sorted(insertions, key=lambda insertion: insertion[0]):
        parts += [source[done:offset], piece]
        done = offset
    whole = "".join(parts) + source[done:]

    end = _fit(whole, depth, count)
    for cut in cuts:
        ends = [match.start() for match in cut.finditer(whole)]
        before = ends[: bisect_left(ends, end)]
        if before and depth - _SLACK_TOKENS // 2 <= count(whole[: before[-1]]) <= depth:
            end = before[-1]
            break
    rest = whole[end:]
    return whole[:end], rest[: _fit(rest, _CONTINUATION_TOKENS + _SLACK_TOKENS, count)]


def _first_of_each_task(cases: Sequence[Case], limit: int) -> tuple[Case, ...]:
    tasks = dict.fromkeys(case.task for case in cases)
    return tuple(case for task in tasks for case in [case for case in cases if case.task == task][:limit])
