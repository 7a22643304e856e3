// What AVX2 and AVX-512 share.
#pragma once

#include <immintrin.h>

#define SFI_SIMD_X86

// GCC's integer vectors have 64-bit lanes. In a loop that adds them as narrower ones it keeps both views alive, and
// spills.
#if defined(__GNUC__)
#define SFI_VECTOR_OF(lane, type) lane __attribute__((vector_size(sizeof(type))))
#else
#define SFI_VECTOR_OF(lane, type) type
#endif

namespace sfi::simd {

constexpr int kDepth = 2;
using Term           = int16_t;

SFI_INLINE void prefetch(const void * p) { _mm_prefetch(static_cast<const char *>(p), _MM_HINT_T0); }

SFI_INLINE __m128i load_16_bytes(const void * p) { return _mm_loadu_si128(static_cast<const __m128i *>(p)); }
SFI_INLINE __m256i load_32_bytes(const void * p) { return _mm256_loadu_si256(static_cast<const __m256i *>(p)); }

SFI_INLINE int64_t load_8_bytes(const void * p) {
    int64_t x;
    std::memcpy(&x, p, sizeof x);
    return x;
}

SFI_INLINE int32_t load_4_bytes(const void * p) {
    int32_t x;
    std::memcpy(&x, p, sizeof x);
    return x;
}

SFI_INLINE int16_t load_2_bytes(const void * p) {
    int16_t x;
    std::memcpy(&x, p, sizeof x);
    return x;
}

// 16 bytes of q4_0 to its 32 signed values.
SFI_INLINE void unpack_nibbles(const void * p, int8_t * out) {
    const __m128i bytes   = load_16_bytes(p);
    const __m256i both    = _mm256_inserti128_si256(_mm256_castsi128_si256(bytes), _mm_srli_epi16(bytes, 4), 1);
    const __m256i nibbles = _mm256_and_si256(both, _mm256_set1_epi8(15));
    _mm256_storeu_si256(reinterpret_cast<__m256i *>(out), _mm256_sub_epi8(nibbles, _mm256_set1_epi8(8)));
}

SFI_INLINE __m128 add_halves(__m256 x) { return _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1)); }

SFI_INLINE float sum(__m256 x) {
    const __m128 four = add_halves(x);
    const __m128 two  = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

SFI_INLINE float largest(__m256 x) {
    const __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    const __m128 two  = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

// out[i] = sum(x[i]) for four vectors, adding as it transposes.
SFI_INLINE void sum4(const __m256 * x, float * out) {
    const __m256 ab = _mm256_add_ps(_mm256_unpacklo_ps(x[0], x[1]), _mm256_unpackhi_ps(x[0], x[1]));
    const __m256 cd = _mm256_add_ps(_mm256_unpacklo_ps(x[2], x[3]), _mm256_unpackhi_ps(x[2], x[3]));
    _mm_storeu_ps(out, add_halves(_mm256_add_ps(_mm256_shuffle_ps(ab, cd, 0x44), _mm256_shuffle_ps(ab, cd, 0xEE))));
}

} // namespace sfi::simd
