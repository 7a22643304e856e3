"""Each room calls only those below it, and there is one driver."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_imports_go_downwards():
    """The contracts are in pyproject.toml."""
    code = "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 kept" in done.stdout


def test_only_the_driver_decodes_rewinds_saves_and_loads():
    calls = re.compile(r"\b(llama_(decode|memory_\w+|state_\w+)|kv_cache_\w+|_ctx\.decode)\(")
    package = ROOT / "sfi_gguf"
    callers = {
        path.relative_to(package).as_posix() for path in package.rglob("*.py") if calls.search(path.read_text("utf-8"))
    }
    assert callers == {"engine/context.py", "engine/checkpoints.py", "engine/guessers.py"}  # a head's own cache
