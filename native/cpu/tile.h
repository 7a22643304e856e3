// The two inner loops of a one-token step.
//
// A hardware prefetcher is fastest on a few long, straight walks through memory. Rows that lie side by side and are
// read in turns defeat it (21 GB/s against 32 on two Zen 3 cores). So a thread cuts its rows into kStreams runs and
// reads one row of each at a time, head after head, which moves straight through every run.
#pragma once

#include "attend.h"
#include "rows.h"

#include <algorithm>

namespace sfi::cpu {

constexpr int kStreams  = 4;   // simd::sum4 finishes their dot products together
constexpr int kTileRows = 128; // between two softmax updates
constexpr int kWarmRows = 16;  // that are summed at a time where the CPU's caches hold them

// Whose sums for a row of each stream fit the registers.
constexpr int kMostQueries = simd::kRegisters >= 32 && simd::kLanes >= 8 ? 4 : 3;

// Entry i of a tile is row i / kStreams of stream i % kStreams.
struct TileRows {
    const char * at[kTileRows];
    const char * next[kTileRows]; // what to prefetch as each is read
    int          n;               // a multiple of kStreams
};

// Queries times the attention scale: floats against f16 keys, else Terms, whose unit the caller applies.
struct TileQueries {
    const float *      floats; // [n_head_kv][n][d_k]
    const simd::Term * terms;
    int                n; // for each KV head
};

// Splits a KV head's queries into groups that fit the registers. A K or V vector is converted once for a whole group.
template <int kMost> class QueryGroups {
  public:
    explicit QueryGroups(int n) : n_(n), size_(ceil_div(n, ceil_div(n, kMost))) {}

    // Calls f(Int<count>, first).
    template <class F> SFI_INLINE void each(F f) const {
        for (int first = 0; first < n_; first += size_) {
            switch (std::min(size_, n_ - first)) {
                case 1: f(Int<1>{}, first); break;
                case 2: f(Int<2>{}, first); break;
                case 3: f(Int<3>{}, first); break;
                default: f(Int<kMost>{}, first); break;
            }
        }
    }

  private:
    int n_;
    int size_;
};

// sums[j][i] += (a block of row i) . (the same values of query j), for a row of each stream. `q` is an index into the
// queries.
template <class Block, int NQ, int NV>
SFI_INLINE void dot_blocks(simd::Vec (&sums)[NQ][kStreams], const char * const * rows, const char * const * next,
                           size_t offset, const TileQueries & queries, size_t q, int d_k) {
    using namespace simd;
    SFI_UNROLL
    for (int i = 0; i < kStreams; ++i) {
        prefetch(ahead(next[i], offset));
    }
    if constexpr (Block::kQuantized) {
        SFI_UNROLL
        for (int i = 0; i < kStreams; ++i) {
            const Block block(rows[i] + offset);
            const Vec   scale = block.scale();
            SFI_UNROLL
            for (int j = 0; j < NQ; ++j) {
                Sums dot = no_sums();
                SFI_UNROLL
                for (int d = 0; d < kBlock; d += kLanes * kDepth) {
                    dot = mac(dot, widen_i8(block.quants() + d), load_cells(queries.terms + q + j * d_k + d));
                }
                sums[j][i] = fma(to_float(dot), scale, sums[j][i]);
            }
        }
    } else {
        SFI_UNROLL
        for (int x = 0; x < NV; ++x) {
            Vec query[NQ];
            SFI_UNROLL
            for (int j = 0; j < NQ; ++j) {
                query[j] = in_register(load(queries.floats + q + j * d_k + x * kLanes));
            }
            SFI_UNROLL
            for (int i = 0; i < kStreams; ++i) {
                const Vec k = Block(rows[i] + offset).value(x);
                SFI_UNROLL
                for (int j = 0; j < NQ; ++j) {
                    sums[j][i] = fma(k, query[j], sums[j][i]);
                }
            }
        }
    }
}

// logits[j][i] = query (first + j) . row i, for a row of each stream whose head begins at `offset`.
template <class Block, int NQ>
SFI_INLINE void score_rows(const char * const * rows, const char * const * next, size_t offset,
                           const TileQueries & queries, int first, int d_k, float * logits) {
    simd::Vec sums[NQ][kStreams];
    SFI_UNROLL
    for (int i = 0; i < NQ * kStreams; ++i) {
        sums[i / kStreams][i % kStreams] = simd::zero();
    }
    for_each_block<Block>(d_k, [&](auto n, int d, size_t at) SFI_INLINE_LAMBDA {
        dot_blocks<Block, NQ, decltype(n)::value>(sums, rows, next, offset + at, queries, size_t(first) * d_k + d, d_k);
    });
    SFI_UNROLL
    for (int j = 0; j < NQ; ++j) {
        simd::sum4(sums[j], logits + j * kTileRows);
    }
}

// logits: [n_head_kv][queries.n][kTileRows]
template <class Block>
void score_tile(const Shape & s, const Range heads, const TileRows & k, const TileQueries queries, float * logits) {
    const QueryGroups<kMostQueries> groups(queries.n);

    const size_t bytes = s.k_bytes();
    const int    d_k   = s.d_k;
    for (int first = 0; first < k.n; first += kStreams) {
        for (int head = heads.begin; head < heads.end; ++head) {
            groups.each([&](auto count, int j) SFI_INLINE_LAMBDA {
                const int query = head * queries.n + j;
                score_rows<Block, decltype(count)::value>(k.at + first, k.next + first, head * bytes, queries, query,
                                                          d_k, logits + query * kTileRows + first);
            });
        }
    }
}

// values[j][NV vectors from kFirst] += sum over the rows i of weights[j][i] * (those vectors of a block of row i)
template <class Block, int NQ, int NV, int kFirst>
SFI_INLINE void add_vectors(const char * const * rows, const char * const * next, int n_rows, size_t offset,
                            const float * weights, float * values, int d_v) {
    using namespace simd;
    Vec sums[NQ][NV];
    SFI_UNROLL
    for (int i = 0; i < NQ * NV; ++i) {
        sums[i / NV][i % NV] = load(values + i / NV * d_v + (kFirst + i % NV) * kLanes);
    }
    for (int first = 0; first < n_rows; first += kStreams) {
        SFI_UNROLL
        for (int stream = 0; stream < kStreams; ++stream) {
            const int i = first + stream;
            if constexpr (kFirst == 0) {
                prefetch(ahead(next[i], offset));
            }
            const Block block(rows[i] + offset);

            Vec weight[NQ];
            SFI_UNROLL
            for (int j = 0; j < NQ; ++j) {
                weight[j] = splat(weights[j * kTileRows + i]);
                if constexpr (Block::kQuantized) {
                    weight[j] = mul(weight[j], block.scale());
                }
            }
            SFI_UNROLL
            for (int x = 0; x < NV; ++x) {
                const Vec value = block.value(kFirst + x);
                SFI_UNROLL
                for (int j = 0; j < NQ; ++j) {
                    sums[j][x] = fma(value, weight[j], sums[j][x]);
                }
            }
        }
    }
    SFI_UNROLL
    for (int i = 0; i < NQ * NV; ++i) {
        store(values + i / NV * d_v + (kFirst + i % NV) * kLanes, sums[i / NV][i % NV]);
    }
}

// The same for a block's NV vectors, kPart at a time.
template <class Block, int NQ, int NV, int kPart, int kFirst = 0, class... Arguments>
SFI_INLINE void add_blocks(Arguments... arguments) {
    add_vectors<Block, NQ, std::min(NV, kPart), kFirst>(arguments...);
    if constexpr (kFirst + kPart < NV) {
        add_blocks<Block, NQ, NV, kPart, kFirst + kPart>(arguments...);
    }
}

// weights: [n_head][kTileRows], values: [n_head][d_v]
//
// Rows that stream from memory are read in its order. Warm ones are bound by arithmetic, so more queries share a
// vector, and their sums stay in registers for longer. The results are the same.
template <class Block, bool kIsWarm>
void add_tile(const Shape & s, const Range heads, const TileRows & v, const float * weights, float * values) {
    constexpr int kAtOnce = kIsWarm ? kWarmRows : kStreams;

    const int                                     d_v = s.d_v, group = s.group();
    const QueryGroups<kIsWarm ? 4 : kMostQueries> groups(group);
    const size_t                                  bytes = s.v_bytes();
    for (int first = 0; first < v.n; first += kAtOnce) {
        const int n_rows = kIsWarm ? std::min(kAtOnce, v.n - first) : kAtOnce;
        for (int head = heads.begin; head < heads.end; ++head) {
            groups.each([&](auto count, int j) SFI_INLINE_LAMBDA {
                const int query = head * group + j;
                for_each_block<Block>(d_v, [&](auto n, int d, size_t at) SFI_INLINE_LAMBDA {
                    constexpr int kCount = decltype(count)::value, kVectors = decltype(n)::value;
                    add_blocks<Block, kCount, kVectors, (kIsWarm && kCount > 2 ? simd::kRegisters / 8 : kVectors)>(
                        v.at + first, v.next + first, n_rows, head * bytes + at, weights + query * kTileRows + first,
                        values + query * d_v + d, d_v);
                });
            });
        }
    }
}

} // namespace sfi::cpu
