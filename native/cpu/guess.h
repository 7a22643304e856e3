// The scout's first pass: every candidate's logit, as its code tells it.
#pragma once

#include "attend.h"

namespace sfi::cpu {

// One step's guesses. A row's weight is exp(its guess - the best guess in its block), and 0 if it is read anyway.
class Guesses {
  public:
    Guesses(const Shape & s, Arena & arena) :
        stride_(stride_for(s)),
        group_(s.group()),
        tops_(arena.take<float>(s.n_head * stride_)),
        masses_(arena.take<float>(s.n_head * stride_)),
        hopes_(arena.take<float>(s.n_head * stride_)),
        totals_(arena.take<float>(s.n_head)),
        weights_(arena.take<uint16_t>(s.n_head * stride_ * kCodeRows)) {}

    // Of an array over the blocks, in whole vectors.
    static size_t stride_for(const Shape & s) { return s.has_codes ? round_up(ceil_div(s.n_kv, kCodeRows), 16) : 0; }

    // For each block: its best guess, the sum of its weights, and the logit that a weight of 1 claims.
    float * tops(int head) const { return tops_ + head * stride_; }
    float * masses(int head) const { return masses_ + head * stride_; }
    float * hopes(int head) const { return hopes_ + head * stride_; }

    // The logarithm of the whole softmax's mass, as guessed. The second pass writes it.
    float & total(int head) const { return totals_[head]; }

    // In f16. A KV head's queries lie side by side.
    uint16_t * weights(int head, int block) const {
        return weights_ + ((head / group_ * stride_ + block) * group_ + head % group_) * kCodeRows;
    }

    // For the queries of a KV head. With `fetches`, the next patch is fetched meanwhile.
    void guess(const Params & p, const LayerState & state, int kv_head, int block, bool fetches) const;

  private:
    size_t     stride_;
    int        group_;
    float *    tops_;
    float *    masses_;
    float *    hopes_;
    float *    totals_;
    uint16_t * weights_;
};

} // namespace sfi::cpu
