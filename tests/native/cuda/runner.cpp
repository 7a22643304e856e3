// Runs the CUDA op on cases from stdin, on a GPU or in the emulator. The layer's state lasts from one call to the next.
#include "../kernel/protocol.h"
#include "cuda/attend.h"

#include <algorithm>
#include <cstdlib>
#include <memory>

namespace {

void check(cudaError_t error) {
    if (error != cudaSuccess) {
        std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
        std::exit(1);
    }
}

struct Free {
    void operator()(char * memory) const { check(cudaFree(memory)); }
};
using Memory = std::unique_ptr<char, Free>;

// All ones is a NaN, so memory that is read before it is written shows in the result.
Memory allocate(size_t size) {
    void * memory = nullptr;
    check(cudaMalloc(&memory, size));
    check(cudaMemset(memory, 0xFF, size));
    return Memory(static_cast<char *>(memory));
}

void upload(const void * to, const void * from, size_t size) {
    check(cudaMemcpy(const_cast<void *>(to), from, size, cudaMemcpyHostToDevice));
}

void send_from_device(const void * data, size_t size) {
    Bytes bytes(size);
    check(cudaMemcpy(bytes.data(), data, size, cudaMemcpyDeviceToHost));
    send(bytes.data(), size);
}

// A batch is flash attention's, so it gets no output here. The graph only stores its last queries.
void store_queries(const Request & request, const sfi::Params & p) {
    const sfi::Params  host = request.params([](const Bytes & bytes) { return bytes.data(); });
    const sfi::Shape & s    = p.shape;
    for (int token = std::max(0, s.n_tokens - SFI_MAX_POOL); token < s.n_tokens; ++token) {
        const int slot = (host.step->n_rows - s.n_tokens + token) % SFI_MAX_POOL;
        for (int head = 0; head < s.n_head; ++head) {
            upload(sfi::LayerState(s, p.state).queries + (slot * s.n_head + head) * s.d_k, host.query(token, head),
                   s.d_k * sizeof(float));
        }
    }
}

// The launches are captured before the step is on the device. So every case also shows that a graph replays for any
// step, and that the op neither waits nor allocates.
void run(const Request & request, const sfi::Params & p, cudaStream_t stream) {
    const Memory work = allocate(sfi::cuda::work_size(p.shape));

    cudaGraph_t     graph;
    cudaGraphExec_t executable;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    check(sfi::cuda::attend(p, work.get(), request.header.n_threads, stream));
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&executable, graph, 0));

    upload(p.step, request.step.data(), request.step.size());
    check(cudaDeviceSynchronize());
    check(cudaGraphLaunch(executable, stream));
    check(cudaDeviceSynchronize());
    check(cudaGraphExecDestroy(executable));
    check(cudaGraphDestroy(graph));
}

} // namespace

int main() {
    cudaStream_t stream;
    check(cudaStreamCreate(&stream));
    greet("cuda");

    Memory state;
    while (const auto request = Request::next()) {
        const sfi::Shape & s = request->header.shape;
        if (request->header.new_layer) {
            const sfi::LayerState layout(s, nullptr);
            state = allocate(layout.size);
            check(cudaMemset(state.get(), 0, layout.index_size));
        }

        std::vector<Memory> arrays;
        sfi::Params         p = request->params([&](const Bytes & bytes) {
            const bool is_cache = &bytes == &request->k || &bytes == &request->v;
            arrays.push_back(allocate(sfi::round_up<size_t>(bytes.size(), is_cache ? 16 : 1)));
            if (&bytes != &request->step) {
                upload(arrays.back().get(), bytes.data(), bytes.size());
            }
            return arrays.back().get();
        });

        const size_t out_size = sizeof(float) * s.n_tokens * s.n_head * s.d_v;
        const Memory out      = allocate(out_size);
        p.state               = state.get();
        p.out                 = reinterpret_cast<float *>(out.get());
        p.mask ? store_queries(*request, p) : run(*request, p, stream);

        send_from_device(p.out, out_size);
        send_from_device(sfi::LayerState(s, p.state).slots, sizeof(int32_t) * s.n_head_kv * s.max_selected);
        if (s.has_codes) {
            const sfi::ScoutState scout = sfi::LayerState(s, p.state).scout;
            send_from_device(scout.found, s.n_head_kv * scout.n_words * sizeof(uint64_t));
            send_from_device(scout.ladder, sfi::kRungs * sizeof *scout.ladder);
            send_from_device(scout.n_read, sizeof *scout.n_read);
        }
    }
}
