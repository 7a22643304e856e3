// What the kernels of one call share. The Selector's stages are numbered as in docs/attention.md.
//
//   sweep.cu   reads K and V once: a partial softmax for each split, and on a slow step the logits
//   guess.cu   guesses the candidates' logits from their codes, which a slow step first writes
//   scout.cu   on a fast step finds more rows, for a second sweep; on a slow step checks the guesses
//   merge.cu   merges the splits into the output; stages 1 and 2
//   score.cu   stages 3 to 6
//   choose.cu  stage 7, and packs the rows that are new
#pragma once

#include "op/op.h"
#include "op/scout.h"
#include "softmax.cuh"

namespace sfi::cuda {

constexpr int kTileRows    = 8; // of the cache, in one tensor-core product
constexpr int kTileQueries = 8;

constexpr int kSweepWarps       = 8;
constexpr int kSweepBlocksPerSm = 2;

constexpr int kMaxSplits  = 256;
constexpr int kMaxKvHeads = 128;
constexpr int kMaxGroup   = 128;

// A job is a KV head with up to kTileQueries of its query heads. Each job's rows are split across blocks.
SFI_HOST_DEVICE inline int count_jobs(const Shape & s) { return s.n_head_kv * ceil_div(s.group(), kTileQueries); }

// Scores are ranked in fixed point, which spreads them over a histogram as a float's bits would not.
// None is under -128, and a step of 2^-17 is a float's own at 64. Rank 0 marks a row that is no candidate.
constexpr int   kRankBits    = 24;
constexpr float kLowestScore = -128.0f;

// Sums over candidates of the evidence f and the prior r, both short of their normalization.
enum Moment { kF, kR, kFF, kFR, kRR, kMoments };

// One query's guesses in one block. A row's weight is exp(its guess - softmax.max), and 0 if it is read anyway.
struct alignas(16) Guess {
    Softmax softmax;
    float   hope; // the logit that a weight of 1 claims
    float   tail; // the logit of its weakest rows together
};

struct alignas(8) Found {
    int32_t row;
    float   log_weight;
};

// A split has a part in a head's softmax from the first sweep, the second, and the scout's tail.
constexpr int kPartsPerSplit = 3;

// The scratch. A KV head's queries are consecutive: probe by probe, and head by head within a probe.
struct Work {
    size_t     stride;     // of the arrays over rows, in whole words of a bitmap
    size_t     n_blocks;   // of codes
    float *    values;     // [n_head][kPartsPerSplit][n_splits][d_v] weighted sums of V
    Softmax *  partials;   // [n_head][kPartsPerSplit][n_splits] over the same rows
    Softmax *  candidates; // [n_head * probes][n_splits] over the candidates alone
    float *    logits;     // [n_head * probes][stride]
    float *    prior;      // [n_head_kv][stride] squared key norms, then r
    float *    evidence;   // [n_head_kv][stride] f
    float *    moments;    // [n_head_kv][n_splits][kMoments]
    uint32_t * ranks;      // [n_head_kv][stride]
    int32_t *  new_rows;   // [n_head_kv][max_selected]
    int32_t *  new_slots;  // [n_head_kv][max_selected]
    Guess *    guesses;    // [n_head][n_blocks]
    uint16_t * weights;    // [n_head][n_blocks][kCodeRows] f16
    float *    totals;     // [n_head] the logarithm of the whole softmax's mass, as guessed
    float *    ceilings;   // [n_head] the logit above which a found row's weight lifts none
    Found *    found;      // [n_head_kv][n_blocks + kMaxSplits][kCodeRows] a list for each split
    int32_t *  n_found;    // [n_head_kv][n_splits]
    size_t     size;

    Work(const Shape & s, void * base) :
        stride(round_up(s.n_kv, kWarp)),
        n_blocks(s.has_codes ? ceil_div(s.n_kv, kCodeRows) : 0) {
        const size_t n_head = s.n_head, n_head_kv = s.n_head_kv, n_rows = s.max_selected ? stride : 0;

        Arena arena(base);
        values     = arena.take<float>(n_head * kPartsPerSplit * kMaxSplits * s.d_v);
        partials   = arena.take<Softmax>(n_head * kPartsPerSplit * kMaxSplits);
        candidates = arena.take<Softmax>(n_head * s.max_probes() * kMaxSplits);
        logits     = arena.take<float>(s.is_sparse() ? n_head * s.max_probes() * stride : 0);
        prior      = arena.take<float>(n_head_kv * n_rows);
        evidence   = arena.take<float>(n_head_kv * n_rows);
        moments    = arena.take<float>(n_head_kv * kMaxSplits * kMoments);
        ranks      = arena.take<uint32_t>(n_head_kv * n_rows);
        new_rows   = arena.take<int32_t>(n_head_kv * s.max_selected);
        new_slots  = arena.take<int32_t>(n_head_kv * s.max_selected);
        guesses    = arena.take<Guess>(n_head * n_blocks);
        weights    = arena.take<uint16_t>(n_head * n_blocks * kCodeRows);
        totals     = arena.take<float>(n_head);
        ceilings   = arena.take<float>(n_head);
        found      = arena.take<Found>(s.has_codes ? n_head_kv * (n_blocks + kMaxSplits) * kCodeRows : 0);
        n_found    = arena.take<int32_t>(n_head_kv * kMaxSplits);
        size       = arena.size();
    }

    __device__ Guess &    guess_of(int head, int block) const { return guesses[head * n_blocks + block]; }
    __device__ uint16_t * weights_of(int head, int block) const {
        return weights + (head * n_blocks + block) * kCodeRows;
    }
};

// Every kernel's one argument.
struct Call {
    Params     p;
    LayerState state;
    Work       work;
    int        n_splits;

    __device__ bool is_slow() const { return p.step->kind == SFI_STEP_SLOW; }

    __device__ bool selects() const { return is_slow() && p.step->selector.n_selected > 0; }
    __device__ bool finds() const { return p.scouts() && !is_slow(); }

    // Where a part of a head's softmax is in Work::partials and Work::values.
    __device__ size_t part_index(int head, int part) const { return size_t(head) * kPartsPerSplit * n_splits + part; }

    // It has room for every row of the split's blocks.
    __device__ Found * found_rows(int kv_head, int split) const {
        const int n_mine = ceil_div(int(work.n_blocks), n_splits);
        return work.found + (kv_head * (work.n_blocks + kMaxSplits) + split * n_mine) * kCodeRows;
    }

    // For each KV head, in a slow step.
    __device__ int count_queries() const { return p.shape.group() * (1 + p.step->selector.n_pool); }

    // Where a KV head's query is in Work::candidates and Work::logits.
    __device__ size_t query_index(int kv_head, int j) const {
        return kv_head * p.shape.group() * p.shape.max_probes() + j;
    }

    __device__ float * stored_query(int at, int head) const {
        return state.queries + (size_t(at) * p.shape.n_head + head) * p.shape.d_k;
    }

    // LayerState::held, in words of a warp's ballot.
    __device__ uint32_t * held(int kv_head) const {
        return reinterpret_cast<uint32_t *>(state.held + kv_head * state.n_words);
    }
};

// `Shared` is the kernel's shared memory.
template <class Shared>
cudaError_t launch(void (*kernel)(Call), dim3 grid, int n_threads, const Call & call, cudaStream_t stream) {
    static_assert(sizeof(Shared) <= 32 << 10, "two blocks must fit in Turing's 64 KB");

    cudaLaunchConfig_t config{};
    config.gridDim          = grid;
    config.blockDim         = dim3(n_threads);
    config.dynamicSmemBytes = sizeof(Shared);
    config.stream           = stream;
    return cudaLaunchKernelEx(&config, kernel, call);
}

cudaError_t launch_sweep(const Call & call, cudaStream_t stream);
cudaError_t launch_guess(const Call & call, cudaStream_t stream);
cudaError_t launch_scout(const Call & call, cudaStream_t stream);
cudaError_t launch_sweep_found(const Call & call, cudaStream_t stream);
cudaError_t launch_merge(const Call & call, cudaStream_t stream);
cudaError_t launch_score(const Call & call, cudaStream_t stream);
cudaError_t launch_choose(const Call & call, cudaStream_t stream);

} // namespace sfi::cuda
