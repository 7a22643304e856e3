// See simd.h. Standard C++, in a form that compilers vectorize.
#pragma once

#include <algorithm>
#include <cmath>

namespace sfi::simd {

constexpr const char * kName      = "plain";
constexpr int          kLanes     = 4;
constexpr int          kRegisters = 16;

struct Vec {
    float at[kLanes];
};

template <class F> SFI_INLINE Vec lanes(F f) { return {{f(0), f(1), f(2), f(3)}}; }

template <class To, class From> SFI_INLINE To same_bits(From x) {
    To y;
    std::memcpy(&y, &x, sizeof y);
    return y;
}

// Moves the exponent and mantissa to a float's places and corrects the bias, which is also right for subnormals.
SFI_INLINE float from_f16(const void * p) {
    uint16_t half;
    std::memcpy(&half, p, sizeof half);
    const uint32_t magnitude = half & 0x7FFFu;
    const uint32_t infinite  = magnitude >= 0x7C00u ? 0x7F800000u : 0u;
    return same_bits<float>((half & 0x8000u) << 16 | magnitude << 13 | infinite) * 0x1p112f;
}

SFI_INLINE void prefetch(const void *) {}

SFI_INLINE Vec  splat(float x) { return {{x, x, x, x}}; }
SFI_INLINE Vec  zero() { return splat(0.0f); }
SFI_INLINE Vec  load(const float * p) { return {{p[0], p[1], p[2], p[3]}}; }
SFI_INLINE void store(float * p, Vec x) { std::memcpy(p, x.at, sizeof x.at); }
SFI_INLINE Vec  splat_f16(const void * p) { return splat(from_f16(p)); }
SFI_INLINE Vec  load_i8(const int8_t * p) {
    return lanes([&](int i) { return float(p[i]); });
}

SFI_INLINE Vec load_f16(const void * p) {
    return lanes([&](int i) { return from_f16(static_cast<const char *>(p) + 2 * i); });
}

SFI_INLINE void unpack_nibbles(const void * p, int8_t * out) {
    for (int i = 0; i < 16; ++i) {
        const int byte = static_cast<const uint8_t *>(p)[i];
        out[i]         = int8_t((byte & 15) - 8);
        out[i + 16]    = int8_t((byte >> 4) - 8);
    }
}

// clang-format off
SFI_INLINE Vec add(Vec a, Vec b) { return lanes([&](int i) { return a.at[i] + b.at[i]; }); }
SFI_INLINE Vec sub(Vec a, Vec b) { return lanes([&](int i) { return a.at[i] - b.at[i]; }); }
SFI_INLINE Vec mul(Vec a, Vec b) { return lanes([&](int i) { return a.at[i] * b.at[i]; }); }
SFI_INLINE Vec div(Vec a, Vec b) { return lanes([&](int i) { return a.at[i] / b.at[i]; }); }
SFI_INLINE Vec min(Vec a, Vec b) { return lanes([&](int i) { return a.at[i] < b.at[i] ? a.at[i] : b.at[i]; }); }
SFI_INLINE Vec max(Vec a, Vec b) { return lanes([&](int i) { return a.at[i] > b.at[i] ? a.at[i] : b.at[i]; }); }
SFI_INLINE Vec fma(Vec a, Vec b, Vec c) { return add(mul(a, b), c); }
SFI_INLINE Vec sqrt(Vec x) { return lanes([&](int i) { return std::sqrt(x.at[i]); }); }
SFI_INLINE Vec round(Vec x) { return lanes([&](int i) { return std::rint(x.at[i]); }); }
// clang-format on

SFI_INLINE Vec from_bits(Vec whole) {
    return lanes([&](int i) { return same_bits<float>(int32_t(whole.at[i])); });
}

SFI_INLINE Vec pow2(Vec n) {
    return lanes([&](int i) { return same_bits<float>(uint32_t(int(n.at[i]) + 127) << 23); });
}

SFI_INLINE Vec exponent(Vec x) {
    return lanes([&](int i) { return float(int(same_bits<uint32_t>(x.at[i]) >> 23 & 0xFF) - 127); });
}

SFI_INLINE Vec keep_if_greater(Vec x, Vec a, Vec b) {
    return lanes([&](int i) { return a.at[i] > b.at[i] ? x.at[i] : 0.0f; });
}

SFI_INLINE uint32_t greater_bits(Vec a, Vec b) {
    uint32_t bits = 0;
    for (int i = 0; i < kLanes; ++i) {
        bits |= uint32_t(a.at[i] > b.at[i]) << i;
    }
    return bits;
}

SFI_INLINE float sum(Vec x) { return (x.at[0] + x.at[1]) + (x.at[2] + x.at[3]); }
SFI_INLINE float largest(Vec x) { return std::fmax(std::fmax(x.at[0], x.at[1]), std::fmax(x.at[2], x.at[3])); }

SFI_INLINE void sum4(const Vec * x, float * out) {
    store(out, lanes([&](int i) { return sum(x[i]); }));
}

constexpr int kMaxQuad = 255;

struct Quads {
    int16_t at[4 * kLanes];
};

struct QuadSums {
    int32_t at[kLanes];
};

SFI_INLINE Vec quads_to_float(QuadSums x) {
    return lanes([&](int i) { return float(x.at[i]); });
}

SFI_INLINE Quads load_quads(const int8_t * p) {
    Quads x;
    std::copy_n(p, 4 * kLanes, x.at);
    return x;
}

template <class Byte> SFI_INLINE Quads splat_quad(const Byte * p) {
    Quads x;
    for (int i = 0; i < 4 * kLanes; ++i) {
        x.at[i] = p[i % 4];
    }
    return x;
}

SFI_INLINE QuadSums mac_quads(QuadSums sums, Quads a, Quads b) {
    for (int i = 0; i < 4 * kLanes; ++i) {
        sums.at[i / 4] += a.at[i] * b.at[i];
    }
    return sums;
}

SFI_INLINE Quads load_two_bits(const uint8_t * p, int i) {
    Quads x;
    std::transform(p, p + 4 * kLanes, x.at, [&](uint8_t byte) { return int16_t(byte >> 2 * i & 3); });
    return x;
}

// from_f16 backwards, to the nearest.
SFI_INLINE void store_f16(void * p, Vec x) {
    for (int i = 0; i < kLanes; ++i) {
        const uint32_t bits = same_bits<uint32_t>(x.at[i] * 0x1p-112f), magnitude = bits & 0x7FFFFFFFu;
        const auto     half = uint16_t((bits >> 16 & 0x8000u) | std::min((magnitude + 0x1000u) >> 13, 0x7C00u));
        std::memcpy(static_cast<char *>(p) + 2 * i, &half, sizeof half);
    }
}

// Rounds values that are in range.
SFI_INLINE void store_i8(int8_t * p, Vec x) {
    for (int i = 0; i < kLanes; ++i) {
        p[i] = int8_t(std::rint(x.at[i]));
    }
}

} // namespace sfi::simd

#include "simd-float-cells.h"
