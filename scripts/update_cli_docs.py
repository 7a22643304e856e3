"""Writes the program's own help into docs/cli.md. tests/cli/test_cli_docs.py fails while the two differ."""

import contextlib
import io
import os
import re
from pathlib import Path
from unittest import mock

from sfi_gguf.cli.main import main
from sfi_gguf.cli.repl.slash import help_text

PAGE = Path(__file__).resolve().parent.parent / "docs" / "cli.md"
_BLOCK = re.compile(r"(<!-- help: (\S+) -->\n```text\n).*?^```$", re.DOTALL | re.MULTILINE)


def help_of(command: str) -> str:
    if command == "/?":
        return help_text()
    output = io.StringIO()
    with mock.patch.dict(os.environ, COLUMNS="122", PYTHON_COLORS="0"), contextlib.redirect_stdout(output):
        main([command, "--help"])
    return output.getvalue().strip()


def updated(page: str) -> str:
    """A group of options that several commands share is given once."""
    first_with: dict[str, str] = {}

    def block(match: re.Match[str]) -> str:
        groups = []
        for group in help_of(match[2]).split("\n\n"):
            first = first_with.setdefault(group, match[2])
            is_repeat = first != match[2] and group.count("\n") > 3
            groups.append(f"{group.splitlines()[0]} as for {first}" if is_repeat else group)
        return match[1] + "\n\n".join(groups) + "\n```"

    return _BLOCK.sub(block, page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
