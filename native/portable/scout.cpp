// The scout. A span's code is its mean key, so its logit is the mean of its rows'.
#include "layer.h"

#include <cmath>

namespace sfi::portable {

void Layer::update_codes() const {
    for_each_part_of_k(form.uncoded, [&](Range rows, ggml_tensor * keys) {
        ggml_tensor * means = ggml_pool_2d(context, keys, GGML_OP_POOL_AVG, 1, kSpan, 1, kSpan, 0, 0);
        means = ggml_permute(context, ggml_reshape_3d(context, means, s.d_k, s.n_head_kv, means->ne[1]), 0, 2, 1, 3);

        ggml_tensor * spans = ggml_arange(context, float(rows.begin / kSpan), float(rows.end / kSpan), 1.0f);
        ggml_build_forward_expand(graph,
                                  ggml_set_rows(context, state.codes, means, ggml_cast(context, spans, GGML_TYPE_I32)));
    });
}

// The ids of each slice's best spans. A span's grade is its largest share of a query's attention to the candidates.
ggml_tensor * Layer::scout(ggml_tensor * queries) const {
    const int n = s.n_kv / kSpan, group = s.group(), n_tokens = s.n_tokens, n_slices = s.n_head_kv * n_tokens;

    // No share is over 1, so adding this puts echo's spans first and other rows' last.
    ggml_tensor * bias =
        inputs.get_for_all<float>("spans", {n, 1, 1, n_tokens}, [=](const Step * step, float * values) {
            for (const Step * end = step + n_tokens; step != end; ++step, values += n) {
                const Range rows = candidates(*step, true);
                std::fill(values, values + rows.begin / kSpan, -INFINITY);
                std::fill(values + rows.end / kSpan, values + n, -INFINITY);
                for (int i = 0; i < step->n_echo; ++i) {
                    values[step->echo[i] / kSpan] = rows.has(step->echo[i]) ? 1.0f : -INFINITY;
                }
            }
        });

    // A KV head's codes are read once for all the tokens.
    ggml_tensor * codes =
        ggml_view_3d(context, state.codes, s.d_k, n, s.n_head_kv, state.codes->nb[1], state.codes->nb[2], 0);
    ggml_tensor * x = exact_product(context, codes,
                                    ggml_view_3d(context, queries, s.d_k, group * n_tokens, s.n_head_kv, queries->nb[2],
                                                 n_tokens * queries->nb[3], 0));

    x = ggml_soft_max_ext(context, ggml_reshape_4d(context, x, n, 1, group, n_slices), bias, s.scale, 0.0f);
    if (group > 1) {
        x = ggml_pool_2d(context, ggml_reshape_2d(context, x, n, group * n_slices), GGML_OP_POOL_MAX, 1, group, 1,
                         group, 0, 0);
    }
    x = ggml_add(context, ggml_reshape_4d(context, x, n, 1, 1, n_slices), bias);

    ggml_tensor * best = ggml_top_k(context, ggml_reshape_2d(context, x, n, n_slices), form.n_own / kSpan);
    best               = ggml_reshape_2d(context, best, best->ne[0] * n_tokens, s.n_head_kv);
    return ggml_reshape_2d(context, ggml_get_rows(context, state.span_ids, best), form.n_own, n_slices);
}

} // namespace sfi::portable
