// The keys' codes, which a slow step writes and the scout reads.
#pragma once

#include "tile.cuh"

namespace sfi::cuda {

// One KV head's part of a block of rows. A word has 32 channels of one row, and the rows' words lie side by side, so
// that a warp loads a line. Only the last may have 16 channels.
class Patch {
  public:
    __device__ Patch(const Call & call, int block, int kv_head) :
        scout_(call.state.scout),
        first_(block * scout_.n_channels + size_t(kv_head) * call.p.shape.d_k),
        n_whole_(call.p.shape.d_k / kWarp) {}

    __device__ float & mean(int channel) const { return scout_.means[first_ + channel]; }
    __device__ float & spread(int channel) const { return scout_.spreads[first_ + channel]; }

    __device__ uint32_t code(int word, int row) const {
        return word < n_whole_ ? words<uint32_t>(word)[row] : words<uint16_t>(word)[row];
    }

    __device__ void set_code(int word, int row, uint32_t bits) const {
        if (word < n_whole_) {
            words<uint32_t>(word)[row] = bits;
        } else {
            words<uint16_t>(word)[row] = uint16_t(bits);
        }
    }

  private:
    template <class T> __device__ T * words(int word) const {
        return reinterpret_cast<T *>(scout_.codes + (first_ + word * kWarp) * kCodeBytes);
    }

    const ScoutState & scout_;
    const size_t       first_; // channel
    const int          n_whole_;
};

__device__ inline int count_blocks(const Call & call) { return ceil_div(call.p.step->recent_start, kCodeRows); }

__device__ inline float key_at(const Params & p, int row, int kv_head, int channel) {
    const auto half_at = [](const char * at) {
        return __half22float2(bits_as<__half2>(uint32_t(__ldg(reinterpret_cast<const uint16_t *>(at))))).x;
    };
    const char * key = p.k + row * p.k_stride + kv_head * p.shape.k_bytes();
    if (p.shape.type_k == KvType::f16) {
        return half_at(key + 2 * channel);
    }
    const char * block = key + channel / kBlock * (2 + kBlock);
    return half_at(block) * float(int8_t(__ldg(block + 2 + channel % kBlock)));
}

// A warp's work: one word of each of a block's rows, a channel to a lane.
__device__ __forceinline__ void code_word(const Call & call, int block, int kv_head, int word) {
    const int  first = block * kCodeRows, n_rows = min(call.p.step->n_rows - first, kCodeRows);
    const int  channel = word * kWarp + lane_index();
    const bool is_real = channel < call.p.shape.d_k;
    const auto key     = [&](int row) { return is_real ? key_at(call.p, first + row, kv_head, channel) : 0.0f; };

    float mean = 0.0f;
#pragma unroll 8
    for (int row = 0; row < n_rows; ++row) {
        mean += key(row);
    }
    mean /= float(n_rows);

    const Patch patch(call, block, kv_head);
    float       spread = 0.0f;
    for (int done = 0; done < kCodeRows; done += kWarp) {
        uint32_t mine = 0;
#pragma unroll 8
        for (int i = 0; i < kWarp; ++i) {
            const float    rest = done + i < n_rows ? key(done + i) - mean : 0.0f;
            const uint32_t bits = __ballot_sync(kAllLanes, rest > 0.0f);
            mine                = lane_index() == i ? bits : mine;
            spread += fabsf(rest);
        }
        patch.set_code(word, done + lane_index(), mine);
    }
    if (is_real) {
        patch.mean(channel)   = mean;
        patch.spread(channel) = spread / float(n_rows);
    }
}

// The blocks that are new or have changed, shared out over a KV head's `n_warps`.
__device__ __forceinline__ void update_codes(const Call & call, int kv_head, int warp, int n_warps) {
    const int n_words = ceil_div(call.p.shape.d_k, kWarp);
    for (int i = call.p.step->n_coded / kCodeRows * n_words + warp; i < count_blocks(call) * n_words; i += n_warps) {
        code_word(call, i / n_words, kv_head, i % n_words);
    }
}

// Once all the codes are written.
__device__ __forceinline__ void update_scales(const Call & call, int kv_head, int thread, int n_threads) {
    for (int channel = thread; channel < call.p.shape.d_k; channel += n_threads) {
        float sum = 0.0f;
#pragma unroll 8
        for (int block = 0; block < count_blocks(call); ++block) {
            sum += Patch(call, block, kv_head).spread(channel);
        }
        call.state.scout.scale[kv_head * call.p.shape.d_k + channel] = sum / float(count_blocks(call));
    }
}

} // namespace sfi::cuda
