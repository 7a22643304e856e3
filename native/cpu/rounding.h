// Rounding a token for the weights' product.
#pragma once

#include "weights.h"

namespace sfi::cpu {

SFI_INLINE float largest_size(const float * x, int n) {
    __m256 tops[2] = {_mm256_set1_ps(kTiny), _mm256_set1_ps(kTiny)};
    for (int d = 0; d < n; d += 16) {
        SFI_UNROLL
        for (int i = 0; i < 2; ++i) {
            tops[i] = _mm256_max_ps(_mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(x + d + 8 * i)), tops[i]);
        }
    }
    return simd::largest(_mm256_max_ps(tops[0], tops[1]));
}

// Sixteen values, in their order.
SFI_INLINE __m256i to_int16(const float * x, float unit) {
    const __m256 factor = _mm256_set1_ps(1.0f / unit);
    const auto   whole  = [&](int d) { return _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(x + d), factor)); };
    return _mm256_permute4x64_epi64(_mm256_packs_epi32(whole(0), whole(8)), 0xD8);
}

SFI_INLINE __m256i to_bytes(__m256i low, __m256i high) {
    return _mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0xD8);
}

// For Q4_0: bytes with a unit for each block, as upstream rounds them.
struct RoundedBlock {
    int8_t quants[kBlock];
    float  unit;
    float  sum; // negated

    SFI_INLINE void set(const float * x, int) {
        unit = largest_size(x, kBlock) / 127.0f;

        const __m256i low = to_int16(x, unit), high = to_int16(x + 16, unit);
        store_32_bytes(quants, to_bytes(low, high));
        sum =
            -unit * simd::sum(_mm256_cvtepi32_ps(_mm256_madd_epi16(_mm256_add_epi16(low, high), _mm256_set1_epi16(1))));
    }
};

// For the K types: with a unit for each span, again as upstream. Their scales can then stay integers.
struct alignas(32) RoundedSpan {
    int8_t  quants[kSpan];
    int16_t sums[2 * kSpanBlocks]; // of every 16
    int16_t block_sums[kSpanBlocks];
    float   unit;

    void set(const float * x, int) {
        unit = largest_size(x, kSpan) / 127.0f;

        __m256i pairs[kSpanBlocks];
        for (int b = 0; b < kSpanBlocks; ++b, x += kBlock) {
            const __m256i bytes = to_bytes(to_int16(x, unit), to_int16(x + 16, unit));
            store_32_bytes(quants + b * kBlock, bytes);
            pairs[b] = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
        }
        // Each block's first 16 end up in the low half of the vector, and its last in the high half.
        for (int n = kSpanBlocks / 2; n > 0; n /= 2) {
            for (int i = 0; i < n; ++i) {
                pairs[i] = _mm256_hadd_epi16(pairs[2 * i], pairs[2 * i + 1]);
            }
        }
        const __m128i first = _mm256_castsi256_si128(pairs[0]), last = _mm256_extracti128_si256(pairs[0], 1);
        _mm_storeu_si128(reinterpret_cast<__m128i *>(sums), _mm_unpacklo_epi16(first, last));
        _mm_storeu_si128(reinterpret_cast<__m128i *>(sums + 8), _mm_unpackhi_epi16(first, last));
        _mm_storeu_si128(reinterpret_cast<__m128i *>(block_sums), _mm_add_epi16(first, last));
    }
};

} // namespace sfi::cpu
