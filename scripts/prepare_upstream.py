"""Fetch, check, patch and unpack the pinned llama-cpp-python sdist. CMake runs this when it configures.

    python scripts/prepare_upstream.py OUT

OUT/source gets the patched upstream tree and OUT/python our private copy of its Python layer.
Only files whose content changed are written, so that an unchanged file is never compiled again.
"""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path, PurePosixPath

import whatthepatch
from whatthepatch.exceptions import WhatThePatchException

PATCHES = Path(__file__).resolve().parent.parent / "patches"
PIN = PATCHES / "upstream.txt"
SDIST_VARIABLE = "SFI_GGUF_UPSTREAM_SDIST"

# The build needs all but models/, which the tests read. Upstream's .git files would mislead its CMake.
WANTED = re.compile(
    r"LICENSE\.md|llama_cpp/[^/]+"
    r"|vendor/llama\.cpp/(CMakeLists\.txt|LICENSE|(cmake|common|ggml|include|licenses|src|tools/mtmd|vendor)/.*)"
    r"|vendor/llama\.cpp/models/(ggml-vocab-.*\.gguf|templates/.*\.jinja)"
)
PRIVATE = "sfi_gguf._llama_cpp"
# Upstream's modules that apps import by name. `llama` is not here: its `Llama` has to be ours.
ALIASES = (
    "_ggml",
    "_internals",
    "_logger",
    "_utils",
    "llama_cache",
    "llama_chat_format",
    "llama_cpp",
    "llama_grammar",
    "llama_speculative",
    "llama_tokenizer",
    "llama_types",
    "mtmd_cpp",
)
# To read its metadata, pip unpacks all of an sdist under a long temporary name. The deepest paths in this one then pass
# Windows' limit of 260 characters, so pip is shown only the top two levels.
PIP = """
import runpy, tarfile
members = tarfile.TarFile.getmembers
tarfile.TarFile.getmembers = lambda self: [member for member in members(self) if member.name.count("/") <= 2]
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""

Tree = dict[str, bytes]


def fetch(out: Path) -> Path:
    """Return the sdist, from the variable, an earlier download or the user's package index.

    The variable may name a folder that holds it unpacked and unpatched, which has no hash to check.
    """
    pin = re.fullmatch(r"llama-cpp-python==(\S+) --hash=sha256:(\w+)\s*", PIN.read_text(encoding="utf-8"))
    if pin is None:
        sys.exit(f"{PIN} must hold one line: llama-cpp-python==VERSION --hash=sha256:HASH")
    name = f"llama_cpp_python-{pin[1]}.tar.gz"

    def is_pinned(path: Path) -> bool:
        return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == pin[2]

    if local := os.environ.get(SDIST_VARIABLE):
        if not (Path(local, "vendor/llama.cpp").is_dir() or is_pinned(Path(local))):
            sys.exit(f"{SDIST_VARIABLE}={local} is not {name} (sha256 {pin[2]}). Point it at that file, or unset it.")
        return Path(local)

    sdist = out / name
    if not is_pinned(sdist):
        sdist.unlink(missing_ok=True)
        flags = ["--no-deps", "--no-binary", "llama-cpp-python", "--no-build-isolation", "--require-hashes"]
        command = [sys.executable, "-c", PIP, "download", "--quiet", *flags, "-r", str(PIN), "-d", str(out)]
        if subprocess.run(command, check=False).returncode != 0 or not is_pinned(sdist):
            sys.exit(f"Could not download {name}. To build offline, set {SDIST_VARIABLE} to a copy of it.")
    return sdist


def unpack(sdist: Path) -> Tree:
    if sdist.is_dir():
        files = {path.relative_to(sdist).as_posix(): path for path in sdist.rglob("*") if path.is_file()}
        return {name: path.read_bytes() for name, path in files.items() if WANTED.fullmatch(name)}
    tree = {}
    with tarfile.open(sdist) as archive:
        for member in archive:
            name = member.name.partition("/")[2]
            if member.isfile() and WANTED.fullmatch(name) and (file := archive.extractfile(member)):
                tree[name] = file.read()
    return tree


def apply_patch(tree: Tree, patch: Path) -> None:
    """Apply a unified diff exactly, with no fuzz and no offsets."""
    text = patch.read_text(encoding="utf-8")
    sections = re.findall(r"^--- a/(\S+)\n(\+\+\+ .*?)(?=^--- a/|\Z)", text, re.MULTILINE | re.DOTALL)
    if not sections:
        sys.exit(f"{patch.name} holds no diff. See docs/upstream.md.")
    for name, hunks in sections:
        try:
            (diff,) = whatthepatch.parse_patch(f"--- a/{name}\n{hunks}")
            lines = whatthepatch.apply_diff(diff, tree[name].decode().split("\n"))
        except (KeyError, ValueError, WhatThePatchException) as error:
            sys.exit(f"{patch.name} does not apply to {name}: {error}. See docs/upstream.md.")
        tree[name] = "\n".join(lines).encode()


def make_private(source: str) -> str:
    """Point a module's absolute imports of `llama_cpp` at our copy."""
    source = re.sub(r"^(\s*)from llama_cpp\b", rf"\1from {PRIVATE}", source, flags=re.MULTILINE)
    source = re.sub(r"^(\s*)import llama_cpp(\.\w+ as )", rf"\1import {PRIVATE}\2", source, flags=re.MULTILINE)
    return re.sub(r"^import llama_cpp(\.llama)?$", f"import {PRIVATE} as llama_cpp", source, flags=re.MULTILINE)


def python_layer(tree: Tree) -> Tree:
    """The files that the wheel adds to the `sfi_gguf` package."""
    layer = {
        f"_llama_cpp/{PurePosixPath(name).name}": make_private(data.decode())
        for name, data in tree.items()
        if name.startswith("llama_cpp/") and name.endswith(".py")
    }
    del layer["_llama_cpp/llava_cpp.py"]  # upstream no longer builds its library
    for name in ALIASES:
        layer[f"{name}.py"] = f"import sys\n\nimport {PRIVATE}.{name} as module\n\nsys.modules[__name__] = module\n"
    layer["llama.py"] = f"from {PRIVATE}.llama import *\nfrom sfi_gguf.dropin.llama import Llama\n"
    return {name: text.encode() for name, text in layer.items()}


def sync(tree: Tree, root: Path) -> None:
    """Make `root` hold exactly `tree`."""
    for path in root.rglob("*"):
        if path.is_file() and path.relative_to(root).as_posix() not in tree:
            path.unlink()
    for name, data in tree.items():
        path = root / name
        if not path.is_file() or path.read_bytes() != data:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    tree = unpack(fetch(out))
    for patch in sorted(PATCHES.glob("*.patch")):
        apply_patch(tree, patch)
    sync(tree, out / "source")
    sync(python_layer(tree), out / "python")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
