// Attention for a group of one KV head's queries. It is bound by arithmetic, so each tile of K and V is converted
// once, and both products run for all the queries.
#pragma once

#include "mask.h"
#include "panel.h"
#include "softmax.h"

namespace sfi::cpu {

constexpr int kGroupTile = 96; // rows: a tile of K or V and a panel's logits fit in L1

// The most queries in a group: they and their sums fit in L2.
inline int max_group_size(const Shape & s) { return s.d_k + s.d_v <= 128 ? 512 : 256; }

// Cache rows from first to last, under the mask. Or, with `index`, entries of a list of rows that every query sees.
struct Rows {
    Range           range;
    const int32_t * index       = nullptr;
    const float *   log_weights = nullptr; // each listed row counts this many times; null for once

    int operator[](int i) const { return index ? index[i] : i; }
};

// One thread's scratch. Arrays of queries are [panels][...][kPanel].
struct GroupScratch {
    int          k_terms; // d_k, padded with zeros
    simd::Term * q;       // [panels][k_terms / kDepth][kPanel] cells
    float *      q_unit;  // with the attention scale
    float *      max;
    float *      mass;
    float *      values;  // [panels][d_v][kPanel]
    simd::Term * k;       // [kGroupTile][kKeyStride]
    float *      k_unit;  // [kGroupTile]
    float *      k_bias;  // [kGroupTile]
    simd::Term * v;       // [kGroupTile / kDepth][v_stride] cells
    float *      v_unit;  // [d_v]
    float *      logits;  // [kGroupTile][kPanel]
    simd::Term * weights; // [kGroupTile / kDepth][kPanel] cells
    float *      staging; // [kGroupTile][kBlock], or one row
    size_t       v_stride;
    size_t       size;

    GroupScratch(const Shape & s, void * base);
};

// One online softmax for each query. A KV head's queries are numbered token by token.
class QueryGroup {
  public:
    QueryGroup(const Params & p, const Visible * visible, const GroupScratch & scratch, int kv_head, Range queries);

    void read(const Rows & rows);

    // As Partials numbers them. Those that pad the last panel repeat the last one.
    int index_of(int query) const { return token_of(query) * s_.n_head + head_of(query); }

    float max_of(int query) const { return t_.max[query]; }
    float mass_of(int query) const { return t_.mass[query]; }

    void write(const Partials & partials, int part) const;

  private:
    int token_of(int query) const { return (first_ + std::min(query, n_queries_ - 1)) / s_.group(); }
    int head_of(int query) const {
        return head_ * s_.group() + (first_ + std::min(query, n_queries_ - 1)) % s_.group();
    }

    const char * key(int i) const { return p_.key(rows_[i], head_); }
    const char * value(int i) const { return p_.value(rows_[i], head_); }

    void                        pack_queries();
    void                        pack_keys(int row, int n);
    template <class Block> void pack_values(int row, int n);
    void                        attend_panel(int panel, int row, int n_tile);
    void                        score(int panel, int n);
    void                        hide(int panel, int row, int n, int n_even);
    void                        weigh(int panel, int n, Range ahead, simd::Vec * shrink, simd::Vec * unit);

    const Params &       p_;
    const Shape &        s_;
    const Visible *      visible_; // [n_tokens]
    const GroupScratch & t_;
    const int            head_;
    const int            first_;
    const int            n_queries_;
    const int            n_panels_;
    Rows                 rows_{}; // being read
};

} // namespace sfi::cpu
