// What a layer keeps between steps, beside its K. No row is packed: flash attention reads the cache in place.
#pragma once

#include "form.h"
#include "ggml-backend.h"

#include <vector>

namespace sfi::portable {

// K and V are seen as one list of rows, in which this is a KV head's part of a cache row. The Selector works it out in
// f32.
constexpr int row_id(int row, int kv_head, int n_head_kv) { return row * n_head_kv + kv_head; }
constexpr int kMaxRowIds = 1 << 24;

// The slot of a query that no later step will hear.
constexpr int kPassingQuery = kStoredQueries;

struct State {
    static constexpr int kTensors = 5;

    ggml_tensor * queries  = nullptr; // [n_head][kStoredQueries + 1][d_k]
    ggml_tensor * selected = nullptr; // [n_head_kv][n_own] row ids, with room for max_selected
    ggml_tensor * hidden   = nullptr; // [n_ctx][n_head_kv] an echo row's mask: 0 for a candidate that is not selected
    ggml_tensor * codes    = nullptr; // [n_head_kv][n_ctx / kSpan][d_k], if the shape has codes
    ggml_tensor * span_ids = nullptr; // [n_head_kv][n_ctx / kSpan][kSpan] the ids of each span's rows, beside the codes

    State() = default;

    // Codes are not q4_0, since some models' keys have a channel that dwarfs the rest.
    State(ggml_context * context, const Shape & s) :
        queries(ggml_new_tensor_3d(context, GGML_TYPE_F32, s.d_k, kStoredQueries + 1, s.n_head)),
        selected(ggml_new_tensor_1d(context, GGML_TYPE_I32, int64_t(s.n_head_kv) * std::max(s.max_selected, 1))),
        hidden(ggml_new_tensor_2d(context, GGML_TYPE_F32, s.n_head_kv, s.max_selected > 0 ? s.n_ctx : 1)),
        codes(s.has_codes ? ggml_new_tensor_3d(context, s.d_k % kBlock ? GGML_TYPE_F16 : GGML_TYPE_Q8_0, s.d_k,
                                               s.n_ctx / kSpan, s.n_head_kv)
                          : nullptr),
        span_ids(s.has_codes ? ggml_new_tensor_3d(context, GGML_TYPE_I32, kSpan, s.n_ctx / kSpan, s.n_head_kv)
                             : nullptr) {}

    // Once the tensors have memory, and are zeros.
    void start(const Shape & s) const {
        std::vector<int32_t> ids(span_ids ? s.n_ctx : 0);
        for (int head = 0; span_ids && head < s.n_head_kv; ++head) {
            for (int row = 0; row < s.n_ctx; ++row) {
                ids[row] = row_id(row, head, s.n_head_kv);
            }
            ggml_backend_tensor_set(span_ids, ids.data(), head * span_ids->nb[2], span_ids->nb[2]);
        }
    }
};

} // namespace sfi::portable
