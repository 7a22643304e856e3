// A softmax that was split over rows, and its merge.
#pragma once

#include "attend.h"

#include <limits>

namespace sfi::cpu {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

// The running maximum before any row. It is finite, so that kMasked minus it is no NaN.
constexpr float kNoMax = -1e30f;

// Attention over some of the rows, for each query: values = sum of exp(logit - max) * v, and mass = sum of the weights.
class Partials {
  public:
    Partials(const Shape & s, int n_parts, Arena & arena) :
        n_parts_(n_parts),
        n_queries_(s.n_tokens * s.n_head),
        d_v_(s.d_v),
        stride_(round_up<size_t>(size_t(n_queries_) * (d_v_ + 2), Arena::kAlign / sizeof(float))),
        data_(arena.take<float>(n_parts * stride_)) {}

    // query = token * n_head + head
    float * values(int part, int query) const { return data_ + part * stride_ + size_t(query) * d_v_; }
    float & max(int part, int query) const { return values(part, n_queries_)[2 * query]; }
    float & mass(int part, int query) const { return values(part, n_queries_)[2 * query + 1]; }

    void clear(int part) const { clear(part, {0, n_queries_}); }
    void clear(int part, Range queries) const;

    // Enough for a part that will be written or skipped, and not added to.
    void leave_empty(int part) const { leave_empty(part, {0, n_queries_}); }
    void leave_empty(int part, Range queries) const;

    // Its first parts alone.
    Partials first(int n_parts) const {
        Partials some = *this;
        some.n_parts_ = n_parts;
        return some;
    }

    // The logarithm of the softmax's denominator so far. The team must have synced since the last write to a part.
    float log_mass(const Params & p, int query) const;

    // Writes the op's output. The same holds here.
    void merge(const Params & p, const Team & team) const;

  private:
    float top(const Params & p, int query) const;

    int     n_parts_;
    int     n_queries_;
    int     d_v_;
    size_t  stride_; // whole cache lines, so that two threads never write the same one
    float * data_;
};

} // namespace sfi::cpu
