// What needs every split of the sweep: the output, and on a slow step the Selector's evidence and prior.
// They do not depend on each other, so they share a launch, of which a fast step has as few as can be.
#include "call.cuh"
#include "op/selector.h"

namespace sfi::cuda {

namespace {

constexpr int kWarps   = 8;
constexpr int kThreads = kWarps * kWarp;

struct Shared {
    Softmax partials[2][kWarps]; // of the rows that were read, and of the tail
    float   values[2][kWarps][kWarp];
    float   sums[kWarps][kMoments];
    float   log_sums[kMaxGroup * kMaxProbes];
};

SFI_HOST_DEVICE inline int count_output_blocks(const Shape & s) { return s.n_head * ceil_div(s.d_v, kWarp); }

// Each warp merges some of a head's parts from `first` up to `end`.
__device__ __forceinline__ void merge_parts(const Call & call, int head, int dim, int first, int end, int to) {
    const Shape & s     = call.p.shape;
    Shared &      block = shared<Shared>();

    Softmax mine = Softmax::empty();
    float   sum  = 0.0f;
#pragma unroll 4
    for (int i = first + warp_index(); i < end; i += kWarps) {
        const size_t  index = call.part_index(head, i);
        const float   value = dim < s.d_v ? call.work.values[index * s.d_v + dim] : 0.0f;
        const Softmax part = call.work.partials[index], both = mine + part;

        sum  = sum * both.rescale(mine) + value * both.rescale(part);
        mine = both;
    }
    block.values[to][warp_index()][lane_index()] = sum;
    if (lane_index() == 0) {
        block.partials[to][warp_index()] = mine;
    }
}

// 32 values of a head's output.
__device__ __forceinline__ void write_output(const Call & call, int head, int dim) {
    const Shape &  s      = call.p.shape;
    const Shared & block  = shared<Shared>();
    const int      n_tail = call.finds() ? call.n_splits : 0, n_read = call.n_splits + n_tail;
    merge_parts(call, head, dim, 0, n_read, 0);
    merge_parts(call, head, dim, n_read, n_read + n_tail, 1);
    __syncthreads();

    if (warp_index() == 0 && dim < s.d_v) {
        Softmax read = Softmax::empty() + (call.p.sink_logits ? call.p.sink_logits[head] : kMasked);
        Softmax tail = Softmax::empty();
        for (int warp = 0; warp < kWarps; ++warp) {
            read = read + block.partials[0][warp];
            tail = tail + block.partials[1][warp];
        }
        const float   shift = n_tail ? tail_shift(read.log_sum(), tail.log_sum(), call.work.totals[head]) : 0.0f;
        const Softmax all   = read + Softmax{tail.max + shift, tail.mass};

        float total = 0.0f;
        for (int warp = 0; warp < kWarps; ++warp) {
            total += block.values[0][warp][lane_index()] * all.rescale(block.partials[0][warp]) +
                     block.values[1][warp][lane_index()] * __expf(block.partials[1][warp].max + shift - all.max);
        }
        call.p.out[head * s.d_v + dim] = total / all.mass;
    }
}

// For a later selection.
__device__ __forceinline__ void store_query(const Call & call, int head) {
    const int at = call.p.step->store_at(call.p.step->n_rows - 1);
    for (int dim = thread_index(); at != kNotStored && dim < call.p.shape.d_k; dim += kThreads) {
        call.stored_query(at, head)[dim] = call.p.query(0, head)[dim];
    }
}

// 2. For candidate i of n, short of its normalization.
__device__ __forceinline__ float prior_of(float squared_norm, int i, int n) {
    const auto  log_of = [](float x) { return __logf(fmaxf(x, kFloor)); };
    const int   last   = max(n - 1, 1);
    const float decay  = -kDecay * __expf(kDecayPower * log_of(float(i) / float(last)));
    const float brake  = kBrakePower * log_of(float(last - i) / float(last));
    return __expf(kPositionPower * (decay + brake) - 0.25f * log_of(squared_norm));
}

// 1. For one of n_splits shares of a KV head's candidates.
__device__ __forceinline__ void gather_evidence(const Call & call, int kv_head, int share) {
    const Step & step      = *call.p.step;
    const Work & work      = call.work;
    Shared &     block     = shared<Shared>();
    const int    n_queries = call.count_queries(), n_sink = step.selector.n_sink;

    for (int j = warp_index(); j < n_queries; j += kWarps) {
        Softmax all = Softmax::empty();
        for (int split = lane_index(); split < call.n_splits; split += kWarp) {
            all = all + work.candidates[call.query_index(kv_head, j) * call.n_splits + split];
        }
        all = all.over_warp();
        if (lane_index() == 0) {
            block.log_sums[j] = all.log_sum();
        }
    }
    __syncthreads();

    const float * logits         = work.logits + call.query_index(kv_head, 0) * work.stride;
    float         sums[kMoments] = {};
    for (int row = n_sink + share * kThreads + thread_index(); row < step.recent_start;
         row += call.n_splits * kThreads) {
        float roots = 0.0f;
#pragma unroll 4
        for (int j = 0; j < n_queries; ++j) {
            roots += __expf(0.5f * (logits[j * work.stride + row] - block.log_sums[j]));
        }
        // The floor also takes the place of a broken model's NaN.
        const size_t at = kv_head * work.stride + row;
        const float  f = work.evidence[at] = fmaxf(roots * roots, 1e-36f);

        float r = 0.0f;
        if (step.selector.refine) {
            r = work.prior[at] = prior_of(work.prior[at], row - n_sink, step.recent_start - n_sink);
        }
        sums[kF] += f;
        sums[kR] += r;
        sums[kFF] += f * f;
        sums[kFR] += f * r;
        sums[kRR] += r * r;
    }

#pragma unroll
    for (int i = 0; i < kMoments; ++i) {
        const float sum = lanes_sum(sums[i]);
        if (lane_index() == 0) {
            block.sums[warp_index()][i] = sum;
        }
    }
    __syncthreads();
    if (const int i = thread_index(); i < kMoments) {
        float sum = 0.0f;
        for (const auto & of_warp : block.sums) {
            sum += of_warp[i];
        }
        work.moments[(kv_head * call.n_splits + share) * kMoments + i] = sum;
    }
}

__global__ void __launch_bounds__(kThreads, 4) merge(const Call call) {
    const Shape & s     = call.p.shape;
    const int     index = int(blockIdx.x);

    if (const int i = index - count_output_blocks(s); i < 0) {
        write_output(call, index % s.n_head, index / s.n_head * kWarp + lane_index());
        if (index < s.n_head) {
            store_query(call, index);
        }
    } else if (call.selects()) {
        gather_evidence(call, i / call.n_splits, i % call.n_splits);
    }
}

} // namespace

cudaError_t launch_merge(const Call & call, cudaStream_t stream) {
    const Shape & s           = call.p.shape;
    const int     n_selecting = s.max_selected > 0 ? s.n_head_kv * call.n_splits : 0;
    return launch<Shared>(merge, dim3(count_output_blocks(s) + n_selecting), kThreads, call, stream);
}

} // namespace sfi::cuda
