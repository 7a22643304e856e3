"""Fetching and patching upstream, and living beside a stock llama_cpp."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import sfi_gguf

ROOT = Path(__file__).resolve().parents[2]
PATCH = "Why.\n\n--- a/f.c\n+++ b/f.c\n@@ -1,3 +1,3 @@\n one\n-two\n+2\n three\n"


@pytest.fixture(scope="module")
def prepare():
    spec = importlib.util.spec_from_file_location("prepare_upstream", ROOT / "scripts" / "prepare_upstream.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_patch_applies_however_it_was_checked_out(prepare, tmp_path, line_end):
    (tmp_path / "a.patch").write_bytes(PATCH.replace("\n", line_end).encode())
    tree = {"f.c": b"one\ntwo\nthree\nfour\n"}
    prepare.apply_patch(tree, tmp_path / "a.patch")
    assert tree == {"f.c": b"one\n2\nthree\nfour\n"}


@pytest.mark.parametrize("tree", [{"f.c": b"one\n2\nthree\n"}, {"f.c": b"zero\none\ntwo\nthree\n"}, {"f.c": b""}, {}])
def test_a_patch_that_does_not_apply_stops_the_build(prepare, tmp_path, tree):
    (tmp_path / "a.patch").write_text(PATCH)
    with pytest.raises(SystemExit, match=r"a\.patch does not apply to f\.c"):
        prepare.apply_patch(tree, tmp_path / "a.patch")


@pytest.mark.parametrize("content", [b"not the sdist", None])
def test_a_local_sdist_must_have_the_pinned_hash(prepare, tmp_path, monkeypatch, content):
    if content:
        (tmp_path / "copy.tar.gz").write_bytes(content)
    monkeypatch.setenv("SFI_GGUF_UPSTREAM_SDIST", str(tmp_path / "copy.tar.gz"))
    with pytest.raises(SystemExit, match=r"is not llama_cpp_python-.*sha256"):
        prepare.fetch(tmp_path)


def test_the_sdist_may_be_unpacked_already(prepare, tmp_path, monkeypatch):
    wanted = {"LICENSE.md": b"1", "vendor/llama.cpp/src/a.cpp": b"2"}
    prepare.sync(wanted | {"vendor/llama.cpp/ui/a": b"3"}, tmp_path)
    monkeypatch.setenv("SFI_GGUF_UPSTREAM_SDIST", str(tmp_path))
    assert prepare.unpack(prepare.fetch(tmp_path / "out")) == wanted


BACKEND = """
import pathlib
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    assert pathlib.Path("llama_cpp/__init__.py").exists() and not pathlib.Path("vendor/llama.cpp/ui").exists()
    (info := pathlib.Path(folder, "llama_cpp_python-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\\nName: llama-cpp-python\\nVersion: 1\\n")
    return info.name
"""


def test_the_download_does_not_unpack_upstreams_deep_paths(prepare, tmp_path, monkeypatch):
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    files = {"pyproject.toml": project, "backend.py": BACKEND, "llama_cpp/__init__.py": "", "vendor/llama.cpp/ui/a": ""}
    prepare.sync({name: text.encode() for name, text in files.items()}, tmp_path / "llama_cpp_python-1")
    sdist = shutil.make_archive(str(tmp_path / "index/llama_cpp_python-1"), "gztar", tmp_path, "llama_cpp_python-1")
    data = Path(sdist).read_bytes()
    (tmp_path / "pin").write_text(f"llama-cpp-python==1 --hash=sha256:{hashlib.sha256(data).hexdigest()}\n")
    monkeypatch.setattr(prepare, "PIN", tmp_path / "pin")
    monkeypatch.delenv(prepare.SDIST_VARIABLE, raising=False)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    assert prepare.fetch(tmp_path / "out").read_bytes() == data


def test_the_longest_path_that_is_unpacked_fits_windows_limit(upstream):
    pips = rf"C:\Users\{'n' * 64}\AppData\Local\Temp\pip-req-build-12345678\build\native\upstream\source"
    assert 80 < max(len(str(path.relative_to(upstream))) for path in upstream.rglob("*")) < 259 - len(pips)


def test_whoever_takes_an_aligned_buffer_frees_it_as_one(upstream):
    """A large one is mapped, so `free` would end the process. This also covers CPUs that the tests never run on."""
    sources = [path for path in (upstream / "vendor/llama.cpp").rglob("*") if path.suffix in (".c", ".cpp", ".cu")]
    takers = [path for path in sources if b"ggml_aligned_malloc(" in path.read_bytes()]
    assert takers
    assert [path.name for path in takers if b"ggml_aligned_free(" not in path.read_bytes()] == []


def test_only_changed_files_are_written(prepare, tmp_path):
    prepare.sync({"a/same": b"1", "changed": b"2", "gone": b"3"}, tmp_path)
    os.utime(tmp_path / "a/same", (1, 1))
    prepare.sync({"a/same": b"1", "changed": b"4"}, tmp_path)
    assert (tmp_path / "a/same").stat().st_mtime == 1
    assert {path.name: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == {
        "same": b"1",
        "changed": b"4",
    }


def configure_variants(folder, *options):
    """Runs cmake/cpu_variants.cmake as for x86-64, where upstream makes a `haswell` and nothing else."""
    lines = [
        "cmake_minimum_required(VERSION 3.21)",
        "project(variants NONE)",
        "set(CMAKE_SYSTEM_PROCESSOR x86_64)",
        f'include("{ROOT.as_posix()}/cmake/cpu_variants.cmake")',
        "add_custom_target(ggml-cpu-haswell)",
        'message("native=${GGML_NATIVE} only=${GGML_CPU_VARIANTS}")',
    ]
    (folder / "CMakeLists.txt").write_text("\n".join(lines), encoding="utf-8")
    cmake = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
    return subprocess.run([cmake, "-S", folder, "-B", folder / "build", *options], capture_output=True, text=True)


def test_a_build_is_portable_unless_it_is_told_not_to_be(tmp_path):
    assert "native=OFF only=x64;haswell;" in configure_variants(tmp_path, "-DGGML_NATIVE=ON").stderr
    assert "native=ON only=\n" in configure_variants(tmp_path, "-DSFI_CPU_VARIANTS=native").stderr
    assert "native=OFF only=\n" in configure_variants(tmp_path, "-DSFI_CPU_VARIANTS=all").stderr


@pytest.mark.skipif(sys.platform == "win32", reason="the compiler is a shell script")
@pytest.mark.parametrize(
    ("features", "added"),
    [
        ("AVX2 AVX512F", ""),
        ("AVX2 AVXVNNI", ";alderlake"),
        ("AVX512VNNI", ";cascadelake"),
        ("AVX512VNNI AVX512VBMI AVX512BF16 AVXVNNI", ";zen4"),
        ("AVX512VNNI AVX512VBMI AVX512BF16 AMX_INT8", ";sapphirerapids"),
    ],
)
def test_a_plain_install_adds_the_variant_for_this_cpu(tmp_path, features, added):
    compiler = tmp_path / "cc"
    compiler.write_text(f"#!/bin/sh\nprintf '#define __%s__ 1\\n' {features}\n")
    compiler.chmod(0o755)
    assert f"apple_m2_m3{added}\n" in configure_variants(tmp_path, f"-DCMAKE_C_COMPILER={compiler}").stderr


def test_an_unknown_cpu_variant_stops_the_build(tmp_path):
    result = configure_variants(tmp_path, "-DSFI_CPU_VARIANTS=haswell,avx2")
    assert result.returncode != 0
    assert "There is no ggml-cpu-avx2" in result.stderr


def test_our_python_layer_never_imports_stock_and_ships_its_licences():
    layer = Path(sfi_gguf.llama_cpp.__file__).parent
    sources = {path.name: path.read_text(encoding="utf-8") for path in layer.glob("*.py")}
    assert "llama.py" in sources
    assert [name for name, text in sources.items() if re.search(r"^\s*(from|import) llama_cpp\b", text, re.M)] == []
    assert all("MIT" in (layer / "licenses" / f"{name}.txt").read_text() for name in ("llama.cpp", "llama-cpp-python"))


SIDE_BY_SIDE = """
import importlib, sys
models = {}
for name in sys.argv[2:]:
    models[name] = importlib.import_module(name).Llama(sys.argv[1], n_ctx=2304, n_threads=2, verbose=False)
replies = [llm([300, 301, 302] * 5, max_tokens=8, temperature=0)["choices"] for llm in models.values()]
assert replies[0] == replies[1]
for llm in models.values():
    llm([300, 301, 302] * 700, max_tokens=8, temperature=0)
assert not hasattr(models["llama_cpp"], "sfi_stats")
print(models["sfi_gguf"].sfi_stats.fast_steps)
"""


@pytest.mark.slow
@pytest.mark.parametrize("order", [("llama_cpp", "sfi_gguf"), ("sfi_gguf", "llama_cpp")])
def test_a_stock_llama_cpp_works_in_the_same_process(tiny, order):
    if not importlib.util.find_spec("llama_cpp"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs llama-cpp-python")
    result = subprocess.run([sys.executable, "-c", SIDE_BY_SIDE, tiny(), *order], capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip()) == (0, "6"), result.stderr
