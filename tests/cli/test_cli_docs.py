"""docs/cli.md has the help of every command, as the program prints it."""

import re
import runpy
from pathlib import Path

from sfi_gguf.cli.main import build_parser

SCRIPT = runpy.run_path(str(Path(__file__).resolve().parents[2] / "scripts" / "update_cli_docs.py"))
PAGE = SCRIPT["PAGE"].read_text(encoding="utf-8")


def test_the_help_text_is_current():
    assert SCRIPT["updated"](PAGE) == PAGE, "run python scripts/update_cli_docs.py"


def test_every_command_is_there():
    commands = next(action.choices for action in build_parser()._actions if action.choices)
    assert set(re.findall(r"<!-- help: (\S+) -->", PAGE)) == {*commands, "/?"}
