// With so few tokens there is no time to unpack the weights to memory. They go from the stream to registers, and the
// tokens take turns at them. The vectors are of 256 bits on AVX-512 too, since a lane is one of 8 interleaved rows.
#include "thin.h"

#include "rows.h"
#include "weights.h"

#include <algorithm>

#if defined(SFI_SIMD_X86)

namespace sfi::cpu {

namespace {

constexpr int    kRows     = kInterleavedRows; // of a strip
constexpr size_t kJobBytes = 256 << 10;        // at least, since a job starts with nothing prefetched

using simd::load_16_bytes;
using simd::load_32_bytes;

SFI_INLINE __m256 from_f16(__m128i halves) { return _mm256_cvtph_ps(halves); }

SFI_INLINE float largest_size(const float * x, int n) {
    __m256 top = _mm256_set1_ps(kTiny);
    for (int d = 0; d < n; d += 8) {
        top = _mm256_max_ps(_mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(x + d)), top);
    }
    return simd::largest(top);
}

// Sixteen values, in their order.
SFI_INLINE __m256i to_int16(const float * x, float unit) {
    const __m256 factor = _mm256_set1_ps(1.0f / unit);
    const auto   whole  = [&](int d) { return _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(x + d), factor)); };
    return _mm256_permute4x64_epi64(_mm256_packs_epi32(whole(0), whole(8)), 0xD8);
}

SFI_INLINE __m256i to_bytes(__m256i low, __m256i high) {
    return _mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0xD8);
}

SFI_INLINE __m256 add_pairs(__m256i x) { return _mm256_cvtepi32_ps(_mm256_madd_epi16(x, _mm256_set1_epi16(1))); }

SFI_INLINE __m256i nibbles(__m256i bytes, bool high) {
    return _mm256_and_si256(high ? _mm256_srli_epi16(bytes, 4) : bytes, _mm256_set1_epi8(15));
}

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

    // Calls add(weights, sums) for the next kBytes of each row. A token's sums are kRows after the one before's.
    // The rows are read side by side, so the next strip is fetched meanwhile, in memory order.
    template <size_t kBytes, class F> SFI_INLINE void advance(F add) {
        for (int row = 0; row < kRows; ++row, next_ = ahead(next_, kBytes)) {
            prefetch_bytes(next_, kBytes);
            add(at_ + row * row_size_, sums_ + row);
        }
        at_ += kBytes;
    }

    SFI_INLINE void write(float * out, size_t stride) const {
        for (int token = 0; token < n_tokens_; ++token, out += stride) {
            simd::sum4(sums_ + token * kRows, out);
            simd::sum4(sums_ + token * kRows + 4, out + 4);
        }
    }

  private:
    const char * at_;
    const char * next_;
    const size_t row_size_;
    const int    n_tokens_;
    __m256       sums_[SFI_MAX_STEPS * kRows];
};

// Each form has a `Piece`, which is kColumns of one token. `multiply` takes a strip and pieces[column][token], and
// writes out[token][row].

// Q8_0 meets tokens of 16 bits, which takes fewer instructions than the signs of bytes would.
struct Q8Form {
    using Weights = Q8Weights;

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
            scales[b]         = from_f16(_mm_set1_epi16(simd::load_2_bytes(blocks)));
            quants[2 * b]     = _mm256_cvtepi8_epi16(load_16_bytes(blocks + 2));
            quants[2 * b + 1] = _mm256_cvtepi8_epi16(load_16_bytes(blocks + 18));
        }
        for (const Piece * end = pieces + n_tokens; pieces < end; ++pieces, sums += kRows) {
            // Two chains, since one would be too long for the CPU to overlap enough tokens.
            __m256 totals[2] = {};
            SFI_UNROLL
            for (int b = 0; b < NB; ++b) {
                const __m256 dots = _mm256_cvtepi32_ps(
                    _mm256_add_epi32(_mm256_madd_epi16(quants[2 * b], pieces->terms[2 * b]),
                                     _mm256_madd_epi16(quants[2 * b + 1], pieces->terms[2 * b + 1])));
                totals[b % 2] =
                    b < 2 ? _mm256_mul_ps(dots, scales[b]) : _mm256_fmadd_ps(dots, scales[b], totals[b % 2]);
            }
            *sums = _mm256_fmadd_ps(NB > 1 ? _mm256_add_ps(totals[0], totals[1]) : totals[0],
                                    _mm256_set1_ps(pieces->unit), *sums);
        }
    }

    static void multiply(const char * strip, const Product & p, const Piece * pieces, float * out) {
        RowSums    sums(strip, Weights::bytes(p.n_columns), p.n_tokens);
        const auto pass = [&](auto n_blocks) SFI_INLINE_LAMBDA {
            constexpr int kCount = decltype(n_blocks)::value;
            sums.advance<kCount * Q8Block::kBytes>([&](const char * blocks, __m256 * row_sums) SFI_INLINE_LAMBDA {
                add<kCount>(blocks, pieces, p.n_tokens, row_sums);
            });
        };
        for (int n = p.n_columns / kColumns; n > 0; --n, pieces += p.n_tokens) {
            pass(Int<kBlocks>{});
        }
        switch (p.n_columns % kColumns / kBlock) {
            case 1: pass(Int<1>{}); break;
            case 2: pass(Int<2>{}); break;
            case 3: pass(Int<3>{}); break;
            default: break;
        }
        sums.write(out, p.n_rows);
    }
};

// Q6_K, which most 4-bit models have for their output. A span of one row is the low four bits of its weights, their
// high two, a scale for every 16, and the scales' unit. Each of those is in two halves, and a weight is 32 too large.
struct Q6KForm {
    struct Weights {
        static constexpr size_t bytes(int n) { return size_t(n) / kSpan * 210; }
    };

    static constexpr int kColumns = kSpan / 2;

    struct alignas(32) Piece {
        __m256i quants[4];
        __m256  sums; // of every 16, times -32
        float   unit;

        void set(const float * x, int) {
            unit = largest_size(x, kColumns) / 127.0f;

            __m256 totals[8];
            for (int i = 0; i < 4; ++i, x += 32) {
                const __m256i low = to_int16(x, unit), high = to_int16(x + 16, unit);
                quants[i]         = to_bytes(low, high);
                totals[2 * i]     = add_pairs(low);
                totals[2 * i + 1] = add_pairs(high);
            }
            float eight[8];
            simd::sum4(totals, eight);
            simd::sum4(totals + 4, eight + 4);
            sums = _mm256_mul_ps(_mm256_loadu_ps(eight), _mm256_set1_ps(-32.0f));
        }
    };

    static SFI_INLINE void add(const char * span, int half, const Piece * pieces, int n_tokens, __m256 * sums) {
        const __m256i high  = load_32_bytes(span + 128 + 32 * half);
        const __m128i eight = _mm_loadl_epi64(reinterpret_cast<const __m128i *>(span + 192 + 8 * half));
        const __m256i wide  = _mm256_cvtepi8_epi32(eight);
        const __m256  unit = from_f16(_mm_set1_epi16(simd::load_2_bytes(span + 208))), each = _mm256_cvtepi32_ps(wide);

        // The even scales in the low half of the vector, and the odd ones in the high half.
        const __m256i parted = _mm256_permutevar8x32_epi32(wide, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));

        __m256i quants[4], scales[4];
        SFI_UNROLL
        for (int i = 0; i < 4; ++i) {
            const __m256i top = i < 2 ? _mm256_slli_epi16(high, 4 - 2 * i) : _mm256_srli_epi16(high, 2 * i - 4);
            quants[i]         = _mm256_or_si256(nibbles(load_32_bytes(span + 64 * half + 32 * (i % 2)), i >= 2),
                                                _mm256_and_si256(top, _mm256_set1_epi8(0x30)));
            scales[i]         = _mm256_shuffle_epi8(parted, _mm256_set1_epi16(int16_t(0x0100 + 0x0404 * i)));
        }
        for (const Piece * end = pieces + n_tokens; pieces < end; ++pieces, sums += kRows) {
            const auto product = [&](int i) SFI_INLINE_LAMBDA {
                return _mm256_madd_epi16(_mm256_maddubs_epi16(quants[i], pieces->quants[i]), scales[i]);
            };
            const __m256i dots =
                _mm256_add_epi32(_mm256_add_epi32(product(0), product(1)), _mm256_add_epi32(product(2), product(3)));
            const __m256 total = _mm256_fmadd_ps(each, pieces->sums, _mm256_cvtepi32_ps(dots));
            *sums              = _mm256_fmadd_ps(total, _mm256_mul_ps(unit, _mm256_set1_ps(pieces->unit)), *sums);
        }
    }

    static void multiply(const char * strip, const Product & p, const Piece * pieces, float * out) {
        const int n_tokens = p.n_tokens;
        RowSums   sums(strip, Weights::bytes(p.n_columns), n_tokens);
        for (int n = p.n_columns / kSpan; n > 0; --n, pieces += 2 * n_tokens) {
            sums.advance<Weights::bytes(kSpan)>([&](const char * span, __m256 * row_sums) SFI_INLINE_LAMBDA {
                add(span, 0, pieces, n_tokens, row_sums);
                add(span, 1, pieces + n_tokens, n_tokens, row_sums);
            });
        }
        sums.write(out, p.n_rows);
    }
};

// Nibbles meet tokens that are rounded to bytes a block at a time, as upstream rounds them.
struct NibbleForm {
    static constexpr int    kColumns = kBlock;
    static constexpr size_t kAhead   = 4096; // bytes

    struct Piece {
        int8_t quants[kBlock];
        float  unit;
        float  sum; // negated

        void set(const float * x, int) {
            unit = largest_size(x, kBlock) / 127.0f;

            const __m256i low = to_int16(x, unit), high = to_int16(x + 16, unit);
            _mm256_storeu_si256(reinterpret_cast<__m256i *>(quants), to_bytes(low, high));
            sum = -unit * simd::sum(add_pairs(_mm256_add_epi16(low, high)));
        }
    };

    // 8 bytes of each row become two vectors, with 4 bytes of row i in lane i.
    static SFI_INLINE void unzip(const char * bytes, __m256i * out) {
        const auto rows = [&](int at) {
            const __m256i low = _mm256_castsi128_si256(load_16_bytes(bytes + at));
            return _mm256_castsi256_ps(_mm256_inserti128_si256(low, load_16_bytes(bytes + at + 32), 1));
        };
        simd::prefetch(ahead(bytes, kAhead));
        out[0] = _mm256_castps_si256(_mm256_shuffle_ps(rows(0), rows(16), 0x88));
        out[1] = _mm256_castps_si256(_mm256_shuffle_ps(rows(0), rows(16), 0xDD));
    }

    // A block of 8 rows, which is scale * quads - offset.
    static SFI_INLINE void add(const __m256i (&quads)[8], __m256 scale, __m256 offset, const Piece * pieces,
                               int n_tokens, __m256 * sums) {
        for (const Piece * end = pieces + n_tokens; pieces < end; ++pieces, ++sums) {
            const auto product = [&](int i) SFI_INLINE_LAMBDA {
                return _mm256_maddubs_epi16(quads[i], _mm256_set1_epi32(simd::load_4_bytes(pieces->quants + 4 * i)));
            };
            __m256i pairs = product(0);
            SFI_UNROLL
            for (int i = 1; i < 8; ++i) {
                pairs = simd::in_register(_mm256_add_epi16(pairs, product(i)));
            }
            const __m256 dots = _mm256_mul_ps(add_pairs(pairs), _mm256_set1_ps(pieces->unit));
            *sums = _mm256_fmadd_ps(dots, scale, _mm256_fmadd_ps(offset, _mm256_set1_ps(pieces->sum), *sums));
        }
    }

    // Calls add_span(bytes, pieces, sums) for each kStep columns.
    template <class Weights, int kStep, class F>
    static SFI_INLINE void each_span(const char * strip, const Product & p, const Piece * pieces, float * out,
                                     F add_span) {
        __m256 sums[SFI_MAX_STEPS];
        std::memset(sums, 0, p.n_tokens * sizeof sums[0]);
        for (int n = p.n_columns / kStep; n > 0; --n) {
            add_span(strip, pieces, sums);
            strip += kRows * Weights::bytes(kStep);
            pieces += kStep / kBlock * p.n_tokens;
        }
        for (int token = 0; token < p.n_tokens; ++token) {
            _mm256_storeu_ps(out + size_t(token) * p.n_rows, sums[token]);
        }
    }
};

// weights.h describes the two layouts.
struct Q4Form : NibbleForm {
    using Weights = Q4Weights;

    static void multiply(const char * strip, const Product & p, const Piece * pieces, float * out) {
        const auto add_block = [n = p.n_tokens](const char * block, const Piece * tokens,
                                                __m256 * sums) SFI_INLINE_LAMBDA {
            __m256i quads[8];
            simd::prefetch(ahead(block, kAhead));
            unzip(block + 16, quads);
            unzip(block + 80, quads + 2);
            SFI_UNROLL
            for (int i = 0; i < 4; ++i) {
                const __m256i bytes = _mm256_xor_si256(quads[i], _mm256_set1_epi8(int8_t(0x88)));
                quads[i]            = nibbles(bytes, false);
                quads[i + 4]        = nibbles(bytes, true);
            }
            const __m256 scale = from_f16(load_16_bytes(block));
            add(quads, scale, _mm256_mul_ps(scale, _mm256_set1_ps(8.0f)), tokens, n, sums);
        };
        each_span<Weights, kBlock>(strip, p, pieces, out, add_block);
    }
};

struct Q4KForm : NibbleForm {
    using Weights = Q4KWeights;

    // Rows 0 to 3 have six bits in a byte of `first`. The others have two there, and four in `rest`.
    static SFI_INLINE __m256 six_bits(uint32_t first, uint32_t rest, const char * units) {
        const uint32_t last  = (rest & 0x0F0F0F0F) | (first >> 2 & 0x30303030);
        const __m128i  bytes = _mm_setr_epi32(int(first & 0x3F3F3F3F), int(last), 0, 0);
        return _mm256_mul_ps(_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes)), from_f16(load_16_bytes(units)));
    }

    static void multiply(const char * strip, const Product & p, const Piece * pieces, float * out) {
        const auto add_span = [n = p.n_tokens](const char * span, const Piece * tokens,
                                               __m256 * sums) SFI_INLINE_LAMBDA {
            prefetch_bytes(ahead(span, kAhead), 128);
            SFI_UNROLL
            for (int b = 0; b < kSpanBlocks; ++b, tokens += n) {
                __m256i quads[8];
                SFI_UNROLL
                for (int i = 0; i < 8; i += 2) {
                    unzip(span + 128 + b / 2 * 256 + 32 * i, quads + i);
                    quads[i]     = nibbles(quads[i], b % 2);
                    quads[i + 1] = nibbles(quads[i + 1], b % 2);
                }
                uint32_t six[3];
                std::memcpy(six, span + 32 + 12 * b, sizeof six);
                add(quads, six_bits(six[0], six[2], span), six_bits(six[1], six[2] >> 4, span + 16), tokens, n, sums);
            }
        };
        each_span<Weights, kSpan>(strip, p, pieces, out, add_span);
    }
};

template <class Form> class Run {
  public:
    Run(const Product & p, Arena & arena) :
        p_(p),
        n_pieces_(ceil_div(p.n_columns, Form::kColumns) * p.n_tokens),
        queue_(arena),
        pieces_(arena.take<typename Form::Piece>(n_pieces_)) {}

    void run(const Team & team) const {
        const size_t strip_size = kRows * Form::Weights::bytes(p_.n_columns);
        const int    n_strips   = p_.n_rows / kRows;
        const size_t per_thread = n_strips * strip_size / kJobBytes / team.nth;
        const int    n_jobs     = team.nth * int(std::clamp<size_t>(per_thread, 1, 4 * kJobsPerThread));

        queue_.open(team);
        const Range mine = team.share(n_pieces_);
        for (int i = mine.begin; i < mine.end; ++i) {
            const int column = i / p_.n_tokens * Form::kColumns;
            pieces_[i].set(p_.x + size_t(i % p_.n_tokens) * p_.n_columns + column,
                           std::min(Form::kColumns, p_.n_columns - column));
        }
        team.sync();

        queue_.run(team, n_jobs, [&](int job) {
            const Range strips = part_of(n_strips, job, n_jobs);
            for (int strip = strips.begin; strip < strips.end; ++strip) {
                Form::multiply(p_.weights + strip * strip_size, p_, pieces_, p_.out + strip * kRows);
            }
        });
    }

  private:
    const Product &        p_;
    const int              n_pieces_;
    JobQueue               queue_;
    typename Form::Piece * pieces_;
};

template <class F> void with_run(const Product & p, Arena & arena, F f) {
    switch (p.type) {
        case WeightType::q8_0: return f(Run<Q8Form>(p, arena));
        case WeightType::q6_k: return f(Run<Q6KForm>(p, arena));
        case WeightType::q4_0x8: return f(Run<Q4Form>(p, arena));
        case WeightType::q4_kx8: return f(Run<Q4KForm>(p, arena));
    }
}

} // namespace

size_t thin_work_size(const Product & p) {
    Arena arena(nullptr);
    with_run(p, arena, [](const auto &) {});
    return Arena::kAlign + arena.size();
}

void thin_product(const Product & p, const Team & team, void * work) {
    Arena arena(aligned(work));
    with_run(p, arena, [&](const auto & run) { run.run(team); });
}

} // namespace sfi::cpu

#endif
