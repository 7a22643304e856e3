// Memory, launches and graphs. Device memory is the heap, where ASan sees each allocation's ends.
#include "blocks.h"

#include <cstdlib>
#include <utility>
#include <vector>

struct EmulatedGraph {
    std::vector<std::function<void()>> launches;
};

namespace {

EmulatedGraph * capture = nullptr;

// As on a GPU, nothing may wait or allocate during a capture.
template <class F> cudaError_t unless_capturing(F f) {
    if (capture) {
        return cudaErrorStreamCaptureUnsupported;
    }
    f();
    return cudaSuccess;
}

} // namespace

cudaError_t emulated_launch(const cudaLaunchConfig_t & config, std::function<void()> kernel) {
    const dim3 grid = config.gridDim, block = config.blockDim;
    if (grid.x * grid.y == 0 || grid.y > 65535 || grid.z != 1 || block.x == 0 || block.x % 32 != 0 ||
        block.x > emulator::kMaxThreads || block.y * block.z != 1 || config.dynamicSmemBytes > emulator::kSharedBytes) {
        return cudaErrorInvalidConfiguration;
    }
    const auto launch = [=] { emulator::run_grid(grid, block, config.dynamicSmemBytes, kernel); };
    capture ? capture->launches.push_back(launch) : launch();
    return cudaSuccess;
}

const char * cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorInvalidConfiguration ? "invalid launch shape" : "not allowed during a capture";
}

cudaError_t cudaMalloc(void ** memory, size_t size) {
    return unless_capturing([&] { *memory = posix_memalign(memory, 256, size) == 0 ? *memory : nullptr; });
}

cudaError_t cudaFree(void * memory) {
    return unless_capturing([&] { std::free(memory); });
}

cudaError_t cudaMemset(void * memory, int value, size_t size) {
    return unless_capturing([&] { std::memset(memory, value, size); });
}

cudaError_t cudaMemcpy(void * to, const void * from, size_t size, cudaMemcpyKind) {
    return unless_capturing([&] { std::memcpy(to, from, size); });
}

cudaError_t cudaDeviceSynchronize() {
    return unless_capturing([] {});
}

cudaError_t cudaStreamCreate(cudaStream_t * stream) {
    *stream = nullptr;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
    return unless_capturing([] { capture = new EmulatedGraph; });
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t * graph) {
    *graph = std::exchange(capture, nullptr);
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t * executable, cudaGraph_t graph, unsigned long long) {
    *executable = new EmulatedGraph(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
    for (const auto & launch : executable->launches) {
        launch();
    }
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return cudaGraphDestroy(executable); }
