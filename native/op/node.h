// The op as a ggml node: how the glue writes one, and how a back end reads it.
#pragma once

#include "ggml-backend.h"
#include "op.h"

#include <array>
#include <cstring>

namespace sfi {

// What a GPU back end has besides supports_op and its dispatch. Its registry hands this out as a proc address.
// On a GPU the op takes one token and no mask, and upstream's flash attention takes the rest.
struct DeviceOp {
    static constexpr const char * kProcName = "ggml_sfi_device_op";

    const char * name;
    const char * (*reason_to_decline)(const Shape & shape); // a static string, or null
    size_t (*scratch_bytes)(const Shape & shape);
    const char * (*probe)(ggml_backend_dev_t device); // why none of this build's kernels would start there, or null

    // Null for the CPU, and for a GPU without the op.
    static const DeviceOp * of(ggml_backend_dev_t device) {
        ggml_backend_reg_t registry = device ? ggml_backend_dev_backend_reg(device) : nullptr;
        return registry ? static_cast<const DeviceOp *>(ggml_backend_reg_get_proc_address(registry, kProcName))
                        : nullptr;
    }
};

// Of an int64_t (*)(ggml_backend_dev_t), in a back end whose driver does not come with the system.
constexpr const char * kDriverProcName = "ggml_sfi_driver_version";

inline bool is_gpu(ggml_backend_dev_t device) {
    const auto type = ggml_backend_dev_type(device);
    return type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU;
}

constexpr ggml_type ggml_type_of(KvType type) {
    return type == KvType::f16 ? GGML_TYPE_F16 : type == KvType::q8_0 ? GGML_TYPE_Q8_0 : GGML_TYPE_Q4_0;
}

inline ggml_tensor * new_steps(ggml_context * context, int64_t n) {
    return ggml_new_tensor_2d(context, GGML_TYPE_I32, sizeof(Step) / sizeof(int32_t), n);
}

// A LayerState. It is typed f32 so that a graph can write to a view of its queries.
inline ggml_tensor * new_state(ggml_context * context, const Shape & s) {
    return ggml_new_tensor_1d(context, GGML_TYPE_F32, int64_t(LayerState(s, nullptr).size / sizeof(float)));
}

using Sources = std::array<ggml_tensor *, kSrcState + 1>; // by Source

// A GPU's scratch follows the output in the node's own data. So it is part of the compute buffer: reserved when the
// context is made, shared by the layers and with prompt batches, and at one address for a captured graph.
inline size_t scratch_offset(const Shape & s) { return round_up(sizeof(float) * s.n_head * s.d_v, Arena::kAlign); }

// `device` is null for the CPU.
inline ggml_tensor * new_node(ggml_context * context, const Shape & s, const Sources & sources,
                              const DeviceOp * device) {
    const size_t n_floats =
        device ? (scratch_offset(s) + device->scratch_bytes(s)) / sizeof(float) : size_t(s.n_head) * s.d_v;

    ggml_tensor * node = ggml_new_tensor_2d(context, GGML_TYPE_F32, int64_t(n_floats), s.n_tokens);
    static_assert(sizeof s <= sizeof node->op_params, "the shape travels in op_params");
    std::memcpy(node->op_params, &s, sizeof s);
    std::memcpy(node->src, sources.data(), sizeof sources);
    node->op = GGML_OP_SFI_ATTN;
    return node;
}

inline Shape shape_of(const ggml_tensor * node) {
    Shape shape;
    std::memcpy(&shape, node->op_params, sizeof shape);
    return shape;
}

inline Params params_of(const ggml_tensor * node) {
    const auto data = [&](Source i) { return node->src[i] ? node->src[i]->data : nullptr; };

    Params p;
    p.shape          = shape_of(node);
    p.q              = static_cast<const char *>(data(kSrcQ));
    p.q_head_stride  = node->src[kSrcQ]->nb[1];
    p.q_token_stride = node->src[kSrcQ]->nb[2];
    p.k              = static_cast<const char *>(data(kSrcK));
    p.k_stride       = node->src[kSrcK]->nb[2];
    p.v              = static_cast<const char *>(data(kSrcV));
    p.v_stride       = node->src[kSrcV]->nb[2];
    p.mask           = static_cast<const uint16_t *>(data(kSrcMask));
    p.sink_logits    = static_cast<const float *>(data(kSrcSinkLogits));
    p.step           = static_cast<const Step *>(data(kSrcStep));
    p.state          = data(kSrcState);
    p.out            = static_cast<float *>(node->data);
    return p;
}

inline void * scratch_of(const ggml_tensor * node) {
    return static_cast<char *>(node->data) + scratch_offset(shape_of(node));
}

// A stock node that the CPU may run on a kernel of ours is marked in its last op_param, which upstream does not use.
constexpr size_t  kMarkParam = GGML_MAX_OP_PARAMS / sizeof(int32_t) - 1;
constexpr int32_t kMark      = 0x534649;

inline bool is_product(const ggml_tensor * node) {
    return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
}

inline bool has_our_kernel(const ggml_tensor * node) {
    return is_product(node) || node->op == GGML_OP_GATED_DELTA_NET || node->op == GGML_OP_SSM_CONV ||
           (node->op == GGML_OP_MUL && node->src[0]->op == GGML_OP_MUL_MAT_ID);
}

inline void mark(ggml_tensor * node) { node->op_params[kMarkParam] = kMark; }

inline bool is_marked(const ggml_tensor * node) { return has_our_kernel(node) && node->op_params[kMarkParam] == kMark; }

} // namespace sfi
