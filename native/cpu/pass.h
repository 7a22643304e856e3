// One thread's part in one step's softmax: tiles of rows go in, and a partial softmax comes out.
#pragma once

#include "peaks.h"
#include "select.h"
#include "softmax.h"
#include "walk.h"

namespace sfi::cpu {

// A KV head's queries are consecutive: probe by probe, and head by head within a probe.
struct PassScratch {
    float *      floats;  // [n_head * probes][d_k]
    simd::Term * terms;   // the same, for quantized keys
    float *      unit;    // [n_head * probes]
    float *      logits;  // [n_head * probes][kTileRows]
    float *      weights; // [n_head][kTileRows]

    // Steps take turns at a tile, so they share the last two.
    PassScratch(const Shape & s, int n_probes, int step, Arena & arena) {
        const size_t n_queries = size_t(s.n_head) * n_probes, before = step * n_queries;

        floats  = arena.take<float>(s.n_tokens * n_queries * s.d_k, before * s.d_k);
        terms   = arena.take<simd::Term>(s.n_tokens * n_queries * s.d_k, before * s.d_k);
        unit    = arena.take<float>(s.n_tokens * n_queries, before);
        logits  = arena.take<float>(n_queries * kTileRows);
        weights = arena.take<float>(size_t(s.n_head) * kTileRows);
    }
};

// For a tile of rows that the scout drew: what is added to their logits, and for each query of their KV head, the logit
// above which that lifts none.
struct Lift {
    const float * log_weights;
    const float * log_masses;
    float         log_most_share;
};

class Pass {
  public:
    // A slow step keeps its logits in `select`.
    Pass(const Params & p, const Partials & partials, const Peaks & peaks, const SelectWork * select,
         const PassScratch & scratch);

    const Params & params() const { return p_; }

    // To that share's partial softmax.
    void add(const Tile & t, int share, const Lift * lift = nullptr) const;

  private:
    void  prepare_queries();
    float to_terms(const float * q, simd::Term * out) const;
    void  score(const Tile & t) const;
    void  keep_logits(const Tile & t) const;
    void  hide(const Tile & t) const;
    void  watch(const Tile & t, int share) const;
    void  raise(const Tile & t, const Lift & lift) const;
    void  weigh(int n, int share, int head) const;

    float * logits_of(int query) const { return scratch_.logits + query * kTileRows; }

    // Of a query head's own query, which is its first probe.
    float * own_logits(int head) const { return logits_of(head / group_ * n_queries_ + head % group_); }

    const Params             p_;
    const Shape &            s_;
    const Partials &         partials_;
    const Peaks &            peaks_;
    const SelectWork * const select_;
    const PassScratch        scratch_;
    const LayerState         state_;
    const int                group_;
    const int                n_queries_; // for each KV head
};

} // namespace sfi::cpu
