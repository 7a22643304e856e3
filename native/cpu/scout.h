// The scout: a fast step's own queries guess the candidates' shares of attention from their codes, and the rows with
// the best guesses in the layer are read, whichever heads they belong to.
#pragma once

#include "op/scout.h"
#include "softmax.h"

namespace sfi::cpu {

inline bool scouts(const Params & p) {
    return p.shape.has_codes && p.kind() != SFI_STEP_DENSE && p.step->selector.n_scout > 0;
}

struct Weight {
    uint32_t value;  // a byte, as simd::splat_byte takes it
    uint32_t offset; // of its channel, in a head's codes
};

// A query against codes: a key's logit, less its block's mean's, is about offset + unit * (start + the weights of the
// channels whose bits are set). The weights are so small that the bracket fits a signed byte.
struct CodedQuery {
    float    offset;
    float    unit;
    float    reach; // how far a block's best logit may lie above its mean's
    uint32_t start;
    int      n_weights;
};

// Counts of grades, from all threads. A grade is a guessed share of attention, on a logarithmic scale in a byte.
class Tally {
  public:
    static constexpr int kLowest = -kGrades / 2, kHighest = kGrades / 2 - 1;

    Tally(int n_threads, Arena & arena) : counts_(arena.take<int32_t>(size_t(n_threads) * kGrades)) {}

    // A thread's counts, by grade.
    int32_t * start(const Team & team) const;

    // The grade with about `n` counts above it. The lowest grade is never above it, and the highest always.
    int bar(const Team & team, float n) const;

  private:
    int32_t * counts_;
};

struct ScoutWork {
    size_t       n_blocks;
    size_t       list_size;
    CodedQuery * queries;    // [n_head]
    Weight *     weights;    // [n_head][d_k]
    float *      log_masses; // [n_head] of the rows that the step reads anyway
    float *      centres;    // [n_blocks][n_head] the logit of each block's mean
    int8_t *     hopes;      // [n_blocks][n_head] the grade that a block's best row may have
    int8_t *     grades;     // [n_blocks][n_head_kv][kCodeRows] where a query has looked
    int32_t *    lists;      // [n_threads][list_size] of the rows found
    int32_t *    n_found;    // [n_threads]
    Tally        blocks;
    Tally        rows;

    ScoutWork(const Shape & s, int n_threads, Arena & arena) :
        n_blocks(s.has_codes ? ceil_div(s.n_kv, kCodeRows) : 0),
        list_size(ceil_div<size_t>(n_blocks, n_threads) * kCodeRows),
        queries(arena.take<CodedQuery>(s.n_head)),
        weights(arena.take<Weight>(size_t(s.n_head) * s.d_k)),
        log_masses(arena.take<float>(s.n_head)),
        centres(arena.take<float>(n_blocks * s.n_head)),
        hopes(arena.take<int8_t>(n_blocks * s.n_head)),
        grades(arena.take<int8_t>(n_blocks * s.n_head_kv * kCodeRows)),
        lists(arena.take<int32_t>((n_blocks + n_threads) * kCodeRows)),
        n_found(arena.take<int32_t>(n_threads)),
        blocks(n_threads, arena),
        rows(n_threads, arena) {}
};

// One thread's part. The threads take turns at the blocks, since the rows that are found come in clusters.
class Scout {
  public:
    Scout(const Params & p, const Team & team, const ScoutWork & work);

    // The phases, with a sync after each. `held` is the softmax over the rows that the step reads anyway, which is
    // complete and synced, and which only the first phase needs.
    void code_queries(const Partials & held) const;
    void survey_blocks() const;
    void grade_rows();

    // Calls found(kv_head, rows, n) with this thread's rows.
    template <class F> void find(F found) {
        const int bar     = choose_bar();
        int32_t * rows    = work_.lists + team_.ith * work_.list_size;
        int       n_found = 0;
        for (int kv_head = 0; kv_head < s_.n_head_kv; ++kv_head) {
            const int n = list_rows(kv_head, bar, rows);
            found(kv_head, rows, n);
            n_found += n;
        }
        work_.n_found[team_.ith] = n_found;
    }

    void count() const;

  private:
    // One KV head's part of a block.
    struct Patch {
        int block;
        int kv_head;
    };

    const uint8_t * codes(Patch patch) const {
        return state_.scout.codes + channel(patch.block, patch.kv_head) * kCodeBytes;
    }

    size_t channel(int block, int kv_head) const { return (size_t(block) * s_.n_head_kv + kv_head) * s_.d_k; }

    int8_t * grades(int block, int kv_head) const {
        return work_.grades + (size_t(block) * s_.n_head_kv + kv_head) * kCodeRows;
    }

    bool looks(int block, int head) const { return work_.hopes[block * s_.n_head + head] > least_hope_; }
    bool any_looks(int block, int kv_head) const;

    Patch next_patch(Patch patch) const;

    void grade(Patch patch, int head, bool is_first, Patch next) const;
    void leave_out_shared_rows(Patch patch, const int32_t * echo) const;
    int  choose_bar() const;
    int  list_rows(int kv_head, int bar, int32_t * rows) const;

    const Params &    p_;
    const Shape &     s_;
    const Team &      team_;
    const ScoutWork & work_;
    const LayerState  state_;
    const int         n_blocks_;
    const int         group_;
    const float       share_; // this layer's need, over the mean layer's
    int               least_hope_ = Tally::kLowest;
};

} // namespace sfi::cpu
