// Forms for AVX-512 with VNNI, which halve the products that a draft is bound by. For the interleaved types, a vector
// is 8 bytes of each of the 8 rows, as they lie in memory, so a row has two lanes.
#pragma once

#include "thin-forms.h"

namespace sfi::cpu::thin {

using simd::Quads;
using simd::Sums;

SFI_INLINE Quads load_rows(const char * p) { return simd::load_quads(reinterpret_cast<const int8_t *>(p)); }

SFI_INLINE Quads nibbles_of(Quads bytes, bool high) {
    return _mm512_and_si512(high ? _mm512_srli_epi16(bytes, 4) : bytes, _mm512_set1_epi8(15));
}

SFI_INLINE Quads joined(__m256i low, __m256i high) { return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1); }

// A block's 32 columns of each row with those of a token.
SFI_INLINE Sums dot_block(const Quads * quants, const int8_t * token) {
    Sums sums = simd::no_sums();
    SFI_UNROLL
    for (int i = 0; i < 4; ++i) {
        sums = simd::mac_quads(sums, quants[i], _mm512_set1_epi64(simd::load_8_bytes(token + 8 * i)));
    }
    return sums;
}

// Adds each row's two lanes.
SFI_INLINE __m256i by_row(Sums x) {
    const __m256i low = _mm512_castsi512_si256(Quads(x)), high = _mm512_extracti64x4_epi64(Quads(x), 1);
    return _mm256_permute4x64_epi64(_mm256_hadd_epi32(low, high), 0xD8);
}

SFI_INLINE __m256 by_row(simd::Vec x) {
    const __m256 mixed = _mm256_hadd_ps(simd::low(x), simd::high(x));
    return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(mixed), 0xD8));
}

template <> struct Form<Q4Weights> {
    static constexpr int kColumns = kBlock;

    using Piece = RoundedBlock;

    template <class N>
    static void multiply(const char * block, int n_columns, const Piece * piece, N n_tokens, __m256 * out) {
        using namespace simd;
        constexpr size_t kBytes = kRows * Q4Weights::bytes(kBlock);

        Vec sums[SFI_MAX_STEPS];
        std::fill_n(sums, int(n_tokens), zero());
        for (int n = n_columns / kBlock; n > 0; --n, block += kBytes) {
            prefetch_bytes(ahead(block, kAhead), kBytes);

            Quads quants[4];
            SFI_UNROLL
            for (int i = 0; i < 2; ++i) {
                const Quads bytes = _mm512_xor_si512(load_rows(block + 16 + 64 * i), _mm512_set1_epi8(int8_t(0x88)));
                quants[i]         = nibbles_of(bytes, false);
                quants[i + 2]     = nibbles_of(bytes, true);
            }
            const __m256i halves = _mm256_cvtepu16_epi32(load_16_bytes(block));
            const __m256i twice  = _mm256_or_si256(halves, _mm256_slli_epi32(halves, 16));
            const Vec     scale  = load_f16(&twice);
            const Vec     offset = mul(scale, splat(4.0f)); // a nibble is 8 too large, and each lane takes off half
            for (int token = 0; token < n_tokens; ++token, ++piece) {
                const Vec dots = mul(to_float(dot_block(quants, piece->quants)), splat(piece->unit));
                sums[token]    = fma(dots, scale, fma(offset, splat(piece->sum), sums[token]));
            }
        }
        for (int token = 0; token < n_tokens; ++token) {
            out[token] = by_row(sums[token]);
        }
    }
};

template <> struct Form<Q4KWeights> : Q4KForm<Form<Q4KWeights>> {
    template <class N>
    static SFI_INLINE void dot(const Q4KWeights w, const Scales & scales, const Piece * pieces, N n_tokens,
                               __m256i * out) {
        Sums dots[SFI_MAX_STEPS];
        SFI_UNROLL
        for (int pair = 0; pair < kSpanBlocks / 2; ++pair) {
            prefetch_bytes(ahead(w.span, kAhead + pair * 256), pair < kSpanBlocks / 2 - 1 ? 256 : 384);

            Quads quants[2][4], of_block[2];
            SFI_UNROLL
            for (int b = 0; b < 2; ++b) {
                SFI_UNROLL
                for (int i = 0; i < 4; ++i) {
                    quants[b][i] = nibbles_of(load_rows(w.quants(pair, i, 0)), b);
                }
                of_block[b] = joined(spread(scales[0][2 * pair + b]), spread(scales[1][2 * pair + b]));
            }
            for (int token = 0; token < n_tokens; ++token) {
                Sums total = pair == 0 ? simd::no_sums() : dots[token];
                SFI_UNROLL
                for (int b = 0; b < 2; ++b) {
                    const Sums block = dot_block(quants[b], pieces[token].quants + (2 * pair + b) * kBlock);
                    total            = simd::mac(total, Quads(block), of_block[b]);
                }
                dots[token] = total;
            }
        }
        for (int token = 0; token < n_tokens; ++token) {
            out[token] = by_row(dots[token]);
        }
    }
};

// A vector has a block of two rows.
template <> struct Form<Q6KWeights> {
    static constexpr int kColumns = kSpan;

    using Piece = RoundedSpan;

    template <class N>
    static SFI_INLINE void add(const Q6KWeights & a, const Q6KWeights & b, const Piece * pieces, N n_tokens,
                               __m256 * sums) {
        using namespace simd;
        const auto both   = [&](int at) { return joined(load_32_bytes(a.span + at), load_32_bytes(b.span + at)); };
        const auto twice  = [](const void * p) { return _mm512_broadcast_i64x4(load_32_bytes(p)); };
        const auto floats = [](__m256 low, __m256 high) {
            return _mm512_castsi512_ps(joined(_mm256_castps_si256(low), _mm256_castps_si256(high)));
        };

        const Quads by_half = joined(parted(a.scales), parted(b.scales));

        Quads quants[kSpanBlocks], scales[kSpanBlocks];
        SFI_UNROLL
        for (int block = 0; block < kSpanBlocks; ++block) {
            const int   half = block / 4, i = block % 4;
            const Quads tops  = both(128 + 32 * half);
            const Quads moved = i < 3 ? _mm512_slli_epi16(tops, 4 - 2 * std::min(i, 2)) : _mm512_srli_epi16(tops, 2);
            quants[block]     = _mm512_or_si512(nibbles_of(both(64 * half + 32 * (i % 2)), i >= 2),
                                                _mm512_and_si512(moved, _mm512_set1_epi8(0x30)));
            scales[block]     = _mm512_shuffle_epi8(by_half, _mm512_set1_epi16(int16_t(0x0100 + 0x0202 * block)));
        }
        const Quads offsets = joined(a.offsets, b.offsets);
        const Vec   unit = floats(a.unit(), b.unit()), offset_unit = mul(unit, splat(-Q6KWeights::kCentre));
        for (int token = 0; token < n_tokens; ++token, sums += kRows) {
            Sums dots = no_sums();
            SFI_UNROLL
            for (int block = 0; block < kSpanBlocks; ++block) {
                dots = mac(dots, _mm512_maddubs_epi16(quants[block], twice(pieces[token].quants + block * kBlock)),
                           scales[block]);
            }
            const Vec     less = to_float(mac(no_sums(), offsets, twice(pieces[token].sums)));
            float * const out  = reinterpret_cast<float *>(sums);
            store(out, fma(fma(to_float(dots), unit, mul(less, offset_unit)), splat(pieces[token].unit), load(out)));
        }
    }

    template <class N>
    static void multiply(const char * strip, int n_columns, const Piece * pieces, N n_tokens, __m256 * out) {
        const size_t row_size = Q6KWeights::bytes(n_columns);

        RowSums sums(strip, row_size, n_tokens);
        for (int n = n_columns / kSpan; n > 0; --n, pieces += n_tokens) {
            sums.advance<Q6KWeights::bytes(kSpan), 2>([&](const char * span, __m256 * row_sums) SFI_INLINE_LAMBDA {
                add(Q6KWeights(span), Q6KWeights(span + row_size), pieces, n_tokens, row_sums);
            });
        }
        sums.write(out);
    }
};

} // namespace sfi::cpu::thin
