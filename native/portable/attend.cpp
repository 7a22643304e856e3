#include "layer.h"

#include <cmath>

namespace sfi::portable {

namespace {

// A Vulkan device may bind a tensor only at a multiple of this.
constexpr size_t kAlignment = 256;

ggml_tensor * aligned(ggml_context * context, ggml_tensor * view) {
    return view->view_offs % kAlignment ? ggml_cont(context, view) : view;
}

// Slices `first` to `first + n` of a tensor that has them on its last axis.
ggml_tensor * slices(ggml_context * context, ggml_tensor * t, int first, int n) {
    return n == t->ne[3] ? t
                         : aligned(context, ggml_view_4d(context, t, t->ne[0], t->ne[1], t->ne[2], n, t->nb[1],
                                                         t->nb[2], t->nb[3], first * t->nb[3]));
}

// Flash attention over a list of rows for each slice. `q`, `rows` and `mask` are [slices][group][1][d_k], [slices][n]
// and [slices][1][1][n]. Slices share their sink logits, so a model that has those takes a call for each KV head.
ggml_tensor * attend_to_rows(ggml_context * context, const Shape & s, ggml_tensor * q, ggml_tensor * k, ggml_tensor * v,
                             ggml_tensor * sink_logits, ggml_tensor * rows, ggml_tensor * mask) {
    const int group = s.group(), n_ids = s.n_kv * s.n_head_kv, n_slices = s.n_head_kv * s.n_tokens;
    const int n_in_call = sink_logits ? s.n_tokens : n_slices;

    k = ggml_view_2d(context, k, s.d_k, n_ids, k->nb[1], 0);
    v = ggml_view_2d(context, v, s.d_v, n_ids, v->nb[1], 0);

    ggml_tensor * out = nullptr;
    for (int first = 0; first < n_slices; first += n_in_call) {
        ggml_tensor * list = ggml_view_2d(context, rows, rows->ne[0], n_in_call, rows->nb[1], first * rows->nb[1]);
        ggml_tensor * part = ggml_flash_attn_ext_rows(context, slices(context, q, first, n_in_call), k, v,
                                                      slices(context, mask, first % int(mask->ne[3]), n_in_call), list,
                                                      s.scale, 0.0f, s.softcap);
        ggml_prec_set_acc(part, GGML_PREC_F32);
        if (sink_logits) {
            const size_t offset = first / s.n_tokens * group * sizeof(float);
            ggml_flash_attn_ext_add_sinks(part, aligned(context, ggml_view_1d(context, sink_logits, group, offset)));
        }
        out = out ? ggml_concat(context, out, part, 3) : part;
    }
    if (s.n_tokens > 1) {
        out = ggml_reshape_3d(context, out, group * s.d_v, s.n_tokens, s.n_head_kv);
        out = ggml_cont(context, ggml_permute(context, out, 0, 2, 1, 3));
    }
    return ggml_reshape_2d(context, out, s.n_head * s.d_v, s.n_tokens);
}

} // namespace

ggml_tensor * Layer::build() const {
    if (form.kind == SFI_STEP_SLOW) {
        form.scouts ? update_codes() : select();
        return nullptr;
    }
    if (!form.scouts) {
        ggml_build_forward_expand(graph, store_query());
    }
    if (form.kind == SFI_STEP_DENSE) {
        return nullptr;
    }
    ggml_tensor *queries = sliced_queries(), *rows = shared_rows();
    if (form.n_own > 0) {
        ggml_tensor * own = form.scouts ? scout(queries)
                                        : ggml_view_2d(context, state.selected, form.n_own, s.n_head_kv,
                                                       form.n_own * sizeof(int32_t), 0);
        rows              = ggml_concat(context, rows, own, 0);
    }
    ggml_tensor * out = attend_to_rows(context, s, queries, k, v, sink_logits, rows, list_mask());
    ggml_build_forward_expand(graph, out);
    return out;
}

// [slices][group][1][d_k]
ggml_tensor * Layer::sliced_queries() const {
    const int     group = s.group();
    ggml_tensor * x     = q;
    if (s.n_tokens > 1) {
        x = ggml_cont(context, ggml_view_4d(context, q, s.d_k, group, s.n_tokens, s.n_head_kv, q->nb[1], q->nb[2],
                                            group * q->nb[1], 0));
    }
    return ggml_view_4d(context, x, s.d_k, 1, group, s.n_head_kv * s.n_tokens, x->nb[1], x->nb[1], group * x->nb[1], 0);
}

// Returns all the stored queries.
ggml_tensor * Layer::store_query() const {
    ggml_tensor * slot = inputs.get<int32_t>("query_slot", {1}, [](const Step & step, int32_t * at) {
        *at = step.store_at(step.n_rows - 1);
        *at = *at == kNotStored ? kPassingQuery : *at;
    });
    return ggml_set_rows(context, state.queries, ggml_permute(context, q, 0, 2, 1, 3), slot);
}

// The list up to a head's own rows. Padding is row 0, under a mask.
ggml_tensor * Layer::shared_rows() const {
    const int n = form.n_listed - form.n_own, n_heads = s.n_head_kv, n_tokens = s.n_tokens;
    return inputs.get_for_all<int32_t>(
        "rows", {n, n_heads * n_tokens}, [=, form = form](const Step * steps, int32_t * ids) {
            for (int slice = 0; slice < n_heads * n_tokens; ++slice, ids += n) {
                const Step & step     = steps[slice % n_tokens];
                const Range  left_out = candidates(step, form.scouts);
                const int    head     = slice / n_tokens;
                for (int i = 0; i < std::min(step.n_echo, form.n_echo); ++i) {
                    ids[i] = row_id(step.echo[i], head, n_heads);
                }
                for (int i = 0; i < step.n_rows - left_out.size(); ++i) {
                    ids[form.n_echo + i] = row_id(i < left_out.begin ? i : i + left_out.size(), head, n_heads);
                }
            }
        });
}

ggml_tensor * Layer::list_mask() const {
    // Separate calls for the KV heads can share one.
    const int     n = form.n_listed - form.n_echo, n_tokens = s.n_tokens;
    const int     n_slices = form.scouts && sink_logits ? n_tokens : n_tokens * s.n_head_kv;
    ggml_tensor * mask     = inputs.get_for_all<ggml_fp16_t>(
        "mask", {n, 1, 1, n_slices}, [=, form = form](const Step * steps, ggml_fp16_t * values) {
            for (int slice = 0; slice < n_slices; ++slice, values += n) {
                const Step & step     = steps[slice % n_tokens];
                const int    n_shared = step.n_rows - candidates(step, form.scouts).size();
                std::fill(values + n_shared, values + n - form.n_own, ggml_fp32_to_fp16(-INFINITY));
            }
        });
    if (form.n_echo == 0) {
        return mask;
    }
    // An echo row that a head has selected is hidden, so that no row counts twice. Unused slots name no candidate.
    ggml_tensor * echo =
        inputs.get<int32_t>("echo", {form.n_echo}, [n = form.n_echo](const Step & step, int32_t * rows) {
            std::fill(std::copy_n(step.echo, step.n_echo, rows), rows + n, step.recent_start);
        });
    ggml_tensor * hidden = ggml_permute(context, ggml_get_rows(context, state.hidden, echo), 3, 0, 1, 2);
    return ggml_concat(context, ggml_cast(context, hidden, GGML_TYPE_F16), mask, 0);
}

} // namespace sfi::portable
