// See simd.h.
#pragma once

#include "simd-x86.h"

namespace sfi::simd {

constexpr const char * kName      = "avx2";
constexpr int          kLanes     = 8;
constexpr int          kRegisters = 16;

using Vec   = __m256;
using Cells = __m256i;
using Sums  = SFI_VECTOR_OF(int32_t, __m256i);

SFI_INLINE Vec  zero() { return _mm256_setzero_ps(); }
SFI_INLINE Vec  splat(float x) { return _mm256_set1_ps(x); }
SFI_INLINE Vec  load(const float * p) { return _mm256_loadu_ps(p); }
SFI_INLINE void store(float * p, Vec x) { _mm256_storeu_ps(p, x); }
SFI_INLINE Vec  load_f16(const void * p) { return _mm256_cvtph_ps(load_16_bytes(p)); }
SFI_INLINE Vec  splat_f16(const void * p) { return _mm256_cvtph_ps(_mm_set1_epi16(load_2_bytes(p))); }

SFI_INLINE Vec load_i8(const int8_t * p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i *>(p))));
}

SFI_INLINE Vec add(Vec a, Vec b) { return _mm256_add_ps(a, b); }
SFI_INLINE Vec sub(Vec a, Vec b) { return _mm256_sub_ps(a, b); }
SFI_INLINE Vec mul(Vec a, Vec b) { return _mm256_mul_ps(a, b); }
SFI_INLINE Vec div(Vec a, Vec b) { return _mm256_div_ps(a, b); }
SFI_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
SFI_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
SFI_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
SFI_INLINE Vec sqrt(Vec x) { return _mm256_sqrt_ps(x); }
SFI_INLINE Vec round(Vec x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }

SFI_INLINE Vec from_bits(Vec whole) { return _mm256_castsi256_ps(_mm256_cvtps_epi32(whole)); }

SFI_INLINE Vec pow2(Vec n) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(add(n, splat(127.0f))), 23));
}

SFI_INLINE Vec exponent(Vec x) {
    return sub(_mm256_cvtepi32_ps(_mm256_srli_epi32(_mm256_castps_si256(x), 23)), splat(127.0f));
}

SFI_INLINE Vec      keep_if_greater(Vec x, Vec a, Vec b) { return _mm256_and_ps(x, _mm256_cmp_ps(a, b, _CMP_GT_OQ)); }
SFI_INLINE uint32_t greater_bits(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)); }

SFI_INLINE Cells load_cells(const Term * p) { return load_32_bytes(p); }
SFI_INLINE void  store_cells(Term * p, Cells x) { _mm256_storeu_si256(reinterpret_cast<__m256i *>(p), x); }
SFI_INLINE Cells splat_cell(const Term * p) { return _mm256_set1_epi32(load_4_bytes(p)); }
SFI_INLINE Cells widen_i8(const int8_t * p) { return _mm256_cvtepi8_epi16(load_16_bytes(p)); }

SFI_INLINE Cells to_cells(const Vec * x) {
    return _mm256_blend_epi16(_mm256_cvtps_epi32(x[0]), _mm256_slli_epi32(_mm256_cvtps_epi32(x[1]), 16), 0xAA);
}

SFI_INLINE Sums no_sums() { return Sums(_mm256_setzero_si256()); }
SFI_INLINE Vec  to_float(Sums x) { return _mm256_cvtepi32_ps(Cells(x)); }

SFI_INLINE Sums mac(Sums sums, Cells a, Cells b) {
#if defined(__AVXVNNI__)
    return Sums(_mm256_dpwssd_avx_epi32(Cells(sums), a, b));
#else
    return Sums(_mm256_add_epi32(Cells(sums), _mm256_madd_epi16(a, b)));
#endif
}

using Quads = __m256i;

SFI_INLINE Quads load_quads(const int8_t * p) { return load_32_bytes(p); }
SFI_INLINE Quads splat_quad(const void * p) { return _mm256_set1_epi32(load_4_bytes(p)); }

#if defined(__AVXVNNI__)
#define SFI_HAS_VNNI
constexpr int kMaxQuad = 255;
using QuadSums         = Sums;

SFI_INLINE Vec      quads_to_float(QuadSums x) { return to_float(x); }
SFI_INLINE QuadSums negate(QuadSums x) { return QuadSums(_mm256_sub_epi32(Quads(no_sums()), Quads(x))); }
SFI_INLINE QuadSums mac_quads(QuadSums sums, Quads a, Quads b) {
    return QuadSums(_mm256_dpbusd_avx_epi32(Quads(sums), a, b));
}
#else
constexpr int kMaxQuad = 16;
using QuadSums         = SFI_VECTOR_OF(int16_t, __m256i);

SFI_INLINE QuadSums negate(QuadSums x) { return QuadSums(_mm256_sub_epi16(Quads(no_sums()), Quads(x))); }
SFI_INLINE Vec quads_to_float(QuadSums x) { return to_float(Sums(_mm256_madd_epi16(Quads(x), _mm256_set1_epi16(1)))); }
SFI_INLINE QuadSums mac_quads(QuadSums sums, Quads a, Quads b) {
    return QuadSums(_mm256_add_epi16(Quads(sums), _mm256_maddubs_epi16(a, b)));
}
#endif

SFI_INLINE Quads load_two_bits(const uint8_t * p, int i) {
    return _mm256_and_si256(_mm256_srli_epi16(load_32_bytes(p), 2 * i), _mm256_set1_epi8(3));
}

SFI_INLINE void store_f16(void * p, Vec x) {
    _mm_storeu_si128(static_cast<__m128i *>(p), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// Rounds values that are in range.
SFI_INLINE void store_i8(int8_t * p, Vec x) {
    const __m256i whole  = _mm256_cvtps_epi32(x);
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    _mm_storel_epi64(reinterpret_cast<__m128i *>(p), _mm_packs_epi16(halves, halves));
}

} // namespace sfi::simd
