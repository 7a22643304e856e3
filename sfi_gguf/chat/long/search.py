"""Which passages a question needs, the likeliest first."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from sfi_gguf.chat.events import Message
from sfi_gguf.chat.long.index import Index, terms
from sfi_gguf.chat.options import Options

QUERY_OPTIONS: Options = {"max_tokens": 48}

_INSTRUCTION = (
    "You write search words for a question about a text that may use other words. "
    "Give the names that it refers to, then each key word with its synonyms, also formal ones."
)
_EXAMPLES = (
    ("Why did the angry boy buy a gift?", "angry furious irate wrathful, boy lad youth, buy purchase, gift present"),
    ("Who mended the roof?\nOdile Marsh did.\nAnd where is her house?", "Odile Marsh, house home dwelling residence"),
)
_EARLIER = 0.4  # the weight of the exchange before the question, beside the question's own
_SENTENCE = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n\s*\n")


def query_prompt(question: str, exchange: tuple[str, str] | None) -> list[Message]:
    """Asks the model for the words to search with."""
    messages = [{"role": "system", "content": _INSTRUCTION}]
    for asked, words in _EXAMPLES:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": words}]
    lines = (" ".join(text.split()) for text in [*(exchange or ()), question[-600:]])
    return [*messages, {"role": "user", "content": "\n".join(lines)}]


def ranked(index: Index, question: str, query: str, exchange: tuple[str, str] | None) -> list[int]:
    """`query` is the model's. Passages spread over the text stand in if nothing is found."""
    scores: Counter[int] = Counter()
    for text, weight in ((question, 1), (f"{question} {query}", 1), (" ".join(exchange or ()), _EARLIER)):
        for number, score in index.search(text).items():
            scores[number] += weight * score  # type: ignore[assignment]
    if not (best := [number for number, _ in scores.most_common()]):
        n = len(index.passages)
        return list(dict.fromkeys(int(n * (i * 0.618034 % 1)) for i in range(min(n, 400))))  # even at any length
    return list(dict.fromkeys([*best[:3], *_leads(index, best[:2], f"{question} {query}"), *best]))


def _leads(index: Index, best: list[int], asked: str) -> Iterator[int]:
    """Where the answer may go on: in the next passage, or where the new words of the closest sentence occur again."""
    wanted = set(terms(asked))
    for number in best:
        closest = max(_SENTENCE.split(index.text(number)), key=lambda each: len("".join(wanted & set(terms(each)))))
        new = " ".join(term for term in terms(closest) if term not in wanted)
        yield from (found for found, _ in index.search(new).most_common(2))
    if best[0] + 1 < len(index.passages):
        yield best[0] + 1
