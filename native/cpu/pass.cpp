#include "pass.h"

#include "queries.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace sfi::cpu {

using namespace simd;

Pass::Pass(const Params & p, const Partials & partials, const Peaks & peaks, const SelectWork * select,
           const PassScratch & scratch) :
    p_(p),
    s_(p_.shape),
    partials_(partials),
    peaks_(peaks),
    select_(select),
    scratch_(scratch),
    state_(p.shape, p.state),
    group_(s_.group()),
    n_queries_(group_ * count_probes(p)) {
    prepare_queries();
}

void Pass::add(const Tile & t, int share, const Lift * lift) const {
    score(t);
    if (p_.kind() == SFI_STEP_SLOW) {
        keep_logits(t);
    }
    hide(t);
    if (watches(p_)) {
        watch(t, share);
    }
    if (lift) {
        raise(t, *lift);
    }
    for (int head = t.heads.begin * group_; head < t.heads.end * group_; ++head) {
        weigh(t.n_padded, share, head);
    }
    with_block_type(s_.type_v, [&](auto tag) {
        using Block = typename decltype(tag)::type;
        (t.is_warm ? add_tile<Block, true> : add_tile<Block, false>)(s_, t.heads, t.v, scratch_.weights,
                                                                     partials_.values(share, 0));
    });
}

void Pass::prepare_queries() {
    for (int j = 0; j < s_.n_head_kv * n_queries_; ++j) {
        const int     head = j / n_queries_ * s_.group() + j % s_.group();
        float *       out  = scratch_.floats + size_t(j) * s_.d_k;
        const float * q    = probe_query(p_, head, j % n_queries_ / s_.group());
        for (int d = 0; d < s_.d_k; d += kLanes) {
            store(out + d, mul(load(q + d), splat(s_.scale)));
        }
        if (s_.type_k != KvType::f16) {
            scratch_.unit[j] = to_terms(out, scratch_.terms + size_t(j) * s_.d_k);
        }
    }
}

// 16 bits a value, where ggml's own quantized dot products give the query 8.
float Pass::to_terms(const float * q, Term * out) const {
    Vec top = splat(kTiny);
    for (int d = 0; d < s_.d_k; d += kLanes) {
        top = max(max(load(q + d), sub(zero(), load(q + d))), top);
    }
    const float to_range = kTermRange / largest(top);
    for (int d = 0; d < s_.d_k; ++d) {
        const float x = q[d] * to_range;
        out[d]        = Term(kDepth == 1 ? x : x + std::copysign(0.5f, x));
    }
    return 1.0f / to_range;
}

void Pass::score(const Tile & t) const {
    with_block_type(s_.type_k, [&](auto tag) {
        score_tile<typename decltype(tag)::type>(s_, t.heads, t.k, {scratch_.floats, scratch_.terms, n_queries_},
                                                 scratch_.logits);
    });
    if (s_.type_k == KvType::f16 && s_.softcap == 0.0f) {
        return;
    }
    for (int query = t.heads.begin * n_queries_; query < t.heads.end * n_queries_; ++query) {
        const Vec unit = splat(s_.type_k == KvType::f16 ? 1.0f : scratch_.unit[query]);
        for (float *x = logits_of(query), *end = x + t.n_padded; x < end; x += kLanes) {
            const Vec logit = mul(load(x), unit);
            store(x, s_.softcap == 0.0f ? logit : softcap(logit, s_.softcap));
        }
    }
}

// Copies the logits out in row order. A slow step's rows are one run, so a stream's are consecutive.
void Pass::keep_logits(const Tile & t) const {
    for (int stream = 0; stream < kStreams; ++stream) {
        int n = 0;
        for (; stream + n * kStreams < t.k.n && t.row[stream + n * kStreams] != Tile::kNoRow; ++n) {}

        for (int head = 0; head < s_.n_head_kv && n > 0; ++head) {
            for (int j = 0; j < n_queries_; ++j) {
                const float * in  = logits_of(head * n_queries_ + j) + stream;
                float *       out = select_->logits(head) + j * select_->stride() + t.row[stream];
                for (int i = 0; i < n; ++i) {
                    out[i] = in[i * kStreams];
                }
            }
            for (int i = 0; p_.step->selector.refine && i < n; ++i) {
                float key[kMaxHeadSize];
                read_row(s_.type_k, t.k.at[stream + i * kStreams] + head * s_.k_bytes(), s_.d_k, key);
                select_->key_norms(head)[t.row[stream] + i] = squared_norm(key, s_.d_k);
            }
        }
    }
}

// Takes out padding, masked rows, and the echo rows that a KV head also holds among its packed ones.
void Pass::hide(const Tile & t) const {
    for (int i = 0; i < t.n_padded; ++i) {
        const bool from_all = t.row[i] == Tile::kNoRow || (p_.mask && p_.mask[t.row[i]] != 0);
        for (int head = t.heads.begin; (from_all || (t.is_echo[i] && p_.step->n_held > 0)) && head < t.heads.end;
             ++head) {
            if (from_all || state_.holds(head, t.row[i])) {
                for (int j = 0; j < group_; ++j) {
                    logits_of(head * n_queries_ + j)[i] = kMasked;
                }
            }
        }
    }
}

void Pass::watch(const Tile & t, int share) const {
    std::optional<WatchedRows> rows;
    for (int head = t.heads.begin; head < t.heads.end; ++head) {
        if (!rows || t.is_packed) {
            rows.emplace(*p_.step, t, t.is_packed ? state_.slots + size_t(head) * s_.max_selected : nullptr);
        }
        for (int j = 0; j < group_; ++j) {
            peaks_.add(share, head * group_ + j, logits_of(head * n_queries_ + j), *rows);
        }
    }
}

void Pass::raise(const Tile & t, const Lift & lift) const {
    for (int j = 0; j < group_; ++j) {
        float *   x    = own_logits(t.heads.begin * group_ + j);
        const Vec most = splat(lift.log_masses[j] + lift.log_most_share);
        for (int i = 0; i < t.n_padded; i += kLanes) {
            store(x + i, max(min(simd::add(load(x + i), load(lift.log_weights + i)), most), load(x + i)));
        }
    }
}

// The online softmax: a tile's logits become weights under the query's running maximum.
void Pass::weigh(int n, int share, int head) const {
    const float * logits      = own_logits(head);
    float *       weights     = scratch_.weights + head * kTileRows;
    float &       running_max = partials_.max(share, head);
    float &       mass        = partials_.mass(share, head);

    Vec top = load(logits);
    for (int i = kLanes; i < n; i += kLanes) {
        top = max(top, load(logits + i));
    }
    if (greater_bits(top, splat(running_max))) {
        const float new_max = largest(top);
        const Vec   shrink  = exp(splat(running_max - new_max));
        float *     values  = partials_.values(share, head);
        for (int d = 0; d < s_.d_v; d += kLanes) {
            store(values + d, mul(load(values + d), shrink));
        }
        mass *= largest(shrink);
        running_max = new_max;
    }

    const Vec shift = splat(running_max);
    Vec       total = zero();
    for (int i = 0; i < n; i += kLanes) {
        const Vec weight = exp(sub(load(logits + i), shift));
        store(weights + i, weight);
        total = simd::add(total, weight);
    }
    mass += sum(total);
}

} // namespace sfi::cpu
