"""nvcc takes the kernels and the patched dispatch, and the build knows when to use it."""

import re
import subprocess
import sys

import cuda_tools
import pytest
from kernel_runner import cmake, need

pytestmark = pytest.mark.slow

ARCHITECTURES = (75, 86, 90, "120a")  # the code for 89 is that for 86


def test_the_kernels_compile_and_link_without_spills():
    _, report = cuda_tools.build_with_nvcc(ARCHITECTURES)
    found = re.findall(r"Compiling entry function '(\w+)' for 'sm_(\w+)'\n.*\n\s*(.*)", report)
    n_kernels = 2 * 4 + 5 + 1  # both sweeps for each pair of types, the other stages and the probe
    assert sorted(architecture for _, architecture, _ in found) == sorted(map(str, ARCHITECTURES * n_kernels))
    for kernel, architecture, usage in found:
        assert usage == "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", (kernel, architecture)


def test_the_patched_dispatch_compiles_and_its_hooks_are_ours(upstream):
    need("cuBLAS's headers", cuda_tools.has_cublas())
    ggml = upstream / "vendor" / "llama.cpp" / "ggml"
    options = ["-DGGML_USE_SFI", "-DGGML_CUDA_USE_GRAPHS", f"-I{ggml / 'include'}", f"-I{ggml / 'src'}"]
    hooks = []
    for source, kind in ((ggml / "src/ggml-cuda/ggml-cuda.cu", "U"), (cuda_tools.NATIVE / "cuda/ggml-hooks.cu", "T")):
        cuda_tools.compile_with_nvcc(source, (75, 90), *options)
        symbols = subprocess.check_output(["nm", cuda_tools.COMPILED / f"{source.stem}.o"], text=True)
        hooks.append(set(re.findall(rf" {kind} (\w*ggml_cuda_sfi\w*)", symbols)))
    assert len(hooks[0]) == 3
    assert hooks[0] == hooks[1]


PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(switch NONE)
include({root}/cmake/cuda.cmake)
message(STATUS "GGML_CUDA=${{GGML_CUDA}}")
"""
TOOLKIT = """
set(CUDAToolkit_FOUND ON)
set(CUDAToolkit_VERSION ${VERSION})
set(CUDAToolkit_INCLUDE_DIRS ${CMAKE_CURRENT_LIST_DIR})
set(CUDA_cublas_LIBRARY ${CMAKE_CURRENT_LIST_DIR}/cublas)
foreach(library IN LISTS LIBRARIES)
    add_library(CUDA::${library} INTERFACE IMPORTED)
endforeach()
"""
WHOLE = {"CMAKE_CUDA_COMPILER": "nvcc", "VERSION": "13.0", "LIBRARIES": "cublas;cublasLt"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs a generator that works without a compiler")
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "GGML_CUDA=ON"),
        ({"SFI_CUDA": "OFF"}, "GGML_CUDA=OFF"),
        ({"GGML_CUDA": "OFF"}, "GGML_CUDA=OFF"),
        ({"GGML_VULKAN": "ON"}, "GGML_CUDA=OFF"),
        ({"CMAKE_CUDA_COMPILER": "NOTFOUND"}, "without CUDA: no nvcc .* GGML_CUDA=OFF"),
        ({"VERSION": "11.8"}, "without CUDA: .* 12 or later .* GGML_CUDA=OFF"),
        ({"LIBRARIES": ""}, "without CUDA: .* no cuBLAS .* GGML_CUDA=OFF"),
        ({"LIBRARIES": "", "SFI_CUDA": "ON"}, "Error .* Cannot build with CUDA: .* no cuBLAS"),
        ({"LIBRARIES": "", "GGML_CUDA": "ON"}, "Error .* Cannot build with CUDA: .* no cuBLAS"),
    ],
)
def test_cuda_is_on_with_a_usable_toolkit_and_has_a_switch_either_way(tmp_path, capfd, settings, said):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT.format(root=cuda_tools.ROOT))
    (tmp_path / "FindCUDAToolkit.cmake").write_text(TOOLKIT)
    (tmp_path / "nvml.h").touch()
    assert_cmake_says(tmp_path, capfd, WHOLE | settings, said)


def assert_cmake_says(tmp_path, capfd, settings, said):
    options = [f"-D{name}={value}" for name, value in (settings | {"CMAKE_MODULE_PATH": tmp_path}).items()]
    try:
        cmake(tmp_path, tmp_path / "build", options)
    except subprocess.CalledProcessError:
        assert said.startswith("Error")
    assert re.search(said, " ".join("".join(capfd.readouterr()).split()))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a generator that works without a compiler")
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "VULKAN=ON METAL=;"),
        ({"SFI_VULKAN": "OFF"}, "VULKAN=OFF"),
        ({"GGML_CUDA": "ON"}, "VULKAN=OFF"),
        ({"GGML_CUDA": "ON", "GGML_VULKAN": "ON"}, "VULKAN=ON"),
        ({"Vulkan_VERSION": "1.3.239"}, "without Vulkan: .* older than 1.4.* VULKAN=OFF"),
        ({"Vulkan_GLSLC_EXECUTABLE": "", "SFI_VULKAN": "ON"}, "Error .* Cannot build with Vulkan: .*glslc"),
        ({"MAC": "arm64"}, "VULKAN=OFF METAL=;"),  # upstream's default, which is on
        ({"MAC": "x86_64"}, "VULKAN=OFF METAL=OFF;"),
        ({"MAC": "x86_64", "GGML_METAL": "ON"}, "METAL=ON;"),
    ],
)
def test_vulkan_is_on_with_an_sdk_and_metal_only_on_apple_silicon(tmp_path, capfd, settings, said):
    (tmp_path / "CMakeLists.txt").write_text(f"""
cmake_minimum_required(VERSION 3.21)
project(switch NONE)
set(APPLE ${{MAC}})
set(CMAKE_SYSTEM_PROCESSOR ${{MAC}})
include({cuda_tools.ROOT}/cmake/portable.cmake)
message(STATUS "VULKAN=${{GGML_VULKAN}} METAL=${{GGML_METAL}};")
""")
    (tmp_path / "FindVulkan.cmake").write_text("set(Vulkan_FOUND ON)")
    (tmp_path / "SPIRV-HeadersConfig.cmake").touch()
    sdk = {"Vulkan_VERSION": "1.4.341", "Vulkan_GLSLC_EXECUTABLE": "glslc", "SPIRV-Headers_DIR": tmp_path}
    assert_cmake_says(tmp_path, capfd, sdk | settings, said)
