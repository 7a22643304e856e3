// 7. Keeps each KV head's best rows, and packs those that are new. One block does it all for a head: more blocks would
// need more launches, and the fast steps that pay for those far outnumber the slow ones.
#include "call.cuh"

namespace sfi::cuda {

namespace {

constexpr int kThreads   = 1024;
constexpr int kDigitBits = kRankBits / 2;
constexpr int kBins      = 1 << kDigitBits;

// The rows above `rank` are chosen, and the newest `n_ties` at it.
struct Threshold {
    uint32_t rank;
    int      n_ties;
};

struct Shared {
    int       histogram[kBins];
    int       warp_totals[kThreads / kWarp];
    Threshold threshold;
};

// Counts up over the block's threads, and on from one call to the next.
class Tally {
  public:
    // The count before this thread's `n`.
    __device__ int add(int n) {
        static_assert(kThreads == kWarp * kWarp);
        int *     totals  = shared<Shared>().warp_totals;
        const int in_warp = lanes_prefix(n);
        if (lane_index() == kWarp - 1) {
            totals[warp_index()] = in_warp;
        }
        __syncthreads();
        const int of_warp = totals[lane_index()], to_warp = lanes_prefix(of_warp);
        const int before = total_ + __shfl_sync(kAllLanes, to_warp - of_warp, warp_index()) + in_warp - n;
        total_ += __shfl_sync(kAllLanes, to_warp, kWarp - 1);
        __syncthreads();
        return before;
    }

    __device__ int total() const { return total_; }

  private:
    int total_ = 0;
};

// A radix select, in two passes over the ranks.
__device__ __forceinline__ Threshold find_threshold(const uint32_t * ranks, int n_ranked, int k) {
    constexpr int kMine = kBins / kThreads;

    Shared &  block = shared<Shared>();
    const int top   = kBins - 1 - thread_index() * kMine; // this thread's bins go down from here

    Threshold found{0, k};
    for (int shift = kDigitBits; shift >= 0; shift -= kDigitBits) {
        for (int i = 0; i < kMine; ++i) {
            block.histogram[top - i] = 0;
        }
        __syncthreads();

        const auto count = [&](uint32_t rank) {
            if (rank >> (shift + kDigitBits) == found.rank) {
                atomicAdd(&block.histogram[(rank >> shift) % kBins], 1);
            }
        };
#pragma unroll 4
        for (int i = thread_index(); i < n_ranked / 4; i += kThreads) {
            const uint4 four = __ldg(reinterpret_cast<const uint4 *>(ranks) + i);
            count(four.x), count(four.y), count(four.z), count(four.w);
        }
        __syncthreads();

        int in_mine = 0;
        for (int i = 0; i < kMine; ++i) {
            in_mine += block.histogram[top - i];
        }
        int wanted = found.n_ties - Tally().add(in_mine);
        for (int i = 0; i < kMine; ++i) {
            const int in_bin = block.histogram[top - i];
            if (wanted > 0 && wanted <= in_bin) {
                block.threshold = {found.rank << kDigitBits | uint32_t(top - i), wanted};
            }
            wanted -= in_bin;
        }
        __syncthreads();
        found = block.threshold;
    }
    return found;
}

// Rewrites the head's bitmap from the newest row back, a word to a thread, and lists the rows that it did not hold.
// Returns their number.
__device__ __forceinline__ int mark_chosen(const Call & call, int kv_head, const uint32_t * ranks, int n_words,
                                           Threshold threshold) {
    uint32_t * held     = call.held(kv_head);
    int32_t *  new_rows = call.work.new_rows + kv_head * call.p.shape.max_selected;

    Tally ties, added;
    for (int done = 0; done < n_words; done += kThreads) {
        const int newest = n_words - 1 - done - warp_index() * kWarp; // of this warp's words
        const int word   = newest - lane_index();

        uint32_t chosen = 0, tied = 0;
        for (int i = 0; i < min(newest + 1, kWarp); i += kQuad) {
            uint32_t rank[kQuad]; // several loads in flight
#pragma unroll
            for (int j = 0; j < kQuad; ++j) {
                rank[j] = i + j <= newest ? __ldg(ranks + (newest - i - j) * kWarp + lane_index()) : 0;
            }
#pragma unroll
            for (int j = 0; j < kQuad; ++j) {
                const uint32_t above = __ballot_sync(kAllLanes, rank[j] > threshold.rank);
                const uint32_t equal = __ballot_sync(kAllLanes, rank[j] == threshold.rank);
                if (lane_index() == i + j) {
                    chosen = above;
                    tied   = equal;
                }
            }
        }
        for (int left = threshold.n_ties - ties.add(__popc(tied)); left > 0 && tied; --left) {
            const uint32_t bit = 0x80000000u >> __clz(int(tied));
            chosen |= bit;
            tied ^= bit;
        }

        uint32_t fresh = word >= 0 && call.p.step->n_held > 0 ? chosen & ~held[word] : chosen;
        for (int at = added.add(__popc(fresh)); fresh; fresh &= fresh - 1) {
            new_rows[at++] = word * kWarp + __ffs(int(fresh)) - 1;
        }
        if (word >= 0) {
            held[word] = chosen;
        }
    }
    for (int word = n_words + thread_index(); word < 2 * int(call.state.n_words); word += kThreads) {
        held[word] = 0;
    }
    __syncthreads();
    return added.total();
}

// Gives each new row an evicted row's slot, or an unused one.
__device__ __forceinline__ void assign_slots(const Call & call, int kv_head) {
    const Step &     step  = *call.p.step;
    const uint32_t * held  = call.held(kv_head);
    const int        first = kv_head * call.p.shape.max_selected;
    int32_t *        slots = call.state.slots + first;

    Tally vacant;
    for (int done = 0; done < step.selector.n_selected; done += kThreads) {
        const int  slot      = done + thread_index();
        const bool is_vacant = slot < step.n_held ? !(held[slots[slot] / kWarp] >> slots[slot] % kWarp & 1)
                                                  : slot < step.selector.n_selected;
        if (const int i = first + vacant.add(is_vacant); is_vacant) {
            slots[slot]            = call.work.new_rows[i];
            call.work.new_slots[i] = slot;
        }
    }
    __syncthreads();
}

// K or V of one head, in the cache and packed.
struct Rows {
    const char * from;
    size_t       from_stride;
    char *       to;
    size_t       to_stride;
    int          bytes;
};

template <class Word> __device__ void copy(const Rows & rows, const int32_t * from, const int32_t * to, int n) {
    constexpr int kInFlight = 4;

    const int width = rows.bytes / int(sizeof(Word));
    for (int first = thread_index(); first < n * width; first += kInFlight * kThreads) {
        Word words[kInFlight] = {};
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
            if (const int i = first + j * kThreads; i < n * width) {
                words[j] =
                    __ldg(reinterpret_cast<const Word *>(rows.from + from[i / width] * rows.from_stride) + i % width);
            }
        }
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
            if (const int i = first + j * kThreads; i < n * width) {
                reinterpret_cast<Word *>(rows.to + to[i / width] * rows.to_stride)[i % width] = words[j];
            }
        }
    }
}

// In the widest words that the rows allow: 16 bytes for f16, and 8 for q8_0 at a head size of 128.
__device__ __forceinline__ void pack(const Call & call, int kv_head, int n, const char * cache, size_t stride,
                                     char * packed, size_t bytes) {
    const Shape &   s = call.p.shape;
    const Rows      rows{cache + kv_head * bytes, stride, packed + kv_head * bytes, s.n_head_kv * bytes, int(bytes)};
    const int32_t * from = call.work.new_rows + kv_head * s.max_selected;
    const int32_t * to   = call.work.new_slots + kv_head * s.max_selected;

    if ((bytes | stride) % sizeof(uint4) == 0) {
        copy<uint4>(rows, from, to, n);
    } else if ((bytes | stride) % sizeof(uint2) == 0) {
        copy<uint2>(rows, from, to, n);
    } else {
        copy<uint16_t>(rows, from, to, n);
    }
}

__global__ void __launch_bounds__(kThreads, 1) choose(const Call call) {
    if (!call.selects()) {
        return;
    }
    const Params &   p       = call.p;
    const int        kv_head = int(blockIdx.x), n_words = ceil_div(p.step->recent_start, kWarp);
    const uint32_t * ranks = call.work.ranks + kv_head * call.work.stride;

    const Threshold threshold = find_threshold(ranks, n_words * kWarp, p.step->selector.n_selected);
    const int       n_new     = mark_chosen(call, kv_head, ranks, n_words, threshold);
    assign_slots(call, kv_head);
    pack(call, kv_head, n_new, p.k, p.k_stride, call.state.k, p.shape.k_bytes());
    pack(call, kv_head, n_new, p.v, p.v_stride, call.state.v, p.shape.v_bytes());
}

} // namespace

cudaError_t launch_choose(const Call & call, cudaStream_t stream) {
    return launch<Shared>(choose, dim3(call.p.shape.n_head_kv), kThreads, call, stream);
}

} // namespace sfi::cuda
