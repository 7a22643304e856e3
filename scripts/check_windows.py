"""Cross-compile every library for Windows with mingw-w64, and chat through them with a Windows Python under Wine.

    python scripts/check_windows.py WORK MODEL.gguf [CMAKE_OPTION]...

check_release.py runs this. It needs g++-mingw-w64-x86-64-posix, wine and wine64, CMake, Ninja and whatthepatch, and
micromamba, which gets the Python from conda-forge. WORK keeps the build, so a second run is quick.
"""

from __future__ import annotations

import re
import shutil
import sys
from pathlib import Path

from check_release import ROOT, ask_about_notes, expect, run

TOOLS = "x86_64-w64-mingw32"
PYTHON = "3.11"
RUNTIME = ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll")
# An assertion that fails while a model loads has to unwind through three DLLs.
REFUSAL = """
import sys; sys.path.append(sys.argv[1])
import odd_models, sfi_gguf
try:
    sfi_gguf.Model(odd_models.write_odd(".", "llama", {"llama.expert_count": (99999, odd_models.TYPES.UINT32)}))
except sfi_gguf.ModelError as error:
    print(error)
"""


def build(folder: Path, site: Path, options: list[str]) -> None:
    target = ["-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_SYSTEM_PROCESSOR=AMD64", "-DCMAKE_BUILD_TYPE=Release"]
    compilers = [f"-DCMAKE_C_COMPILER={TOOLS}-gcc-posix", f"-DCMAKE_CXX_COMPILER={TOOLS}-g++-posix"]
    ours = ["-DSFI_CUDA=OFF", "-DSFI_VULKAN=OFF", "-DSFI_CPU_VARIANTS=haswell", f"-DPython_EXECUTABLE={sys.executable}"]
    run("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *target, *compilers, *ours, *options)
    run("cmake", "--build", folder, "--target", "llama", "sfi-chat")
    shutil.copytree(ROOT / "sfi_gguf", site / "sfi_gguf", dirs_exist_ok=True)
    run("cmake", "--install", folder, "--component", "sfi", "--prefix", site)
    for name in RUNTIME:
        shutil.copy(run(f"{TOOLS}-g++-posix", f"-print-file-name={name}").strip(), site / "sfi_gguf/_llama_cpp/lib")


def get_python(folder: Path, site: Path) -> None:
    run("micromamba", "create", "-y", "-p", folder, "--platform", "win-64", "-c", "conda-forge", f"python={PYTHON}")
    listed = expect(r"^dependencies = \[(?s:.*?)^\]", (ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    # pip reads markers for this platform, and so misses colorama. NumPy 2 calls functions that Wine 8 lacks.
    requirements = [*re.findall(r'"(.+?)"', listed), "colorama", "numpy<2"]
    wheels = ["--platform", "win_amd64", "--python-version", PYTHON, "--only-binary", ":all:", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", "--target", site, *wheels, *requirements)


def main(work: Path, model: Path, options: list[str]) -> None:
    site = work / "python/Lib/site-packages"
    if not (site / "numpy").exists():
        get_python(work / "python", site)
    build(work / "build", site, options)
    variables = [f"WINEPREFIX={work / 'wine'}", "WINEDEBUG=-all", f"WINEPATH={work / 'python/Library/bin'}"]
    python: list[str | Path] = ["env", *variables, "wine", work / "python/python.exe"]
    support = ROOT / "tests/support"
    print(expect(r"^haswell avx2", run(*python, support / "smoke.py", cwd=work)))
    expect("LLAMA_MAX_EXPERTS", run(*python, "-c", REFUSAL, support, cwd=work))
    print(ask_about_notes([*python, "-m", "sfi_gguf"], model, work))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:])
