// The rows that a step reads, cut into tiles.
#pragma once

#include "mask.h"
#include "tile.h"

namespace sfi::cpu {

// Rows of K and V as one list: sink, echo, then a run. Only a fast step's rows in the cache have the first two.
struct RowList {
    const char * k;
    size_t       k_stride;
    const char * v;
    size_t       v_stride;

    Range           run;
    int             n_sink    = 0;
    int             n_echo    = 0;
    const int32_t * echo      = nullptr;
    bool            is_packed = false; // so its rows are slots

    int size() const { return n_sink + n_echo + run.size(); }

    bool is_echo(int i) const { return i >= n_sink && i < n_sink + n_echo; }

    int operator[](int i) const {
        return i >= n_sink + n_echo ? run.begin + i - n_sink - n_echo : i >= n_sink ? echo[i - n_sink] : i;
    }
};

inline RowList cache_rows(const Params & p) {
    RowList rows = {p.k, p.k_stride, p.v, p.v_stride, {}};
    if (p.mask) {
        rows.run = scan_mask(p.mask, p.shape.n_kv).rows;
    } else if (p.kind() == SFI_STEP_FAST) {
        rows.run    = {p.step->recent_start, p.step->n_rows};
        rows.n_sink = p.step->selector.n_sink;
        rows.n_echo = p.step->n_echo;
        rows.echo   = p.step->echo;
    } else {
        rows.run = {0, p.step->n_rows};
    }
    return rows;
}

inline RowList packed_rows(const Params & p) {
    const Shape &    s = p.shape;
    const LayerState state(s, p.state);
    return {state.k, s.n_head_kv * s.k_bytes(), state.v, s.n_head_kv * s.v_bytes(), {0, p.step->n_held}, 0, 0, nullptr,
            true};
}

struct Tile {
    static constexpr int kNoRow = -1; // an entry that only pads

    Range    heads;     // KV heads
    bool     is_warm;   // see add_tile
    bool     is_packed; // so `row` has slots
    TileRows k;
    TileRows v;
    int      n_padded; // entries, in whole vectors
    int      row[kTileRows];
    bool     is_echo[kTileRows];

    void resize(int n) {
        k.n = v.n = n;
        n_padded  = round_up(n, simd::kLanes);
    }
};

// Calls f(tile) for a share of the rows, with all KV heads.
template <class F> void walk(const Shape & s, const RowList & rows, int share, int n_shares, bool is_warm, F f) {
    const Range mine = part_of(rows.size(), share, n_shares);

    // Long streams get an odd length, so that they do not all fall into the same cache sets.
    constexpr int kDeep  = kTileRows / kStreams;
    int           length = ceil_div(mine.size(), kStreams);
    length |= length > kDeep;

    Tile t;
    t.heads     = {0, s.n_head_kv};
    t.is_warm   = is_warm;
    t.is_packed = rows.is_packed;
    for (int depth = 0; depth < length; depth += kDeep) {
        t.resize(std::min(kDeep, length - depth) * kStreams);
        for (int i = 0; i < t.n_padded; ++i) {
            const int index = mine.begin + i % kStreams * length + depth + i / kStreams;
            const int row   = rows[std::min(index, mine.end - 1)];

            t.k.at[i]    = rows.k + row * rows.k_stride;
            t.v.at[i]    = rows.v + row * rows.v_stride;
            t.k.next[i]  = ahead(t.k.at[i], 1024); // hardware prefetchers stop at page ends
            t.v.next[i]  = ahead(t.v.at[i], 1024);
            t.row[i]     = i < t.k.n && index < mine.end ? row : Tile::kNoRow;
            t.is_echo[i] = rows.is_echo(index);
        }
        f(t);
    }
}

// The same for scattered rows of one KV head. Each is fetched while earlier ones are read.
template <class F> void gather(const Params & p, int head, const int32_t * rows, int n, F f) {
    for (int i = 0; i < std::min(n, kWarmRows); ++i) {
        prefetch_bytes(p.key(rows[i], head), p.shape.k_bytes());
        prefetch_bytes(p.value(rows[i], head), p.shape.v_bytes());
    }
    Tile t;
    t.heads     = {head, head + 1};
    t.is_warm   = true;
    t.is_packed = false;
    for (int first = 0; first < n; first += kTileRows) {
        t.resize(round_up(std::min(kTileRows, n - first), kStreams));
        for (int i = 0; i < t.n_padded; ++i) {
            const int row = rows[std::min(first + i, n - 1)], later = rows[std::min(first + i + kWarmRows, n - 1)];

            t.k.at[i]    = p.k + row * p.k_stride;
            t.v.at[i]    = p.v + row * p.v_stride;
            t.k.next[i]  = p.k + later * p.k_stride;
            t.v.next[i]  = p.v + later * p.v_stride;
            t.row[i]     = first + i < n ? row : Tile::kNoRow;
            t.is_echo[i] = false;
        }
        f(t);
    }
}

} // namespace sfi::cpu
