// The inner loops of thin.cpp. Each weight type's form has a `Piece`, which is kColumns of one token. Its `multiply`
// takes a strip of 8 rows and pieces[column][token], and gives each token a vector. `N` is an int, or Int<1>.
#pragma once

#include "rounding.h"

#include <algorithm>

namespace sfi::cpu::thin {

constexpr int    kRows  = kInterleavedRows;
constexpr size_t kAhead = 4096; // bytes

#if defined(__AVXVNNI__)
#define SFI_VNNI(op) _mm256_##op##_avx_epi32
#elif defined(__AVX512VNNI__) && defined(__AVX512VL__)
#define SFI_VNNI(op) _mm256_##op##_epi32
#endif

// sums + the products of pairs of int16
SFI_INLINE __m256i add_pairs(__m256i sums, __m256i a, __m256i b) {
#if defined(SFI_VNNI)
    return SFI_VNNI(dpwssd)(sums, a, b);
#else
    return _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
#endif
}

#if defined(SFI_VNNI)
constexpr bool kSplitsSums = false;
#else
constexpr bool kSplitsSums = true;
#endif

// For a strip whose rows are not interleaved: a vector of sums for each token and row.
class RowSums {
  public:
    SFI_INLINE RowSums(const char * strip, size_t row_size, int n_tokens) :
        at_(strip),
        next_(ahead(strip, kRows * row_size)),
        row_size_(row_size),
        n_tokens_(n_tokens) {
        std::memset(sums_, 0, n_tokens * kRows * sizeof sums_[0]);
    }

    // Calls add(weights, sums) for the next kBytes of kAtOnce rows. A token's sums are kRows after the one before's.
    // The rows are read side by side, so the next strip is fetched meanwhile, in memory order.
    template <size_t kBytes, int kAtOnce = 1, class F> SFI_INLINE void advance(F add) {
        for (int row = 0; row < kRows; row += kAtOnce, next_ = ahead(next_, kAtOnce * kBytes)) {
            prefetch_bytes(next_, kAtOnce * kBytes);
            add(at_ + row * row_size_, sums_ + row);
        }
        at_ += kBytes;
    }

    SFI_INLINE void write(__m256 * out) const {
        for (int token = 0; token < n_tokens_; ++token) {
            simd::sum4(sums_ + token * kRows, reinterpret_cast<float *>(out + token));
            simd::sum4(sums_ + token * kRows + 4, reinterpret_cast<float *>(out + token) + 4);
        }
    }

  private:
    const char * at_;
    const char * next_;
    const size_t row_size_;
    const int    n_tokens_;
    __m256       sums_[SFI_MAX_STEPS * kRows];
};

// The scales of a block's first 16 columns go to the low half of the vector, and those of its last to the high.
SFI_INLINE __m256i parted(__m256i scales) {
    const __m256i even_odd =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    return _mm256_permute4x64_epi64(_mm256_shuffle_epi8(scales, even_odd), 0xD8);
}

// Q5_K and Q6_K.
template <class Weights> struct Form {
    static constexpr int kColumns = kSpan;

    using Piece = RoundedSpan;

    template <class N> static SFI_INLINE void add(const Weights & w, const Piece * pieces, N n_tokens, __m256 * sums) {
        constexpr int kHalf = kSpanBlocks / 2;

        const __m256i by_half = parted(w.scales);

        __m256i dots[SFI_MAX_STEPS];
        SFI_UNROLL
        for (int first = 0; first < kSpanBlocks; first += kHalf) {
            __m256i quants[kHalf], scales[kHalf];
            SFI_UNROLL
            for (int i = 0; i < kHalf; ++i) {
                quants[i] = w.quants(first + i);
                scales[i] = _mm256_shuffle_epi8(by_half, _mm256_set1_epi16(int16_t(0x0100 + 0x0202 * (first + i))));
            }
            for (int token = 0; token < n_tokens; ++token) {
                __m256i total = first == 0 ? _mm256_setzero_si256() : dots[token];
                SFI_UNROLL
                for (int i = 0; i < kHalf; ++i) {
                    const __m256i bytes = load_32_bytes(pieces[token].quants + (first + i) * kBlock);
                    total               = add_pairs(total, _mm256_maddubs_epi16(quants[i], bytes), scales[i]);
                }
                dots[token] = total;
            }
        }
        const __m256 unit = w.unit(), offset_unit = w.offset_unit();
        for (int token = 0; token < n_tokens; ++token, sums += kRows) {
            const __m256 offsets = _mm256_cvtepi32_ps(_mm256_madd_epi16(w.offsets, load_32_bytes(pieces[token].sums)));
            const __m256 total =
                _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots[token]), unit, _mm256_mul_ps(offsets, offset_unit));
            *sums = _mm256_fmadd_ps(total, _mm256_set1_ps(pieces[token].unit), *sums);
        }
    }

    template <class N>
    static void multiply(const char * strip, int n_columns, const Piece * pieces, N n_tokens, __m256 * out) {
        RowSums sums(strip, Weights::bytes(n_columns), n_tokens);
        for (int n = n_columns / kSpan; n > 0; --n, pieces += n_tokens) {
            sums.advance<Weights::bytes(kSpan)>([&](const char * span, __m256 * row_sums) SFI_INLINE_LAMBDA {
                add(Weights(span), pieces, n_tokens, row_sums);
            });
        }
        sums.write(out);
    }
};

// Q8_0 meets tokens of 16 bits, which takes fewer instructions than the signs of bytes would.
template <> struct Form<Q8Weights> {
    static constexpr int kBlocks  = 4;
    static constexpr int kColumns = kBlocks * kBlock;

    struct alignas(32) Piece {
        __m256i terms[2 * kBlocks];
        float   unit;

        void set(const float * x, int n) {
            unit = largest_size(x, n) / kTermRange;
            for (int d = 0; d < n; d += 16) {
                terms[d / 16] = to_int16(x + d, unit);
            }
        }
    };

    template <int NB>
    static SFI_INLINE void add(const char * blocks, const Piece * pieces, int n_tokens, __m256 * sums) {
        __m256i quants[2 * NB];
        __m256  scales[NB];
        SFI_UNROLL
        for (int b = 0; b < NB; ++b, blocks += Q8Block::kBytes) {
            scales[b]         = splat_half(blocks);
            quants[2 * b]     = _mm256_cvtepi8_epi16(load_16_bytes(blocks + 2));
            quants[2 * b + 1] = _mm256_cvtepi8_epi16(load_16_bytes(blocks + 18));
        }
        for (const Piece * end = pieces + n_tokens; pieces < end; ++pieces, sums += kRows) {
            // Two chains, since one would be too long for the CPU to overlap enough tokens.
            __m256 totals[2] = {};
            SFI_UNROLL
            for (int b = 0; b < NB; ++b) {
                const __m256 dots = _mm256_cvtepi32_ps(add_pairs(_mm256_madd_epi16(quants[2 * b], pieces->terms[2 * b]),
                                                                 quants[2 * b + 1], pieces->terms[2 * b + 1]));
                totals[b % 2] =
                    b < 2 ? _mm256_mul_ps(dots, scales[b]) : _mm256_fmadd_ps(dots, scales[b], totals[b % 2]);
            }
            // A compiler may not fuse this sum with a product before it, for one token and not for several.
            const __m256 total =
                NB > 1 ? _mm256_add_ps(simd::in_register(totals[0]), simd::in_register(totals[1])) : totals[0];
            *sums = _mm256_fmadd_ps(total, _mm256_set1_ps(pieces->unit), *sums);
        }
    }

    template <class N>
    static void multiply(const char * strip, int n_columns, const Piece * pieces, N n_tokens, __m256 * out) {
        RowSums    sums(strip, Q8Weights::bytes(n_columns), n_tokens);
        const auto pass = [&](auto n_blocks) SFI_INLINE_LAMBDA {
            constexpr int kCount = decltype(n_blocks)::value;
            sums.advance<kCount * Q8Block::kBytes>([&](const char * blocks, __m256 * row_sums) SFI_INLINE_LAMBDA {
                add<kCount>(blocks, pieces, n_tokens, row_sums);
            });
        };
        for (int n = n_columns / kColumns; n > 0; --n, pieces += n_tokens) {
            pass(Int<kBlocks>{});
        }
        switch (n_columns % kColumns / kBlock) {
            case 1: pass(Int<1>{}); break;
            case 2: pass(Int<2>{}); break;
            case 3: pass(Int<3>{}); break;
            default: break;
        }
        sums.write(out);
    }
};

// All is in integers until a span's end. `Dots::dot` gives each token's sums of scaled products, with a row to a lane.
template <class Dots> struct Q4KForm {
    static constexpr int kColumns = kSpan;

    using Piece  = RoundedSpan;
    using Scales = uint32_t[2][kSpanBlocks]; // of the first four rows and the last

    // From four rows' bytes to the int16 that scale their dot_nibbles.
    static SFI_INLINE __m256i spread(const uint32_t & scales) {
        constexpr int kFirst = int(kSplitsSums ? 0x80008000u : 0x80808000u), kNext = kSplitsSums ? 0x00010001 : 1;
        constexpr int kAt[] = {kFirst, kFirst + kNext, kFirst + 2 * kNext, kFirst + 3 * kNext};
        return _mm256_shuffle_epi8(_mm256_set1_epi32(int(scales)),
                                   _mm256_setr_epi32(kAt[0], kAt[0], kAt[1], kAt[1], kAt[2], kAt[2], kAt[3], kAt[3]));
    }

    template <class N> static SFI_INLINE void add(const Q4KWeights w, const Piece * pieces, N n_tokens, __m256 * sums) {
        const SixBits six = w.six_bits();

        alignas(32) Scales scales;
        store_32_bytes(scales[0], six.scales[0]);
        store_32_bytes(scales[1], six.scales[1]);
        simd::in_memory(scales); // a broadcast from there is only a load

        __m256i dots[SFI_MAX_STEPS];
        Dots::dot(w, scales, pieces, n_tokens, dots);

        __m256i offsets[4];
        SFI_UNROLL
        for (int pair = 0; pair < 4; ++pair) {
            offsets[pair] = Q4KWeights::pairs(six.offsets, pair);
        }
        const __m256 units = w.units(), offset_units = w.offset_units();
        for (int token = 0; token < n_tokens; ++token) {
            __m256i less = _mm256_setzero_si256();
            SFI_UNROLL
            for (int pair = 0; pair < 4; ++pair) {
                less = add_pairs(less, offsets[pair],
                                 _mm256_set1_epi32(simd::load_4_bytes(pieces[token].block_sums + 2 * pair)));
            }
            const __m256 total = _mm256_fmsub_ps(_mm256_cvtepi32_ps(dots[token]), units,
                                                 _mm256_mul_ps(_mm256_cvtepi32_ps(less), offset_units));
            sums[token]        = _mm256_fmadd_ps(total, _mm256_set1_ps(pieces[token].unit), sums[token]);
        }
    }

    template <class N>
    static void multiply(const char * span, int n_columns, const Piece * pieces, N n_tokens, __m256 * out) {
        std::fill_n(out, int(n_tokens), _mm256_setzero_ps());
        for (int n = n_columns / kSpan; n > 0; --n, span += kRows * Q4KWeights::bytes(kSpan), pieces += n_tokens) {
            add({span}, pieces, n_tokens, out);
        }
    }
};

} // namespace sfi::cpu::thin
