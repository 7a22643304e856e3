// From evidence and prior to each row's rank. A block takes a window of rows for all heads, with a thread for each
// row. Windows overlap by as much as Soft-NMS and look-ahead reach.
#include "call.cuh"
#include "op/selector.h"

#include <algorithm>

namespace sfi::cuda {

namespace {

constexpr int kThreads = 512;
static_assert(kThreads > SFI_MAX_LOOK_AHEAD + 2 * kNmsRadius);

struct Shared {
    float2 mix[kMaxKvHeads]; // the factors of f and r in the fused distribution
    float  window[kThreads];
};

// 3. Normalizes f and r, and finds the prior's share.
__device__ __forceinline__ float2 mix_of(const Call & call, int kv_head) {
    float sums[kMoments];
#pragma unroll
    for (int i = 0; i < kMoments; ++i) {
        float sum = 0.0f;
        for (int share = lane_index(); share < call.n_splits; share += kWarp) {
            sum += call.work.moments[(kv_head * call.n_splits + share) * kMoments + i];
        }
        sums[i] = lanes_sum(sum);
    }
    const float to_f = 1.0f / sums[kF];
    if (!call.p.step->selector.refine) {
        return {to_f, 0.0f};
    }
    const float to_r = 1.0f / fmaxf(sums[kR], kFloor);
    const float ff = sums[kFF] * to_f * to_f, fr = sums[kFR] * to_f * to_r, rr = sums[kRR] * to_r * to_r;
    const float lambda = fminf(fmaxf((ff - fr) / fmaxf(ff - 2.0f * fr + rr, kFloor), 0.0f), kMaxFusion);
    return {(1.0f - lambda) * to_f, lambda * to_r};
}

// The maximum of z[row + d] - slope * |d|, for d from -behind to ahead, as far as the window goes.
__device__ __forceinline__ float best_around(float z, int behind, int ahead, float slope) {
    float *   window = shared<Shared>().window;
    const int i      = thread_index();

    window[i] = z;
    __syncthreads();
    for (int j = max(i - behind, 0); j <= min(i + ahead, kThreads - 1); ++j) {
        z = fmaxf(z, window[j] - slope * fabsf(float(i - j)));
    }
    __syncthreads();
    return z;
}

// 3 and 4. Of no meaning for a row that is no candidate, but finite.
__device__ __forceinline__ float own_score(const Call & call, int kv_head, int row, bool is_candidate) {
    const bool refine = call.p.step->selector.refine;

    float z = kMasked;
    if (is_candidate) {
        const float2 mix = shared<Shared>().mix[kv_head];
        const size_t at  = kv_head * call.work.stride + row;
        z = __logf(fmaxf(mix.x * call.work.evidence[at] + (refine ? mix.y * call.work.prior[at] : 0.0f), kFloor));
    }
    if (refine) {
        z -= kNmsStrength * (best_around(z, kNmsRadius, kNmsRadius, 0.0f) - z);
    }
    return is_candidate ? z : 0.0f;
}

__device__ __forceinline__ uint32_t rank_of(float z) {
    constexpr float kRanks = 1 << kRankBits;
    return uint32_t(fminf(fmaxf((z - kLowestScore) * (kRanks / -kLowestScore), 1.0f), kRanks - 1.0f));
}

__global__ void __launch_bounds__(kThreads) score(const Call call) {
    if (!call.selects()) {
        return;
    }
    const sfi_selector selector  = call.p.step->selector;
    const int          n_head_kv = call.p.shape.n_head_kv;
    const int          end = call.p.step->recent_start, n_ranked = round_up(end, kWarp);

    for (int head = warp_index(); head < n_head_kv; head += kThreads / kWarp) {
        const float2 mix = mix_of(call, head);
        if (lane_index() == 0) {
            shared<Shared>().mix[head] = mix;
        }
    }
    __syncthreads();

    const int ahead = selector.refine ? kNmsRadius : 0, behind = ahead + selector.look_ahead;
    const int width = kThreads - behind - ahead;
    for (int first = int(blockIdx.x) * width; first < n_ranked; first += int(gridDim.x) * width) {
        const int  row          = first - behind + thread_index();
        const bool is_candidate = row >= selector.n_sink && row < end;

        // 5. Scoring every head twice is cheaper than another launch in every fast step.
        Softmax heads = Softmax::empty();
        for (int head = 0; selector.refine && head < n_head_kv; ++head) {
            heads = heads + own_score(call, head, row, is_candidate) / kHeadTemperature;
        }
        for (int head = 0; head < n_head_kv; ++head) {
            float z = own_score(call, head, row, is_candidate);
            z += selector.refine ? kHeadStrength * (z / kHeadTemperature - heads.log_sum()) : 0.0f;
            z = best_around(is_candidate ? z : kMasked, selector.look_ahead, 0, kLookAheadSlope); // 6.
            if (row >= first && row < min(first + width, n_ranked)) {
                call.work.ranks[head * call.work.stride + row] = is_candidate ? rank_of(z) : 0;
            }
        }
    }
}

} // namespace

cudaError_t launch_score(const Call & call, cudaStream_t stream) {
    // No more blocks than the sweep's one wave, since a fast step starts them for nothing.
    const Shape & s        = call.p.shape;
    const int     n_blocks = std::min(ceil_div(s.n_kv, kThreads / 2), count_jobs(s) * call.n_splits);
    return launch<Shared>(score, dim3(n_blocks), kThreads, call, stream);
}

} // namespace sfi::cuda
