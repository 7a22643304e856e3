#include "device.h"

#include "check.h"
#include "llama-cparams.h"
#include "llama-graph.h"
#include "op/standalone.h"

#include <string_view>

namespace sfi {

namespace {

bool is_cpu(ggml_backend_dev_t device) { return ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU; }

bool is_built_from_ggml_cuda(ggml_backend_dev_t device) {
    const std::string_view name = ggml_backend_reg_name(ggml_backend_dev_backend_reg(device));
    return DeviceOp::of(device) || name == "ROCm" || name == "MUSA";
}

bool has_flash_attention(ggml_backend_dev_t device, const Shape & shape) {
    // ggml-cuda says that it supports these, and then traps.
    if (is_built_from_ggml_cuda(device) && shape.softcap != 0.0f && shape.d_k != 128 && shape.d_k != 256 &&
        shape.d_k != 512) {
        return false;
    }
    const ggml_context_ptr context = new_context();
    return ggml_backend_dev_supports_op(device,
                                        new_flash_attention(context.get(), shape, new_sources(context.get(), shape)));
}

// The scheduler's own test, for a product with weights in host memory.
bool wants_batch(ggml_backend_dev_t device, int n_tokens) {
    const ggml_context_ptr context = new_context();
    ggml_tensor *          weights = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, kBlock, kBlock);
    ggml_tensor *          batch   = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, kBlock, n_tokens);
    return ggml_backend_dev_offload_op(device, ggml_mul_mat(context.get(), weights, batch));
}

// The scheduler's first GPU that passes `test`, or null.
template <class F> ggml_backend_t find_gpu(ggml_backend_sched_t sched, F test) {
    for (int i = 0; i < ggml_backend_sched_get_n_backends(sched); ++i) {
        ggml_backend_t     backend = ggml_backend_sched_get_backend(sched, i);
        ggml_backend_dev_t device  = ggml_backend_get_device(backend);
        if (is_gpu(device) && test(device)) {
            return backend;
        }
    }
    return nullptr;
}

const char * reason_against_own_op(ggml_backend_dev_t gpu, const Shape & shape) {
    const DeviceOp * op = DeviceOp::of(gpu);
    if (const char * reason = op->reason_to_decline(shape)) {
        return reason;
    }
    const ggml_context_ptr context = new_context();
    return ggml_backend_dev_supports_op(gpu, new_node(context.get(), shape, new_sources(context.get(), shape), op))
               ? nullptr
               : "the SFI op needs a GPU of compute capability 7.5 or later";
}

} // namespace

const char * Home::name() const {
    return op == Op::cpu ? cpu_kernel_name() : op == Op::device ? device_op()->name : "portable";
}

Op op_of(ggml_backend_dev_t device, bool forced) {
    return forced ? Op::portable : is_cpu(device) ? Op::cpu : DeviceOp::of(device) ? Op::device : Op::portable;
}

const char * reason_against(ggml_backend_dev_t device, Op op, const Shape & shape, bool runs) {
    if (op == Op::cpu) {
        return nullptr;
    }
    if (!is_cpu(device) && !is_gpu(device)) {
        return "the model is split by tensor parallelism";
    }
    if (const char * reason = op == Op::device ? reason_against_own_op(device, shape) : nullptr) {
        return reason;
    }
    // The scheduler would copy the cache to the CPU for every batch.
    if (!has_flash_attention(device, shape)) {
        return "the GPU has no flash attention for this head size and these KV types; SFI runs with no GPU layers "
               "(-ngl 0)";
    }
    return self_check(device, op == Op::portable, shape, runs);
}

Home home_of(const llm_graph_context & graph, const ggml_tensor * cache, bool forced) {
    ggml_backend_buffer_type_t type = ggml_backend_buffer_get_type(cache->buffer);
    const auto     has_it           = [&](ggml_backend_dev_t gpu) { return ggml_backend_dev_supports_buft(gpu, type); };
    ggml_backend_t backend = ggml_backend_buft_is_host(type) ? graph.backend_cpu : find_gpu(graph.sched, has_it);
    return backend ? Home{backend, op_of(ggml_backend_get_device(backend), forced)} : Home{};
}

ggml_backend_t gpu_for_batch(const llm_graph_context & graph, const Shape & shape) {
    const auto takes_it = [&](ggml_backend_dev_t gpu) {
        return wants_batch(gpu, shape.n_tokens) && has_flash_attention(gpu, shape);
    };
    return graph.cparams.op_offload && shape.n_tokens > 1 ? find_gpu(graph.sched, takes_it) : nullptr;
}

} // namespace sfi
