// A ggml back end that passes for a GPU, so that the glue meets the real scheduler and allocator. Its memory is not the
// host's as far as ggml knows. It runs our op through the emulated kernels, and lends every other op from the CPU.
#include "cuda/node.h"
#include "ggml-backend-impl.h"
#include "ggml-impl.h"

// What tests set and read. tests/support/cuda_tools.py mirrors it.
struct Controls {
    int64_t capacity; // bytes
    int64_t fault;    // a Fault
    int64_t integrated;

    int64_t in_use;
    int64_t n_allocations;
    int64_t bytes_moved; // to or from the host
    int64_t n_steps;     // runs of our op
    int64_t n_flash;     // runs of flash attention
};

enum Fault {
    kNone,
    kWrongOutput,
    kNanOutput,
    kWrongRow,
    kStalePack,
    kRunFails,
    kTooOld,
    kNoFlash,
    kNoOp,
    kNoRowLists,
    kWrongRowLists,
    kNoImage,
    kOldDriver
};

extern "C" {
Controls emulated_gpu{};
}

namespace {

Controls & gpu = emulated_gpu;

ggml_backend_reg         registry;
ggml_backend_device      device;
ggml_backend_buffer_type buffer_type;

ggml_backend_dev_t cpu() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

char * bytes_of(const ggml_tensor * tensor) { return static_cast<char *>(tensor->data); }

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    if (gpu.in_use + int64_t(size) > gpu.capacity) {
        return nullptr;
    }
    gpu.in_use += int64_t(size);
    gpu.n_allocations += 1;

    ggml_backend_buffer_i buffer{};
    buffer.free_buffer = [](ggml_backend_buffer_t b) {
        gpu.in_use -= int64_t(b->size);
        cudaFree(b->context);
    };
    buffer.get_base      = [](ggml_backend_buffer_t b) { return b->context; };
    buffer.clear         = [](ggml_backend_buffer_t b, uint8_t value) { cudaMemset(b->context, value, b->size); };
    buffer.memset_tensor = [](ggml_backend_buffer_t, ggml_tensor * t, uint8_t value, size_t at, size_t n) {
        cudaMemset(bytes_of(t) + at, value, n);
    };
    buffer.set_tensor = [](ggml_backend_buffer_t, ggml_tensor * t, const void * data, size_t at, size_t n) {
        gpu.bytes_moved += int64_t(n);
        cudaMemcpy(bytes_of(t) + at, data, n, cudaMemcpyHostToDevice);
    };
    buffer.get_tensor = [](ggml_backend_buffer_t, const ggml_tensor * t, void * data, size_t at, size_t n) {
        gpu.bytes_moved += int64_t(n);
        cudaMemcpy(data, bytes_of(t) + at, n, cudaMemcpyDeviceToHost);
    };

    void * memory = nullptr;
    cudaMalloc(&memory, size);
    cudaMemset(memory, 0xFF, size);
    return ggml_backend_buffer_init(type, buffer, memory, size);
}

bool supports_op(ggml_backend_dev_t, const ggml_tensor * node) {
    switch (node->op) {
        case GGML_OP_SFI_ATTN: return gpu.fault != kTooOld && sfi::cuda::supports(node);
        case GGML_OP_FLASH_ATTN_EXT: return gpu.fault != kNoFlash && !(node->src[5] && gpu.fault == kNoRowLists);
        default: return true;
    }
}

bool run_our_op(const ggml_tensor * node) {
    const sfi::Params     p = sfi::params_of(node);
    const sfi::LayerState state(p.shape, p.state);
    if (gpu.fault == kRunFails || sfi::cuda::attend(node, 2, nullptr) != cudaSuccess) {
        return false;
    }
    gpu.n_steps += 1;

    if (p.step->kind == SFI_STEP_FAST && (gpu.fault == kWrongOutput || gpu.fault == kNanOutput)) {
        p.out[p.shape.n_head * p.shape.d_v - 1] += gpu.fault == kNanOutput ? NAN : 0.01f;
    } else if (p.step->kind == SFI_STEP_SLOW && gpu.fault == kWrongRow) {
        state.slots[0] = p.step->recent_start - 2;
    } else if (p.step->kind == SFI_STEP_SLOW && p.step->n_held > 0 && gpu.fault == kStalePack) {
        std::memset(state.v, 0, p.shape.v_bytes());
    }
    return true;
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph * graph) {
    for (int i = 0; i < graph->n_nodes; ++i) {
        ggml_tensor * node = graph->nodes[i];
        if (ggml_op_is_empty(node->op) || ggml_is_empty(node) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE)) {
            continue;
        }
        // On a GPU, these would be a fault in a kernel.
        GGML_ASSERT(supports_op(&device, node) && node->buffer->buft == &buffer_type);
        for (const ggml_tensor * source : node->src) {
            GGML_ASSERT(!source || source->buffer->buft == &buffer_type);
        }

        gpu.n_flash += node->op == GGML_OP_FLASH_ATTN_EXT;
        ggml_cgraph one = *graph;
        one.nodes += i;
        one.n_nodes = 1;
        if (node->op == GGML_OP_SFI_ATTN ? !run_our_op(node)
                                         : ggml_backend_graph_compute(static_cast<ggml_backend_t>(backend->context),
                                                                      &one) != GGML_STATUS_SUCCESS) {
            return GGML_STATUS_FAILED;
        }
        if (node->op == GGML_OP_FLASH_ATTN_EXT && node->src[5] && gpu.fault == kWrongRowLists) {
            *static_cast<float *>(node->data) += 0.1f;
        }
    }
    return GGML_STATUS_SUCCESS;
}

ggml_backend_t start(ggml_backend_dev_t, const char *) {
    static ggml_guid guid = {'s', 'f', 'i'};

    ggml_backend_t lender = ggml_backend_dev_init(cpu(), nullptr);
    reinterpret_cast<ggml_backend_set_n_threads_t>(
        ggml_backend_reg_get_proc_address(cpu()->reg, "ggml_backend_set_n_threads"))(lender, 1);

    ggml_backend_i backend{};
    backend.get_name      = [](ggml_backend_t) { return "Emulated"; };
    backend.graph_compute = compute;
    backend.free          = [](ggml_backend_t b) {
        ggml_backend_free(static_cast<ggml_backend_t>(b->context));
        delete b;
    };
    return new ggml_backend{&guid, backend, &device, lender};
}

const char * probe(ggml_backend_dev_t) {
    emulated_load_error = gpu.fault == kNoImage     ? cudaErrorNoKernelImageForDevice
                          : gpu.fault == kOldDriver ? cudaErrorUnsupportedPtxVersion
                                                    : cudaSuccess;
    return sfi::cuda::probe();
}

void describe_device() {
    ggml_backend_device_i & d = device.iface;

    d.get_name        = [](ggml_backend_dev_t) { return "Emulated"; };
    d.get_description = d.get_name;
    d.get_type        = [](ggml_backend_dev_t) {
        return gpu.integrated ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_GPU;
    };
    d.get_memory = [](ggml_backend_dev_t, size_t * free, size_t * total) {
        *free  = size_t(gpu.capacity - gpu.in_use);
        *total = size_t(gpu.capacity);
    };
    d.get_props = [](ggml_backend_dev_t self, ggml_backend_dev_props * props) {
        props->name = props->description = ggml_backend_dev_name(self);
        props->type                      = ggml_backend_dev_type(self);
        ggml_backend_dev_memory(self, &props->memory_free, &props->memory_total);
    };
    d.init_backend    = start;
    d.get_buffer_type = [](ggml_backend_dev_t) { return &buffer_type; };
    d.supports_op     = supports_op;
    d.supports_buft   = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) { return type == &buffer_type; };
    d.offload_op      = [](ggml_backend_dev_t, const ggml_tensor * op) {
        return op->op == GGML_OP_MUL_MAT && op->ne[1] >= 32;
    };
    device.reg = &registry;

    buffer_type.iface.get_name      = [](ggml_backend_buffer_type_t) { return "Emulated"; };
    buffer_type.iface.get_alignment = [](ggml_backend_buffer_type_t) { return size_t(128); };
    // As on Metal, where its scratch follows the output.
    buffer_type.iface.get_alloc_size = [](ggml_backend_buffer_type_t, const ggml_tensor * t) {
        return ggml_nbytes(t) + (t->op == GGML_OP_FLASH_ATTN_EXT ? ggml_nbytes(t->src[1]) + ggml_nbytes(t->src[2]) : 0);
    };
    buffer_type.iface.alloc_buffer = allocate;
    buffer_type.device             = &device;
}

} // namespace

extern "C" ggml_backend_reg_t ggml_backend_init() {
    describe_device();

    registry.api_version            = GGML_BACKEND_API_VERSION;
    registry.iface.get_name         = [](ggml_backend_reg_t) { return "Emulated"; };
    registry.iface.get_device_count = [](ggml_backend_reg_t) { return size_t(1); };
    registry.iface.get_device       = [](ggml_backend_reg_t, size_t) { return &device; };
    registry.iface.get_proc_address = [](ggml_backend_reg_t, const char * name) {
        const bool has_op = gpu.fault != kNoOp && gpu.fault != kNoRowLists && gpu.fault != kWrongRowLists;
        return has_op ? sfi::cuda::proc_address(name, probe) : nullptr;
    };
    return &registry;
}
