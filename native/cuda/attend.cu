#include "attend.h"

#include "call.cuh"

#include <algorithm>
#include <utility>

namespace sfi::cuda {

namespace {

// One wave of blocks fills the GPU. A short cache gets fewer, so that each warp has a tile.
int count_splits(const Shape & s, int n_multiprocessors) {
    const int in_wave = n_multiprocessors * kSweepBlocksPerSm / count_jobs(s);
    return std::clamp(std::min(in_wave, ceil_div(s.n_kv, kSweepWarps * kTileRows)), 1, int(kMaxSplits));
}

__global__ void nothing() {}

} // namespace

// Asking about a kernel loads it, as a launch would.
const char * probe() {
    cudaFuncAttributes attributes;
    const cudaError_t  error = cudaFuncGetAttributes(&attributes, nothing);
    (void)cudaGetLastError(); // or ggml would take it for its own
    switch (error) {
        case cudaSuccess: return nullptr;
        case cudaErrorNoKernelImageForDevice:
        case cudaErrorInvalidDeviceFunction:
            return "this build has no code for it; build with CUDAARCHS set to its architecture, or for Vulkan";
        case cudaErrorUnsupportedPtxVersion:
            return "the driver is older than the toolkit that made this build; update the driver";
        default: return cudaGetErrorString(error);
    }
}

const char * reason_to_decline(const Shape & s) {
    if (s.type_k == KvType::q4_0 || s.type_v == KvType::q4_0) {
        return "on a GPU the KV cache type must be f16 or q8_0";
    }
    if (s.n_head_kv > kMaxKvHeads || s.group() > kMaxGroup) {
        return "on a GPU a layer may have 128 KV heads, with 128 query heads each";
    }
    return nullptr;
}

size_t work_size(const Shape & shape) { return Work(shape, nullptr).size; }

cudaError_t attend(const Params & params, void * work, int n_multiprocessors, cudaStream_t stream) {
    const Shape & s = params.shape;
    const Call    call{params, LayerState(s, params.state), Work(s, work), count_splits(s, n_multiprocessors)};

    const bool selects = s.max_selected > 0, scouts = s.has_codes != 0;

    // A stage that this step does not need returns at once.
    const std::pair<bool, decltype(&launch_sweep)> stages[] = {
        {true, launch_sweep}, {scouts, launch_guess},  {scouts, launch_scout},  {scouts, launch_sweep_found},
        {true, launch_merge}, {selects, launch_score}, {selects, launch_choose}};
    for (const auto & [is_used, launch_stage] : stages) {
        if (const cudaError_t error = is_used ? launch_stage(call, stream) : cudaSuccess; error != cudaSuccess) {
            return error;
        }
    }
    return cudaSuccess;
}

} // namespace sfi::cuda
