// The scout's second pass, by the rules in op/scout.h. A fast step lists the rows to read and sums up the tail. A slow
// one tries each bar on its own queries. The grid is [split][KV head]. A split takes every n-th block, since the rows
// that are found come in clusters, and its warps take turns at those.
#include "codes.cuh"
#include "rows.cuh"

namespace sfi::cuda {

namespace {

constexpr int kWarps = 8;

struct Shared {
    float guessed[kMaxGroup]; // the logarithm of each query's whole softmax
    float exact[kMaxGroup];   // the same, on a slow step
    int   counts[kWarps];
};

class Scout {
  public:
    __device__ explicit Scout(const Call & call) :
        call_(call),
        s_(call.p.shape),
        step_(*call.p.step),
        shared_(shared<Shared>()),
        kv_head_(int(blockIdx.x)),
        first_head_(kv_head_ * s_.group()),
        n_blocks_(step_.count_blocks()) {
        for (int j = warp_index(); j < s_.group(); j += kWarps) {
            normalize(j);
        }
        __syncthreads();
    }

    __device__ __forceinline__ void find() const {
        const float bar  = bar_at(choose_rung(call_.state.scout.ladder, s_, step_.selector));
        Found *     list = call_.found_rows(kv_head_, split());

        int n_found = 0;
        for (int first = split(); first < n_blocks_; first += kWarps * call_.n_splits) {
            const int block = first + warp_index() * call_.n_splits;

            float    claims[kRun] = {};
            uint32_t bits         = 0;
            if (block < n_blocks_) {
                get_claims(block, claims);
                bits = draw(block, claims, bar);
                weigh_tail(block, claims, kLeastChance * bar);
            }
            int at = take_places(__popc(bits), n_found);
#pragma unroll
            for (int i = 0; i < kRun; ++i) {
                if (bits >> i & 1) {
                    list[at++] = {first_row(block) + i, __logf(fmaxf(bar / claims[i], 1.0f))};
                }
            }
        }
        if (thread_index() == 0) {
            call_.work.n_found[kv_head_ * call_.n_splits + split()] = n_found;
        }
        for (int j = warp_index(); j < s_.group(); j += kWarps) {
            write_tail(first_head_ + j);
            if (split() == 0 && lane_index() == 0) {
                call_.work.totals[first_head_ + j]   = shared_.guessed[j];
                call_.work.ceilings[first_head_ + j] = shared_.guessed[j] + __logf(kMostBars * bar);
            }
        }
    }

    // Lane i keeps the sums of rung i.
    __device__ __forceinline__ void check() const {
        Rung mine{};
        for (int block = split() + warp_index() * call_.n_splits; block < n_blocks_; block += kWarps * call_.n_splits) {
            float claims[kRun] = {}, shares[kRun] = {}, squares[kRun] = {};
            get_claims(block, claims);
            get_shares(block, shares, squares);
            for (int rung = 0; rung < kRungs; ++rung) {
                float rows = 0.0f, missed = 0.0f, error = 0.0f;
#pragma unroll
                for (int i = 0; i < kRun; ++i) {
                    const RungTerms terms(claims[i], bar_at(rung), shares[i], squares[i]);
                    rows += terms.rows, missed += terms.missed, error += terms.error;
                }
                const Rung all{to_fixed(lanes_sum(rows)), to_fixed(lanes_sum(missed)), to_fixed(lanes_sum(error))};
                mine = lane_index() == rung ? mine + all : mine;
            }
        }
        if (lane_index() < kRungs) {
            const auto add = [](int64_t & to, int64_t n) {
                atomicAdd(reinterpret_cast<unsigned long long *>(&to), static_cast<unsigned long long>(n));
            };
            Rung & total = call_.state.scout.ladder[lane_index()];
            add(total.rows, mine.rows), add(total.missed, mine.missed), add(total.error, mine.error);
        }
    }

  private:
    __device__ static int first_row(int block) { return block * kCodeRows + lane_index() * kRun; }

    __device__ const float * exact_logits(int j) const {
        return call_.work.logits + call_.query_index(kv_head_, j) * call_.work.stride;
    }

    // A warp's work. The rows that a fast step reads anyway count with their exact logits.
    __device__ __forceinline__ void normalize(int j) const {
        const int     head = first_head_ + j;
        const float * sink = call_.p.sink_logits;
        const Softmax none = Softmax::empty() + (sink && lane_index() == 0 ? sink[head] : kMasked);

        Softmax swept = none;
        for (int part = lane_index(); part < call_.n_splits; part += kWarp) {
            swept = swept + call_.work.partials[call_.part_index(head, part)];
        }
        Softmax all = swept;
        if (call_.is_slow()) {
            const int n_sink = step_.selector.n_sink, n_between = step_.recent_start - n_sink;

            all = none;
            for (int i = lane_index(); i < step_.n_rows - n_between; i += kWarp) {
                all = all + exact_logits(j)[i < n_sink ? i : i + n_between];
            }
        }
#pragma unroll 4
        for (int block = lane_index(); block < n_blocks_; block += kWarp) {
            all = all + call_.work.guess_of(head, block).softmax;
        }
        const float guessed = all.over_warp().log_sum(), exact = swept.over_warp().log_sum();
        if (lane_index() == 0) {
            shared_.guessed[j] = guessed;
            shared_.exact[j]   = exact;
        }
    }

    __device__ __forceinline__ void get_claims(int block, float (&claims)[kRun]) const {
#pragma unroll 4
        for (int j = 0; j < s_.group(); ++j) {
            const float hope     = call_.work.guess_of(first_head_ + j, block).hope;
            const float to_claim = __expf(fminf(hope - shared_.guessed[j], kMostLogClaim));

            float weights[kRun];
            load_run(call_.work.weights_of(first_head_ + j, block), weights);
#pragma unroll
            for (int i = 0; i < kRun; ++i) {
                claims[i] = fmaxf(claims[i], weights[i] * to_claim); // passes over a NaN
            }
        }
    }

    __device__ __forceinline__ void get_shares(int block, float (&shares)[kRun], float (&squares)[kRun]) const {
        for (int j = 0; j < s_.group(); ++j) {
#pragma unroll
            for (int i = 0; i < kRun; ++i) {
                if (const int row = first_row(block) + i; row >= step_.selector.n_sink && row < step_.recent_start) {
                    const float share = __expf(fminf(exact_logits(j)[row] - shared_.exact[j], 0.0f));
                    shares[i] += share;
                    squares[i] += share * share;
                }
            }
        }
    }

    // This lane's byte of the bitmap.
    __device__ __forceinline__ uint32_t draw(int block, const float (&claims)[kRun], float bar) const {
        uint32_t bits = 0;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
            const float lot = lot_of(step_.recent_start, kv_head_, first_row(block) + i);
            bits |= uint32_t(claims[i] > fmaxf(lot, kLeastChance) * bar) << i;
        }
        const ScoutState & state = call_.state.scout;
        reinterpret_cast<uint8_t *>(state.found + kv_head_ * state.n_words)[first_row(block) / kRun] = uint8_t(bits);
        return bits;
    }

    __device__ __forceinline__ void weigh_tail(int block, const float (&claims)[kRun], float least) const {
        for (int head = first_head_; head < first_head_ + s_.group(); ++head) {
            float weights[kRun], mass = 0.0f;
            load_run(call_.work.weights_of(head, block), weights);
#pragma unroll
            for (int i = 0; i < kRun; ++i) {
                mass += claims[i] < least ? weights[i] : 0.0f;
            }
            mass = lanes_sum(mass);
            if (Guess & guess = call_.work.guess_of(head, block); lane_index() == 0 && mass > 0.0f) {
                guess.tail = guess.softmax.max + __logf(kTailWeight * mass);
            }
        }
    }

    // Where this thread's n rows go in the split's list, which grows by those of all threads.
    __device__ __forceinline__ int take_places(int n, int & length) const {
        const int in_warp = lanes_prefix(n);
        if (lane_index() == kWarp - 1) {
            shared_.counts[warp_index()] = in_warp;
        }
        __syncthreads();
        int place = length + in_warp - n;
        for (int warp = 0; warp < kWarps; ++warp) {
            place += warp < warp_index() ? shared_.counts[warp] : 0;
            length += shared_.counts[warp];
        }
        __syncthreads();
        return place;
    }

    // A warp's work. Each of the split's blocks is like one row, with its tail's logit and its mean value.
    __device__ __forceinline__ void write_tail(int head) const {
        const size_t index = call_.part_index(head, split() + 2 * call_.n_splits);
        const auto   logit = [&](int block) { return call_.work.guess_of(head, block).tail; };

        Softmax all = Softmax::empty();
        for (int block = split() + lane_index() * call_.n_splits; block < n_blocks_; block += kWarp * call_.n_splits) {
            all = all + logit(block);
        }
        all = all.over_warp();
        if (lane_index() == 0) {
            call_.work.partials[index] = all;
        }
        for (int d = 2 * lane_index(); d < s_.d_v; d += 2 * kWarp) {
            float2 sum{};
#pragma unroll 4
            for (int block = split(); block < n_blocks_; block += call_.n_splits) {
                const uint16_t * value  = call_.state.scout.patch(s_, kv_head_, block).value + d;
                const float2     pair   = __half22float2(*reinterpret_cast<const __half2 *>(value));
                const float      weight = __expf(logit(block) - all.max);

                sum = {sum.x + weight * pair.x, sum.y + weight * pair.y};
            }
            *reinterpret_cast<float2 *>(call_.work.values + index * s_.d_v + d) = sum;
        }
    }

    const Call &  call_;
    const Shape & s_;
    const Step &  step_;
    Shared &      shared_;
    const int     kv_head_;
    const int     first_head_;
    const int     n_blocks_;
};

__global__ void __launch_bounds__(kWarps * kWarp, 2) scout(const Call call) {
    if (call.p.scouts()) {
        const Scout block(call);
        call.is_slow() ? block.check() : block.find();
    }
}

} // namespace

cudaError_t launch_scout(const Call & call, cudaStream_t stream) {
    return launch<Shared>(scout, dim3(call.p.shape.n_head_kv, call.n_splits), kWarps * kWarp, call, stream);
}

} // namespace sfi::cuda
