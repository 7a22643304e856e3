// See simd.h. AArch64 only.
#pragma once

#include <arm_neon.h>
#if defined(_MSC_VER)
#include <intrin.h>
#endif

namespace sfi::simd {

constexpr const char * kName      = "neon";
constexpr int          kLanes     = 4;
constexpr int          kRegisters = 32;

using Vec = float32x4_t;

SFI_INLINE void prefetch(const void * p) {
#if defined(_MSC_VER)
    __prefetch(p);
#else
    __builtin_prefetch(p);
#endif
}

SFI_INLINE Vec from_f16(uint16x4_t bits) { return vcvt_f32_f16(vreinterpret_f16_u16(bits)); }

SFI_INLINE Vec  zero() { return vdupq_n_f32(0.0f); }
SFI_INLINE Vec  splat(float x) { return vdupq_n_f32(x); }
SFI_INLINE Vec  load(const float * p) { return vld1q_f32(p); }
SFI_INLINE void store(float * p, Vec x) { vst1q_f32(p, x); }
SFI_INLINE Vec  load_f16(const void * p) { return from_f16(vld1_u16(static_cast<const uint16_t *>(p))); }
SFI_INLINE Vec  splat_f16(const void * p) { return from_f16(vld1_dup_u16(static_cast<const uint16_t *>(p))); }

SFI_INLINE Vec load_i8(const int8_t * p) {
    int32_t four;
    std::memcpy(&four, p, sizeof four);
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four))))));
}

SFI_INLINE void unpack_nibbles(const void * p, int8_t * out) {
    const uint8x16_t bytes = vld1q_u8(static_cast<const uint8_t *>(p));
    vst1q_s8(out, vsubq_s8(vreinterpretq_s8_u8(vandq_u8(bytes, vdupq_n_u8(15))), vdupq_n_s8(8)));
    vst1q_s8(out + 16, vsubq_s8(vreinterpretq_s8_u8(vshrq_n_u8(bytes, 4)), vdupq_n_s8(8)));
}

SFI_INLINE Vec add(Vec a, Vec b) { return vaddq_f32(a, b); }
SFI_INLINE Vec sub(Vec a, Vec b) { return vsubq_f32(a, b); }
SFI_INLINE Vec mul(Vec a, Vec b) { return vmulq_f32(a, b); }
SFI_INLINE Vec div(Vec a, Vec b) { return vdivq_f32(a, b); }
SFI_INLINE Vec min(Vec a, Vec b) { return vminnmq_f32(a, b); }
SFI_INLINE Vec max(Vec a, Vec b) { return vmaxnmq_f32(a, b); }
SFI_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
SFI_INLINE Vec sqrt(Vec x) { return vsqrtq_f32(x); }
SFI_INLINE Vec round(Vec x) { return vrndnq_f32(x); }
SFI_INLINE Vec from_bits(Vec whole) { return vreinterpretq_f32_s32(vcvtq_s32_f32(whole)); }
SFI_INLINE Vec pow2(Vec n) { return vreinterpretq_f32_s32(vshlq_n_s32(vcvtq_s32_f32(add(n, splat(127.0f))), 23)); }
SFI_INLINE Vec exponent(Vec x) { return sub(vcvtq_f32_u32(vshrq_n_u32(vreinterpretq_u32_f32(x), 23)), splat(127.0f)); }

SFI_INLINE Vec keep_if_greater(Vec x, Vec a, Vec b) { return vbslq_f32(vcgtq_f32(a, b), x, zero()); }

SFI_INLINE uint32_t greater_bits(Vec a, Vec b) {
    const uint32_t bits[kLanes] = {1, 2, 4, 8};
    return vaddvq_u32(vandq_u32(vcgtq_f32(a, b), vld1q_u32(bits)));
}

SFI_INLINE float sum(Vec x) { return vaddvq_f32(x); }
SFI_INLINE float largest(Vec x) { return vmaxnmvq_f32(x); }

SFI_INLINE void sum4(const Vec * x, float * out) {
    store(out, vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3])));
}

constexpr int kMaxQuad = 127; // both operands are taken as signed

using Quads    = int8x16_t;
using QuadSums = int32x4_t;

SFI_INLINE Vec   quads_to_float(QuadSums x) { return vcvtq_f32_s32(x); }
SFI_INLINE Quads load_quads(const int8_t * p) { return vld1q_s8(p); }
SFI_INLINE Quads splat_quad(const void * p) {
    int32_t four;
    std::memcpy(&four, p, sizeof four);
    return vreinterpretq_s8_s32(vdupq_n_s32(four));
}

SFI_INLINE QuadSums mac_quads(QuadSums sums, Quads a, Quads b) {
#if defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(sums, a, b);
#else
    return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}

SFI_INLINE Quads load_two_bits(const uint8_t * p, int i) {
    const uint8x16_t x = vld1q_u8(p);
    return vreinterpretq_s8_u8(i == 3 ? vshrq_n_u8(x, 6)
                                      : vandq_u8(i == 2   ? vshrq_n_u8(x, 4)
                                                 : i == 1 ? vshrq_n_u8(x, 2)
                                                          : x,
                                                 vdupq_n_u8(3)));
}

SFI_INLINE void store_f16(void * p, Vec x) {
    vst1_u16(static_cast<uint16_t *>(p), vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

// Rounds values that are in range.
SFI_INLINE void store_i8(int8_t * p, Vec x) {
    const int16x4_t halves = vmovn_s32(vcvtnq_s32_f32(x));
    const int32_t   four   = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0);
    std::memcpy(p, &four, sizeof four);
}

} // namespace sfi::simd

#include "simd-float-cells.h"
