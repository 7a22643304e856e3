// The vector layer under the one kernel body. Each simd-*.h gives the same names for its instruction set:
//
//   Vec     kLanes floats
//   Cells   kLanes cells of 32 bits, each holding kDepth Terms: two int16 where multiplying pairs of them is faster
//           than multiplying floats (x86), else one float
//   Sums    kLanes sums of products of cells
//   Quads   kLanes cells of four bytes. `mac_quads` adds the products of unsigned ones and signed ones to QuadSums.
//           Without VNNI, x86 keeps an int16 for each pair of bytes. kMaxQuad is the largest unsigned byte that is
//           safe there, or on any other set, over 32 products.
//           `load_two_bits(p, i)` gives bits 2i and 2i + 1 of each byte.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(_MSC_VER)
#define SFI_INLINE __forceinline
#define SFI_INLINE_LAMBDA
#else
#define SFI_INLINE inline __attribute__((always_inline))
#define SFI_INLINE_LAMBDA __attribute__((always_inline))
#endif

// Register tiles are arrays, which stay in registers only if every loop over them is unrolled.
#if defined(__GNUC__)
#define SFI_UNROLL _Pragma("GCC unroll 32")
#define SFI_NO_UNROLL _Pragma("GCC unroll 1")
#else
#define SFI_UNROLL
#define SFI_NO_UNROLL
#endif

// MSVC does not define the FMA and F16C macros, but /arch:AVX2 implies both.
#if defined(SFI_SIMD_HEADER)
#include SFI_SIMD_HEADER
#elif defined(__AVX512F__) && defined(__AVX512BW__)
#include "simd-avx512.h"
#elif defined(__AVX2__) && (defined(_MSC_VER) || (defined(__FMA__) && defined(__F16C__)))
#include "simd-avx2.h"
#elif defined(__aarch64__) || defined(_M_ARM64)
#include "simd-neon.h"
#else
#include "simd-plain.h"
#endif

namespace sfi::simd {

// Stops GCC from loading `x` again for each of its uses, and from reordering a chain of sums so that it spills.
template <class T> SFI_INLINE T in_register(T x) {
#if defined(__GNUC__) && defined(__AVX2__) && !defined(SFI_SIMD_HEADER)
    asm("" : "+v"(x));
#endif
    return x;
}

// Stops GCC from keeping an array in registers, from which its elements would take shuffles.
template <class T> SFI_INLINE void in_memory([[maybe_unused]] T & x) {
#if defined(__GNUC__)
    asm("" : "+m"(x));
#endif
}

SFI_INLINE Vec abs(Vec x) { return max(x, sub(zero(), x)); }

// Also asks for the right to write the line, where the instruction set can.
SFI_INLINE void prefetch_to_write(void * p) {
#if defined(__GNUC__)
    __builtin_prefetch(p, 1);
#else
    prefetch(p);
#endif
}

// Below this, exp is exactly 0. Even its square is then a normal float, and denormals are slow.
constexpr float kExpFloor = -40.0f;

// For x up to 80, -inf included. Relative error 3e-7.
SFI_INLINE Vec exp(Vec x) {
    const Vec clamped = max(x, splat(kExpFloor));
    const Vec n       = round(mul(clamped, splat(1.44269504f)));
    const Vec r       = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));

    Vec p = splat(8.31252511e-3f);
    p     = fma(p, r, splat(4.18901140e-2f));
    p     = fma(p, r, splat(1.66671145e-1f));
    p     = fma(p, r, splat(4.99992318e-1f));
    p     = fma(p, r, splat(1.0f));
    p     = fma(p, r, splat(1.0f));
    return keep_if_greater(mul(p, pow2(n)), x, splat(kExpFloor));
}

// For x up to 0. It runs straight from one power of two to the next, so it is up to 6% too large.
SFI_INLINE Vec rough_exp(Vec x) {
    constexpr float kOne = 1 << 23; // in a float's exponent
    return from_bits(fma(max(x, splat(kExpFloor)), splat(1.44269504f * kOne), splat(127.0f * kOne)));
}

// For positive, normal x: x = 2^e * m with m around 1, and log m = 2 atanh((m - 1) / (m + 1)).
SFI_INLINE Vec log(Vec x) {
    const Vec e  = exponent(mul(x, splat(1.41421356f)));
    const Vec m  = mul(x, pow2(sub(zero(), e)));
    const Vec s  = div(sub(m, splat(1.0f)), add(m, splat(1.0f)));
    const Vec s2 = mul(s, s);

    Vec p = splat(2.0f / 7);
    p     = fma(p, s2, splat(2.0f / 5));
    p     = fma(p, s2, splat(2.0f / 3));
    p     = fma(p, s2, splat(2.0f));
    return fma(e, splat(0.693147181f), mul(p, s));
}

// cap * tanh(x / cap)
SFI_INLINE Vec softcap(Vec x, float cap) {
    const Vec e = exp(min(mul(x, splat(2.0f / cap)), splat(40.0f)));
    return sub(splat(cap), div(splat(2.0f * cap), add(e, splat(1.0f))));
}

} // namespace sfi::simd
