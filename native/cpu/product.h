// The product of quantized weights and a batch of tokens, on x86.
#pragma once

#include "attend.h"

namespace sfi::cpu {

// Upstream's layouts. It interleaves the 4-bit ones, 8 rows and 8 bytes at a time, when it loads a model on x86.
enum class WeightType : int32_t { q8_0, q4_0x8, q4_kx8, q6_k, q5_k };

constexpr int kInterleavedRows = 8;

// Each token is multiplied by n_used of the matrices. A choice of -1 gives zeros.
struct Experts {
    int32_t         count   = 1;
    int32_t         n_used  = 1;
    bool            share_x = true;    // otherwise a token has a row of x for each use
    const int32_t * choices = nullptr; // [n_tokens][stride]; null for a plain matrix
    size_t          stride  = 0;
};

// out[token][use][row] = weights[its expert][row] . x[token], with no gaps in any of the three.
struct Product {
    WeightType type;
    int32_t    n_rows;    // a multiple of kInterleavedRows
    int32_t    n_columns; // whole blocks of the type
    int32_t    n_tokens;

    const char *  weights;
    const float * x;
    float *       out;
    Experts       experts;

    int n_uses() const { return n_tokens * experts.n_used; }
};

size_t product_work_size(const Product & p, int n_threads);

// Every thread of the team calls this with the same `p` and `work`. Of up to SFI_MAX_STEPS tokens, each gets the same
// result, bit for bit, whatever others it comes with.
void product(const Product & p, const Team & team, void * work);

} // namespace sfi::cpu
