// thin-forms.h's interleaved types, in vectors of 256 bits.
#pragma once

#include "thin-forms.h"

namespace sfi::cpu::thin {

// The products of kCount vectors of nibbles and of bytes. A lane's sum is split over its two int16, or with VNNI is
// whole, and for up to four vectors then fits the lower one.
template <int kCount, class F> SFI_INLINE __m256i dot_nibbles(const __m256i * quants, F bytes) {
    __m256i sums = _mm256_setzero_si256();
    SFI_UNROLL
    for (int i = 0; i < kCount; ++i) {
#if defined(SFI_VNNI)
        sums = SFI_VNNI(dpbusd)(sums, quants[i], bytes(i));
#else
        const __m256i products = _mm256_maddubs_epi16(quants[i], bytes(i));
        sums                   = i == 0 ? products : simd::in_register(_mm256_add_epi16(sums, products));
#endif
    }
    return sums;
}

// Each block has scales in f16, so a lane is made one row's.
template <> struct Form<Q4Weights> {
    static constexpr int kColumns = kBlock;

    using Piece = RoundedBlock;

    // 8 bytes of each row become two vectors, with 4 bytes of row i in lane i.
    static SFI_INLINE void unzip(const char * bytes, __m256i * out) {
        const auto rows = [&](int at) {
            const __m256i low = _mm256_castsi128_si256(load_16_bytes(bytes + at));
            return _mm256_castsi256_ps(_mm256_inserti128_si256(low, load_16_bytes(bytes + at + 32), 1));
        };
        out[0] = _mm256_castps_si256(_mm256_shuffle_ps(rows(0), rows(16), 0x88));
        out[1] = _mm256_castps_si256(_mm256_shuffle_ps(rows(0), rows(16), 0xDD));
    }

    template <class N>
    static void multiply(const char * block, int n_columns, const Piece * piece, N n_tokens, __m256 * out) {
        constexpr size_t kBytes = kRows * Q4Weights::bytes(kBlock);

        __m256 sums[SFI_MAX_STEPS];
        std::fill_n(sums, int(n_tokens), _mm256_setzero_ps());
        for (int n = n_columns / kBlock; n > 0; --n, block += kBytes) {
            prefetch_bytes(ahead(block, kAhead), kBytes);

            __m256i quants[8];
            unzip(block + 16, quants);
            unzip(block + 80, quants + 2);
            SFI_UNROLL
            for (int i = 0; i < 4; ++i) {
                const __m256i bytes = _mm256_xor_si256(quants[i], _mm256_set1_epi8(int8_t(0x88)));
                quants[i]           = nibbles(bytes, false);
                quants[i + 4]       = nibbles(bytes, true);
            }
            const __m256 scale = eight_halves(block), offset = _mm256_mul_ps(scale, _mm256_set1_ps(8.0f));
            for (int token = 0; token < n_tokens; ++token, ++piece) {
                const __m256i dots = dot_nibbles<8>(quants, [&](int i) SFI_INLINE_LAMBDA {
                    return _mm256_set1_epi32(simd::load_4_bytes(piece->quants + 4 * i));
                });
                const __m256  whole =
                    _mm256_cvtepi32_ps(kSplitsSums ? _mm256_madd_epi16(dots, _mm256_set1_epi16(1)) : dots);
                sums[token] = _mm256_fmadd_ps(_mm256_mul_ps(whole, _mm256_set1_ps(piece->unit)), scale,
                                              _mm256_fmadd_ps(offset, _mm256_set1_ps(piece->sum), sums[token]));
            }
        }
        std::copy_n(sums, int(n_tokens), out);
    }
};

// A vector keeps its four rows as they lie in memory, two lanes to a row.
template <> struct Form<Q4KWeights> : Q4KForm<Form<Q4KWeights>> {
    template <class N>
    static SFI_INLINE void dot(const Q4KWeights w, const Scales & scales, const Piece * pieces, N n_tokens,
                               __m256i * out) {
        __m256i dots[SFI_MAX_STEPS][2];
        SFI_UNROLL
        for (int part = 0; part < kSpanBlocks; ++part) {
            const int pair = part / 2, half = part % 2;
            prefetch_bytes(ahead(w.span, kAhead + part * 128), part < kSpanBlocks - 1 ? 128 : 256);

            __m256i quants[2][4];
            SFI_UNROLL
            for (int i = 0; i < 4; ++i) {
                const __m256i bytes = load_32_bytes(w.quants(pair, i, half));
                quants[0][i]        = nibbles(bytes, false);
                quants[1][i]        = nibbles(bytes, true);
            }
            const __m256i of_block[2] = {spread(scales[half][2 * pair]), spread(scales[half][2 * pair + 1])};
            for (int token = 0; token < n_tokens; ++token) {
                __m256i total = pair == 0 ? _mm256_setzero_si256() : dots[token][half];
                SFI_UNROLL
                for (int b = 0; b < 2; ++b) {
                    const int8_t * block = pieces[token].quants + (2 * pair + b) * kBlock;
                    const auto     bytes = [&](int i) SFI_INLINE_LAMBDA {
                        return _mm256_set1_epi64x(simd::load_8_bytes(block + 8 * i));
                    };
                    total = add_pairs(total, dot_nibbles<4>(quants[b], bytes), of_block[b]);
                }
                dots[token][half] = simd::in_register(total);
            }
        }
        for (int token = 0; token < n_tokens; ++token) {
            out[token] = _mm256_permute4x64_epi64(_mm256_hadd_epi32(dots[token][0], dots[token][1]), 0xD8);
        }
    }
};

} // namespace sfi::cpu::thin
