"""Which passages a question needs, the likeliest first."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from sfi_gguf.chat.events import Message
from sfi_gguf.chat.long.index import Index, terms
from sfi_gguf.chat.options import Options

QUERY_OPTIONS: Options = {"max_tokens": 64}

_INSTRUCTION = (
    "A text may say things in other words than a question about it. For each key word of the question, give six single "
    "words that mean the same, plain ones and literary ones. First give any names that the question refers to."
)
_EXAMPLES = (
    (
        "What did the angry boy buy?",
        "angry: furious irate wrathful enraged cross livid\nboy: lad youth youngster child stripling son\n"
        "buy: purchase acquire obtain procure get pay",
    ),
    (
        "Who mended the roof?\nOdile Marsh did.\nAnd where is her shop?",
        "Odile Marsh\nshop: store boutique stall emporium workshop outlet",
    ),
    (
        "What is the colour of the cheap hat?",
        "cheap: inexpensive shabby tawdry affordable modest economical\nhat: cap bonnet headgear hood beret helmet",
    ),
)
_EARLIER = 0.4  # the weight of the exchange before the question, beside the question's own
_ALIKE = 2.0  # that of the model's words. Two of them near each other count once more
_LITERAL = 3  # passages that the question's own words are sure of
_SENTENCE = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n\s*\n")


def query_prompt(question: str, exchange: tuple[str, str] | None) -> list[Message]:
    """Asks the model for the words to search with."""
    messages = [{"role": "system", "content": _INSTRUCTION}]
    for asked, words in _EXAMPLES:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": words}]
    lines = (" ".join(text.split()) for text in [*(exchange or ()), question[-600:]])
    return [*messages, {"role": "user", "content": "\n".join(lines)}]


def ranked(index: Index, question: str, query: str, exchange: tuple[str, str] | None) -> list[int]:
    """`query` is the model's: names, and a line of synonyms for each key word.

    Passages spread over the text stand in if nothing is found.
    """
    scores: Counter[int] = Counter()
    lines = [line for line in query.splitlines() if line.strip()]
    names, meanings = " ".join(line for line in lines if ":" not in line), [line for line in lines if ":" in line]
    as_asked = index.search(asked := f"{question} {names}")
    found = [(as_asked, 1), (index.search(" ".join(exchange or ())), _EARLIER)]
    found += [(index.search_any(line), _ALIKE) for line in meanings]
    found += [(index.search_near(*pair), 1) for pair in pairwise(lines)]
    for each, weight in found:
        for number, score in each.items():
            scores[number] += weight * score  # type: ignore[assignment]
    if not (best := [number for number, _ in scores.most_common()]):
        n = len(index.passages)
        return list(dict.fromkeys(int(n * (i * 0.618034 % 1)) for i in range(min(n, 400))))  # even at any length
    literal = [number for number, _ in as_asked.most_common(_LITERAL)]  # whatever the model has written
    return list(dict.fromkeys([*best[:2], *literal, *_leads(index, [*best[:1], *literal], asked), *best]))


def _leads(index: Index, best: list[int], asked: str) -> Iterator[int]:
    """Where the answer may go on: in the next passage, or where the new words of the closest sentence occur again."""
    wanted = {term: index.rarity(term) for term in terms(asked)}
    for number in list(dict.fromkeys(best))[:2]:
        closest = max(_SENTENCE.split(index.text(number)), key=lambda each: sum(wanted.get(t, 0) for t in terms(each)))
        new = " ".join(term for term in terms(closest) if term not in wanted)
        yield from (found for found, _ in index.search(new).most_common(2))
    if best[0] + 1 < len(index.passages):
        yield best[0] + 1
