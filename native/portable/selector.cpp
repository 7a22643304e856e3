// The Selector, with its stages numbered as in docs/attention.md. Scores are [n_head_kv][n_kv].
#include "op/selector.h"

#include "layer.h"

#include <cfloat>
#include <cmath>
#include <numeric>

namespace sfi::portable {

namespace {

// The score of a row that is no candidate. It is finite, so that no sum of two is a NaN.
constexpr float kOut = -1e30f;

ggml_tensor * at_least(ggml_context * context, ggml_tensor * x, float least) {
    return ggml_clamp(context, x, least, FLT_MAX);
}

ggml_tensor * safe_log(ggml_context * context, ggml_tensor * x, float least = kFloor) {
    return ggml_log(context, at_least(context, x, least));
}

ggml_tensor * normalized(ggml_context * context, ggml_tensor * x) {
    return ggml_div(context, x, at_least(context, ggml_sum_rows(context, x), kFloor));
}

ggml_tensor * transposed(ggml_context * context, ggml_tensor * x) {
    return ggml_cont(context, ggml_transpose(context, x));
}

// value(i, n) for candidate i of n, and `outside` for the other rows.
template <class F>
ggml_tensor * by_row(Inputs & inputs, const char * name, Inputs::Extent extent, float outside, F value) {
    return inputs.get<float>(name, extent, [=](const Step & step, float * values) {
        const Range rows = candidates(step, false);
        for (int row = 0; row < extent.ne0 * extent.ne1; ++row) {
            values[row] = rows.has(row) ? value(row - rows.begin, rows.size()) : outside;
        }
    });
}

} // namespace

void Layer::select() const {
    const int     n_probes = form.n_probes, n_head = s.n_head, n_queries = n_probes * s.group();
    ggml_tensor * slots  = inputs.get<int32_t>("probes", {n_probes, n_head}, [=](const Step & step, int32_t * at) {
        for (int i = 0; i < n_probes * n_head; ++i) {
            at[i] = i % n_probes ? step.probe_at(i % n_probes) : kPassingQuery;
        }
    });
    ggml_tensor * probes = ggml_get_rows(context, store_query(), slots);
    ggml_tensor * x =
        score_keys(context, device, inputs, k, ggml_reshape_3d(context, probes, s.d_k, n_queries, s.n_head_kv));

    // 1.
    float scale = s.scale;
    if (s.softcap != 0.0f) {
        x     = ggml_tanh(context, ggml_scale(context, x, s.scale / s.softcap));
        scale = s.softcap;
    }
    x = ggml_reshape_3d(context, x, s.n_kv, 1, n_probes * n_head);
    x = ggml_sqrt(context, ggml_soft_max_ext(context, x, candidates_mask({s.n_kv}), scale, 0.0f));
    x = ggml_reshape_2d(context, x, s.n_kv, n_probes * n_head);

    ggml_tensor * roots = ggml_pool_2d(context, x, GGML_OP_POOL_AVG, 1, n_queries, 1, n_queries, 0, 0);
    ggml_tensor * z =
        form.refine ? refined(roots) : ggml_scale(context, safe_log(context, roots, std::sqrt(kFloor)), 2.0f);

    // 6 and 7.
    hold(ggml_top_k(context, looking_ahead(z), form.n_own));
}

ggml_tensor * score_keys(ggml_context * context, ggml_backend_dev_t device, Inputs & inputs, ggml_tensor * k,
                         ggml_tensor * queries) {
    ggml_tensor * x = exact_product(context, ggml_permute(context, k, 0, 2, 1, 3), queries);
    if (ggml_backend_dev_supports_op(device, x)) {
        return x;
    }
    // Vulkan reads quantized rows only whole. So each query gets zeros for the other KV heads.
    const int64_t d = k->ne[0], n = k->ne[1], n_each = ggml_nrows(queries) / n;
    ggml_tensor * diagonal = inputs.get<float>("diagonal", {1, n, 1, n}, [n](const Step &, float * values) {
        for (int i = 0; i < n; ++i) {
            values[i * n + i] = 1.0f;
        }
    });
    queries                = ggml_is_contiguous(queries) ? queries : ggml_cont(context, queries);
    queries = ggml_repeat_4d(context, ggml_reshape_4d(context, queries, d, 1, n_each, n), d, n, n_each, n);
    queries = ggml_reshape_2d(context, ggml_mul(context, queries, diagonal), n * d, n * n_each);
    return exact_product(context, ggml_view_2d(context, k, n * d, k->ne[2], k->nb[2], 0), queries);
}

ggml_tensor * Layer::candidates_mask(Inputs::Extent extent) const {
    return by_row(inputs, "candidates", extent, -INFINITY, [](int, int) { return 0.0f; });
}

// 2.
ggml_tensor * Layer::prior() const {
    ggml_tensor * norms = nullptr; // squared
    for_each_part_of_k({0, s.n_kv}, [&](Range rows, ggml_tensor * keys) {
        keys               = ggml_reshape_2d(context, ggml_sqr(context, keys), s.d_k, s.n_head_kv * rows.size());
        ggml_tensor * part = ggml_reshape_2d(context, ggml_sum_rows(context, keys), s.n_head_kv, rows.size());
        norms              = norms ? ggml_concat(context, norms, part, 1) : part;
    });
    ggml_tensor * by_norm =
        ggml_exp(context, ggml_scale(context, safe_log(context, transposed(context, norms)), -0.25f));
    ggml_tensor * by_age = by_row(inputs, "ages", {s.n_kv}, 0.0f, [](int i, int n) {
        const float u = float(i) / float(std::max(n - 1, 1));
        return std::pow(std::exp(-kDecay * std::pow(u, kDecayPower)) * std::pow(1.0f - u, kBrakePower), kPositionPower);
    });
    return normalized(context, ggml_mul(context, by_norm, by_age));
}

ggml_tensor * Layer::refined(ggml_tensor * roots) const {
    // 3.
    ggml_tensor * f     = normalized(context, ggml_sqr(context, roots));
    ggml_tensor * apart = ggml_sub(context, f, prior());
    ggml_tensor * share = ggml_div(context, ggml_sum_rows(context, ggml_mul(context, f, apart)),
                                   at_least(context, ggml_sum_rows(context, ggml_sqr(context, apart)), kFloor));
    f                   = ggml_sub(context, f, ggml_mul(context, apart, ggml_clamp(context, share, 0.0f, kMaxFusion)));

    // 4. A row that is no candidate is at the floor, so it is no candidate's best neighbour.
    ggml_tensor * z    = safe_log(context, f);
    ggml_tensor * best = ggml_pool_1d(context, z, GGML_OP_POOL_MAX, 2 * kNmsRadius + 1, 1, kNmsRadius);
    z                  = ggml_sub(context, z, ggml_scale(context, ggml_sub(context, best, z), kNmsStrength));

    // 5.
    ggml_tensor * shares = ggml_soft_max_ext(context, transposed(context, z), nullptr, 1.0f / kHeadTemperature, 0.0f);
    return ggml_add(context, z, ggml_scale(context, safe_log(context, transposed(context, shares)), kHeadStrength));
}

// A score that falls with distance is a plain maximum of scores on a ramp. It also rules out all but the candidates.
ggml_tensor * Layer::looking_ahead(ggml_tensor * z) const {
    const auto ramp = [&](const char * name, float slope) {
        return by_row(inputs, name, {s.n_kv}, kOut, [slope](int i, int n) { return slope * float(i - n / 2); });
    };
    z = ggml_add(context, z, ramp("up", kLookAheadSlope));
    z = ggml_pool_1d(context, z, GGML_OP_POOL_MAX, form.look_ahead + 1, 1, form.look_ahead);
    return ggml_add(context, ggml_view_2d(context, z, s.n_kv, s.n_head_kv, z->nb[1], 0),
                    ramp("down", -kLookAheadSlope));
}

// `rows` is [n_head_kv][n_own].
void Layer::hold(ggml_tensor * rows) const {
    const int n_selected = form.n_own * s.n_head_kv, n_ids = s.n_kv * s.n_head_kv;

    ggml_tensor * heads = inputs.get<float>("heads", {1, s.n_head_kv}, [n = s.n_head_kv](const Step &, float * values) {
        std::iota(values, values + n, 0.0f);
    });
    ggml_tensor * starts =
        ggml_scale(context, ggml_cast(context, rows, GGML_TYPE_F32), float(row_id(1, 0, s.n_head_kv)));
    ggml_tensor * ids    = ggml_reshape_1d(context, ggml_add(context, starts, heads), n_selected);
    ggml_tensor * minus  = ggml_fill(context, ggml_reshape_2d(context, ids, 1, n_selected), -INFINITY);
    ggml_tensor * hidden = ggml_repeat_4d(context, candidates_mask({1, s.n_kv}), s.n_head_kv, s.n_kv, 1, 1);

    ids = ggml_cpy(context, ids, ggml_view_1d(context, state.selected, n_selected, 0));
    hidden =
        ggml_cpy(context, hidden, ggml_view_2d(context, state.hidden, s.n_head_kv, s.n_kv, state.hidden->nb[1], 0));
    ggml_build_forward_expand(graph, ggml_set_rows(context, ggml_reshape_2d(context, hidden, 1, n_ids), minus, ids));
}

} // namespace sfi::portable
