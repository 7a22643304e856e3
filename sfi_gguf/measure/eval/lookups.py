"""Facts to plant in prose, and the look-up questions about them."""

import json
import random
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sfi_gguf.measure.eval.cases import Case
from sfi_gguf.measure.eval.wording import NAME_ENDINGS, NAME_OPENINGS, NEEDLES, NOUNS, PAIRS, PARAPHRASES, PEOPLE

MAX_LOOKUPS = min(len(NEEDLES), len(PAIRS), len(PARAPHRASES), len(NAME_OPENINGS), len(NOUNS) // 2)
MAX_UUIDS = 14  # each takes as many tokens as three other facts, and a small model cannot tell many apart
_MAX_LATER_TURNS = 7  # after one earlier turn, which is then written once for them all


@dataclass(frozen=True)
class Lookup:
    """Facts, which the document must hold in this order, and the cases that they answer."""

    facts: tuple[str, ...]  # each with the white space that parts it from the text before
    cases: tuple[Case, ...]


def lookups(rng: random.Random, cases_per_task: int) -> list[Lookup]:
    """Every look-up task but "later-turn", which depends on where the facts land."""
    n = cases_per_task
    # No key or value is used twice, so a right answer can only come from the right place.
    nouns = iter(rng.sample(NOUNS, 2 * n))
    numbers = map(str, rng.sample(range(101, 1000), 4 * n))
    names = (opening + rng.choice(NAME_ENDINGS) for opening in rng.sample(NAME_OPENINGS, n))
    long_numbers = map(str, rng.sample(range(10**6, 10**7), 2 * len(PEOPLE)))
    return [
        *(_filled("needle", wording, next(numbers)) for wording in rng.sample(NEEDLES, n)),
        *(_multi_key(next(nouns), next(numbers)) for _ in range(n)),
        *(_multi_value(wording, next(numbers), next(numbers)) for wording in rng.sample(PAIRS, n)),
        *(_json(uuid.UUID(int=rng.getrandbits(128), version=4), next(nouns)) for _ in range(min(n, MAX_UUIDS))),
        *(_paraphrase(written, asked, next(names)) for written, asked in rng.sample(PARAPHRASES, n)),
        *(_similar(person, next(long_numbers), next(long_numbers)) for person in rng.sample(PEOPLE, len(PEOPLE))[:n]),
    ]


def later_turns(needles: Sequence[Lookup]) -> list[Case]:
    """Ask for each needle after a turn about one far from it. `needles` are in the document's order."""
    n = len(needles)
    size = min(max(n // 4, 1), _MAX_LATER_TURNS)
    cases = []
    for index, needle in enumerate(needles):
        other = needles[(index - index % size + size // 2 + n // 2) % n]
        earlier = (other.cases[0].question, other.facts[0].strip())
        cases.append(replace(needle.cases[0], task="later-turn", earlier=earlier))
    return cases


def _planted(case: Case, *facts: str) -> Lookup:
    return Lookup(tuple(f" {fact}" for fact in facts), (replace(case, facts=facts),))


def _filled(task: str, wording: tuple[str, str, str], value: str) -> Lookup:
    fact, question, lead = wording
    return _planted(Case(task, question, lead, f" {value}"), fact.format(value))


def _multi_key(key: str, value: str) -> Lookup:
    lead = f"The magic number for {key} is"
    return _filled("multi-key", (lead + " {}.", f"What is the magic number for {key}?", lead), value)


def _multi_value(wording: tuple[str, str, str], first: str, second: str) -> Lookup:
    # The words between the values are given, because a right answer may join them in any way.
    key, one, other = wording
    (verb, unit), (next_verb, _) = one.split(" {} "), other.split(" {} ")
    question = f"Which two numbers are given for the {key}?"
    case = Case(
        "multi-value", question, f"The {key} {verb}", f" {first}", ((f" {unit} and {next_verb}", f" {second}"),)
    )
    return _planted(case, f"The {key} {one.format(first)}.", f"The {key} {other.format(second)}.")


def _similar(person: str, first: str, second: str) -> Lookup:
    question, lead = f"What are the two account numbers of {person}?", f"The two account numbers of {person} are"
    case = Case("similar", question, lead, f" {first}", ((" and", f" {second}"),))
    return _planted(case, *(f"One of the account numbers of {person} is {number}." for number in (first, second)))


def _paraphrase(written: str, asked: str, name: str) -> Lookup:
    # Models put an odd name in quotes. The fact has none, or echo would find the name through that token.
    case = Case("paraphrase", f"What is the name of the {asked}?", f'The name of the {asked} is "', name)
    return _planted(case, f"The {written} is called {name}.")


def _json(key: uuid.UUID, value: str) -> Lookup:
    # The lead is not spelled as the record is, or the value would simply continue the token being fed.
    case = Case("json", f'What is the value of the JSON key "{key}"?', f'The value of "{key}" is "', value)
    return _planted(case, json.dumps({str(key): value}))
