// A hybrid's recurrent layer: the short convolution and the gated delta rule. A token gets the same bits in any batch.
#pragma once

#include "attend.h"

namespace sfi::cpu {

// Vectors by head and token. Heads beyond `n_heads` go round.
struct ByHead {
    const float * data;
    int           n_heads;
    size_t        head_stride, token_stride; // in floats

    const float * at(int head, int token) const { return data + head % n_heads * head_stride + token * token_stride; }
};

// With g = exp(log_gate), each row j of a head's state becomes g * row + k * beta * (v[j] - g * row . k), and gives
// out[j] = row . q / sqrt(size).
struct DeltaRule {
    static constexpr int kUnit = 16; // `size` is a multiple of this

    int           size, n_tokens;
    int           n_snapshots;
    ByHead        q, k, v, log_gate, beta;
    const float * state;     // [head][size][size]
    float *       out;       // [token][head][size]
    float *       snapshots; // states after the last token, the one before, and so on
};

void delta_rule(const DeltaRule & d, const Team & team);

// out[token][channel] = the sum over i of x[channel][token + i] * weights[channel][i]
struct Convolution {
    static constexpr int kWidth = 4;
    static constexpr int kTile  = 16; // channels, which are a cache line of `out`. `n_channels` is a multiple of this

    int           n_channels, n_tokens;
    const float * x;
    const float * weights;
    float *       out;
};

void convolve(const Convolution & c, const Team & team);

} // namespace sfi::cpu
