// The pass over K and V. It is bound by memory, so each value is loaded once for all of a job's query heads, and both
// products go to the tensor cores. A warp takes every n-th tile, with no barrier until its last: the work is even
// for any kind of step, and the whole grid moves through the cache in memory order.
#include "rows.cuh"

namespace sfi::cuda {

namespace {

constexpr int   kThreads  = kSweepWarps * kWarp;
constexpr int   kHalfDims = kTileDims / 2;
constexpr float kLowScale = 2048.0f; // keeps low parts, and small weights, clear of the subnormals of f16

static_assert(kSweepWarps == kTileQueries, "at the end, a warp merges each query");

struct Shared {
    union {
        Run   queries[kMaxHeadSize / kBlock][2][kWarp];     // high and low parts, as each lane needs them
        float values[kSweepWarps][kTileQueries][kHalfDims]; // once the tiles are done
    };
    Softmax partials[kSweepWarps][kTileQueries];
    Softmax candidates[kThreads]; // registers are short, and only a slow step needs these
    Staging staging[kSweepWarps];
};

// One warp's view of its block's work. Quad g has query g's logits.
template <KvType kTypeK, KvType kTypeV, class List> class Sweep {
  public:
    __device__ explicit Sweep(const Call & call) :
        call_(call),
        s_(call.p.shape),
        shared_(shared<Shared>()),
        kv_head_(int(blockIdx.x) % s_.n_head_kv),
        list_(call, kv_head_) {}

    // The step's own queries, from the KV head's query `first` on.
    __device__ __forceinline__ void attend(int first) const {
        // A warp has registers for 128 values of each sum. For a wider V, neighbouring warps take the same tiles.
        const int n_slices = ceil_div(s_.d_v, kTileDims), n_streams = kSweepWarps / n_slices;
        const int warp  = List::kIsFirst ? warp_index() : __shfl_sync(kAllLanes, warp_index(), 0); // or sm_120 spills
        const int slice = warp % n_slices, stream = warp / n_slices;

        const bool reports = List::kIsFirst && call_.is_slow() && slice == 0;
        const bool norms   = reports && first == 0 && call_.selects() && call_.p.step->selector.refine;
        load_queries(first, s_.group());

        Softmax softmax                 = Softmax::empty();
        float   sums[kTileDims / 16][4] = {}; // V^T P^T: dimensions down, queries across

        const int n_tiles = stream < n_streams ? list_.count_tiles() : 0;
        for (int tile = list_.turn() * n_streams + stream; tile < n_tiles; tile += list_.count_turns() * n_streams) {
            const TileRows rows        = list_.rows(tile);
            const auto     load_values = [&] {
                return Tile<kTypeV, ValueLayout>(list_.template values<kTypeV>(tile, slice * kTileDims), rows);
            };
            const auto weights = [&] {
                const float2 x = logits(tile, rows, norms);
                if (reports) {
                    report(first, s_.group(), rows, x);
                }
                return weigh(list_.lift(tile, first + quad_index(), x), softmax, sums);
            };
            // V is on its way while K is used, except where sm_90 or sm_120 lacks the registers for both.
            if constexpr (kTypeK == KvType::f16 && (kTypeV == KvType::q8_0 || !List::kIsFirst)) {
                const SplitPair of_rows = weights();
                accumulate(load_values(), of_rows, s_.d_v - slice * kTileDims, sums);
            } else {
                const auto values = load_values();
                accumulate(values, weights(), s_.d_v - slice * kTileDims, sums);
            }
        }

        softmax.mass = lanes_sum<kQuad>(softmax.mass);
        if (in_quad() == 0) {
            shared_.partials[warp_index()][quad_index()] = softmax;
        }
        write_candidates(first, s_.group());
        write_values(first, n_slices, n_streams, sums);
    }

    // Stored queries, which only the Selector hears. K is read again for each tile of them.
    __device__ __forceinline__ void probe(int first, int end) const {
        load_queries(first, end);

        for (int tile = split() * kSweepWarps + warp_index(); tile < list_.count_tiles();
             tile += call_.n_splits * kSweepWarps) {
            const TileRows rows = list_.rows(tile);
            report(first, end, rows, logits(tile, rows, false));
        }
        write_candidates(first, end);
    }

  private:
    __device__ __forceinline__ void load_queries(int first, int end) const {
        const int     j = first + quad_index(), probe = j / s_.group(), head = kv_head_ * s_.group() + j % s_.group();
        const float * q = j >= end     ? nullptr
                          : probe == 0 ? call_.p.query(0, head)
                                       : call_.stored_query(call_.p.step->probe_at(probe), head);

        for (int i = warp_index(); i < ceil_div(s_.d_k, kBlock); i += kSweepWarps) {
            const int dim = KeyLayout::dim(i);

            Run high{}, low{};
            if (q && dim < s_.d_k) {
#pragma unroll
                for (int w = 0; w < kRun / 2; ++w) {
                    const SplitPair pair(q[dim + 2 * w] * s_.scale, q[dim + 2 * w + 1] * s_.scale, kLowScale);
                    high.pair[w] = pair.high;
                    low.pair[w]  = pair.low;
                }
            }
            shared_.queries[i][0][lane_index()] = high;
            shared_.queries[i][1][lane_index()] = low;
        }
        __syncthreads();
        shared_.candidates[thread_index()] = Softmax::empty();
    }

    // Of the quad's query with rows.pair. The queries' high parts are the product's upper rows, and the low its lower.
    __device__ __forceinline__ float2 logits(int tile, const TileRows & rows, bool keep_norms) const {
        float dots[4] = {};
        float norm    = 0.0f;
        for (int dim = 0; dim < s_.d_k; dim += kTileDims) {
            Run keys[kRuns];
            Tile<kTypeK, KeyLayout>(list_.template keys<kTypeK>(tile, dim), rows)
                .unpack(shared_.staging[warp_index()], keys);
#pragma unroll
            for (int i = 0; i < kRuns; ++i) {
                if (dim + i * kBlock < s_.d_k) {
                    const Run high = shared_.queries[dim / kBlock + i][0][lane_index()];
                    const Run low  = shared_.queries[dim / kBlock + i][1][lane_index()];
#pragma unroll
                    for (int w = 0; w < kRun / 2; ++w) {
                        mma(dots, high.pair[w], low.pair[w], keys[i].pair[w]);
                    }
                }
            }
            norm += keep_norms ? squared_norm(keys) : 0.0f;
        }
        if (keep_norms) {
            norm = lanes_sum<kQuad>(norm);
            if (in_quad() == 0 && rows.own != kHidden) {
                call_.work.prior[kv_head_ * call_.work.stride + rows.own] = norm;
            }
        }

        const auto logit = [&](int i) {
            const float x = dots[i] + dots[2 + i] * (1.0f / kLowScale);
            return rows.pair[i] == kHidden ? kMasked : capped(x, s_.softcap);
        };
        return {logit(0), logit(1)};
    }

    __device__ __forceinline__ static float squared_norm(const Run (&runs)[kRuns]) {
        float sum = 0.0f;
#pragma unroll
        for (int i = 0; i < kRuns * kRun / 2; ++i) {
            const float2 x = __half22float2(bits_as<__half2>(runs[i / (kRun / 2)].pair[i % (kRun / 2)]));
            sum += x.x * x.x + x.y * x.y;
        }
        return sum;
    }

    // Keeps a slow step's logits. Its rows are in order, so a lane's two are neighbours.
    __device__ __forceinline__ void report(int first, int end, const TileRows & rows, float2 x) const {
        const Step & step = *call_.p.step;
        const int    j = first + quad_index(), row = rows.pair[0];
        if (j < end && row != kHidden) {
            *reinterpret_cast<float2 *>(call_.work.logits + call_.query_index(kv_head_, j) * call_.work.stride + row) =
                x;

            const auto is_candidate = [&](int at) { return at >= step.selector.n_sink && at < step.recent_start; };
            Softmax &  candidates   = shared_.candidates[thread_index()];
            candidates = candidates + (is_candidate(row) ? x.x : kMasked) + (is_candidate(row + 1) ? x.y : kMasked);
        }
    }

    // The online softmax. A quad shares its maximum, which soon stops rising; each lane has a mass of its own.
    __device__ __forceinline__ static SplitPair weigh(float2 x, Softmax & softmax, float (&sums)[kTileDims / 16][4]) {
        const float top = fmaxf(x.x, x.y);
        if (__any_sync(kAllLanes, top > softmax.max)) {
            const Softmax raised{lanes_max<kQuad>(fmaxf(top, softmax.max)), 0.0f};
            const float   shrink = raised.rescale(softmax);
            softmax              = {raised.max, softmax.mass * shrink};

            // Lane t of a quad has the sums of queries 2t and 2t + 1.
            const float of_query[2] = {__shfl_sync(kAllLanes, shrink, 2 * kQuad * in_quad()),
                                       __shfl_sync(kAllLanes, shrink, 2 * kQuad * in_quad() + kQuad)};
#pragma unroll
            for (int i = 0; i < kTileDims / 4; ++i) {
                sums[i / 4][i % 4] *= of_query[i % 2];
            }
        }
        const float2 weights{__expf(x.x - softmax.max), __expf(x.y - softmax.max)};
        softmax.mass += weights.x + weights.y;
        return {weights.x * kLowScale, weights.y * kLowScale, 1.0f};
    }

    // The logits came out just as this product wants its weights. Runs 2h and 2h + 1 are the same dimensions of
    // the lane's two rows, and are zipped into pairs.
    __device__ __forceinline__ void accumulate(const Tile<kTypeV, ValueLayout> & tile, const SplitPair & weights,
                                               int n_dims, float (&sums)[kTileDims / 16][4]) const {
        Run values[kRuns];
        tile.unpack(shared_.staging[warp_index()], values);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (half * kHalfDims < n_dims) {
#pragma unroll
                for (int w = 0; w < kRun / 2; ++w) {
                    const uint32_t a = values[2 * half].pair[w], b = values[2 * half + 1].pair[w];
                    const uint32_t even = __byte_perm(a, b, 0x5410), odd = __byte_perm(a, b, 0x7632);
                    mma(sums[4 * half + w], even, odd, weights.high);
                    mma(sums[4 * half + w], even, odd, weights.low);
                }
            }
        }
    }

    // Warp i merges query i's. The barrier also ends the block's use of the queries.
    __device__ __forceinline__ void write_candidates(int first, int end) const {
        __syncthreads();
        if (const int j = first + warp_index(); call_.is_slow() && j < end) {
            const Softmax all = shared_.candidates[quad_index() * kWarp + warp_index() * kQuad + in_quad()].over_warp();
            if (lane_index() == 0) {
                call_.work.candidates[call_.query_index(kv_head_, j) * call_.n_splits + split()] = all;
            }
        }
    }

    // Merges the warps' sums into the split's, half of each slice at a time. Warp i does query i.
    __device__ __forceinline__ void write_values(int first, int n_slices, int n_streams,
                                                 const float (&sums)[kTileDims / 16][4]) const {
        const int    query = warp_index();
        const bool   real  = first + query < s_.group();
        const size_t index =
            call_.part_index(kv_head_ * s_.group() + first + query, split() + (List::kIsFirst ? 0 : call_.n_splits));

        Softmax all = Softmax::empty();
        for (int stream = 0; stream < n_streams; ++stream) {
            all = all + shared_.partials[stream * n_slices][query];
        }
        if (real && lane_index() == 0) {
            call_.work.partials[index] = all;
        }

#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
            for (int i = 0; i < 2 * kRun; ++i) {
                const int dim = i / 2;
                shared_.values[warp_index()][2 * in_quad() + i % 2][quad_index() * kRun + dim] =
                    sums[4 * half + dim / 2][dim % 2 * 2 + i % 2];
            }
            __syncthreads();
            for (int i = lane_index(); real && i < n_slices * kHalfDims; i += kWarp) {
                const int slice = i / kHalfDims, dim = slice * kTileDims + half * kHalfDims + i % kHalfDims;

                float sum = 0.0f;
                for (int warp = slice; warp < n_streams * n_slices; warp += n_slices) {
                    sum += all.rescale(shared_.partials[warp][query]) * shared_.values[warp][query][i % kHalfDims];
                }
                if (dim < s_.d_v) {
                    call_.work.values[index * s_.d_v + dim] = sum * (1.0f / kLowScale);
                }
            }
            __syncthreads();
        }
    }

    const Call &  call_;
    const Shape & s_;
    Shared &      shared_;
    const int     kv_head_;
    const List    list_;
};

// The grid is [split][job].
template <KvType kTypeK, KvType kTypeV>
__global__ void __launch_bounds__(kThreads, kSweepBlocksPerSm) sweep(const Call call) {
    const Sweep<kTypeK, kTypeV, RowList> block(call);

    const Shape & s     = call.p.shape;
    const int     first = int(blockIdx.x) / s.n_head_kv * kTileQueries;
    block.attend(first);

    const int end = call.is_slow() ? call.count_queries() : 0;
    for (int j = s.group() + first; j < end; j += round_up(s.group(), kTileQueries)) {
        block.probe(j, end);
    }
}

template <KvType kTypeK, KvType kTypeV>
__global__ void __launch_bounds__(kThreads, kSweepBlocksPerSm) sweep_found(const Call call) {
    if (call.finds()) {
        Sweep<kTypeK, kTypeV, FoundList>(call).attend(int(blockIdx.x) / call.p.shape.n_head_kv * kTileQueries);
    }
}

constexpr KvType f16 = KvType::f16, q8_0 = KvType::q8_0;

using Kernels = void (*const[2][2])(Call); // by the types of K and V

cudaError_t launch_by_types(Kernels & kernels, const Call & call, cudaStream_t stream) {
    const Shape & s = call.p.shape;
    return launch<Shared>(kernels[s.type_k == q8_0][s.type_v == q8_0], dim3(count_jobs(s), call.n_splits), kThreads,
                          call, stream);
}

} // namespace

cudaError_t launch_sweep(const Call & call, cudaStream_t stream) {
    Kernels kernels = {{sweep<f16, f16>, sweep<f16, q8_0>}, {sweep<q8_0, f16>, sweep<q8_0, q8_0>}};
    return launch_by_types(kernels, call, stream);
}

cudaError_t launch_sweep_found(const Call & call, cudaStream_t stream) {
    Kernels kernels = {{sweep_found<f16, f16>, sweep_found<f16, q8_0>},
                       {sweep_found<q8_0, f16>, sweep_found<q8_0, q8_0>}};
    return launch_by_types(kernels, call, stream);
}

} // namespace sfi::cuda
