// Where a step looks: for each query head, the watched row that gets the most attention.
#pragma once

#include "softmax.h"
#include "walk.h"

namespace sfi::cpu {

inline bool watches(const Params & p) { return p.step && !p.mask && p.step->watch_begin < p.step->watch_end; }

// A tile's entries as one KV head sees them.
struct WatchedRows {
    int32_t row[kTileRows];  // in the cache
    float   bias[kTileRows]; // 0 for a watched row, else kMasked
    int     n;

    // `slots` are the head's, if the tile's rows are packed ones.
    WatchedRows(const Step & step, const Tile & t, const int32_t * slots);
};

// The best watched row of each part of a softmax that was split over rows.
class Peaks {
  public:
    Peaks(const Shape & s, int n_parts, Arena & arena) :
        n_parts_(n_parts),
        stride_(round_up<size_t>(s.n_head, Arena::kAlign / sizeof(Best))),
        best_(arena.take<Best>(n_parts * stride_)) {}

    void clear(int part, Range heads) const {
        std::fill_n(best_ + part * stride_ + heads.begin, heads.size(), Best{Tile::kNoRow, kMasked});
    }

    void add(int part, int head, const float * logits, const WatchedRows & rows) const;

    // Writes the step's LayerState::peaks. The team must have synced since the last write to a part.
    void merge(const Params & p, const Team & team, const Partials & partials) const;

  private:
    struct Best {
        int32_t row;
        float   logit;
    };

    int    n_parts_;
    size_t stride_; // whole cache lines
    Best * best_;
};

} // namespace sfi::cpu
