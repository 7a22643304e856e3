// The rows that a step reads for one KV head, as a list of tiles.
#pragma once

#include "tile.cuh"

namespace sfi::cuda {

__device__ inline int split() { return int(blockIdx.y); }

template <KvType kType>
__device__ Columns columns_of(const char * rows, size_t stride, int kv_head, int n_dims, int first_dim) {
    return {rows + kv_head * int(row_bytes(kType, n_dims)) + int(row_bytes(kType, first_dim)), stride,
            min(n_dims - first_dim, kTileDims)};
}

// A fast step reads sink, echo and recent in the cache, and then the packed rows. Other steps read the cache in order.
// The splits take turns at the tiles.
class RowList {
  public:
    static constexpr bool kIsFirst = true; // of a step's sweeps

    __device__ RowList(const Call & call, int kv_head) : call_(call), kv_head_(kv_head) {
        const Step & step = *call.p.step;
        const bool   fast = step.kind == SFI_STEP_FAST;

        n_sink_   = fast ? step.selector.n_sink : 0;
        n_listed_ = fast ? n_sink_ + step.n_echo : 0;
        n_skip_   = fast ? step.recent_start - n_listed_ : 0;
        n_cached_ = step.n_rows - n_skip_;
        n_packed_ = fast ? step.n_held : 0;
    }

    __device__ int turn() const { return split(); }
    __device__ int count_turns() const { return call_.n_splits; }

    __device__ int count_tiles() const { return cached_tiles() + ceil_div(n_packed_, kTileRows); }

    // An echo row that the head also holds is hidden, so that no row counts twice.
    __device__ TileRows rows(int tile) const {
        const int i = (is_packed(tile) ? tile - cached_tiles() : tile) * kTileRows + quad_index();

        int row = i;
        if (is_packed(tile)) {
            row = i < n_packed_ ? i : kHidden;
        } else if (i >= n_listed_) {
            row = i < n_cached_ ? i + n_skip_ : kHidden;
        } else if (i >= n_sink_) {
            const int echo = call_.p.step->echo[i - n_sink_];
            row = call_.p.step->n_held > 0 && call_.held(kv_head_)[echo / kWarp] >> echo % kWarp & 1 ? kHidden : echo;
        }
        return TileRows(row);
    }

    __device__ float2 lift(int, int, float2 logits) const { return logits; }

    template <KvType kType> __device__ Columns keys(int tile, int first_dim) const {
        return columns<kType>(tile, first_dim, call_.p.shape.d_k, call_.p.k, call_.p.k_stride, call_.state.k);
    }

    template <KvType kType> __device__ Columns values(int tile, int first_dim) const {
        return columns<kType>(tile, first_dim, call_.p.shape.d_v, call_.p.v, call_.p.v_stride, call_.state.v);
    }

  private:
    __device__ int  cached_tiles() const { return ceil_div(n_cached_, kTileRows); }
    __device__ bool is_packed(int tile) const { return tile >= cached_tiles(); }

    template <KvType kType>
    __device__ Columns columns(int tile, int first_dim, int n_dims, const char * cache, size_t stride,
                               const char * packed) const {
        const int packed_stride = call_.p.shape.n_head_kv * int(row_bytes(kType, n_dims));
        return columns_of<kType>(is_packed(tile) ? packed : cache, is_packed(tile) ? size_t(packed_stride) : stride,
                                 kv_head_, n_dims, first_dim);
    }

    const Call & call_;
    int          kv_head_;
    int          n_sink_;
    int          n_listed_; // sink and echo
    int          n_skip_;   // from an index in recent to its row
    int          n_cached_;
    int          n_packed_;
};

// The rows that the scout found. Each split has a list of its own.
class FoundList {
  public:
    static constexpr bool kIsFirst = false;

    __device__ FoundList(const Call & call, int kv_head) :
        p_(call.p),
        ceilings_(call.work.ceilings),
        kv_head_(kv_head),
        rows_(call.found_rows(kv_head, split())),
        n_rows_(call.work.n_found[kv_head * call.n_splits + split()]) {}

    __device__ int turn() const { return 0; }
    __device__ int count_turns() const { return 1; }

    __device__ int count_tiles() const { return ceil_div(n_rows_, kTileRows); }

    __device__ TileRows rows(int tile) const {
        const int i = tile * kTileRows + quad_index();
        return TileRows(i < n_rows_ ? __ldg(&rows_[i].row) : kHidden);
    }

    // Gives this lane's two rows their weights, for the KV head's query j.
    __device__ float2 lift(int tile, int j, float2 logits) const {
        const int   group = p_.shape.group(), first = tile * kTileRows + 2 * in_quad();
        const float ceiling = __ldg(ceilings_ + kv_head_ * group + min(j, group - 1));
        const auto  lifted  = [&](float x, int i) {
            return i < n_rows_ ? fmaxf(fminf(x + __ldg(&rows_[i].log_weight), ceiling), x) : x;
        };
        return {lifted(logits.x, first), lifted(logits.y, first + 1)};
    }

    template <KvType kType> __device__ Columns keys(int, int first_dim) const {
        return columns_of<kType>(p_.k, p_.k_stride, kv_head_, p_.shape.d_k, first_dim);
    }

    template <KvType kType> __device__ Columns values(int, int first_dim) const {
        return columns_of<kType>(p_.v, p_.v_stride, kv_head_, p_.shape.d_v, first_dim);
    }

  private:
    const Params & p_;
    const float *  ceilings_;
    int            kv_head_;
    const Found *  rows_;
    int            n_rows_;
};

} // namespace sfi::cuda
