"""The clipboard and the user's editor."""

import base64
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sfi_gguf.errors import InputError


def copy(text: str) -> bool:
    """False if only the terminal could be asked, as over ssh. It gives no answer."""
    import pyperclip

    try:
        pyperclip.copy(text)
    except pyperclip.PyperclipException:
        if not sys.stderr.isatty():
            raise InputError("there is no clipboard here; /save notes.md writes the chat to a file") from None
        print(f"\x1b]52;c;{base64.b64encode(text.encode()).decode()}\x07", end="", file=sys.stderr, flush=True)
        return False
    return True


def edit(text: str) -> str:
    default = "notepad" if os.name == "nt" else "nano" if shutil.which("nano") else "vi"
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or default
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "message.md")
        path.write_text(text, encoding="utf-8")
        try:
            program, *flags = (word.strip('"') for word in shlex.split(editor, posix=os.name != "nt"))
            screen = 2 if sys.stderr.isatty() else None  # stdout may be a file that collects the replies
            subprocess.run([shutil.which(program) or program, *flags, path], stdout=screen, check=True)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            raise InputError(f"the editor {editor!r:.60} failed; set EDITOR, or write /edit TEXT") from error
        return path.read_text(encoding="utf-8-sig", errors="replace").strip()
