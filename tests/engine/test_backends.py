"""Which back ends a process loads, and from where."""

import os
import shutil
import subprocess
import sys

import pytest

from sfi_gguf.runtime.backend import libggml_base_path

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="builds its stand-ins with cc")

# It says what is done to it, and then declines to be a back end.
STAND_IN = """
#include <stdio.h>
__attribute__((constructor)) static void opened(void) { puts("opened " NAME); }
int ggml_backend_score(void) { return SCORE; }
void * ggml_backend_init(void) { puts("started " NAME); return 0; }
"""
GENERATE = "print(Llama(sys.argv[1], n_threads=1, n_threads_batch=1, verbose=False)([300], max_tokens=2)['usage'])"


def stand_in(path, score):
    flags = [f'-DNAME="{path.stem.rpartition("-")[2]}"', f"-DSCORE={score}", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "-x", "c", "-", "-o", path], input=STAND_IN, text=True, check=True)
    return path


def run(code, *arguments, cwd=None, **variables):
    imports = "import sys, sfi_gguf; from sfi_gguf import Llama, llama_cpp; from sfi_gguf.runtime import backend"
    env = {**os.environ, "SFI_GGUF_CPU_VARIANT": "", **{name: str(value) for name, value in variables.items()}}
    # Copies of a release wheel's libraries still need those that auditwheel put beside the package.
    if (bundled := libggml_base_path.parents[2] / "sfi_gguf.libs").is_dir():
        env["LD_LIBRARY_PATH"] = str(bundled)
    command = [sys.executable, "-c", f"{imports}\n{code}", *arguments]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8")


def copy_libraries(folder, *without):
    return shutil.copytree(libggml_base_path, folder / "Zoë's 模型 lib", ignore=shutil.ignore_patterns(*without))


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    folder = copy_libraries(tmp_path_factory.mktemp("variants"), "*-cpu*")
    for name, score in {"old": 1, "best": 9, "good": 5, "future": 0}.items():
        stand_in(folder / f"libsfi-ggml-cpu-{name}.so", score)
    return folder


@pytest.mark.parametrize(("forced", "chosen"), [("", "best"), ("old", "old")])
@pytest.mark.slow
def test_the_best_variant_that_the_cpu_can_run_starts_unless_another_is_forced(variants, forced, chosen):
    result = run("print('using', backend.cpu_variant())", SFI_GGUF_LIB_PATH=variants, SFI_GGUF_CPU_VARIANT=forced)
    said = {line for line in result.stdout.splitlines() if not line.startswith("opened")}
    assert said == {f"started {chosen}", f"using {chosen}"}, result.stderr


@pytest.mark.parametrize(("code", "forced"), [("backend.start()", "future"), ("Llama('model.gguf')", "avx")])
def test_forcing_a_variant_that_cannot_run_lists_those_that_can(variants, code, forced):
    result = run(code, SFI_GGUF_LIB_PATH=variants, SFI_GGUF_CPU_VARIANT=forced)
    assert "InputError: SFI_GGUF_CPU_VARIANT must be one of best, good, old for this install" in result.stderr


def test_an_install_without_a_cpu_back_end_says_so(tmp_path, tiny):
    result = run(GENERATE, tiny(), SFI_GGUF_LIB_PATH=copy_libraries(tmp_path, "*-cpu*"))
    assert result.returncode == 1
    assert "has no CPU back end that this machine can run" in result.stderr


@pytest.mark.slow
def test_a_gpu_back_end_that_does_not_load_is_passed_over_in_silence(tmp_path, tiny):
    folder = copy_libraries(tmp_path, "*-cuda*")
    (folder / "libsfi-ggml-cuda.so").write_text("as if its driver were missing")
    result = run(GENERATE, tiny(), SFI_GGUF_LIB_PATH=folder)
    assert (result.returncode, result.stderr) == (0, "")
    assert "'completion_tokens': 2" in result.stdout


def test_back_ends_are_found_beside_the_real_library_and_not_beside_a_link(tmp_path, variants):
    for name in ("libsfi-llama", "libsfi-chat", "libsfi-ggml", "libsfi-ggml-base"):
        (library,) = variants.glob(f"{name}.*")
        (tmp_path / library.name).symlink_to(library)
    assert "using best" in run("print('using', backend.cpu_variant())", SFI_GGUF_LIB_PATH=tmp_path).stdout


@pytest.mark.parametrize(
    "code",
    [
        GENERATE,
        "llama_cpp.llama_backend_init(); backend.libggml.ggml_backend_load_all()",
        "backend.gpus()",
        "assert llama_cpp.llama_model_load_from_file(sys.argv[1].encode(), llama_cpp.llama_model_default_params())",
    ],
    ids=["Llama", "llama_backend_init", "gpus", "no init"],
)
@pytest.mark.slow
def test_nothing_is_loaded_from_the_current_directory_or_from_stocks_variable(tmp_path, tiny, code):
    stray = stand_in(tmp_path / "libggml-cpu-stray.so", 10**6)
    for name in ("libggml-cuda.so", "libsfi-ggml-cpu-stray.so", "libsfi-ggml-cuda.so"):
        shutil.copy(stray, tmp_path / name)
    code += "\nassert b'CPU' in llama_cpp.llama_print_system_info()"
    result = run(code, tiny(), cwd=tmp_path, GGML_BACKEND_PATH=stray)
    assert result.returncode == 0, result.stderr
    assert "stray" not in result.stdout
