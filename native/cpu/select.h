// The Selector: from a slow step's logits to each KV head's rows.
#pragma once

#include "attend.h"

namespace sfi::cpu {

// Arrays over the rows of the cache. They are empty in a layer that only runs dense.
class SelectWork {
  public:
    // Room on both sides of an array, for windows and whole vectors that reach past the candidates.
    static constexpr int kMargin = SFI_MAX_LOOK_AHEAD + 80;

    SelectWork(const Shape & s, int n_probes, Arena & arena) :
        n_queries_(s.group() * n_probes),
        stride_(s.is_sparse() ? round_up(s.n_kv, 64) + 2 * kMargin : 0),
        n_words_(s.max_selected ? ceil_div(s.n_kv, 64) : 0),
        chosen_(arena.take<uint64_t>(s.n_head_kv * n_words_)),
        weights_(arena.take<float>(size_t(s.n_head_kv) * n_queries_)),
        log_masses_(arena.take<float>(size_t(s.n_head_kv) * n_queries_)),
        arrays_(arena.take<float>(size_t(s.n_head_kv) * (kPerHead + n_queries_) * stride_)) {}

    size_t stride() const { return stride_; }
    size_t n_words() const { return n_words_; }
    int    n_queries() const { return n_queries_; }

    float * scores(int head) const { return array(head, 0); }
    float * spare(int head) const { return array(head, 1); }
    float * key_norms(int head) const { return array(head, 2); }     // squared
    float * logits(int head) const { return array(head, kPerHead); } // [n_queries][stride]
    float * weights(int head) const { return weights_ + head * n_queries_; }
    float * log_masses(int head) const { return log_masses_ + head * n_queries_; } // of the candidates

    // The result: a bit for each selected row.
    uint64_t * chosen(int head) const { return chosen_ + head * n_words_; }

  private:
    static constexpr int kPerHead = 3;

    float * array(int head, int i) const { return arrays_ + (head * (kPerHead + n_queries_) + i) * stride_ + kMargin; }

    int        n_queries_;
    size_t     stride_;
    size_t     n_words_;
    uint64_t * chosen_;
    float *    weights_;
    float *    log_masses_;
    float *    arrays_;
};

// The team must have synced since the logits were written. A head's result is written by the thread in whose
// `team.share(n_head_kv)` it lies, and the team is not synced afterwards.
void select(const Params & p, const Team & team, const SelectWork & work);

} // namespace sfi::cpu
