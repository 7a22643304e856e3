#pragma once

#include "warp.cuh"

#include <cmath>
#include <limits>

namespace sfi::cuda {

// MSVC's INFINITY is no constant expression to nvcc.
constexpr float kMasked = -std::numeric_limits<float>::infinity();

// With fast math, tanhf is an instruction that is good to only 11 bits.
__device__ inline float capped(float logit, float softcap) {
    return softcap == 0.0f ? logit : softcap - 2.0f * softcap / (__expf(2.0f * logit / softcap) + 1.0f);
}

// A softmax over part of its logits: their maximum, and the sum of exp(logit - maximum).
struct alignas(8) Softmax {
    float max;
    float mass;

    // The maximum is finite, so that no difference of two is a NaN.
    __device__ static Softmax empty() { return {-1e30f, 0.0f}; }

    // What turns a part's weights into weights under this maximum.
    __device__ float rescale(const Softmax & part) const { return __expf(part.max - max); }

    __device__ Softmax operator+(const Softmax & other) const {
        const Softmax top{fmaxf(max, other.max), 0.0f};
        return {top.max, mass * top.rescale(*this) + other.mass * top.rescale(other)};
    }

    __device__ Softmax operator+(float logit) const { return *this + Softmax{logit, 1.0f}; }

    __device__ float log_sum() const { return max + __logf(mass); }

    __device__ Softmax over_warp() const {
        const Softmax top{lanes_max(max), 0.0f};
        return {top.max, lanes_sum(mass * top.rescale(*this))};
    }
};

} // namespace sfi::cuda
