// Builds one layer's part of a step's graph. Comments give shapes as ggml does not: the fastest index is last.
//
//   attend.cpp    the kinds of step, and a fast step's list of rows
//   selector.cpp  a slow step's selection
//   scout.cpp     a slow step's codes, and a fast step's spans
//   peaks.cpp     where a step of any op looked
#pragma once

#include "inputs.h"
#include "op/node.h"
#include "state.h"

namespace sfi::portable {

// A layer adds at most this many tensors to a graph.
constexpr int count_tensors(int n_head_kv) { return 192 + 12 * n_head_kv; }

// A GPU would sum in f16, and some models' unscaled logits overflow that.
inline ggml_tensor * exact_product(ggml_context * context, ggml_tensor * keys, ggml_tensor * queries) {
    ggml_tensor * x = ggml_mul_mat(context, keys, queries);
    ggml_prec_set_acc(x, GGML_PREC_F32);
    return x;
}

// Of keys [n_kv][n_head_kv][d_k] and `queries`, in which those of a KV head are together. The result has their order.
ggml_tensor * score_keys(ggml_context * context, ggml_backend_dev_t device, Inputs & inputs, ggml_tensor * k,
                         ggml_tensor * queries);

// [n_head][n_tokens]: the row of `watched`, counted from its start, that a query attends to most, and that row's share.
struct Peaks {
    ggml_tensor *rows, *shares;
    int          n_head;

    // Those of one token, once the graph has run. Returns their number; with null `peaks` it only counts.
    int copy(int token, int first_watched, sfi_peak * peaks) const;
};

Peaks find_peaks(ggml_context * context, ggml_backend_dev_t device, Inputs & inputs, const Shape & s,
                 const Sources & from, Range watched);

// Only fast steps with the scout come several at a time. Each KV head and token is then a *slice*, head by head.
struct Layer {
    ggml_context *     context;
    ggml_cgraph *      graph;
    ggml_backend_dev_t device;
    Inputs &           inputs;
    const State &      state;
    const Shape        s;
    const Form         form;

    ggml_tensor * q;           // [n_tokens][n_head][d_k]
    ggml_tensor * k;           // [n_kv][n_head_kv][d_k], contiguous
    ggml_tensor * v;           // [n_kv][n_head_kv][d_v], contiguous
    ggml_tensor * sink_logits; // [n_head] or null

    // `step` is the last.
    static Layer over(const Sources & from, ggml_context * context, ggml_cgraph * graph, ggml_backend_dev_t device,
                      Inputs & inputs, const State & state, const Shape & s, const Step & step) {
        return {context,
                graph,
                device,
                inputs,
                state,
                s,
                Form(s, step),
                from[kSrcQ],
                from[kSrcK],
                from[kSrcV],
                from[kSrcSinkLogits]};
    }

    // Adds the step to the graph, and returns a fast step's output, [n_tokens][n_head * d_v]. The other kinds read
    // every row, so their output is left to the caller's flash attention, and this is null.
    ggml_tensor * build() const;

  private:
    ggml_tensor * store_query() const;
    ggml_tensor * sliced_queries() const;
    ggml_tensor * shared_rows() const;
    ggml_tensor * list_mask() const;

    void          select() const;
    ggml_tensor * candidates_mask(Inputs::Extent extent) const;
    ggml_tensor * prior() const;
    ggml_tensor * refined(ggml_tensor * roots) const;
    ggml_tensor * looking_ahead(ggml_tensor * z) const;
    void          hold(ggml_tensor * rows) const;

    void          update_codes() const;
    ggml_tensor * scout(ggml_tensor * queries) const;

    // Calls f(rows, keys) with [rows][n_head_kv * d_k] in f32: in few parts, but too small to need much memory.
    template <class F> void for_each_part_of_k(Range rows, F f) const {
        const int size = round_up(std::max(ceil_div(rows.size(), 8), 4096), kCodeRows);
        for (int begin = rows.begin; begin < rows.end; begin += size) {
            const Range   part{begin, std::min(begin + size, rows.end)};
            ggml_tensor * keys = ggml_view_2d(context, k, s.n_head_kv * s.d_k, part.size(), k->nb[2], begin * k->nb[2]);
            f(part, ggml_cast(context, keys, GGML_TYPE_F32));
        }
    }
};

} // namespace sfi::portable
