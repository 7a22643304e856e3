// What surrounds a mixture's experts. Both are small, but upstream's product rounds a batch otherwise than a token, so
// that a draft could choose other experts, and its weighting takes a call for each number.
#pragma once

#include "attend.h"
#include "simd.h"

namespace sfi::cpu {

// out[token][row] = weights[row] . x[token], in floats
struct Scores {
    static constexpr int kUnit = 64; // `n_columns` is a multiple of this

    int           n_rows, n_columns, n_tokens;
    const float * weights;
    const float * x;
    float *       out;
};

inline void score(const Scores & s, const Team & team) {
    using namespace simd;

    const Range rows = team.share(s.n_rows);
    for (int token = 0; token < s.n_tokens; ++token) {
        for (int row = rows.begin; row < rows.end; ++row) {
            const float *w = s.weights + size_t(row) * s.n_columns, *x = s.x + size_t(token) * s.n_columns;

            Vec sums[4] = {zero(), zero(), zero(), zero()};
            for (int at = 0; at < s.n_columns; at += 4 * kLanes) {
                SFI_UNROLL
                for (int i = 0; i < 4; ++i) {
                    sums[i] = fma(load(w + at + i * kLanes), load(x + at + i * kLanes), sums[i]);
                }
            }
            s.out[size_t(token) * s.n_rows + row] = sum(add(add(sums[0], sums[1]), add(sums[2], sums[3])));
        }
    }
}

// `x` may be `out`.
inline void weigh_rows(const float * x, const float * factors, int n_rows, size_t size, float * out,
                       const Team & team) {
    const Range rows = team.share(n_rows);
    for (int row = rows.begin; row < rows.end; ++row) {
        const float factor = factors[row];
        for (size_t i = row * size; i < (row + 1) * size; ++i) {
            out[i] = x[i] * factor;
        }
    }
}

} // namespace sfi::cpu
