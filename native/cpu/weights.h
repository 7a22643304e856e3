// Upstream's weight types, read into vectors of 256 bits. Each has `bytes(n)`, the size of n columns of one row.
#pragma once

#include "product.h"
#include "rows.h"

namespace sfi::cpu {

using simd::load_16_bytes;
using simd::load_32_bytes;

constexpr int kSpan       = 256; // columns of a K type that share their units
constexpr int kSpanBlocks = kSpan / kBlock;

SFI_INLINE __m256 eight_halves(const char * p) { return _mm256_cvtph_ps(load_16_bytes(p)); }
SFI_INLINE __m256 splat_half(const char * p) { return _mm256_cvtph_ps(_mm_set1_epi16(simd::load_2_bytes(p))); }
SFI_INLINE float  half_at(const char * p) { return _mm_cvtss_f32(_mm256_castps256_ps128(splat_half(p))); }

SFI_INLINE void store_32_bytes(void * p, __m256i x) { _mm256_storeu_si256(static_cast<__m256i *>(p), x); }

SFI_INLINE __m256i masked(__m256i bytes, int mask) { return _mm256_and_si256(bytes, _mm256_set1_epi8(char(mask))); }
SFI_INLINE __m256i nibbles(__m256i bytes, bool high) { return masked(high ? _mm256_srli_epi16(bytes, 4) : bytes, 15); }

// Moves the bits of each byte from `from` on to bit 4 and up.
SFI_INLINE __m256i to_high_nibble(__m256i bytes, int from, int mask) {
    return masked(from <= 4 ? _mm256_slli_epi16(bytes, 4 - from) : _mm256_srli_epi16(bytes, from - 4), mask);
}

// Eight scales and eight offsets of 6 bits take three words. The first four of each are in a word of their own, which
// also has the top bits of the last four. Their low bits share the third word.
struct SixBits {
    __m256i scales[2], offsets[2]; // the first four and the last four, for each lane's words

    SFI_INLINE SixBits(__m256i first, __m256i second, __m256i third) :
        scales{masked(first, 63), _mm256_or_si256(nibbles(third, false), to_high_nibble(first, 6, 0x30))},
        offsets{masked(second, 63), _mm256_or_si256(nibbles(third, true), to_high_nibble(second, 6, 0x30))} {}
};

struct Q8Weights {
    static constexpr size_t bytes(int n) { return row_bytes(KvType::q8_0, n); }
};

// A block of 8 rows: their scales, the first 8 bytes of each, then the last 8 of each. The nibbles are signed.
struct Q4Weights {
    static constexpr size_t bytes(int n) { return row_bytes(KvType::q4_0, n); }
};

// A span of 8 rows: their scales' units, their offsets' units, each block's SixBits for the rows, then the nibbles. A
// weight is unit * scale * quant - offset's unit * offset.
struct Q4KWeights {
    static constexpr size_t bytes(int n) { return size_t(n) / kSpan * 144; }

    const char * span;

    SFI_INLINE __m256 units() const { return eight_halves(span); }
    SFI_INLINE __m256 offset_units() const { return eight_halves(span + 16); }

    // Lane b has block b's.
    SFI_INLINE SixBits six_bits() const {
        const __m256i a = load_32_bytes(span + 32), b = load_32_bytes(span + 64), c = load_32_bytes(span + 96);
        return {_mm256_permutevar8x32_epi32(_mm256_blend_epi32(_mm256_blend_epi32(a, b, 0x92), c, 0x24),
                                            _mm256_setr_epi32(0, 3, 6, 1, 4, 7, 2, 5)),
                _mm256_permutevar8x32_epi32(_mm256_blend_epi32(_mm256_blend_epi32(a, b, 0x24), c, 0x49),
                                            _mm256_setr_epi32(1, 4, 7, 2, 5, 0, 3, 6)),
                _mm256_permutevar8x32_epi32(_mm256_blend_epi32(_mm256_blend_epi32(a, b, 0x49), c, 0x92),
                                            _mm256_setr_epi32(2, 5, 0, 3, 6, 1, 4, 7))};
    }

    // Of SixBits' scales or offsets: lane r has row r's for two neighbouring blocks, as int16.
    static SFI_INLINE __m256i pairs(const __m256i (&halves)[2], int pair) {
        const __m256i four = pair < 2 ? _mm256_permute2x128_si256(halves[0], halves[1], 0x20)
                                      : _mm256_permute2x128_si256(halves[0], halves[1], 0x31);
        const int     at = int(0x80048000u + pair % 2 * 0x00080008u), next = 0x00010001;
        return _mm256_shuffle_epi8(
            four, _mm256_broadcastsi128_si256(_mm_setr_epi32(at, at + next, at + 2 * next, at + 3 * next)));
    }

    // Eight bytes of each of four rows. The low nibbles are the i-th eight columns of block 2 * pair, and the high ones
    // those of the next block.
    SFI_INLINE const char * quants(int pair, int i, int half) const {
        return span + 128 + 256 * pair + 64 * i + 32 * half;
    }
};

// Q5_K and Q6_K are not interleaved, and are read a span of one row at a time. A weight is unit * scale * quant +
// offset's unit * offset. Scales and offsets are int16, one for every 16 columns.

struct Q5KWeights {
    static constexpr size_t bytes(int n) { return size_t(n) / kSpan * 176; }

    const char * span;
    __m256i      scales, offsets;

    SFI_INLINE explicit Q5KWeights(const char * p) : span(p) {
        const auto    word = [&](int i) { return _mm256_set1_epi32(simd::load_4_bytes(p + 4 + 4 * i)); };
        const SixBits six(word(0), word(1), word(2));
        const __m256i twice =
            _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 0, -1, 1, -1, 1, -1, 2, -1, 2, -1, 3, -1, 3, -1));

        scales  = _mm256_shuffle_epi8(_mm256_blend_epi32(six.scales[0], six.scales[1], 0xF0), twice);
        offsets = _mm256_shuffle_epi8(_mm256_blend_epi32(six.offsets[0], six.offsets[1], 0xF0), twice);
    }

    SFI_INLINE __m256 unit() const { return splat_half(span); }
    SFI_INLINE __m256 offset_unit() const { return _mm256_mul_ps(splat_half(span + 2), _mm256_set1_ps(-1.0f)); }

    SFI_INLINE __m256i quants(int block) const {
        return _mm256_or_si256(nibbles(load_32_bytes(span + 48 + block / 2 * 32), block % 2),
                               to_high_nibble(load_32_bytes(span + 16), block, 0x10));
    }
};

// The low four bits of the quants, their high two, the scales, and the unit. A quant is kCentre too large.
struct Q6KWeights {
    static constexpr int kCentre = 32;

    static constexpr size_t bytes(int n) { return size_t(n) / kSpan * 210; }

    const char * span;
    __m256i      scales, offsets;

    SFI_INLINE explicit Q6KWeights(const char * p) :
        span(p),
        scales(_mm256_cvtepi8_epi16(load_16_bytes(p + 192))),
        offsets(scales) {}

    SFI_INLINE __m256 unit() const { return splat_half(span + 208); }
    SFI_INLINE __m256 offset_unit() const { return _mm256_mul_ps(unit(), _mm256_set1_ps(-kCentre)); }

    SFI_INLINE __m256i quants(int block) const {
        const int half = block / 4, i = block % 4;
        return _mm256_or_si256(nibbles(load_32_bytes(span + 64 * half + 32 * (i % 2)), i >= 2),
                               to_high_nibble(load_32_bytes(span + 128 + 32 * half), 2 * i, 0x30));
    }
};

// Calls f(Tag<Weights>).
template <class F> auto with_weights(WeightType type, F f) {
    switch (type) {
        case WeightType::q4_0x8: return f(Tag<Q4Weights>{});
        case WeightType::q4_kx8: return f(Tag<Q4KWeights>{});
        case WeightType::q5_k: return f(Tag<Q5KWeights>{});
        case WeightType::q6_k: return f(Tag<Q6KWeights>{});
        default: return f(Tag<Q8Weights>{});
    }
}

} // namespace sfi::cpu
