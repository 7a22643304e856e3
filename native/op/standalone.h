// Attention outside a model, on tensors of its own: to ask what a device supports, to check it, and to time it.
#pragma once

#include "ggml-cpp.h"
#include "node.h"

namespace sfi {

// For a graph of a few nodes. It holds no data.
inline ggml_context_ptr new_context(size_t n_tensors = 16) {
    return ggml_context_ptr(
        ggml_init({n_tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(n_tensors, false), nullptr, true}));
}

// For a step: no mask, and no sink logits.
inline Sources new_sources(ggml_context * context, const Shape & s) {
    Sources sources{};
    sources[kSrcQ]     = ggml_new_tensor_3d(context, GGML_TYPE_F32, s.d_k, s.n_head, s.n_tokens);
    sources[kSrcK]     = ggml_new_tensor_3d(context, ggml_type_of(s.type_k), s.d_k, s.n_head_kv, s.n_kv);
    sources[kSrcV]     = ggml_new_tensor_3d(context, ggml_type_of(s.type_v), s.d_v, s.n_head_kv, s.n_kv);
    sources[kSrcStep]  = new_steps(context, 1);
    sources[kSrcState] = new_state(context, s);
    return sources;
}

// Upstream's flash attention over the same Q, K and V, by default under a new mask.
inline ggml_tensor * new_flash_attention(ggml_context * context, const Shape & s, const Sources & sources,
                                         ggml_tensor * mask = nullptr) {
    const auto by_head = [&](Source i) { return ggml_permute(context, sources[i], 0, 2, 1, 3); };

    mask = mask ? mask : ggml_new_tensor_2d(context, GGML_TYPE_F16, s.n_kv, s.n_tokens);
    ggml_tensor * node =
        ggml_flash_attn_ext(context, by_head(kSrcQ), by_head(kSrcK), by_head(kSrcV), mask, s.scale, 0.0f, s.softcap);
    ggml_prec_set_acc(node, GGML_PREC_F32);
    return node;
}

} // namespace sfi
