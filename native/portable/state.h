// What a layer keeps between steps, beside its K. No row is packed: flash attention reads the cache in place.
#pragma once

#include "form.h"
#include "ggml.h"

namespace sfi::portable {

// K and V are seen as one list of rows, in which this is a KV head's part of a cache row. The graph works it out in
// f32.
constexpr int row_id(int row, int kv_head, int n_head_kv) { return row * n_head_kv + kv_head; }
constexpr int kMaxRowIds = 1 << 24;

// The slot of a query that no later step will hear.
constexpr int kPassingQuery = kStoredQueries;

struct State {
    static constexpr int kTensors = 4;

    ggml_tensor * queries  = nullptr; // [n_head][kStoredQueries + 1][d_k]
    ggml_tensor * selected = nullptr; // [n_head_kv][n_own] row ids, with room for max_selected
    ggml_tensor * hidden =
        nullptr; // [n_ctx][n_head_kv] the mask of an echo row: 0 if it is a candidate and not selected
    ggml_tensor * codes = nullptr; // [n_head_kv][n_ctx / kSpan][d_k], if the shape has codes

    State() = default;

    // The tensors must start as zeros. Codes are not q4_0, since some models' keys have a channel that dwarfs the rest.
    State(ggml_context * context, const Shape & s) :
        queries(ggml_new_tensor_3d(context, GGML_TYPE_F32, s.d_k, kStoredQueries + 1, s.n_head)),
        selected(ggml_new_tensor_1d(context, GGML_TYPE_I32, int64_t(s.n_head_kv) * std::max(s.max_selected, 1))),
        hidden(ggml_new_tensor_2d(context, GGML_TYPE_F32, s.n_head_kv, s.n_ctx)),
        codes(s.has_codes ? ggml_new_tensor_3d(context, s.d_k % kBlock ? GGML_TYPE_F16 : GGML_TYPE_Q8_0, s.d_k,
                                               s.n_ctx / kSpan, s.n_head_kv)
                          : nullptr) {}
};

} // namespace sfi::portable
