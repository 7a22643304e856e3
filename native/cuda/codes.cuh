// The keys' codes, which a slow step writes and the scout reads. A warp has a patch, and a lane eight rows in a run.
#pragma once

#include "tile.cuh"

namespace sfi::cuda {

static_assert(kCodeRows == kWarp * kRun);

// One word of each of this lane's rows. The rows' words lie side by side.
__device__ inline uint32_t * words_of(const Patch & patch, int word) {
    return reinterpret_cast<uint32_t *>(patch.codes) + word * kCodeRows + lane_index() * kRun;
}

__device__ inline float    to_float(uint16_t half) { return __half22float2(bits_as<__half2>(uint32_t(half))).x; }
__device__ inline uint16_t to_half(float x) { return uint16_t(bits_as<uint32_t>(__floats2half2_rn(x, 0.0f))); }

// This lane's run of an f16 array over a block's rows.
__device__ __forceinline__ void load_run(const uint16_t * halves, float (&x)[kRun]) {
    const Run run = reinterpret_cast<const Run *>(halves)[lane_index()];
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
        const float2 pair = __half22float2(bits_as<__half2>(run.pair[i]));

        x[2 * i]     = pair.x;
        x[2 * i + 1] = pair.y;
    }
}

__device__ __forceinline__ void store_run(uint16_t * halves, const float (&x)[kRun]) {
    Run run;
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
        run.pair[i] = bits_as<uint32_t>(__floats2half2_rn(x[2 * i], x[2 * i + 1]));
    }
    reinterpret_cast<Run *>(halves)[lane_index()] = run;
}

__device__ inline float channel_of(KvType type, const char * row, int channel) {
    const auto half_at = [](const char * at) { return to_float(__ldg(reinterpret_cast<const uint16_t *>(at))); };
    if (type == KvType::f16) {
        return half_at(row + 2 * channel);
    }
    const char * block = row + channel / kBlock * (2 + kBlock);
    return half_at(block) * float(int8_t(__ldg(block + 2 + channel % kBlock)));
}

// The patch's mean key, its spread and its mean value. Here a lane has a channel.
__device__ __forceinline__ void measure(const Params & p, int kv_head, int first, int end, const Patch & patch) {
    const Shape & s    = p.shape;
    const float   each = 1.0f / float(end - first);
    for (int d = lane_index(); d < s.d_k; d += kWarp) {
        // The sums are of distances from one key, since some channels lie far from zero.
        const float pivot = channel_of(s.type_k, p.key(end - 1, kv_head), d);

        float sum = 0.0f, squares = 0.0f;
#pragma unroll 8
        for (int row = first; row < end; ++row) {
            const float off = channel_of(s.type_k, p.key(row, kv_head), d) - pivot;
            sum += off;
            squares += off * off;
        }
        const float off = sum * each;
        patch.mean[d]   = to_half(pivot + off);
        patch.spread[d] = to_half(sqrtf(fmaxf(squares * each - off * off, kLeastSpread * kLeastSpread)));
    }
    for (int d = lane_index(); d < s.d_v; d += kWarp) {
        float sum = 0.0f;
#pragma unroll 8
        for (int row = first; row < end; ++row) {
            sum += channel_of(s.type_v, p.value(row, kv_head), d);
        }
        patch.value[d] = to_half(sum * each);
    }
}

// Writes the codes and the size of this lane's row i.
__device__ __forceinline__ void code_key(const Shape & s, const char * key, int i, const Patch & patch) {
    constexpr float kTiny = 1e-30f;

    const auto scaled = [&](int d) {
        return (channel_of(s.type_k, key, d) - to_float(patch.mean[d])) / to_float(patch.spread[d]);
    };
    float squares = 0.0f, along = 0.0f;
#pragma unroll 4
    for (int d = 0; d < s.d_k; ++d) {
        squares += scaled(d) * scaled(d);
    }
    const float to_level = 1.0f / (sqrtf(squares / float(s.d_k)) + kTiny);
    for (int word = 0; word < s.d_k / kWordChannels; ++word) {
        uint32_t bits = 0;
#pragma unroll 4
        for (int d = 0; d < kWordChannels; ++d) {
            const float x     = scaled(word * kWordChannels + d);
            const float level = rintf(fminf(fmaxf(x * to_level + kMiddleLevel, 0.0f), 3.0f)); // never NaN
            along += (level - kMiddleLevel) * x;
            bits |= uint32_t(level) << (d % 4 * 8 + d / 4 * 2);
        }
        words_of(patch, word)[i] = bits;
    }
    patch.sizes[lane_index() * kRun + i] = to_half(squares / (along + kTiny));
}

__device__ __forceinline__ void code_patch(const Params & p, int kv_head, int block, const Patch & patch) {
    const int first = block * kCodeRows, end = min(first + kCodeRows, p.step->n_rows);
    measure(p, kv_head, first, end, patch);
    __syncwarp();

    // The last row also stands for any that the block lacks. They are no candidates.
    for (int i = 0; i < kRun; ++i) {
        code_key(p.shape, p.key(min(first + lane_index() * kRun + i, end - 1), kv_head), i, patch);
    }
}

} // namespace sfi::cuda
