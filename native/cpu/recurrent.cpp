#include "recurrent.h"

#include "simd.h"

#include <algorithm>
#include <cmath>

namespace sfi::cpu {

using namespace simd;

namespace {

constexpr int kRows = 8; // of a state. They do not depend on the others, so they stay in L1 for the whole batch

SFI_INLINE void sum_rows(const Vec (&x)[kRows], float * out) {
    sum4(x, out);
    sum4(x + 4, out + 4);
}

// One token for kRows rows. `from` may be `to`.
SFI_INLINE void update(const float * from, float * to, int size, const float * q, const float * k, const float * v,
                       float gate, float beta, float * out) {
    Vec   sums[kRows];
    float known[kRows];
    std::fill_n(sums, kRows, zero());
    for (int i = 0; i < size; i += kLanes) {
        const Vec key = load(k + i);
        SFI_UNROLL
        for (int row = 0; row < kRows; ++row) {
            sums[row] = fma(load(from + row * size + i), key, sums[row]);
        }
    }
    sum_rows(sums, known);

    float news[kRows];
    for (int row = 0; row < kRows; ++row) {
        news[row] = beta * (v[row] - gate * known[row]);
    }
    std::fill_n(sums, kRows, zero());
    for (int i = 0; i < size; i += kLanes) {
        const Vec key = load(k + i), query = load(q + i);
        SFI_UNROLL
        for (int row = 0; row < kRows; ++row) {
            const Vec x = fma(key, splat(news[row]), mul(load(from + row * size + i), splat(gate)));
            store(to + row * size + i, x);
            sums[row] = fma(x, query, sums[row]);
        }
    }
    sum_rows(sums, out);
}

} // namespace

void delta_rule(const DeltaRule & d, const Team & team) {
    constexpr int kRun = 16; // tokens whose queries and keys fit L1 beside the rows

    const int    n_heads = d.v.n_heads, size = d.size;
    const size_t per_state = size_t(n_heads) * size * size;
    const float  scale     = 1.0f / std::sqrt(float(size));
    const auto after = [&](int t) { return d.snapshots + std::min(d.n_tokens - 1 - t, d.n_snapshots - 1) * per_state; };

    const Range heads = team.share(n_heads);
    for (int head = heads.begin; head < heads.end; ++head) {
        for (int first = 0; first < d.n_tokens; first += kRun) {
            const int n = std::min(kRun, d.n_tokens - first);

            float gates[kRun];
            for (int i = 0; i < n; ++i) {
                gates[i] = std::exp(*d.log_gate.at(head, first + i));
            }
            const float * q = d.q.at(head, first), *k = d.k.at(head, first), *v = d.v.at(head, first);
            const float * beta = d.beta.at(head, first);
            for (int row = 0; row < size; row += kRows) {
                const size_t at = (size_t(head) * size + row) * size;
                for (int i = 0, t = first; i < n; ++i, ++t) {
                    float dots[kRows];
                    update((t == 0 ? d.state : after(t - 1)) + at, after(t) + at, size, q + i * d.q.token_stride,
                           k + i * d.k.token_stride, v + i * d.v.token_stride + row, gates[i],
                           beta[i * d.beta.token_stride], dots);
                    std::transform(dots, dots + kRows, d.out + (size_t(t) * n_heads + head) * size + row,
                                   [&](float dot) { return dot * scale; });
                }
            }
        }
    }
}

// Upstream goes through all channels for each token, and so takes a cache line for every four values.
void convolve(const Convolution & c, const Team & team) {
    constexpr int kTile = Convolution::kTile, kWidth = Convolution::kWidth;

    const size_t length = size_t(c.n_tokens) + kWidth - 1;
    const Range  tiles  = team.share(c.n_channels / kTile);
    for (int first = tiles.begin * kTile; first < tiles.end * kTile; first += kTile) {
        const float * x = c.x + first * length;

        float weights[kWidth][kTile], window[kWidth][kTile]; // the window is a ring
        for (int i = 0; i < kWidth * kTile; ++i) {
            weights[i % kWidth][i / kWidth] = c.weights[first * kWidth + i];
        }
        for (size_t at = 0; at < length; ++at) {
            SFI_UNROLL
            for (int channel = 0; channel < kTile; ++channel) {
                window[at % kWidth][channel] = x[channel * length + at];
            }
            for (int lane = 0; at + 1 >= kWidth && lane < kTile; lane += kLanes) {
                Vec total = zero();
                SFI_UNROLL
                for (int i = 0; i < kWidth; ++i) {
                    total = fma(load(window[(at + 1 + i) % kWidth] + lane), load(weights[i] + lane), total);
                }
                store(c.out + (at + 1 - kWidth) * c.n_channels + first + lane, total);
            }
        }
    }
}

} // namespace sfi::cpu
