#!/bin/sh
# Runs in what scripts/pack_gpu_checks.py packed, with no network: run_gpu_checks.sh [build] [check] [bench] [cuda]
# With no arguments it runs them all. A build that was cut off goes on from where it stopped.
set -eu
cd "$(dirname "$0")/.."
offline=$PWD/build/offline
export PATH="$PWD/.venv/bin:$PATH" PIP_NO_INDEX=1 PIP_DISABLE_PIP_VERSION_CHECK=1

has_nvidia_gpu() { nvidia-smi --list-gpus >/dev/null 2>&1; }

build() {
    if [ ! -e .venv/ready ]; then
        python3 -m venv --without-pip .venv
        python "$(echo "$offline"/pip-*.whl)/pip" install --quiet --no-deps "$offline"/*.whl
        touch .venv/ready
    fi
    # For this machine's CPU and GPU alone, and only the flash attention that the checks use.
    SFI_GGUF_UPSTREAM_SDIST="$offline/upstream" SFI_GGUF_BUILD_VARIANTS=native \
        CMAKE_ARGS="-DSFI_CUDA=$(has_nvidia_gpu && command -v nvcc >/dev/null && echo ON || echo OFF) -DSFI_VULKAN=OFF \
            -DGGML_CUDA_FA_QUANTS=q8_0-q8_0 ${CMAKE_ARGS:-}" \
        pip install --quiet --no-build-isolation --no-deps .
    if [ -e "$offline/libsfi-ggml-vulkan.so" ]; then
        cp "$offline/libsfi-ggml-vulkan.so" .venv/lib/python3*/site-packages/sfi_gguf/_llama_cpp/lib/
    fi
}

# A GPU goes to CUDA if both back ends see it, so Vulkan gets a turn with CUDA's view hidden.
on_each_back_end() {
    "$@" || status=1
    if [ -e "$offline/libsfi-ggml-vulkan.so" ] && has_nvidia_gpu; then
        CUDA_VISIBLE_DEVICES='' "$@" || status=1
    fi
}

status=0
[ $# -gt 0 ] || set -- build check bench cuda
for step; do
    case $step in
        build) build ;;
        check) on_each_back_end sfi-gguf check ;;
        bench) on_each_back_end sfi-gguf bench --shape llama-8b -ngl all --depth 32768,131072 --rounds 1 --batch 0 ;;
        cuda) ! has_nvidia_gpu || python scripts/check_gpu.py kernels models timings || status=1 ;;
        *) echo "$step is not one of build, check, bench and cuda" >&2 && exit 2 ;;
    esac
done
exit $status
