"""The file of what was typed, in prompt_toolkit's format. The comment above an entry names the chat it was typed in."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sfi_gguf.atomic import write_atomic

NAME = "typed"
LONGEST = 16384  # characters of an entry; more is a pasted document
_MOST_BYTES = 1 << 20


class Entry(NamedTuple):
    chat: str
    text: str


def read(path: Path) -> list[Entry]:
    """The oldest first."""
    try:
        content = path.read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return []
    found = re.findall(r"^(?:# (.*)\n)?((?:\+.*(?:\n|\Z))+)", content, re.MULTILINE)
    return [Entry(chat, lines[1:].removesuffix("\n").replace("\n+", "\n")) for chat, lines in found]


def append(path: Path, entry: Entry) -> None:
    if len(entry.text) > LONGEST:
        return
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(_written(entry))
    if path.stat().st_size > _MOST_BYTES:
        write_atomic(path, path.read_bytes()[-_MOST_BYTES // 2 :].partition(b"\n\n")[2])


def remove(path: Path, is_deleted: Callable[[Entry], bool]) -> None:
    entries = read(path)
    if len(rest := [entry for entry in entries if not is_deleted(entry)]) < len(entries):
        write_atomic(path, b"".join(map(_written, rest)))


def gist(text: str) -> str:
    """The same for an entry and the message that came of it, which lacks its command, its quotes and each @."""
    return re.sub(r"(?i)^(?:edit|set|parameter|system|-)+", "", re.sub(r'[\s"@/\\]', "", text))


def _written(entry: Entry) -> bytes:
    lines = "".join(f"+{line}\n" for line in entry.text.split("\n"))
    return f"\n# {entry.chat}\n{lines}".encode(errors="replace")
