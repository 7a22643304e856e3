"""Questions whose answer stands in no one place: a model has to gather it from all over the document."""

import random

from sfi_gguf.measure.eval.cases import Case
from sfi_gguf.measure.eval.lookups import Lookup
from sfi_gguf.measure.eval.wording import OWNERS, POLLS

GATHERING = ("commonest", "chain")
MAX_GATHERINGS = min(len(POLLS), len(OWNERS) // 3)

_WINNING_VOTES = 4  # each loser has one


def gatherings(rng: random.Random, cases_per_task: int) -> list[Lookup]:
    owners = iter(rng.sample(OWNERS, 3 * cases_per_task))
    codes = rng.sample(range(1001, 10000), cases_per_task)  # longer than any other task's numbers
    return [
        *(_commonest(kind, rng.sample(words, len(words)), rng) for kind, words in rng.sample(POLLS, cases_per_task)),
        *(_chain(next(owners), next(owners), next(owners), code) for code in codes),
    ]


def _commonest(kind: str, words: list[str], rng: random.Random) -> Lookup:
    winner, *losers = words
    votes = [winner] * _WINNING_VOTES + losers
    rng.shuffle(votes)
    case = Case("commonest", f"Which {kind} got the most votes?", f"The {kind} with the most votes is", f" {winner}")
    return Lookup(tuple(f" One vote for the best {kind} goes to {word}." for word in votes), (case,))


def _chain(first: str, second: str, third: str, code: int) -> Lookup:
    facts = (
        f" The PIN of {first} is {code}.",
        f" {second} uses the same PIN as {first}.",
        f" {third} uses the same PIN as {second}.",
    )
    return Lookup(facts, (Case("chain", f"What is the PIN of {third}?", f"The PIN of {third} is", f" {code}"),))
