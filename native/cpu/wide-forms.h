// The inner loops of wide.cpp. Each weight type's form has `Tokens`, a span of a panel of them, and `Strip`, a span of
// kStrip rows in L1. Strip::multiply adds to out[row][column], for kTileRows rows.
#pragma once

#include "panel.h"
#include "rounding.h"

namespace sfi::cpu::wide {

using namespace simd;

constexpr int kStrip    = 32;                          // rows
constexpr int kTileRows = kRegisters / 2 / kPanelVecs; // whose sums take half of the registers

// Where a quant is in a Strip. Interleaved rows stay so, four at a time, and then need no shuffle.
template <bool kIsInterleaved> constexpr int place_of(int row, int column) {
    return kIsInterleaved ? row / 4 * 4 * kSpan + column / 8 * 32 + row % 4 * 8 + column % 8 : row * kSpan + column;
}

using Tile = QuadSums[kTileRows][kPanelVecs];

// Adds the products of kColumns to a tile.
template <bool kIsInterleaved, int kColumns>
SFI_INLINE void add_products(const uint8_t * quants, const int8_t * panel, Tile & sums) {
    SFI_UNROLL
    for (int column = 0; column < kColumns; column += 4) {
        Quads tokens[kPanelVecs];
        SFI_UNROLL
        for (int x = 0; x < kPanelVecs; ++x) {
            tokens[x] = in_register(load_quads(panel + column * kPanel + 4 * x * kLanes));
        }
        SFI_UNROLL
        for (int r = 0; r < kTileRows; ++r) {
            const Quads four = splat_quad(quants + place_of<kIsInterleaved>(r, column));
            SFI_UNROLL
            for (int x = 0; x < kPanelVecs; ++x) {
                sums[r][x] = in_register(mac_quads(sums[r][x], four, tokens[x]));
            }
        }
    }
}

template <class F> SFI_INLINE void for_tile(F f) {
    SFI_UNROLL
    for (int i = 0; i < kTileRows * kPanelVecs; ++i) {
        f(i / kPanelVecs, i % kPanelVecs);
    }
}

// The sum over a span of scale * QuadSums. Two int16 sums are scaled as integers; VNNI's one is too large for that.
#if defined(SFI_HAS_VNNI)
struct Scaled {
    using Scale = float;

    Vec total = zero();

    static SFI_INLINE __m256i scales(__m256i whole) { return _mm256_castps_si256(_mm256_cvtepi32_ps(whole)); }

    SFI_INLINE void add(QuadSums sums, const Scale & scale) { total = fma(quads_to_float(sums), splat(scale), total); }
    SFI_INLINE Vec  value() const { return total; }
};
#else
struct Scaled {
    using Scale = Term[2];

    Sums total = no_sums();

    static SFI_INLINE __m256i scales(__m256i whole) {
        return _mm256_blend_epi16(whole, _mm256_slli_epi32(whole, 16), 0xAA);
    }

    SFI_INLINE void add(QuadSums sums, const Scale & scale) { total = mac(total, Cells(sums), splat_cell(scale)); }
    SFI_INLINE Vec  value() const { return to_float(total); }
};
#endif

// The K types. The columns that share a scale are a run. With 6-bit quants an int16 would overflow within one, so there
// it starts from minus the centre's products: it may wrap round meanwhile, and ends at a sum that fits.
template <class Weights> struct Form {
    static constexpr bool kIsInterleaved = std::is_same_v<Weights, Q4KWeights>;
    static constexpr bool kIsCentred     = std::is_same_v<Weights, Q6KWeights>;
    static constexpr int  kRun           = kIsInterleaved ? kBlock : kBlock / 2;
    static constexpr int  kRuns = kSpan / kRun, kPairs = kSpanBlocks / 2;

    struct alignas(Arena::kAlign) Tokens {
        int8_t   quants[kSpan * kPanel];
        QuadSums starts[kIsCentred ? kRuns : 1][kPanelVecs];
        Term     block_sums[kPairs][kPanel][2];
        float    unit[kPanel];

        void set(int column, const float * x, int n) {
            RoundedSpan span;
            span.set(x, n);
            set_column<Narrow>(quants, column, span.quants, kSpan);
            set_column<Wide>(&block_sums[0][0][0], column, span.block_sums, kSpanBlocks);
            unit[column] = span.unit;
        }

        void finish() {
            constexpr uint8_t kCentres[4] = {Q6KWeights::kCentre, Q6KWeights::kCentre, Q6KWeights::kCentre,
                                             Q6KWeights::kCentre};
            for (int i = 0; kIsCentred && i < kRuns * kPanelVecs; ++i) {
                const int run = i / kPanelVecs, x = i % kPanelVecs;

                QuadSums sums{};
                for (int column = run * kRun; column < (run + 1) * kRun; column += 4) {
                    sums = mac_quads(sums, splat_quad(kCentres), load_quads(quants + column * kPanel + 4 * x * kLanes));
                }
                starts[run][x] = negate(sums);
            }
        }
    };

    // Of 8 rows. Interleaved types give a vector for each run, and the others for each row.
    struct Eight {
        Scaled::Scale scales[kInterleavedRows * kRuns];
        Term          offsets[kInterleavedRows * kPairs][2];
        float         unit[kInterleavedRows];
        float         offset_unit[kInterleavedRows];

        static constexpr int index(int row, int i, int n) {
            return kIsInterleaved ? i * kInterleavedRows + row : row * n + i;
        }
    };

    struct Strip {
        uint8_t quants[kStrip * kSpan];
        Eight   eights[kStrip / kInterleavedRows];

        void set(const char * first, int n_rows, int n_columns, Range span) {
            const size_t row_size = Weights::bytes(n_columns), before = Weights::bytes(span.begin);
            for (int row = 0; row < n_rows; row += kIsInterleaved ? kInterleavedRows : 1) {
                const char * at = first + row * row_size + (kIsInterleaved ? kInterleavedRows : 1) * before;
                unpack(Weights{at}, row % kInterleavedRows, quants + row * kSpan, eights[row / kInterleavedRows]);
            }
        }

        static SFI_INLINE void unpack(const Q4KWeights & w, int, uint8_t * quants, Eight & eight) {
            SFI_UNROLL
            for (int i = 0; i < 8 * kPairs; ++i) {
                const int     pair = i / 8, column = 2 * pair * kBlock + i % 8 / 2 * 8, half = i % 2;
                const __m256i bytes = load_32_bytes(w.quants(pair, i % 8 / 2, half));
                store_32_bytes(quants + place_of<true>(4 * half, column), nibbles(bytes, false));
                store_32_bytes(quants + place_of<true>(4 * half, column + kBlock), nibbles(bytes, true));
            }
            const SixBits six = w.six_bits();
            SFI_UNROLL
            for (int pair = 0; pair < kPairs; ++pair) {
                const __m256i scales = Q4KWeights::pairs(six.scales, pair);
                store_32_bytes(eight.scales + 16 * pair,
                               Scaled::scales(_mm256_and_si256(scales, _mm256_set1_epi32(63))));
                store_32_bytes(eight.scales + 16 * pair + 8, Scaled::scales(_mm256_srli_epi32(scales, 16)));
                store_32_bytes(eight.offsets + 8 * pair, Q4KWeights::pairs(six.offsets, pair));
            }
            _mm256_storeu_ps(eight.unit, w.units());
            _mm256_storeu_ps(eight.offset_unit, _mm256_mul_ps(w.offset_units(), _mm256_set1_ps(-1.0f)));
        }

        template <class OneRow>
        static SFI_INLINE void unpack(const OneRow & w, int row, uint8_t * quants, Eight & eight) {
            SFI_UNROLL
            for (int b = 0; b < kSpanBlocks; ++b) {
                store_32_bytes(quants + b * kBlock, w.quants(b));
            }
            store_32_bytes(eight.scales + row * kRuns,
                           Scaled::scales(_mm256_cvtepi16_epi32(_mm256_castsi256_si128(w.scales))));
            store_32_bytes(eight.scales + row * kRuns + 8,
                           Scaled::scales(_mm256_cvtepi16_epi32(_mm256_extracti128_si256(w.scales, 1))));
            eight.unit[row] = _mm_cvtss_f32(_mm256_castps256_ps128(w.unit()));
            if constexpr (!kIsCentred) {
                const __m256i of_blocks = _mm256_srli_epi32(w.offsets, 16);
                _mm_storeu_si128(
                    reinterpret_cast<__m128i *>(eight.offsets + row * kPairs),
                    _mm_packs_epi32(_mm256_castsi256_si128(of_blocks), _mm256_extracti128_si256(of_blocks, 1)));
                eight.offset_unit[row] = _mm_cvtss_f32(_mm256_castps256_ps128(w.offset_unit()));
            }
        }

        SFI_INLINE void multiply(int row, const Tokens & tokens, int, float * out) const {
            const Eight & eight = eights[row / kInterleavedRows];
            const int     first = row % kInterleavedRows;

            Scaled totals[kTileRows][kPanelVecs];
            SFI_NO_UNROLL
            for (int run = 0; run < kRuns; ++run) {
                Tile sums;
                for_tile([&](int r, int x) SFI_INLINE_LAMBDA {
                    sums[r][x] = kIsCentred ? tokens.starts[kIsCentred * run][x] : QuadSums{};
                });
                add_products<kIsInterleaved, kRun>(quants + row * kSpan + run * place_of<kIsInterleaved>(0, kRun),
                                                   tokens.quants + run * kRun * kPanel, sums);
                const auto * scales = eight.scales + Eight::index(first, run, kRuns);
                for_tile([&](int r, int x)
                             SFI_INLINE_LAMBDA { totals[r][x].add(sums[r][x], scales[Eight::index(r, 0, kRuns)]); });
            }
            for_tile([&](int r, int x) SFI_INLINE_LAMBDA {
                Vec total = mul(totals[r][x].value(), splat(eight.unit[first + r]));
                if constexpr (!kIsCentred) {
                    Sums offsets = no_sums();
                    SFI_UNROLL
                    for (int pair = 0; pair < kPairs; ++pair) {
                        offsets = mac(offsets, splat_cell(eight.offsets[Eight::index(first + r, pair, kPairs)]),
                                      load_cells(tokens.block_sums[pair][x * kLanes]));
                    }
                    total = fma(to_float(offsets), splat(eight.offset_unit[first + r]), total);
                }
                float * at = out + (row + r) * kPanel + x * kLanes;
                store(at, fma(total, load(tokens.unit + x * kLanes), load(at)));
            });
        }
    };
};

// A block of 32 weights is scale * (quants - kCentre), with a scale in f16.
template <class Weights> struct InBlocks {
    static constexpr bool  kIsInterleaved = std::is_same_v<Weights, Q4Weights>;
    static constexpr float kCentre        = kIsInterleaved ? 8.0f : 128.0f;

    struct alignas(Arena::kAlign) Tokens {
        int8_t quants[kSpan * kPanel];
        float  unit[kSpanBlocks][kPanel];
        float  sum[kSpanBlocks][kPanel];

        void set(int column, const float * x, int n) {
            for (int b = 0; b < n / kBlock; ++b) {
                RoundedBlock block;
                block.set(x + b * kBlock, kBlock);
                set_column<Narrow>(quants + b * kBlock * kPanel, column, block.quants, kBlock);
                unit[b][column] = block.unit;
                sum[b][column]  = kCentre * block.sum;
            }
        }

        void finish() {}
    };

    struct Strip {
        uint8_t quants[kStrip * kSpan];
        float   scale[kSpanBlocks][kStrip];

        void set(const char * first, int n_rows, int n_columns, Range span) {
            constexpr int kTogether = kIsInterleaved ? kInterleavedRows : 1;
            for (int row = 0; row < n_rows; row += kTogether) {
                const char * block = first + row * Weights::bytes(n_columns) + kTogether * Weights::bytes(span.begin);
                for (int b = 0; b < span.size() / kBlock; ++b, block += kTogether * Weights::bytes(kBlock)) {
                    unpack(block, row, b);
                }
            }
        }

        SFI_INLINE void unpack(const char * block, int row, int b) {
            if constexpr (kIsInterleaved) {
                SFI_UNROLL
                for (int i = 0; i < 4; ++i) {
                    const __m256i bytes =
                        _mm256_xor_si256(load_32_bytes(block + 16 + 32 * i), _mm256_set1_epi8(int8_t(0x88)));
                    uint8_t * at = quants + place_of<true>(row + i % 2 * 4, b * kBlock + i / 2 * 8);
                    store_32_bytes(at, nibbles(bytes, false));
                    store_32_bytes(at + place_of<true>(0, kBlock / 2), nibbles(bytes, true));
                }
                _mm256_storeu_ps(scale[b] + row, eight_halves(block));
            } else {
                store_32_bytes(quants + place_of<false>(row, b * kBlock),
                               _mm256_xor_si256(load_32_bytes(block + 2), _mm256_set1_epi8(-128)));
                scale[b][row] = half_at(block);
            }
        }

        SFI_INLINE void multiply(int row, const Tokens & tokens, int n, float * out) const {
            Vec totals[kTileRows][kPanelVecs];
            out += row * kPanel;
            for_tile([&](int r, int x) SFI_INLINE_LAMBDA { totals[r][x] = load(out + r * kPanel + x * kLanes); });
            for (int b = 0; b < n / kBlock; ++b) {
                Tile sums;
                for_tile([&](int r, int x) SFI_INLINE_LAMBDA { sums[r][x] = QuadSums{}; });
                add_products<kIsInterleaved, kBlock>(quants + row * kSpan + b * place_of<kIsInterleaved>(0, kBlock),
                                                     tokens.quants + b * kBlock * kPanel, sums);
                const float * scales = scale[b] + row;
                for_tile([&](int r, int x) SFI_INLINE_LAMBDA {
                    const Vec dots = fma(quads_to_float(sums[r][x]), load(tokens.unit[b] + x * kLanes),
                                         load(tokens.sum[b] + x * kLanes));
                    totals[r][x]   = fma(dots, splat(scales[r]), totals[r][x]);
                });
            }
            for_tile([&](int r, int x) SFI_INLINE_LAMBDA { store(out + r * kPanel + x * kLanes, totals[r][x]); });
        }
    };
};

// Q8_0 without VNNI, where the signs and the widening would make bytes slower than int16.
// A span of weights is scaled to a maximum of kWeightRange, and one of a token so that no sum can overflow.
struct InTerms {
    static constexpr float kWeightRange = 8191.0f;
    static constexpr float kSumRange    = 2.1e9f / kWeightRange;

    struct Tokens {
        Term  terms[kSpan * kPanel];
        float unit[kPanel];

        void set(int column, const float * x, int n) {
            Vec top = splat(kTiny), total = zero();
            for (int d = 0; d < n; d += kLanes) {
                top   = max(abs(load(x + d)), top);
                total = add(total, abs(load(x + d)));
            }
            unit[column] = std::max(sum(total) / kSumRange, largest(top) / kTermRange);

            Term span[kSpan];
            to_terms(x, n, 1.0f / unit[column], span);
            set_column<Wide>(terms, column, span, n);
        }

        void finish() {}
    };

    struct Strip {
        Term  terms[kStrip * kSpan];
        float unit[kStrip];

        void set(const char * first, int n_rows, int n_columns, Range span) {
            for (int r = 0; r < n_rows; ++r) {
                const char * row = first + r * Q8Weights::bytes(n_columns) + Q8Weights::bytes(span.begin);

                Vec top = splat(kTiny);
                for (int b = 0; b < span.size() / kBlock; ++b) {
                    top = max(abs(Q8Block(row + b * Q8Block::kBytes).scale()), top);
                }
                unit[r] = largest(top) * (128.0f / kWeightRange);

                const Vec to_range = splat(1.0f / unit[r]);
                for (int b = 0; b < span.size() / kBlock; ++b) {
                    const Q8Block block(row + b * Q8Block::kBytes);
                    const Vec     scale = mul(block.scale(), to_range);
                    for (int d = 0; d < kBlock; d += kTermsPerPack) {
                        Vec x[kDepth];
                        for (int i = 0; i < kDepth; ++i) {
                            x[i] = mul(block.value(d / kLanes + i), scale);
                        }
                        store_cells(terms + r * kSpan + b * kBlock + d, to_cells(x));
                    }
                }
            }
        }

        SFI_INLINE void multiply(int row, const Tokens & tokens, int n, float * out) const {
            const auto done = [&](int r, int x, Vec product) SFI_INLINE_LAMBDA {
                float * at = out + r * kPanel + x * kLanes;
                store(at, fma(mul(product, load(tokens.unit + x * kLanes)), splat(unit[r]), load(at)));
            };
            multiply_rows<Wide, kSpan, kTileRows>(terms, kDepth, row, tokens.terms, n / kDepth, done);
        }
    };
};

template <> struct Form<Q4Weights> : InBlocks<Q4Weights> {};
template <> struct Form<Q8Weights> : std::conditional_t<kMaxQuad == UINT8_MAX, InBlocks<Q8Weights>, InTerms> {};

} // namespace sfi::cpu::wide
