"""Problems of many small steps, each built on the last, with a number for an answer. They know nothing of a model."""

from __future__ import annotations

import random
from typing import NamedTuple

from sfi_gguf.measure.eval.wording import PEOPLE

_ADVICE = "There is no shortcut, so work through every step in order, and keep track of the values."


class Problem(NamedTuple):
    kind: str
    text: str
    answer: int


def make(index: int, *, n_tokens: int, seed: int) -> Problem:
    """One that takes a reasoning model about `n_tokens`. The kinds take turns with the index."""
    maker, tokens_per_step = _KINDS[index % len(_KINDS)]
    opening, steps, question, answer = maker(random.Random(f"{seed} {index}"), max(n_tokens // tokens_per_step, 2))
    listed = "\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1))
    return Problem(maker.__name__.strip("_"), f"{opening}\n\n{listed}\n\n{question} {_ADVICE}", answer)


_Parts = tuple[str, list[str], str, int]  # the opening, the steps, the question and its answer


def _program(rng: random.Random, n_steps: int) -> _Parts:
    """Each line adds to a variable, so that it can be undone, and no mistake is ever forgotten."""
    values = {name: rng.randrange(100) for name in "abcd"}
    opening = f"A program starts with {', '.join(f'{name} = {value}' for name, value in values.items())}, and runs:"
    steps = []
    for _ in range(n_steps):
        (target, source), constant = rng.sample("abcd", 2), rng.randrange(1, 30)
        values[target] = (values[target] + values[source] + constant) % 100
        steps.append(f"{target} = ({target} + {source} + {constant}) % 100")
    return opening, steps, "What is a + b + c + d at the end?", sum(values.values())


def _ledger(rng: random.Random, n_steps: int) -> _Parts:
    coins = {name: rng.randrange(100, 200) for name in rng.sample(PEOPLE, 4)}
    opening = f"{', '.join(f'{name} has {n} coins' for name, n in coins.items())}. Then, in this order:"
    steps = []
    for _ in range(n_steps):
        giver = rng.choice([name for name in coins if coins[name] > 1])
        taker = rng.choice([name for name in coins if name != giver])
        if rng.random() < 0.3:
            amount = coins[giver] // 2
            steps.append(f"Half of {giver}'s coins, rounded down, go to {taker}.")
        else:
            amount = rng.randint(1, min(coins[giver], 60))
            steps.append(f"{giver} gives {taker} {amount} coins.")
        coins[giver] -= amount
        coins[taker] += amount
    return opening, steps, "How many coins does the richest have at the end?", max(coins.values())


def _shuffle(rng: random.Random, n_steps: int) -> _Parts:
    digits = rng.sample(range(1, 10), 5)
    opening = f"A list starts as {digits}. Its places are numbered from 1 to 5. Then:"
    steps = []
    for _ in range(n_steps):
        one, other = rng.sample(range(len(digits)), 2)
        if rng.random() < 0.6:
            digits[one], digits[other] = digits[other], digits[one]
            steps.append(f"Swap places {one + 1} and {other + 1}.")
        else:
            digits[one] = (digits[one] + (more := rng.randrange(1, 10))) % 10
            steps.append(f"Add {more} at place {one + 1}, modulo 10.")
    return opening, steps, "Which number do the five digits spell at the end?", int("".join(map(str, digits)))


def _walk(rng: random.Random, n_steps: int) -> _Parts:
    place, heading = 0j, 1j
    turns = {"Turn left": 1j, "Turn right": -1j, "Turn round": -1 + 0j}
    steps = []
    for _ in range(n_steps):
        turn, length = rng.choice(list(turns)), rng.randrange(1, 20)
        heading *= turns[turn]
        place += length * heading
        steps.append(f"{turn}, and go {length} forward.")
    opening = "A robot stands at x = 0, y = 0 and faces north, where y grows. East is where x grows. Its orders are:"
    return opening, steps, "What is |x| + |y| at the end?", round(abs(place.real) + abs(place.imag))


_KINDS = ((_program, 75), (_ledger, 66), (_shuffle, 73), (_walk, 79))  # with the tokens that a step takes SmolLM3
