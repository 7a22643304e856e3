// The GPUs that a model may use.
#include "ggml-alloc.h"
#include "hooks.h"
#include "op/standalone.h"
#include "sfi.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <vector>

namespace {

const char * problem_of(ggml_backend_dev_t gpu) {
    const sfi::DeviceOp * op = sfi::DeviceOp::of(gpu);
    return op ? op->probe(gpu) : nullptr;
}

const char * backend_of(ggml_backend_dev_t gpu) { return ggml_backend_reg_name(ggml_backend_dev_backend_reg(gpu)); }

bool is_discrete(ggml_backend_dev_t gpu) { return ggml_backend_dev_type(gpu) == GGML_BACKEND_DEVICE_TYPE_GPU; }

bool are_one(ggml_backend_dev_t a, ggml_backend_dev_t b) {
    ggml_backend_dev_props of_a, of_b;
    ggml_backend_dev_get_props(a, &of_a);
    ggml_backend_dev_get_props(b, &of_b);
    return of_a.device_id && of_b.device_id && std::strcmp(of_a.device_id, of_b.device_id) == 0;
}

// As llama.cpp chooses: a GPU through the first back end that lists it, and integrated ones only if there is no other.
// Those that have a problem come last.
std::vector<ggml_backend_dev_t> list_gpus() {
    std::vector<ggml_backend_dev_t> discrete, integrated, unfit;
    for (size_t i = 0; i < ggml_backend_dev_count(); ++i) {
        ggml_backend_dev_t gpu = ggml_backend_dev_get(i);
        if (!sfi::is_gpu(gpu)) {
            continue;
        }
        if (problem_of(gpu)) {
            unfit.push_back(gpu);
        } else if (!is_discrete(gpu)) {
            if (integrated.empty() || std::strcmp(backend_of(gpu), backend_of(integrated.back())) == 0) {
                integrated.push_back(gpu);
            }
        } else if (std::none_of(discrete.begin(), discrete.end(), [&](auto other) { return are_one(gpu, other); })) {
            discrete.push_back(gpu);
        }
    }
    std::vector<ggml_backend_dev_t> gpus = discrete.empty() ? integrated : discrete;
    gpus.insert(gpus.end(), unfit.begin(), unfit.end());
    return gpus;
}

} // namespace

// Upstream would still bring batches to a GPU that holds no layer, and keep a compute buffer there.
bool sfi::may_use(ggml_backend_dev_t device, int32_t n_gpu_layers) {
    return !is_gpu(device) || (n_gpu_layers != 0 && !problem_of(device));
}

int32_t sfi_get_gpu(int32_t index, sfi_gpu * gpu) {
    const std::vector<ggml_backend_dev_t> gpus = list_gpus();
    if (size_t(index) >= gpus.size()) {
        return false;
    }
    ggml_backend_dev_t device = gpus[size_t(index)];

    *gpu = {ggml_backend_dev_description(device), backend_of(device), problem_of(device), 0, !is_discrete(device)};
#if defined(__APPLE__) && defined(__aarch64__)
    gpu->integrated = true; // Metal does not say so
#endif
    if (size_t free = 0, total = 0; !gpu->problem) {
        ggml_backend_dev_memory(device, &free, &total);
        gpu->free_bytes = int64_t(free);
    }
    return true;
}

// Matrices times a vector. Together they are far larger than any cache, and each is small enough for any device.
double sfi_measure_gpu_bandwidth() {
    constexpr int     kMatrices = 8, kPasses = 4;
    constexpr int64_t kColumns = 8192, kRows = 4096;

    const std::vector<ggml_backend_dev_t> gpus = list_gpus();
    if (gpus.empty() || problem_of(gpus.front())) {
        return 0.0;
    }
    const ggml_context_ptr context = sfi::new_context(2 * kMatrices + 1);
    ggml_cgraph *          graph   = ggml_new_graph_custom(context.get(), 2 * kMatrices + 1, false);
    ggml_tensor *          vector  = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, kColumns);
    for (int i = 0; i < kMatrices; ++i) {
        ggml_tensor * matrix = ggml_new_tensor_2d(context.get(), GGML_TYPE_F16, kColumns, kRows);
        ggml_build_forward_expand(graph, ggml_mul_mat(context.get(), matrix, vector));
    }
    const ggml_backend_ptr        backend(ggml_backend_dev_init(gpus.front(), nullptr));
    const ggml_backend_buffer_ptr buffer(backend ? ggml_backend_alloc_ctx_tensors(context.get(), backend.get())
                                                 : nullptr);
    if (!buffer) {
        return 0.0;
    }
    ggml_backend_buffer_clear(buffer.get(), 1);

    double best = 0.0;
    for (int pass = 0; pass < kPasses; ++pass) {
        const auto start = std::chrono::steady_clock::now();
        if (ggml_backend_graph_compute(backend.get(), graph) != GGML_STATUS_SUCCESS) {
            return 0.0;
        }
        const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
        best = std::max(best, double(kMatrices * kColumns * kRows * sizeof(ggml_fp16_t)) / seconds.count());
    }
    return best;
}
