"""Tasks whose answer is a long copy from the document: quoting a passage, and renaming inside a function."""

import ast
import random
import re
from collections.abc import Callable, Iterator, Sequence

from sfi_gguf.measure import corpus
from sfi_gguf.measure.eval.cases import Case

# Where common tokenizers end a token: before white space, or after a mark in a script written without spaces.
WORD_END = re.compile(r"(?<=\S)(?=\s)|(?<=[，、。？！；])(?=\w)")

_LEAD_TOKENS = 8
_QUOTE_TOKENS = 40
_MAX_FUNCTION_TOKENS = 80
_MIN_FUNCTION_TOKENS = 25
_NEW_NAMES = ("item", "source", "target", "entry", "subject", "thing")
_FUNCTION = re.compile(r"(?<=\n\n)def [a-z_]\w*[a-z]\(.+\):(?:\n    .*\S)+(?=\n\n+\S)")


def quotes(
    text: str, sentence_ends: Sequence[int], *, count: Callable[[str], int], rng: random.Random, limit: int
) -> dict[range, Case]:
    """Up to `limit` separate passages of `text` that start a sentence and lie between the given sentence ends."""
    found: dict[range, Case] = {}
    for previous in rng.sample(sentence_ends, len(sentence_ends)):
        if len(found) == limit:
            break
        line = text[previous : min(previous + 1000, sentence_ends[-1])].lstrip().partition("\n")[0]
        lead = _first_words(line, _LEAD_TOKENS, count)
        answer = _first_words(line[len(lead) :], _QUOTE_TOKENS, count)
        if not lead or not answer or text.count(lead) > 1:
            continue
        start = text.index(lead)
        span = range(start, start + len(lead + answer))
        if all(span.stop <= other.start or other.stop <= span.start for other in found):
            found[span] = Case("quote", f'Quote the passage that begins "{lead}", word for word.', lead, answer)
    return found


def renames(source: str, *, count: Callable[[str], int], rng: random.Random) -> Iterator[tuple[str, Case]]:
    """Short standard library functions whose names `source` does not use, each with a case that edits it."""
    taken = set(re.findall(r"\w+", source))
    for module in corpus.modules(seed=rng.getrandbits(32)):
        functions = _FUNCTION.findall(module)
        # Two a module, because neighbours are often near copies of each other.
        for function in rng.sample(functions, min(2, len(functions))):
            name = function[len("def ") : function.index("(")]
            words = set(re.findall(r"\w+", function))
            old = _parameter(function)
            new = rng.choice(_NEW_NAMES)
            if old is None or name in taken or new in words:
                continue
            lead = f"def {name}"
            answer = re.sub(rf"\b{old}\b", new, function).removeprefix(lead)
            if _MIN_FUNCTION_TOKENS <= count(answer) <= _MAX_FUNCTION_TOKENS:
                taken |= words
                question = f"Copy the function `{name}` from above, with `{old}` renamed to `{new}`."
                yield function, Case("rename", question, f"```python\n{lead}", answer)


def _first_words(line: str, tokens: int, count: Callable[[str], int]) -> str:
    """The fewest whole words that make `tokens` tokens, or nothing if the line is too short."""
    ends = [*(match.start() for match in WORD_END.finditer(line)), len(line)]
    words = next((line[:end] for end in ends if count(line[:end]) >= tokens), "")
    return words if count(words) <= tokens + 16 else ""  # an address or a hash, not words


def _parameter(function: str) -> str | None:
    """A parameter that the body uses and that no string, comment or attribute mentions: renaming it has one result."""
    try:
        nodes = list(ast.walk(ast.parse(function)))
    except SyntaxError:
        return None  # the pattern matched inside a docstring
    uses = [node.id for node in nodes if isinstance(node, ast.Name)]
    for name in (node.arg for node in nodes if isinstance(node, ast.arg)):
        if name in uses and len(re.findall(rf"\b{name}\b", function)) == uses.count(name) + 1:
            return name
    return None
