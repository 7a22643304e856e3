"""Long prose and code made from what every Python installs, so that an evaluation needs no download."""

import ast
import random
import re
import sysconfig
import tokenize
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path

from sfi_gguf.errors import InputError
from sfi_gguf.files.read import read_document

# The blank lines before a top-level definition: another can go there without breaking the module.
DEFINITION_GAP = re.compile(r"(?<=\S)\n{2,}(?=(?:def|class) \w+[(:]|@\w)")

_PROSE_CHARS = 750_000  # 128k tokens and a continuation, with room to spare, at up to 5.5 characters a token
_MAX_DEFINITION_CHARS = 8_000  # inside one huge class there is nowhere to put a function
# Named, because the same directory holds test suites, generated tables and other people's packages.
_PACKAGES = (
    "asyncio collections concurrent ctypes dbm email html http importlib json logging multiprocessing "
    "pathlib re unittest urllib wsgiref xml xmlrpc zipfile zoneinfo"
)
_NOT_PROSE = re.compile(r"::=|>>>|\|.*\||[-=*~^+]{4}|\S {3,}\S|^\s*\w+: +[\"(\[]")
_UNSPACED_SCRIPT = "[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]"


def unwrap(text: str) -> str:
    """Put each paragraph on one line. A model cannot guess where a line was wrapped, so it could not quote it."""
    text = "\n".join(text.lstrip("\ufeff").splitlines())
    paragraphs = (
        " ".join(re.sub(rf"(?<={_UNSPACED_SCRIPT})\n(?={_UNSPACED_SCRIPT})", "", block).split())
        for block in re.split(r"\n\s*\n", text)
    )
    return "\n\n".join(filter(None, paragraphs))


def prose_from(file: str | None) -> str:
    """A user's text file, or else `prose()`."""
    return prose() if file is None else unwrap(read_document(file))


@cache
def prose() -> str:
    """Python's language reference, then docstrings of the standard library, as distinct one-line paragraphs."""
    paragraphs: dict[str, None] = {}
    chars = 0
    for page in _pages():
        for block in re.split(r"\n\s*\n", page):
            paragraph = unwrap(block).removeprefix("* ")
            if paragraph not in paragraphs and _is_prose(block, paragraph):
                paragraphs[paragraph] = None
                chars += len(paragraph)
        if chars >= _PROSE_CHARS:
            break
    if not paragraphs:
        raise InputError("This Python has neither its documentation nor its source. Pass a long text with --text.")
    return "\n\n".join(paragraphs)


def code(*, count: Callable[[str], int], tokens: int, seed: int) -> str:
    """At least `tokens` tokens of standard library modules, in a seeded order, each from its first definition."""
    parts = []
    found = 0
    for source in modules(seed=seed):
        starts = [gap.end() for gap in DEFINITION_GAP.finditer(source)]
        if starts and all(end - start <= _MAX_DEFINITION_CHARS for start, end in pairwise([*starts, len(source)])):
            parts.append(source[starts[0] :].rstrip())
            found += count(parts[-1])
            if found >= tokens:
                return "\n\n\n".join(parts)
    raise InputError(
        f"This Python's standard library has {found:,} tokens of usable source, and {tokens:,} are needed. "
        "Choose a smaller --depth."
    )


def modules(*, seed: int) -> Iterator[str]:
    """The source of each standard library module, in a seeded order."""
    paths = _module_paths()
    random.Random(seed).shuffle(paths)
    return _read(paths)


def _module_paths() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in root.glob("*.py") if not path.name.startswith("_sysconfigdata")]
    for package in _PACKAGES.split():
        paths += (path for path in (root / package).rglob("*.py") if "test" not in path.relative_to(root).parts)
    return sorted(paths, key=Path.as_posix)


def _read(paths: Iterable[Path]) -> Iterator[str]:
    for path in paths:
        try:
            with tokenize.open(path) as file:
                source = file.read()
        except (OSError, SyntaxError, UnicodeError):
            continue  # one unreadable module only makes the corpus shorter
        yield source


def _pages() -> Iterator[str]:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        pass  # slim distributions leave it out
    else:
        yield from topics.values()
    for source in _read(_module_paths()):
        try:
            tree = ast.parse(source)
        except SyntaxError:
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                yield ast.get_docstring(node) or ""


def _is_prose(block: str, paragraph: str) -> bool:
    letters = sum(char.isalpha() or char == " " for char in paragraph)
    return (
        len(paragraph) >= 60
        and paragraph[0].isupper()
        and paragraph.endswith((".", ".)", "?", "!"))
        and letters >= 0.85 * len(paragraph)
        and not _NOT_PROSE.search(block)
    )
