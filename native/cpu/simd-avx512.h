// See simd.h. Needs AVX-512 F and BW.
#pragma once

// GCC 12 takes the deliberately undefined vectors in its own AVX-512 headers for uninitialized ones.
#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ == 12
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include "simd-x86.h"

namespace sfi::simd {

constexpr const char * kName      = "avx512";
constexpr int          kLanes     = 16;
constexpr int          kRegisters = 32;

using Vec   = __m512;
using Cells = __m512i;
using Sums  = SFI_VECTOR_OF(int32_t, __m512i);

SFI_INLINE Vec  zero() { return _mm512_setzero_ps(); }
SFI_INLINE Vec  splat(float x) { return _mm512_set1_ps(x); }
SFI_INLINE Vec  load(const float * p) { return _mm512_loadu_ps(p); }
SFI_INLINE void store(float * p, Vec x) { _mm512_storeu_ps(p, x); }
SFI_INLINE Vec  load_f16(const void * p) { return _mm512_cvtph_ps(load_32_bytes(p)); }
SFI_INLINE Vec  splat_f16(const void * p) { return _mm512_cvtph_ps(_mm256_set1_epi16(load_2_bytes(p))); }
SFI_INLINE Vec  load_i8(const int8_t * p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_16_bytes(p))); }

SFI_INLINE Vec add(Vec a, Vec b) { return _mm512_add_ps(a, b); }
SFI_INLINE Vec sub(Vec a, Vec b) { return _mm512_sub_ps(a, b); }
SFI_INLINE Vec mul(Vec a, Vec b) { return _mm512_mul_ps(a, b); }
SFI_INLINE Vec div(Vec a, Vec b) { return _mm512_div_ps(a, b); }
SFI_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
SFI_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
SFI_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
SFI_INLINE Vec sqrt(Vec x) { return _mm512_sqrt_ps(x); }
SFI_INLINE Vec round(Vec x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }

SFI_INLINE Vec from_bits(Vec whole) { return _mm512_castsi512_ps(_mm512_cvtps_epi32(whole)); }

SFI_INLINE Vec pow2(Vec n) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtps_epi32(add(n, splat(127.0f))), 23));
}

SFI_INLINE Vec exponent(Vec x) {
    return sub(_mm512_cvtepi32_ps(_mm512_srli_epi32(_mm512_castps_si512(x), 23)), splat(127.0f));
}

SFI_INLINE uint32_t greater_bits(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

SFI_INLINE Vec keep_if_greater(Vec x, Vec a, Vec b) {
    return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a, b, _CMP_GT_OQ), x);
}

SFI_INLINE __m256 low(Vec x) { return _mm512_castps512_ps256(x); }
SFI_INLINE __m256 high(Vec x) { return _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(x), 1)); }
SFI_INLINE __m256 add_halves(Vec x) { return _mm256_add_ps(low(x), high(x)); }

SFI_INLINE float sum(Vec x) { return sum(add_halves(x)); }
SFI_INLINE float largest(Vec x) { return largest(_mm256_max_ps(low(x), high(x))); }

SFI_INLINE void sum4(const Vec * x, float * out) {
    const __m256 halves[4] = {add_halves(x[0]), add_halves(x[1]), add_halves(x[2]), add_halves(x[3])};
    sum4(halves, out);
}

SFI_INLINE Cells load_cells(const Term * p) { return _mm512_loadu_si512(p); }
SFI_INLINE void  store_cells(Term * p, Cells x) { _mm512_storeu_si512(p, x); }
SFI_INLINE Cells splat_cell(const Term * p) { return _mm512_set1_epi32(load_4_bytes(p)); }
SFI_INLINE Cells widen_i8(const int8_t * p) { return _mm512_cvtepi8_epi16(load_32_bytes(p)); }

SFI_INLINE Cells to_cells(const Vec * x) {
    const __m512i upper = _mm512_slli_epi32(_mm512_cvtps_epi32(x[1]), 16);
    return _mm512_mask_blend_epi16(0xAAAAAAAAu, _mm512_cvtps_epi32(x[0]), upper);
}

SFI_INLINE Sums no_sums() { return Sums(_mm512_setzero_si512()); }
SFI_INLINE Vec  to_float(Sums x) { return _mm512_cvtepi32_ps(Cells(x)); }

SFI_INLINE Sums mac(Sums sums, Cells a, Cells b) {
#if defined(__AVX512VNNI__)
    return Sums(_mm512_dpwssd_epi32(Cells(sums), a, b));
#else
    return Sums(_mm512_add_epi32(Cells(sums), _mm512_madd_epi16(a, b)));
#endif
}

using Quads = __m512i;

SFI_INLINE Quads load_quads(const int8_t * p) { return _mm512_loadu_si512(p); }
SFI_INLINE Quads splat_quad(const void * p) { return _mm512_set1_epi32(load_4_bytes(p)); }

#if defined(__AVX512VNNI__)
#define SFI_HAS_VNNI
constexpr int kMaxQuad = 255;
using QuadSums         = Sums;

SFI_INLINE Vec      quads_to_float(QuadSums x) { return to_float(x); }
SFI_INLINE QuadSums negate(QuadSums x) { return QuadSums(_mm512_sub_epi32(Quads(no_sums()), Quads(x))); }
SFI_INLINE QuadSums mac_quads(QuadSums sums, Quads a, Quads b) {
    return QuadSums(_mm512_dpbusd_epi32(Quads(sums), a, b));
}
#else
constexpr int kMaxQuad = 16;
using QuadSums         = SFI_VECTOR_OF(int16_t, __m512i);

SFI_INLINE QuadSums negate(QuadSums x) { return QuadSums(_mm512_sub_epi16(Quads(no_sums()), Quads(x))); }
SFI_INLINE Vec quads_to_float(QuadSums x) { return to_float(Sums(_mm512_madd_epi16(Quads(x), _mm512_set1_epi16(1)))); }
SFI_INLINE QuadSums mac_quads(QuadSums sums, Quads a, Quads b) {
    return QuadSums(_mm512_add_epi16(Quads(sums), _mm512_maddubs_epi16(a, b)));
}
#endif

SFI_INLINE Quads load_two_bits(const uint8_t * p, int i) {
    return _mm512_and_si512(_mm512_srli_epi16(_mm512_loadu_si512(p), 2 * i), _mm512_set1_epi8(3));
}

SFI_INLINE void store_f16(void * p, Vec x) {
    _mm256_storeu_si256(static_cast<__m256i *>(p), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// Rounds values that are in range.
SFI_INLINE void store_i8(int8_t * p, Vec x) {
    _mm_storeu_si128(reinterpret_cast<__m128i *>(p), _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x)));
}

} // namespace sfi::simd
