# Builds every wheel and the sdist. A version tag also makes a draft release of them.
# The settings that all wheels share are under [tool.cibuildwheel] in pyproject.toml.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  CIBUILDWHEEL_VERSION: 4.4.0

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: Check that the tag is the package's version
        if: github.ref_type == 'tag'
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends ccache qemu-user xvfb xdotool g++-mingw-w64-x86-64-posix wine wine64
      - uses: actions/setup-python@v6
        with:
          python-version: "3.10"
      - uses: mamba-org/setup-micromamba@v2
      - run: python scripts/check_release.py --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  # With Vulkan on x86-64 Linux and Windows, and Metal on Apple silicon. The Linux and Windows runners have no driver, so
  # the wheel's test shows that it starts without one.
  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2022]
        include:
          - { os: ubuntu-24.04, vulkan: "ON" }
          - { os: windows-2022, vulkan: "ON" }
    runs-on: ${{ matrix.os }}
    env:
      CIBW_CONFIG_SETTINGS: cmake.define.SFI_CUDA=OFF cmake.define.SFI_VULKAN=${{ matrix.vulkan || 'OFF' }}
      # The checkout is copied into the container, with the SDK in it.
      CIBW_ENVIRONMENT_LINUX: SFI_GGUF_BUILD_VARIANTS=all VULKAN_SDK=/project/build/vulkan
      CIBW_ENVIRONMENT_WINDOWS: SFI_GGUF_BUILD_VARIANTS=all VULKAN_SDK=C:/vulkan/Library CMAKE_GENERATOR=Ninja CC=cl CXX=cl
    steps:
      - uses: actions/checkout@v5
      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - if: matrix.vulkan
        uses: mamba-org/setup-micromamba@v2
      - if: matrix.vulkan
        run: >-
          micromamba create --yes --prefix ${{ runner.os == 'Windows' && 'C:/vulkan' || './build/vulkan' }}
          --channel conda-forge libvulkan-headers=1.4.341 libvulkan-loader spirv-headers shaderc=2025.5 glslang=16.3
        shell: bash
      - run: pipx run "cibuildwheel==$CIBUILDWHEEL_VERSION"
        shell: bash
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl

  # These runners have no driver, so the wheel's test shows that it starts without one.
  cuda:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, windows-2022]
    runs-on: ${{ matrix.os }}
    env:
      CIBW_CONFIG_SETTINGS: cmake.define.SFI_CUDA=ON cmake.define.SFI_VULKAN=OFF wheel.build-tag=1cuda13
      # On Linux, the `cuda` extra supplies cuBLAS and the runtime.
      CIBW_BEFORE_ALL_LINUX: >-
        dnf config-manager --add-repo https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo &&
        dnf install -y cuda-compiler-13-0 cuda-cudart-devel-13-0 cuda-driver-devel-13-0 cuda-nvml-devel-13-0 libcublas-devel-13-0
      CIBW_ENVIRONMENT_LINUX: SFI_GGUF_BUILD_VARIANTS=all PATH=/usr/local/cuda-13.0/bin:$PATH
      CIBW_REPAIR_WHEEL_COMMAND_LINUX: >-
        auditwheel repair -w {dest_dir} {wheel}
        --exclude libcuda.so.1 --exclude libcudart.so.13 --exclude libcublas.so.13 --exclude libcublasLt.so.13
      CIBW_TEST_EXTRAS_LINUX: cuda
      # On Windows they go into the wheel. Visual Studio's own generator would compile one CUDA file at a time.
      CIBW_ENVIRONMENT_WINDOWS: SFI_GGUF_BUILD_VARIANTS=all CMAKE_GENERATOR=Ninja CC=cl CXX=cl
      CIBW_REPAIR_WHEEL_COMMAND_WINDOWS: >-
        delvewheel repair -w {dest_dir} {wheel} --analyze-existing --ignore-existing --with-mangle
        --exclude nvcuda.dll --add-path "%CUDA_PATH%\bin\x64"
    steps:
      - uses: actions/checkout@v5
      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - if: runner.os == 'Windows'
        uses: Jimver/cuda-toolkit@v0.2.29
        with:
          cuda: 13.0.2
          method: network
          sub-packages: '["nvcc", "crt", "nvvm", "nvptxcompiler", "cudart", "thrust", "cublas", "cublas_dev", "nvml_dev"]'
      - run: pipx run "cibuildwheel==$CIBUILDWHEEL_VERSION"
        shell: bash
      - uses: actions/upload-artifact@v4
        with:
          name: cuda-${{ matrix.os }}
          path: wheelhouse/*.whl

  release:
    if: github.ref_type == 'tag'
    needs: [sdist, wheels, cuda]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --generate-notes --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
