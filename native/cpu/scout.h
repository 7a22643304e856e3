// The scout's second pass. A guess becomes a claim on its query's attention, and a row's claim is its largest from the
// queries of its KV head. Rows are read by their claims, and the weakest are the tail: see op/scout.h.
#pragma once

#include "guess.h"
#include "softmax.h"

namespace sfi::cpu {

// Into how many parts a KV head's blocks are cut, in either pass.
inline int count_scout_parts(const Shape & s, int n_threads) {
    return s.has_codes ? ceil_div(kJobsPerThread * n_threads, s.n_head_kv) : 0;
}

// One thread's.
struct ScoutScratch {
    size_t    stride;
    float *   log_masses;  // [group] of a query's whole softmax, as guessed
    float *   to_shares;   // [group][stride] from a block's weights
    float *   to_claims;   // the same
    int32_t * rows;        // that were found
    float *   log_weights; // of those rows, and zeros to fill a vector

    ScoutScratch(const Shape & s, Arena & arena) :
        stride(Guesses::stride_for(s)),
        log_masses(arena.take<float>(s.group())),
        to_shares(arena.take<float>(s.group() * stride)),
        to_claims(arena.take<float>(s.group() * stride)),
        rows(arena.take<int32_t>(stride * kCodeRows)),
        log_weights(arena.take<float>(stride * kCodeRows + 16)) {}
};

// Of a slow step's softmax over sink and recent, from a head's logits.
float log_mass_beside_candidates(const Params & p, int head, const float * logits);

// Applies tail_shift to those of a head's parts that are its tail. They follow the ones that were read.
void shift_tail(const Params & p, const Guesses & guesses, const Partials & partials, Range parts, int head);

// A job: every n_parts-th block of one KV head, since the rows that are found come in clusters. The team must have
// synced since the guesses were made.
class Scout {
  public:
    // log_held(head) is that of the softmax over the rows that a fast step reads anyway.
    template <class F>
    Scout(const Params & p, const Guesses & guesses, const ScoutScratch & scratch, int kv_head, int part, int n_parts,
          F log_held) :
        p_(p),
        s_(p.shape),
        state_(LayerState(p.shape, p.state).scout),
        guesses_(guesses),
        scratch_(scratch),
        kv_head_(kv_head),
        first_head_(kv_head * s_.group()),
        part_(part),
        n_parts_(n_parts),
        n_blocks_(p.step->count_blocks()) {
        for (int j = 0; j < s_.group(); ++j) {
            normalize(j, log_held(first_head_ + j));
        }
    }

    // Lists the rows to read in the scratch and returns their number. The tail goes to that part of `partials`.
    // With `marks`, which only one step of a draft may have, the rows are also noted in the state.
    int find(float bar, const Partials & partials, int tail, bool marks) const;

    // For a slow step: adds what each bar would have read and missed. `logits` are the KV head's exact ones,
    // [group][stride], and `all` is its softmax.
    void check(const float * logits, size_t stride, const Partials & all, Rung * ladder) const;

  private:
    void normalize(int j, float log_held) const;
    bool has_claims_above(float bar, int block) const;
    void get_claims(int block, float * claims) const;
    int  draw(int block, const float * claims, float bar, int n) const;
    void mark(int n) const;
    void add_to_tail(int block, const float * claims, float least, const Partials & partials, int tail) const;

    const Params &       p_;
    const Shape &        s_;
    const ScoutState     state_;
    const Guesses &      guesses_;
    const ScoutScratch & scratch_;
    const int            kv_head_;
    const int            first_head_;
    const int            part_;
    const int            n_parts_;
    const int            n_blocks_;
};

} // namespace sfi::cpu
