#include "gpus.h"

#include "hooks.h"
#include "op/node.h"
#include "sfi.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace {

const char * problem_of(ggml_backend_dev_t gpu) {
    const sfi::DeviceOp * op = sfi::DeviceOp::of(gpu);
    return op ? op->probe(gpu) : nullptr;
}

const char * backend_of(ggml_backend_dev_t gpu) { return ggml_backend_reg_name(ggml_backend_dev_backend_reg(gpu)); }

bool is_discrete(ggml_backend_dev_t gpu) { return ggml_backend_dev_type(gpu) == GGML_BACKEND_DEVICE_TYPE_GPU; }

// Metal does not say so, and neither does a driver that runs on the CPU.
bool shares_ram([[maybe_unused]] ggml_backend_dev_t gpu) {
#if defined(__APPLE__) && defined(__aarch64__)
    return true;
#else
    const char * name = ggml_backend_dev_description(gpu);
    return !is_discrete(gpu) || std::strstr(name, "llvmpipe") || std::strstr(name, "SwiftShader");
#endif
}

int64_t driver_of(ggml_backend_dev_t gpu) {
    void * version = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(gpu), sfi::kDriverProcName);
    return version ? reinterpret_cast<int64_t (*)(ggml_backend_dev_t)>(version)(gpu) : 0;
}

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

ggml_backend_dev_t sfi::first_gpu() {
    const std::vector<ggml_backend_dev_t> gpus = list_gpus();
    return gpus.empty() || problem_of(gpus.front()) ? nullptr : gpus.front();
}

int32_t sfi_get_gpu(int32_t index, sfi_gpu * gpu) {
    const std::vector<ggml_backend_dev_t> gpus = list_gpus();
    if (size_t(index) >= gpus.size()) {
        return false;
    }
    ggml_backend_dev_t device = gpus[size_t(index)];

    *gpu = {ggml_backend_dev_description(device),
            backend_of(device),
            problem_of(device),
            0,
            driver_of(device),
            shares_ram(device)};
    if (size_t free = 0, total = 0; !gpu->problem) {
        ggml_backend_dev_memory(device, &free, &total);
        gpu->free_bytes = int64_t(free);
    }
    return true;
}
