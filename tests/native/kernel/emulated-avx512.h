// simd-avx512.h on an AVX2 machine, through SIMDe: qemu-user has no AVX-512.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// The conversions that SIMDe 0.7 lacks, from their 256-bit halves.
template <class Whole, class Half> Whole join(Half low, Half high) {
    const Half halves[2] = {low, high};
    Whole      whole;
    std::memcpy(&whole, halves, sizeof whole);
    return whole;
}

template <class Half, class Whole> Half half(Whole whole, int i) {
    Half halves[2];
    std::memcpy(halves, &whole, sizeof whole);
    return halves[i];
}

#define SFI_BY_HALVES(To, op, From, x) join<To>(op(half<From>(x, 0)), op(half<From>(x, 1)))

#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepi32_ps(x) SFI_BY_HALVES(simde__m512, _mm256_cvtepi32_ps, __m256i, x)
#define _mm512_cvtps_epi32(x) SFI_BY_HALVES(simde__m512i, _mm256_cvtps_epi32, __m256, x)
#define _mm512_cvtph_ps(x) SFI_BY_HALVES(simde__m512, _mm256_cvtph_ps, __m128i, x)
#define _mm512_cvtps_ph(x, mode)                                                                                       \
    join<__m256i>(_mm256_cvtps_ph(half<__m256>(x, 0), mode), _mm256_cvtps_ph(half<__m256>(x, 1), mode))
#define _mm512_cvtepi8_epi32(x) join<simde__m512i>(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)))

// Its alias for this one has the wrong number of arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// With SFI_EMULATE_VNNI, the code for VNNI runs too.
#if defined(SFI_EMULATE_VNNI)
template <class A, class B, class Vector> Vector add_dots(Vector sums, Vector a, Vector b) {
    constexpr int kCount = sizeof a / sizeof(A);

    uint32_t lanes[sizeof a / 4];
    A        left[kCount];
    B        right[kCount];
    std::memcpy(lanes, &sums, sizeof sums);
    std::memcpy(left, &a, sizeof a);
    std::memcpy(right, &b, sizeof b);
    for (int i = 0; i < kCount; ++i) {
        lanes[i * sizeof(A) / 4] += uint32_t(left[i] * right[i]);
    }
    std::memcpy(&sums, lanes, sizeof sums);
    return sums;
}

#undef _mm512_dpbusd_epi32
#undef _mm512_dpwssd_epi32
#define _mm512_dpbusd_epi32 add_dots<uint8_t, int8_t>
#define _mm512_dpwssd_epi32 add_dots<int16_t, int16_t>
#undef _mm256_dpbusd_epi32
#undef _mm256_dpwssd_epi32
#define _mm256_dpbusd_epi32 add_dots<uint8_t, int8_t>
#define _mm256_dpwssd_epi32 add_dots<int16_t, int16_t>
#define __AVX512VNNI__ 1
#define __AVX512VL__ 1
#endif

#include "cpu/simd-avx512.h"
