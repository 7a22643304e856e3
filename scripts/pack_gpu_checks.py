"""Packs what a Linux machine with a GPU and no network needs to build sfi-gguf and check it, in under 64 MiB.

There: `tar xf FILE && sh sfi-gguf/scripts/run_gpu_checks.sh`. That machine needs Python, a C++ compiler and its GPU's
driver, and for CUDA the toolkit. For Vulkan it needs no SDK: if this install has that back end, it goes along as built.
"""

from __future__ import annotations

import argparse
import io
import platform
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

import prepare_upstream

ROOT = Path(__file__).resolve().parent.parent
MAX_BYTES = 64 << 20
TOP = "sfi-gguf"

# To build, to run `check` and `bench`, and to run the CUDA op's tests. The readers of attachments would not fit too.
WHEELS = """
cmake ninja pip scikit-build-core whatthepatch
chardet diskcache gguf huggingface_hub jinja2 numpy platformdirs prompt_toolkit psutil rich tabulate tqdm
hypothesis pytest
""".split()  # noqa: SIM905
BEFORE_3_11 = ["exceptiongroup", "tomli"]  # pip reads markers for its own Python


def download_wheels(folder: Path, python: str) -> None:
    tags = [f"--platform=manylinux{glibc}_{platform.machine()}" for glibc in ("_2_28", "_2_27", "_2_17", "2014")]
    options = ["--quiet", "--only-binary=:all:", f"--python-version={python}", *tags, "-d", str(folder)]
    names = WHEELS + (BEFORE_3_11 if python == "3.10" else [])
    if subprocess.run([sys.executable, "-m", "pip", "download", *options, *names], check=False).returncode != 0:
        sys.exit(f"Could not download the wheels for Python {python}.")


def slim(wheel: Path) -> None:
    """ctest and cpack are over half of CMake's wheel, and a build needs neither."""
    with zipfile.ZipFile(io.BytesIO(wheel.read_bytes())) as whole, zipfile.ZipFile(wheel, "w") as slimmed:
        for member in whole.infolist():
            if not member.filename.endswith(("/bin/ctest", "/bin/cpack")):
                slimmed.writestr(member, whole.read(member))


def upstream_files() -> dict[str, bytes]:
    """Unpatched, and without the vocabularies that are nearly all of the sdist."""
    out = ROOT / "build" / "native" / "upstream"
    out.mkdir(parents=True, exist_ok=True)
    tree = prepare_upstream.unpack(prepare_upstream.fetch(out))
    return {name: data for name, data in tree.items() if not name.startswith("vendor/llama.cpp/models/")}


def built_vulkan() -> list[Path]:
    package = find_spec("sfi_gguf") and find_spec("sfi_gguf._llama_cpp")
    return [*Path(package.origin).parent.glob("lib/libsfi-ggml-vulkan.so")] if package and package.origin else []


def pack(out: Path, python: str) -> None:
    listing = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    ours = [name for name in listing.decode().split("\0") if (ROOT / name).is_file()]
    with tempfile.TemporaryDirectory() as folder, tarfile.open(out, "w:xz", preset=1) as archive:
        download_wheels(Path(folder), python)
        slim(next(Path(folder).glob("cmake-*.whl")))
        for name in ours:
            archive.add(ROOT / name, f"{TOP}/{name}")
        for name, data in upstream_files().items():
            member = tarfile.TarInfo(f"{TOP}/build/offline/upstream/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for path in [*sorted(Path(folder).iterdir()), *built_vulkan()]:
            archive.add(path, f"{TOP}/build/offline/{path.name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="FILE.tar.xz")
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="that machine's, such as 3.12")
    args = parser.parse_args()
    pack(args.out, args.python)
    size = args.out.stat().st_size
    print(f"{args.out}: {size / 2**20:.1f} MiB, {'with' if built_vulkan() else 'without'} the Vulkan back end")
    if size >= MAX_BYTES:
        sys.exit("That is over 64 MiB: a wheel has grown, or the checkout holds large files that git does not ignore.")


if __name__ == "__main__":
    main()
