"""What a model is asked to write freely, after a long document. Each reply is given its first words."""

from __future__ import annotations

import random
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from sfi_gguf.errors import InputError
from sfi_gguf.measure import corpus

_FILE_LINES = 100
_LEAD_WORDS = 12
_SUBJECTS = ("a lighthouse keeper", "a fox who learns to read", "two sisters and a storm", "the last night train")
_NAMES = ("Marisol Okonkwo", "Dmitri Valdivia", "Ingrid Thistlewood", "Kwame Lindqvist")


@dataclass(frozen=True)
class Request:
    question: str
    lead: str


def _quote(document: str, rng: random.Random) -> Request:
    paragraphs = [paragraph.split(" ") for paragraph in document.split("\n") if len(paragraph) > 400]
    ends = [(" ".join(words[:_LEAD_WORDS]), " ".join(words[-_LEAD_WORDS // 2 :])) for words in paragraphs]
    if not (ends := [(lead, end) for lead, end in ends if document.count(lead) == 1]):
        raise InputError("the text has no long paragraph to quote; use another --text or a larger --depth")
    lead, end = rng.choice(ends)
    return Request(f'Quote, word for word, the whole paragraph that begins "{lead}" and ends "{end}"', lead)


def _edit(_: str, rng: random.Random) -> Request:
    for module in corpus.modules(seed=rng.getrandbits(32)):
        if gap := corpus.DEFINITION_GAP.search(module):
            lines = module[gap.end() :].splitlines()[:_FILE_LINES]
            names = re.findall(r"def ([a-z]\w+)", "\n".join(lines[1:30]))
            if len(lines) == _FILE_LINES and names:
                file = "\n".join(["```python", *lines, "```"])
                question = f"{file}\n\nReturn this whole file, with `{names[0]}` renamed to `{names[0]}_once`."
                return Request(question, f"```python\n{lines[0]}\n")
    raise InputError("this Python has no source to edit; leave edit out of --tasks")


def _json(_: str, rng: random.Random) -> Request:
    name, number = rng.choice(_NAMES), str(uuid.UUID(int=rng.getrandbits(128)))
    order = (
        f"Order {number} was placed by {name} "
        f"({name.lower().replace(' ', '.')}@example.com), for delivery to {rng.randrange(100, 999)} Harbour View "
        f"Terrace, Flat {rng.randrange(1, 40)}, Port Ellery. Its tracking number is TRK-{rng.getrandbits(40)}. The "
        'customer wrote: "Please leave the parcel with the neighbour at the blue door if nobody answers the bell."'
    )
    fields = "order_id, customer, email, address, tracking_number and note"
    return Request(f"{order}\n\nGive this order as JSON, with the keys {fields}.", f'{{\n  "order_id": "{number[:8]}')


def _summary(_: str, rng: random.Random) -> Request:
    part = rng.choice(("the document", "the first part of the document", "the last part of the document"))
    return Request(f"Summarize {part} in two paragraphs.", f"In short, {part}")


def _story(_: str, rng: random.Random) -> Request:
    subject = rng.choice(_SUBJECTS)
    return Request(
        f"Now for something else: write a story about {subject}.",
        f"Once upon a time, long before anyone had heard of {subject},",
    )


MAKERS: dict[str, Callable[[str, random.Random], Request]] = {
    "quote": _quote,
    "edit": _edit,
    "json": _json,
    "summary": _summary,
    "story": _story,
}
