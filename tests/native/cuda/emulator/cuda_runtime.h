// Stands in for CUDA's header, so that a C++ compiler takes the kernels and their launch code as they are.
// It has only what they and the runner use. blocks.cpp runs the threads, and runtime.cpp is the host's side.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(8) float2 {
    float x, y;
};
struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct dim3 {
    unsigned x, y, z;
    dim3(unsigned nx = 1, unsigned ny = 1, unsigned nz = 1) : x(nx), y(ny), z(nz) {}
};

extern dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

// Where in the source threads meet. They must all come from the same place.
struct Site {
    const char * file;
    int          line;

    static Site here(const char * file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }
};

void sync_block(Site site);
void sync_warp(Site site);

// Every lane's `value`, once they all have come.
const uint32_t * exchange(unsigned mask, uint32_t value, Site site);

template <class T> T from_lane(unsigned mask, T value, unsigned lane, Site site) {
    static_assert(sizeof(T) == sizeof(uint32_t));
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    std::memcpy(&value, exchange(mask, bits, site) + lane % 32, sizeof bits);
    return value;
}

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()> & kernel);

} // namespace emulator

#define SFI_SITE emulator::Site site = emulator::Site::here()

inline void __syncthreads(SFI_SITE) { emulator::sync_block(site); }
inline void __syncwarp(SFI_SITE) { emulator::sync_warp(site); }

template <class T> T __shfl_sync(unsigned mask, T value, int lane, SFI_SITE) {
    return emulator::from_lane(mask, value, lane, site);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits, SFI_SITE) {
    return emulator::from_lane(mask, value, threadIdx.x ^ bits, site);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned distance, SFI_SITE) {
    return emulator::from_lane(mask, value, threadIdx.x - (threadIdx.x % 32 >= distance ? distance : 0), site);
}

unsigned    __ballot_sync(unsigned mask, bool vote, SFI_SITE);
inline bool __any_sync(unsigned mask, bool vote, SFI_SITE) { return __ballot_sync(mask, vote, site) != 0; }

// PTX's mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32
void emulated_mma_m16n8k8(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t b, SFI_SITE);

uint32_t __byte_perm(uint32_t x, uint32_t y, uint32_t selector);

// Threads change over only where they meet, so this is atomic.
template <class T> T atomicAdd(T * to, T n) { return (*to += n) - n; }

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) {
        sum += int8_t(a >> shift) * int8_t(b >> shift);
    }
    return sum;
}

template <class T> T __ldg(const T * from) { return *from; }

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(unsigned(x)) : 32; }

// Macros, since glibc declares both names.
#define __expf expf
#define __logf logf

// The host's side. There is one stream, and it runs each launch at once unless it is capturing.

enum cudaError_t {
    cudaSuccess,
    cudaErrorInvalidConfiguration,
    cudaErrorStreamCaptureUnsupported,
    cudaErrorNoKernelImageForDevice,
    cudaErrorInvalidDeviceFunction,
    cudaErrorUnsupportedPtxVersion
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal };

using cudaStream_t    = struct EmulatedStream *;
using cudaGraph_t     = struct EmulatedGraph *;
using cudaGraphExec_t = struct EmulatedGraph *;

struct cudaLaunchConfig_t {
    dim3         gridDim;
    dim3         blockDim;
    size_t       dynamicSmemBytes;
    cudaStream_t stream;
};

cudaError_t emulated_launch(const cudaLaunchConfig_t & config, std::function<void()> kernel);

template <class Argument>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t * config, void (*kernel)(Argument), const Argument & argument) {
    return emulated_launch(*config, [kernel, argument] { kernel(argument); });
}

const char * cudaGetErrorString(cudaError_t error);

// What loading any kernel gives.
inline cudaError_t emulated_load_error = cudaSuccess;

struct cudaFuncAttributes {};

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, void (*)()) { return emulated_load_error; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaMalloc(void ** memory, size_t size);
cudaError_t cudaFree(void * memory);
cudaError_t cudaMemset(void * memory, int value, size_t size);
cudaError_t cudaMemcpy(void * to, const void * from, size_t size, cudaMemcpyKind kind);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaStreamCreate(cudaStream_t * stream);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t * graph);
cudaError_t cudaGraphInstantiate(cudaGraphExec_t * executable, cudaGraph_t graph, unsigned long long flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable);
