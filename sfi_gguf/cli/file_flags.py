"""A shell turns `-f notes/*.md` into `-f notes/a.md notes/b.md`, and all of those are files."""

# pathlib raises for a name that is too long, as a question may be.
# ruff: noqa: PTH110, PTH112, PTH113

import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sfi_gguf.cli.terminal import note


def repeated(words: Sequence[str]) -> list[str]:
    """The command line with one -f for a whole run of paths, joined by NULs, which no path has.

    argparse takes seconds over thousands of flags.
    """
    done: list[str] = []
    at = 0
    while at < len(words) and words[at] != "--":
        done.append(words[at])
        at += 1
        if done[-1] in ("-f", "--file", "--image") and at < len(words) and not words[at].startswith("-"):
            more = list(itertools.takewhile(_is_attachment, words[at + 1 :]))
            if more and _starts_a_sentence(more[-1], words[at + 1 + len(more) :]):
                note(f"{more[-1]} is taken as the question's first word; -f {more.pop()} attaches the folder")
            done.append("\0".join([words[at], *more]))
            at += 1 + len(more)
    return [*done, *words[at:]]


def _is_attachment(word: str) -> bool:
    if word.startswith("-") or word.lower().endswith(".gguf") or not os.path.exists(word):
        return False
    with suppress(OSError):
        if os.path.isfile(word):
            with Path(word).open("rb") as file:
                return file.read(4) != b"GGUF"
    return True


def _starts_a_sentence(word: str, rest: Sequence[str]) -> bool:
    """As in `-f a.txt docs are wrong`, with no quotes."""
    return word.isalpha() and os.path.isdir(word) and bool(rest) and rest[0].rstrip("?.!").isalpha()
