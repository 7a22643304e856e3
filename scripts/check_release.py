"""Build the last commit as users will, and run it outside the checkout. Too slow for CI: run it before a release.

    python scripts/check_release.py [--out DIR] [--python EXE]... [CHECK]...

It needs x86-64 Debian or Ubuntu, and these packages:
ccache qemu-user xvfb xdotool g++-mingw-w64-x86-64-posix wine wine64
The check `windows` also needs micromamba.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CHECKS = ("wheel", "sdist", "git", "readme", "pythons", "qemu", "frozen", "wine", "windows")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# qemu's name for a CPU, and the variant and kernel that it must get. NumPy 2.4 needs Nehalem at least.
CPUS = {"Haswell": "haswell avx2", "Nehalem": "x64 plain", "Haswell,-xsave": "x64 plain"}


def run(*command: str | Path, cwd: Path | None = None, **variables: str) -> str:
    """Returns stdout and stderr, in that order. If the command fails, they end the script."""
    env = os.environ | variables
    result = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{result.stdout}{result.stderr}\nFailed with {result.returncode}: {' '.join(map(str, command))}")
    return result.stdout + result.stderr


def expect(pattern: str, text: str) -> str:
    found = re.search(pattern, text, re.MULTILINE)
    return found[0] if found else sys.exit(f"{text}\nFailed: expected {pattern!r}")


def ask_about_notes(program: Sequence[str | Path], model: str | Path, work: Path) -> str:
    """The main job: a question about a file that is long enough for fast steps."""
    notes = [f"On day {day}, the shop sold {day * 37 % 101} loaves." for day in range(140)]
    notes.insert(70, "The key to the shop is hidden under the purple flowerpot.")
    (work / "notes.txt").write_text("\n".join(notes), encoding="utf-8")
    question = ("-f", "notes.txt", "-p", "Where is the key to the shop hidden?")
    options = ("--temp", "0", "-n", "24", "-t", "1", "--no-cache")
    said = run(*program, "chat", model, *question, *options, cwd=work)
    expect("purple flowerpot", said)
    return expect(r"context .* SFI \d\d?% of KV", said)


class Release:
    """Each public method is a check, and returns what it saw."""

    def __init__(self, clone: Path, work: Path, out: Path, pythons: Sequence[str]) -> None:
        self.clone, self.work, self.out, self.other_pythons = clone, work, out, pythons
        run("git", "clone", ROOT, clone)
        run(sys.executable, "-m", "venv", work / "tools")
        self.tools = work / "tools/bin"
        self._add(self.tools, "auditwheel", "build", "cmake>=4", "patchelf")
        os.environ["PATH"] = f"{self.tools}{os.pathsep}{os.environ['PATH']}"
        # With these, ccache serves the later builds, in pip's temporary folders, from the first.
        os.environ["CMAKE_EXECUTABLE"] = str(next(self.tools.parent.glob("lib/*/site-packages/cmake/data/bin/cmake")))
        if not run("ccache", "--get-config", "base_dir").strip():
            os.environ["CCACHE_BASEDIR"] = tempfile.gettempdir()

    def wheel(self) -> str:
        expect(r"-py3-none-manylinux", self._wheel.name)
        return f"{self._wheel.name}, {self._wheel.stat().st_size / 1e6:.1f} MB, {self._chat(self._installed)}"

    def sdist(self) -> str:
        run(self.tools / "python", "-m", "build", "--sdist", "--outdir", self.work / "sdist", self.clone)
        sdist = shutil.copy(next(self.work.glob("sdist/*.tar.gz")), self.out)
        return self._chat(self._install("from-sdist", sdist))

    def git(self) -> str:
        return self._chat(self._install("from-git", f"git+{self.clone.as_uri()}"))

    def readme(self) -> str:
        """The question is about our own docs, so any edit of them may change the answer."""
        readme = (self.clone / "README.md").read_text(encoding="utf-8").replace("\\\n", "")
        command, answer = expect(r"^sfi-gguf chat .*\n# .*", readme).split("\n# ")
        said = run(self._installed / "sfi-gguf", *shlex.split(command)[1:], "--no-cache", cwd=self.clone)
        return expect(f"^{re.escape(answer)}$", said)

    def pythons(self) -> str:
        said = []
        for i, python in enumerate(self.other_pythons):
            installed = self._install(f"python-{i}", self._wheel, python=python)
            said.append(f"{run(python, '--version').strip()}: {self._smoke(installed)}")
        return "; ".join(said) or "not run, since no --python was given"

    def qemu(self) -> str:
        for cpu, wanted in CPUS.items():
            expect(f"^{wanted}$", self._smoke(self._installed, "qemu-x86_64", "-cpu", cpu))
        return "; ".join(f"{cpu}: {wanted}" for cpu, wanted in CPUS.items())

    def frozen(self) -> str:
        return self._test("project/test_assistant.py", "engine/test_backends.py")

    def wine(self) -> str:
        return self._test(
            "native/test_kernel.py", "-k", "wine", SFI_GGUF_TEST_WINE="1", WINEPREFIX=str(self.work / "wine")
        )

    def windows(self) -> str:
        self._add(self.tools, "ninja", "whatthepatch")
        locate = f"from sfi_gguf.models import resolve; print(resolve({MODEL!r}))"
        model = run(self._installed / "python", "-c", locate, cwd=self.work).splitlines()[0]
        said = run(self.tools / "python", self.clone / "scripts/check_windows.py", self.work / "windows", model)
        return ", ".join(said.splitlines())

    @cached_property
    def _wheel(self) -> Path:
        run(self.tools / "pip", "wheel", "--no-deps", "--wheel-dir", self.work / "plain", self.clone)
        repair = ("auditwheel", "repair", "--exclude", "libvulkan.so.1")  # the driver's own loader is used
        run(*repair, "--wheel-dir", self.work / "repaired", *self.work.glob("plain/*.whl"))
        return Path(shutil.copy(next(self.work.glob("repaired/*.whl")), self.out))

    @cached_property
    def _installed(self) -> Path:
        return self._install("from wheel é", self._wheel)

    def _install(self, name: str, *requirements: str | Path, python: str = sys.executable) -> Path:
        """Makes an environment, and returns its folder of programs."""
        run(python, "-m", "venv", "--without-pip", self.work / name)
        self._add(self.work / name / "bin", *requirements)
        return self.work / name / "bin"

    def _add(self, installed: Path, *requirements: str | Path) -> None:
        run(self.tools / "pip", "--python", installed / "python", "install", "--no-compile", *requirements)

    def _chat(self, installed: Path) -> str:
        return ask_about_notes([installed / "sfi-gguf"], MODEL, self.work)

    def _smoke(self, installed: Path, *emulator: str) -> str:
        said = run(*emulator, installed / "python", self.clone / "tests/support/smoke.py", cwd=self.work)
        return said.splitlines()[0]

    def _test(self, *arguments: str, **variables: str) -> str:
        self._add(self._installed, "hypothesis", "pyinstaller", "pytest")
        said = run(self._installed / "pytest", *arguments, cwd=self.clone / "tests", CI="true", **variables)
        return expect(r"\d+ passed", said)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"any of {', '.join(CHECKS)} (default: all)")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="where the wheel and the sdist go")
    parser.add_argument("--python", action="append", default=[], help="another Python to try the same wheel on")
    args = parser.parse_args()
    if unknown := set(args.checks) - set(CHECKS):
        parser.error(f"there is no check {min(unknown)!r}")
    if not shutil.which("ccache"):
        parser.error("ccache is missing; --help lists the packages to install")
    args.out.mkdir(parents=True, exist_ok=True)
    # The clone lies as deep as pip's own build folders, so that relative paths are the same in all of them.
    with tempfile.TemporaryDirectory() as clone, tempfile.TemporaryDirectory() as work:
        release = Release(Path(clone), Path(work), args.out.resolve(), args.python)
        for name in args.checks or CHECKS:
            start = time.monotonic()
            print(f"{name}: {getattr(release, name)()} ({time.monotonic() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
