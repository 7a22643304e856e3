"""A book with planted facts, and the questions about it. The only view of a model is `count`."""

from __future__ import annotations

import json
import random
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sfi_gguf.chat.document import Document
from sfi_gguf.errors import InputError
from sfi_gguf.files.read import read_document
from sfi_gguf.measure.eval.wording import NAME_ENDINGS, NAME_OPENINGS, NEEDLES, NOUNS, PARAPHRASES

LISTING = "List every secret password that the text gives."

_N_PEOPLE = 56  # with look-alike facts: many more than a skim holds, so that only the name finds the right one
_N_PASSWORDS = 20
_SENTENCE_END = re.compile(r"(?<=[a-z]{4}[.?!])(?=\s)|(?<=[。？！])")


class Question(NamedTuple):
    kind: str
    question: str
    evidence: Sequence[str]  # words of the text, all of which an answer needs
    answer: str  # a right reply has this in it
    earlier: Sequence[str] = ()  # the question and the reply that come before it


class Book(NamedTuple):
    documents: list[Document]
    questions: list[Question]
    passwords: list[str]  # what `LISTING` asks for


def planted(prose: str, *, count: Callable[[str], int], depth: int, seed: int) -> Book:
    """About `depth` tokens: the start of `prose`, with facts between its sentences."""
    rng = random.Random(seed)
    questions, facts = _questions(rng)
    passwords = rng.sample(NOUNS, _N_PASSWORDS)
    passwords = [f"{noun}{rng.randrange(10, 100)}" for noun in passwords]
    facts += [f"One secret password is {password}." for password in passwords]
    wanted, n_tokens = depth - count(" ".join(facts)), count(prose)
    if not depth // 2 < wanted <= n_tokens:
        least, most = 2 * (depth - wanted) + 1, depth - wanted + n_tokens
        raise InputError(f"this text makes a book of {least:,} to {most:,} tokens; change --depth or --text")
    text = prose[: len(prose) * wanted // n_tokens]
    text = prose[: len(text) * wanted // count(text)]
    if not (sites := [match.start() for match in _SENTENCE_END.finditer(text)]):
        raise InputError("the text has no sentences to put facts between; give another --text")
    for site, fact in sorted(((rng.choice(sites), fact) for fact in facts), reverse=True):
        text = f"{text[:site]} {fact}{text[site:]}"
    return Book([Document("book.txt", text)], questions, passwords)


def labelled(file: str, documents: Sequence[Document]) -> list[Question]:
    """The questions in a JSON file whose evidence is in `documents`."""
    try:
        listed = [Question(**{"kind": "content", **each}) for each in json.loads(read_document(file))]
        if not all(isinstance(each.evidence, list) and "".join([*each[:2], each.answer]) for each in listed):
            raise TypeError("evidence is a list")
        return [each for each in listed if holds([document.text for document in documents], each.evidence)]
    except (json.JSONDecodeError, TypeError, AttributeError) as error:
        form = '[{"question": "...", "evidence": ["..."], "answer": "..."}]'
        raise InputError(f"{file} must be JSON such as {form} ({error})") from None


def holds(texts: Sequence[str], evidence: Sequence[str]) -> bool:
    """However the lines are wrapped."""
    whole = " ".join(" ".join(texts).split())
    return all(" ".join(words.split()) in whole for words in evidence)


def _questions(rng: random.Random) -> tuple[list[Question], list[str]]:
    names = rng.sample([opening + ending for opening in NAME_OPENINGS for ending in NAME_ENDINGS], 3 * _N_PEOPLE)
    numbers = map(str, rng.sample(range(100, 1000), 900))
    questions = []
    for fact, question, _ in rng.sample(NEEDLES, len(NEEDLES)):
        questions.append(Question("own words", question, [fact.format(number := next(numbers))], number))
    for theirs, ours in rng.sample(PARAPHRASES, len(PARAPHRASES)):
        fact = f"The {theirs} was called {(name := names.pop())}."
        questions.append(Question("other words", f"What is the name of the {ours}?", [fact], name))

    lockers = {name: next(numbers) for name in names[:_N_PEOPLE]}
    facts = {name: f"The locker of {name} has the number {number}." for name, number in lockers.items()}
    people = list(lockers)
    for index, noun in enumerate(rng.sample(NOUNS, _N_PEOPLE // 4)):
        one, other, owner, painter = people[4 * index : 4 * index + 4]
        earlier = (f"Who painted the {noun}?", f"{painter} painted it.")
        question = f"And what number does {('her', 'his')[index % 2]} locker have?"
        questions.append(Question("pronoun", question, [facts[painter]], lockers[painter], earlier))
        if index % 2:
            question = f"What are the numbers of the lockers of {one} and {other}?"
            questions.append(Question("two places", question, [facts[one], facts[other]], lockers[other]))
        else:  # the first place tells what to look for in the second
            question = f"What number does the locker of the {noun}'s keeper have?"
            evidence = [f"The keeper of the {noun} is {owner}.", facts[owner]]
            questions.append(Question("two places", question, evidence, lockers[owner]))
    return questions, list(dict.fromkeys([*facts.values(), *(fact for each in questions for fact in each.evidence)]))
