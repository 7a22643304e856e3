// Flash attention keeps no weights, so the rows that a step looked at are found beside it, from exact logits.
#include "layer.h"

namespace sfi::portable {

Peaks find_peaks(ggml_context * context, ggml_backend_dev_t device, Inputs & inputs, const Shape & s,
                 const Sources & from, Range watched) {
    const int n_queries = s.n_head * s.n_tokens;

    ggml_tensor * x = score_keys(context, device, inputs, from[kSrcK], ggml_permute(context, from[kSrcQ], 0, 2, 1, 3));
    x               = ggml_reshape_3d(context, x, s.n_kv, s.n_tokens, s.n_head);
    if (s.softcap != 0.0f) {
        x = ggml_tanh(context, ggml_scale(context, x, s.scale / s.softcap));
    }
    x = ggml_soft_max_ext(context, x, from[kSrcMask], s.softcap != 0.0f ? s.softcap : s.scale, 0.0f);
    ggml_soft_max_add_sinks(x, from[kSrcSinkLogits]);
    x = ggml_cont(context,
                  ggml_view_2d(context, x, watched.size(), n_queries, x->nb[1], watched.begin * sizeof(float)));

    ggml_tensor * rows   = ggml_argmax(context, x);
    ggml_tensor * shares = ggml_get_rows(context, ggml_reshape_3d(context, x, 1, watched.size(), n_queries),
                                         ggml_reshape_2d(context, rows, 1, n_queries));
    ggml_set_output(rows), ggml_set_output(shares);
    return {rows, shares, s.n_head};
}

int Peaks::copy(int token, int first_watched, sfi_peak * peaks) const {
    if (peaks) {
        const size_t         n = size_t(ggml_nelements(rows));
        std::vector<int32_t> found(n);
        std::vector<float>   weights(n);
        ggml_backend_tensor_get(rows, found.data(), 0, ggml_nbytes(rows));
        ggml_backend_tensor_get(shares, weights.data(), 0, ggml_nbytes(shares));
        for (size_t at = size_t(token); at < n; at += n / size_t(n_head)) {
            *peaks++ = {first_watched + found[at], weights[at]};
        }
    }
    return n_head;
}

} // namespace sfi::portable
