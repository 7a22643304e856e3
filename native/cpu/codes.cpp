#include "codes.h"

#include "op/scout.h"
#include "rows.h"

#include <algorithm>
#include <cmath>

namespace sfi::cpu {

using namespace simd;

namespace {

constexpr int kAhead = 8; // rows; one head's lie too far apart for a hardware prefetcher

// The patch's mean key, its spread and its mean value.
void measure(const Params & p, int kv_head, Range rows, const Patch & patch) {
    const Shape & s = p.shape;

    // The sums are of distances from one key, since some channels lie far from zero.
    float pivot[kMaxHeadSize], sums[kMaxHeadSize] = {}, squares[kMaxHeadSize] = {}, values[kMaxHeadSize] = {};
    read_row(s.type_k, p.key(rows.end - 1, kv_head), s.d_k, pivot);
    for (int row = rows.begin; row < rows.end; ++row) {
        prefetch_bytes(ahead(p.key(row, kv_head), kAhead * p.k_stride), s.k_bytes());
        prefetch_bytes(ahead(p.value(row, kv_head), kAhead * p.v_stride), s.v_bytes());

        float x[kMaxHeadSize];
        read_row(s.type_k, p.key(row, kv_head), s.d_k, x);
        for (int d = 0; d < s.d_k; d += kLanes) {
            const Vec off = sub(load(x + d), load(pivot + d));
            store(sums + d, add(load(sums + d), off));
            store(squares + d, fma(off, off, load(squares + d)));
        }
        read_row(s.type_v, p.value(row, kv_head), s.d_v, x);
        for (int d = 0; d < s.d_v; d += kLanes) {
            store(values + d, add(load(values + d), load(x + d)));
        }
    }

    const Vec each = splat(1.0f / float(rows.size()));
    for (int d = 0; d < s.d_k; d += kLanes) {
        const Vec off = mul(load(sums + d), each), variance = sub(mul(load(squares + d), each), mul(off, off));
        store_f16(patch.mean + d, add(load(pivot + d), off));
        store_f16(patch.spread + d, sqrt(max(variance, splat(kLeastSpread * kLeastSpread))));
    }
    for (int d = 0; d < s.d_v; d += kLanes) {
        store_f16(patch.value + d, mul(load(values + d), each));
    }
}

// Writes the codes of a key that has been centred and scaled, and returns its size.
float code_key(const float * x, int d_k, int row, uint8_t * codes) {
    const float squares  = squared_norm(x, d_k);
    const Vec   to_level = splat(1.0f / (std::sqrt(squares / float(d_k)) + kTiny));

    int8_t levels[kMaxHeadSize];
    Vec    along = zero();
    for (int d = 0; d < d_k; d += kLanes) {
        const Vec level = round(min(max(fma(load(x + d), to_level, splat(kMiddleLevel)), zero()), splat(3.0f)));
        store_i8(levels + d, level);
        along = fma(sub(level, splat(kMiddleLevel)), load(x + d), along);
    }
    for (int word = 0; word < d_k / kWordChannels; ++word) {
        uint32_t quads[4];
        std::memcpy(quads, levels + word * kWordChannels, sizeof quads);
        const uint32_t all = quads[0] | quads[1] << 2 | quads[2] << 4 | quads[3] << 6;
        std::memcpy(codes + word_offset(row, word, d_k), &all, sizeof all);
    }
    return squares / (sum(along) + kTiny);
}

void code_patch(const Params & p, int kv_head, Range rows, const Patch & patch) {
    const int d_k = p.shape.d_k;
    measure(p, kv_head, rows, patch);

    float mean[kMaxHeadSize], to_units[kMaxHeadSize];
    for (int d = 0; d < d_k; d += kLanes) {
        store(mean + d, load_f16(patch.mean + d));
        store(to_units + d, div(splat(1.0f), load_f16(patch.spread + d)));
    }
    // The last row also stands for any that the block lacks. They are no candidates.
    float sizes[kCodeRows];
    for (int i = 0; i < kCodeRows; ++i) {
        float x[kMaxHeadSize];
        read_row(p.shape.type_k, p.key(std::min(rows.begin + i, rows.end - 1), kv_head), d_k, x);
        for (int d = 0; d < d_k; d += kLanes) {
            store(x + d, mul(sub(load(x + d), load(mean + d)), load(to_units + d)));
        }
        sizes[i] = code_key(x, d_k, i, patch.codes);
    }
    for (int i = 0; i < kCodeRows; i += kLanes) {
        store_f16(patch.sizes + i, load(sizes + i));
    }
}

} // namespace

void update_codes(const Params & p, const Team & team) {
    const Shape &    s     = p.shape;
    const ScoutState state = LayerState(s, p.state).scout;
    const int        first = p.step->n_coded / kCodeRows;

    const Range mine = team.share(std::max(p.step->count_blocks() - first, 0) * s.n_head_kv);
    for (int i = mine.begin; i < mine.end; ++i) {
        const int   block = first + i / s.n_head_kv, kv_head = i % s.n_head_kv;
        const Range rows = {block * kCodeRows, std::min((block + 1) * kCodeRows, p.step->n_rows)};
        code_patch(p, kv_head, rows, state.patch(s, kv_head, block));
    }
}

} // namespace sfi::cpu
