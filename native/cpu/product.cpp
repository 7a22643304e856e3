// A job is a strip of the weights' rows. It unpacks a span of them once, to L1, and runs it against every panel of
// tokens, so the inner loop is only broadcasts and products.
//
// The product is of bytes wherever their sums cannot overflow. That leaves Q8_0 on x86 without VNNI, where the signs
// and the widening would make bytes slower than int16.
#include "product.h"

#include "panel.h"
#include "thin.h"
#include "weights.h"

namespace sfi::cpu {

using namespace simd;

namespace {

constexpr int kStrip     = 32;                          // rows
constexpr int kTileRows  = kRegisters / 2 / kPanelVecs; // whose sums take half of the registers
constexpr int kMaxPanels = 256 / kPanel;                // of a job

// Tokens are rounded to bytes a block at a time, as upstream rounds them.
template <class Weights> struct InBytes {
    struct Tokens {
        int8_t quants[kSpan * kPanel];
        float  unit[kSpanBlocks][kPanel];
        float  sum[kSpanBlocks][kPanel];

        void set(int column, const float * x, int n) {
            for (int b = 0; b < n / kBlock; ++b, x += kBlock) {
                Vec top = splat(kTiny);
                for (int d = 0; d < kBlock; d += kLanes) {
                    top = max(abs(load(x + d)), top);
                }
                unit[b][column] = largest(top) / 127.0f;

                const Vec to_range = splat(1.0f / unit[b][column]);
                Vec       total    = zero();
                int8_t    block[kBlock];
                for (int d = 0; d < kBlock; d += kLanes) {
                    const Vec whole = round(mul(load(x + d), to_range));
                    store_i8(block + d, whole);
                    total = add(total, whole);
                }
                sum[b][column] = -unit[b][column] * simd::sum(total);
                set_column<Narrow>(quants + b * kBlock * kPanel, column, block, kBlock);
            }
        }
    };

    struct Strip {
        Unpacked rows[kStrip];

        void set(const char * first, int n_rows, int n_columns, Range span) {
            for (int r = 0; r < n_rows; r += kInterleavedRows) {
                Weights::unpack(first + r * Weights::bytes(n_columns), n_columns, span, rows + r);
            }
        }

        // Adds to out[row][column], for kTileRows rows.
        SFI_INLINE void multiply(int row, const Tokens & tokens, int n, float * out) const {
            for (int b = 0; b < n / kBlock; ++b) {
                const auto done = [&](int r, int x, Vec product) SFI_INLINE_LAMBDA {
                    float *   at  = out + r * kPanel + x * kLanes;
                    const Vec sum = fma(load(tokens.sum[b] + x * kLanes), splat(rows[r].offset[b]), load(at));
                    store(at, fma(mul(product, load(tokens.unit[b] + x * kLanes)), splat(rows[r].scale[b]), sum));
                };
                multiply_rows<Narrow, sizeof(Unpacked), kTileRows>(
                    reinterpret_cast<const uint8_t *>(rows) + b * kBlock, Narrow::kDepth, row,
                    tokens.quants + b * kBlock * kPanel, kBlock / Narrow::kDepth, done);
            }
        }
    };
};

// Q8_0 alone. A span of weights is scaled to a maximum of kWeightRange, and one of a token so that no sum can overflow.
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

template <class Weights> class Run {
    using Form   = std::conditional_t<Weights::kMaxQuant <= kMaxQuad, InBytes<Weights>, InTerms>;
    using Tokens = typename Form::Tokens;

    struct alignas(Arena::kAlign) Scratch {
        float                sums[kMaxPanels][kStrip * kPanel];
        typename Form::Strip strip;
    };

  public:
    Run(const Product & p, int n_threads, Arena & arena) :
        p_(p),
        n_panels_(ceil_div(p.n_tokens, kPanel)),
        n_spans_(ceil_div(p.n_columns, kSpan)),
        queue_(arena),
        tokens_(arena.take<Tokens>(size_t(n_spans_) * n_panels_)),
        scratch_(arena.take<Scratch>(n_threads)) {}

    void run(const Team & team) const {
        queue_.open(team);
        const Range mine = team.share(n_panels_ * n_spans_);
        for (int i = mine.begin; i < mine.end; ++i) {
            pack_tokens(i / n_spans_, i % n_spans_);
        }
        team.sync();

        // Each group of tokens unpacks the weights again, so there are only as many as keep the threads busy.
        const int n_strips = ceil_div(p_.n_rows, kStrip);
        const int n_groups =
            std::clamp(ceil_div(kJobsPerThread * team.nth, n_strips), ceil_div(n_panels_, kMaxPanels), n_panels_);
        queue_.run(team, n_groups * n_strips, [&](int job) {
            const int next = (job + team.nth) % n_strips; // this thread's, if all keep pace
            multiply_strip(rows_of(job % n_strips), rows_of(next), part_of(n_panels_, job / n_strips, n_groups),
                           scratch_[team.ith]);
        });
    }

  private:
    Range rows_of(int strip) const { return {strip * kStrip, std::min((strip + 1) * kStrip, p_.n_rows)}; }
    Range columns_of(int span) const { return {span * kSpan, std::min((span + 1) * kSpan, p_.n_columns)}; }

    // The last token also pads the last panel.
    void pack_tokens(int panel, int span) const {
        const Range columns = columns_of(span);
        for (int column = 0; column < kPanel; ++column) {
            const size_t token = std::min(panel * kPanel + column, p_.n_tokens - 1);
            tokens_[span * n_panels_ + panel].set(column, p_.x + token * p_.n_columns + columns.begin, columns.size());
        }
    }

    void multiply_strip(Range rows, Range next_rows, Range panels, Scratch & t) const {
        const size_t row_size = Weights::bytes(p_.n_columns);
        const int    n_rows   = rows.size();
        const char * first    = p_.weights + rows.begin * row_size;
        prefetch_bytes(first, n_rows * row_size);

        // The next strip comes in a few lines at a time, between the tiles.
        const char * next     = p_.weights + next_rows.begin * row_size;
        size_t       n_ahead  = 0;
        const size_t n_next   = next_rows.size() * row_size;
        const size_t per_tile = round_up<size_t>(n_next / (n_spans_ * panels.size() * (n_rows / kTileRows)) + 1, 64);

        std::memset(t.sums, 0, panels.size() * sizeof t.sums[0]);
        for (int span = 0; span < n_spans_; ++span) {
            t.strip.set(first, n_rows, p_.n_columns, columns_of(span));
            for (int panel = panels.begin; panel < panels.end; ++panel) {
                // Each token's results go to a line of their own, which is fetched while the last span is multiplied.
                const int n_done = span < n_spans_ - 1 ? 0 : std::min(kPanel, p_.n_tokens - panel * kPanel);
                float *   out    = p_.out + size_t(panel) * kPanel * p_.n_rows + rows.begin;
                for (int token = 0; token < n_done; ++token) {
                    for (int row = 0; row < n_rows; row += int(64 / sizeof(float))) {
                        prefetch_to_write(out + size_t(token) * p_.n_rows + row);
                    }
                }

                float * sums = t.sums[panel - panels.begin];
                for (int row = 0; row < n_rows; row += kTileRows) {
                    for (const size_t end = std::min(n_ahead + per_tile, n_next); n_ahead < end; n_ahead += 64) {
                        prefetch(next + n_ahead);
                    }
                    t.strip.multiply(row, tokens_[span * n_panels_ + panel], columns_of(span).size(), sums);
                }
                for (int token = 0; token < n_done; ++token, out += p_.n_rows) {
                    for (int row = 0; row < n_rows; row += kInterleavedRows) {
                        float eight[kInterleavedRows];
                        SFI_UNROLL
                        for (int i = 0; i < kInterleavedRows; ++i) {
                            eight[i] = sums[(row + i) * kPanel + token];
                        }
                        std::memcpy(out + row, eight, sizeof eight);
                    }
                }
            }
        }
    }

    const Product & p_;
    const int       n_panels_;
    const int       n_spans_;
    JobQueue        queue_;
    Tokens *        tokens_; // [n_spans][n_panels]
    Scratch *       scratch_;
};

template <class F> void with_run(const Product & p, int n_threads, Arena & arena, F f) {
    switch (p.type) {
        case WeightType::q8_0: return f(Run<Q8Weights>(p, n_threads, arena));
        case WeightType::q4_0x8: return f(Run<Q4Weights>(p, n_threads, arena));
        case WeightType::q4_kx8: return f(Run<Q4KWeights>(p, n_threads, arena));
        case WeightType::q6_k: break;
    }
}

} // namespace

size_t product_work_size(const Product & p, int n_threads) {
#if defined(SFI_SIMD_X86)
    if (p.n_tokens <= SFI_MAX_STEPS) {
        return thin_work_size(p);
    }
#endif
    Arena arena(nullptr);
    with_run(p, n_threads, arena, [](const auto &) {});
    return Arena::kAlign + arena.size();
}

void product(const Product & p, const Team & team, void * work) {
#if defined(SFI_SIMD_X86)
    if (p.n_tokens <= SFI_MAX_STEPS) {
        return thin_product(p, team, work);
    }
#endif
    Arena arena(aligned(work));
    with_run(p, team.nth, arena, [&](const auto & run) { run.run(team); });
}

} // namespace sfi::cpu
