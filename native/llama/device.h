// Where a layer's attention runs, and in which form.
#pragma once

#include "op/node.h"

struct llm_graph_context;

namespace sfi {

enum class Op { cpu, device, portable }; // `device` is a GPU's own DeviceOp

// Thrown while a graph is reserved, for what only the graph can tell.
struct Declined {
    const char * reason; // a static string
};

// The back end that holds a cache.
struct Home {
    ggml_backend_t backend = nullptr; // null: the scheduler has none for it
    Op             op      = Op::cpu;

    const DeviceOp * device_op() const {
        return op == Op::device ? DeviceOp::of(ggml_backend_get_device(backend)) : nullptr;
    }

    const char * name() const;
};

// A device's own op if it has one, unless the portable form is `forced`.
Op op_of(ggml_backend_dev_t device, bool forced);

// Why layers of this shape cannot have SFI with their KV cache on this device, or null.
// With `runs`, that includes the self-check.
const char * reason_against(ggml_backend_dev_t device, Op op, const Shape & shape, bool runs);

Home home_of(const llm_graph_context & graph, const ggml_tensor * cache, bool forced);

// For a layer whose cache is in host memory: the GPU that upstream would bring this batch to, or null.
// There, flash attention on a copy of the cache reads a prompt far faster than any CPU kernel.
ggml_backend_t gpu_for_batch(const llm_graph_context & graph, const Shape & shape);

// The CPU back end is loaded at run time, so its functions are found by name.
template <class F> F * cpu_function(const char * name) {
    ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    return reinterpret_cast<F *>(ggml_backend_reg_get_proc_address(cpu, name));
}

inline const char * cpu_kernel_name() { return cpu_function<const char *()>("ggml_sfi_kernel_name")(); }

// Whether a marked GGML_OP_MUL_MAT runs on our kernel.
inline bool cpu_takes_product(const ggml_tensor * node) {
    static const auto takes = cpu_function<bool(const ggml_tensor *)>("ggml_sfi_takes_product");
    return takes(node);
}

} // namespace sfi
