#include "codes.h"

#include "bits.h"
#include "rows.h"

#include <algorithm>
#include <cmath>

namespace sfi::cpu {

using namespace simd;

namespace {

// A head that loses nothing now may be the one that looks a fact up later.
constexpr float kLeastNeed = 0.05f;

// Calls f(channel, vector) for one head of a key.
template <class F> SFI_INLINE void for_each_vector(const Params & p, int row, int head, F f) {
    const Shape & s = p.shape;

    float key[kMaxHeadSize];
    read_row(s.type_k, p.k + row * p.k_stride + head * s.k_bytes(), s.d_k, key);
    for (int d = 0; d < s.d_k; d += kLanes) {
        f(d, load(key + d));
    }
}

void code_block(const Params & p, const ScoutState & state, int block) {
    const int   d_k    = p.shape.d_k;
    const Range rows   = {block * kCodeRows, std::min((block + 1) * kCodeRows, p.step->n_rows)};
    const Vec   weight = splat(1.0f / float(rows.size()));

    // The means take the keys in memory order, and so bring them into the CPU's cache.
    std::fill_n(state.means + block * state.n_channels, state.n_channels, 0.0f);
    std::fill_n(state.spreads + block * state.n_channels, state.n_channels, 0.0f);
    for (int row = rows.begin; row < rows.end; ++row) {
        for (int head = 0; head < p.shape.n_head_kv; ++head) {
            float * mean = state.means + block * state.n_channels + head * d_k;
            for_each_vector(p, row, head, [&](int d, Vec x) { store(mean + d, fma(x, weight, load(mean + d))); });
        }
    }

    for (int head = 0; head < p.shape.n_head_kv; ++head) {
        const size_t  first  = block * state.n_channels + size_t(head) * d_k;
        const float * mean   = state.means + first;
        float *       spread = state.spreads + first;
        uint8_t *     codes  = state.codes + first * kCodeBytes;
        for (int byte = 0; byte < kCodeBytes; ++byte) {
            // Eight rows' bits are added up as floats, since the channels lie across the lanes.
            float sums[kMaxHeadSize];
            std::fill_n(sums, d_k, 0.0f);
            for (int bit = 0; bit < 8 && flag_in(byte, bit) < rows.size(); ++bit) {
                const Vec worth = splat(bit < 7 ? float(1 << bit) : -128.0f);
                for_each_vector(p, rows.begin + flag_in(byte, bit), head, [&](int d, Vec x) {
                    const Vec rest = sub(x, load(mean + d));
                    store(spread + d, fma(max(rest, sub(zero(), rest)), weight, load(spread + d)));
                    store(sums + d, add(load(sums + d), keep_if_greater(worth, rest, zero())));
                });
            }
            int8_t bytes[kMaxHeadSize];
            for (int d = 0; d < d_k; d += kLanes) {
                store_i8(bytes + d, load(sums + d));
            }
            for (int d = 0; d < d_k; ++d) {
                codes[d * kCodeBytes + byte] = uint8_t(bytes[d]);
            }
        }
    }
}

// The share of this step's own attention that went to candidates that are not selected.
float lost_share(const Params & p, const SelectWork & selection, const Partials & partials, int head) {
    const int     kv_head = head / p.shape.group(), j = head % p.shape.group();
    const float * roots = selection.logits(kv_head) + j * selection.stride();
    const float   unit  = selection.weights(kv_head)[j];

    float kept = 0.0f;
    for (size_t w = 0; w < selection.n_words(); ++w) {
        for_each_bit(selection.chosen(kv_head)[w], int(w) * 64, [&](int row) { kept += roots[row] * roots[row]; });
    }
    const float in_candidates = std::exp(selection.log_masses(kv_head)[j] - partials.log_mass(p, head));
    const float lost          = in_candidates * (1.0f - kept * unit * unit);
    return lost > 0.0f ? std::min(lost, 1.0f) : 0.0f; // also for a broken model's NaN
}

} // namespace

void update_codes(const Params & p, const Team & team) {
    const ScoutState state = LayerState(p.shape, p.state).scout;
    const int        first = p.step->n_coded / kCodeRows;
    const Range      mine  = team.share(std::max(ceil_div(p.step->recent_start, kCodeRows) - first, 0));
    for (int i = mine.begin; i < mine.end; ++i) {
        code_block(p, state, first + i);
    }
}

void prepare_scout(const Params & p, const Team & team, const SelectWork & selection, const Partials & partials) {
    const ScoutState state    = LayerState(p.shape, p.state).scout;
    const int        n_blocks = ceil_div(p.step->recent_start, kCodeRows);

    const Range vectors = team.share(int(state.n_channels) / kLanes);
    std::fill_n(state.scale + vectors.begin * kLanes, vectors.size() * kLanes, 0.0f);
    for (int block = 0; block < n_blocks; ++block) {
        const float * spread = state.spreads + block * state.n_channels;
        for (int i = vectors.begin * kLanes; i < vectors.end * kLanes; i += kLanes) {
            store(state.scale + i, fma(load(spread + i), splat(1.0f / float(n_blocks)), load(state.scale + i)));
        }
    }

    const Range heads = team.share(p.shape.n_head);
    for (int head = heads.begin; head < heads.end; ++head) {
        state.need[head] = kLeastNeed + std::sqrt(lost_share(p, selection, partials, head));
    }
}

} // namespace sfi::cpu
