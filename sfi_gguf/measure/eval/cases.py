"""What an evaluation reads, and what it asks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """One question about a document. The reply is made to start with `lead`, and is right if `answer` follows."""

    task: str
    question: str
    lead: str
    answer: str  # starts at a token boundary, so a leading space is part of it
    more: tuple[tuple[str, str], ...] = ()  # further (lead, answer) parts of the reply, which must be right too
    earlier: tuple[str, str] | None = None  # the (question, reply) turn that comes before `question`
    facts: tuple[str, ...] = ()  # where a look-up's answer stands in the document


@dataclass(frozen=True)
class Document:
    """A text that is read once for all its cases. `continuation` is what follows it in its source."""

    text: str
    cases: tuple[Case, ...]
    continuation: str
    continuation_task: str
