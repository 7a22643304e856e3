// The product of quantized weights and a batch of tokens.
#pragma once

#include "attend.h"

namespace sfi::cpu {

// Upstream's layouts. It interleaves the 4-bit ones, 8 rows and 8 bytes at a time, when it loads a model on x86.
// Q6_K is for up to SFI_MAX_STEPS tokens on x86 alone.
enum class WeightType : int32_t { q8_0, q4_0x8, q4_kx8, q6_k };

constexpr int kInterleavedRows = 8;

// out[token][row] = weights[row] . x[token], with no gaps in any of the three.
struct Product {
    WeightType type;
    int32_t    n_rows;    // a multiple of kInterleavedRows
    int32_t    n_columns; // whole blocks of the type
    int32_t    n_tokens;

    const char *  weights;
    const float * x;
    float *       out;
};

size_t product_work_size(const Product & p, int n_threads);

// Every thread of the team calls this with the same `p` and `work`.
void product(const Product & p, const Team & team, void * work);

} // namespace sfi::cpu
