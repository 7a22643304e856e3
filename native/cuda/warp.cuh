// Threads working together. Blocks are one-dimensional, and a whole warp takes part in every exchange.
#pragma once

#include <cstdint>
#include <cuda_runtime.h>

namespace sfi::cuda {

constexpr int      kWarp     = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;

extern __shared__ uint4 block_memory[];

template <class T> __device__ __forceinline__ T & shared() { return *reinterpret_cast<T *>(block_memory); }

__device__ __forceinline__ int thread_index() { return int(threadIdx.x); }
__device__ __forceinline__ int lane_index() { return int(threadIdx.x % kWarp); }
__device__ __forceinline__ int warp_index() { return int(threadIdx.x / kWarp); }

// The tensor cores see a warp as 8 quads of 4 lanes.
constexpr int kQuad = 4;

__device__ __forceinline__ int quad_index() { return lane_index() / kQuad; }
__device__ __forceinline__ int in_quad() { return lane_index() % kQuad; }

// Each lane gets the sum over its run of kLanes lanes.
template <int kLanes = kWarp> __device__ __forceinline__ float lanes_sum(float x) {
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) {
        x += __shfl_xor_sync(kAllLanes, x, bit);
    }
    return x;
}

template <int kLanes = kWarp> __device__ __forceinline__ float lanes_max(float x) {
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) {
        x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, bit));
    }
    return x;
}

// The sum over this lane and those before it.
__device__ __forceinline__ int lanes_prefix(int x) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
        const int other = __shfl_up_sync(kAllLanes, x, distance);
        x += lane_index() >= distance ? other : 0;
    }
    return x;
}

// sum + the products of four signed bytes.
__device__ __forceinline__ int dot_bytes(uint32_t a, uint32_t b, int sum) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 610
    return __dp4a(int(a), int(b), sum);
#else
    return (void)a, (void)b, sum; // as in `mma`
#endif
}

// d += a b on the tensor cores, for a 16x8 and b 8x8 in f16. A register holds two neighbours along the inner dimension.
// Lane t of quad g has a[g][2t..] and a[g+8][2t..], b[2t..][g], and d[g][2t], d[g][2t+1], d[g+8][2t], d[g+8][2t+1].
__device__ __forceinline__ void mma(float (&d)[4], uint32_t a_top, uint32_t a_bottom, uint32_t b) {
#if !defined(__CUDACC__)
    emulated_mma_m16n8k8(d, a_top, a_bottom, b);
#elif __CUDA_ARCH__ >= 750
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a_top), "r"(a_bottom), "r"(b));
#else
    // A build may hold code for older GPUs too. supports_op refuses them.
    (void)d, (void)a_top, (void)a_bottom, (void)b;
#endif
}

} // namespace sfi::cuda
