// The scout. A fast step grades every candidate from its code, and lists those above one bar for the whole layer. A GPU
// has the bandwidth for all the codes, so there is no survey of blocks. A slow step uses the same two launches to write
// the codes. Both grids are [split][KV head], and a split takes every n-th block, since good rows come in clusters.
#include "codes.cuh"
#include "rows.cuh"

namespace sfi::cuda {

namespace {

constexpr int kWarps = kCodeRows / kWarp;

// Weights are rounded to whole numbers of this many bits. A bit of each, across 32 channels, is a plane.
constexpr int   kPlanes    = 5;
constexpr float kMaxWeight = (1 << (kPlanes - 1)) - 1;

// A key's logit, less its block's mean's, is about offset + unit * (the weights of the channels whose bits are set).
struct CodedQuery {
    uint32_t planes[kMaxHeadSize / kWarp][kPlanes];
    float    offset;
    float    unit;
    float    zero; // the logit of grade 0
};

struct Shared {
    CodedQuery queries[kWarps];
    int        counts[kGrades];
};

static_assert(kGrades == kCodeRows, "a thread has a row and a count");

__device__ int kv_head() { return int(blockIdx.x); }

// A warp's work.
__device__ __forceinline__ void code_query(const Call & call, int head, CodedQuery & query) {
    const Shape & s      = call.p.shape;
    const float * q      = call.p.query(0, head);
    const float * scale  = call.state.scout.scale + kv_head() * s.d_k;
    const auto    weight = [&](int channel) { return channel < s.d_k ? s.scale * q[channel] * scale[channel] : 0.0f; };

    float largest = 0.0f, squares = 0.0f;
    for (int channel = lane_index(); channel < s.d_k; channel += kWarp) {
        largest = fmaxf(largest, fabsf(weight(channel)));
        squares += weight(channel) * weight(channel);
    }
    const float unit = fmaxf(lanes_max(largest), 1e-30f) / kMaxWeight;

    float total = 0.0f;
    for (int word = 0; word * kWarp < s.d_k; ++word) {
        // fminf passes over a broken model's NaN.
        const float whole = rintf(fmaxf(fminf(weight(word * kWarp + lane_index()) / unit, kMaxWeight), -kMaxWeight));
        total += whole;
#pragma unroll
        for (int plane = 0; plane < kPlanes; ++plane) {
            const uint32_t bits = __ballot_sync(kAllLanes, uint32_t(int(whole)) >> plane & 1);
            if (lane_index() == 0) {
                query.planes[word][plane] = bits;
            }
        }
    }
    const float offset = kDoubt * sqrtf(lanes_sum(squares)) - unit * lanes_sum(total);

    Softmax held = Softmax::empty() + (call.p.sink_logits && lane_index() == 0 ? call.p.sink_logits[head] : kMasked);
    for (int part = lane_index(); part < call.n_splits; part += kWarp) {
        held = held + call.work.partials[call.part_index(head, part)];
    }
    const float log_mass = held.over_warp().log_sum();
    if (lane_index() == 0) {
        query.offset = offset;
        query.unit   = 2.0f * unit;
        query.zero   = log_mass + kLeastShare;
    }
}

// Of this thread's row. Each warp works out the logit of the block's mean for itself, which spares a barrier.
__device__ __forceinline__ float grade_of(const Call & call, const Patch & patch, int head, const CodedQuery & query) {
    const Shape & s = call.p.shape;

    float centre = 0.0f;
    int   sum    = 0;
#pragma unroll 4
    for (int word = 0; word < ceil_div(s.d_k, kWarp); ++word) {
        if (const int channel = word * kWarp + lane_index(); channel < s.d_k) {
            centre += call.p.query(0, head)[channel] * patch.mean(channel);
        }
        const uint32_t code = patch.code(word, thread_index());
#pragma unroll
        for (int plane = 0; plane < kPlanes; ++plane) {
            sum += __popc(code & query.planes[word][plane]) * (plane < kPlanes - 1 ? 1 << plane : -(1 << plane));
        }
    }
    const float guess = s.scale * lanes_sum(centre) + query.offset + query.unit * float(sum);
    return kGradesPerNat * (capped(guess, s.softcap) - query.zero) + 0.5f;
}

// Whether the step would not read the row anyway.
__device__ __forceinline__ bool is_unread(const Call & call, int row) {
    const Step & step = *call.p.step;
    if (row < step.selector.n_sink || row >= step.recent_start ||
        call.held(kv_head())[row / kWarp] >> row % kWarp & 1) {
        return false;
    }
    int low = 0;
    for (int high = step.n_echo; low < high;) {
        const int middle = (low + high) / 2;
        step.echo[middle] < row ? low = middle + 1 : high = middle;
    }
    return low == step.n_echo || step.echo[low] != row;
}

// A row's grade is the best of those that its KV head's queries give it. They take turns, kWarps at a time.
__global__ void __launch_bounds__(kCodeRows, 4) grade(const Call call) {
    if (!call.scouts()) {
        return;
    }
    if (call.is_slow()) {
        return update_codes(call, kv_head(), split() * kWarps + warp_index(), call.n_splits * kWarps);
    }
    Shared &  block = shared<Shared>();
    const int group = call.p.shape.group();
    uint8_t * mine  = call.work.grades_of(kv_head()) + thread_index();

    block.counts[thread_index()] = 0;
    for (int done = 0; done < group; done += kWarps) {
        const int first = kv_head() * group + done, n = min(group - done, kWarps);
        if (warp_index() < n) {
            code_query(call, first + warp_index(), block.queries[warp_index()]);
        }
        __syncthreads();

        for (int i = split(); i < count_blocks(call); i += call.n_splits) {
            const Patch patch(call, i, kv_head());

            float best = done ? float(mine[i * kCodeRows]) : 0.0f;
            for (int j = 0; j < n; ++j) {
                best = fmaxf(best, grade_of(call, patch, first + j, block.queries[j])); // passes over a NaN
            }
            const int grade = is_unread(call, i * kCodeRows + thread_index()) ? int(fminf(best, kGrades - 1.0f)) : 0;
            mine[i * kCodeRows] = uint8_t(grade);
            if (grade > 0 && done + n == group) {
                atomicAdd(&block.counts[grade], 1);
            }
        }
        __syncthreads();
    }
    if (const int count = block.counts[thread_index()]) {
        atomicAdd(&call.work.counts[thread_index()], count);
    }
}

// The grade with about the layer's quota of rows above it. Grade 0 is never above it, and the highest always.
__device__ __forceinline__ int choose_bar(const Call & call) {
    constexpr int kMine = kGrades / kWarp;

    const int   top    = kGrades - 1 - lane_index() * kMine; // this lane's grades go down from here
    const int * counts = call.work.counts;
    const float quota  = float(call.p.step->selector.n_scout) * float(call.p.shape.n_head_kv);

    int in_mine = 0;
    for (int i = 0; i < kMine; ++i) {
        in_mine += counts[top - i];
    }
    int n_above = lanes_prefix(in_mine) - in_mine, bar = 0;
    for (int grade = top; grade > top - kMine; n_above += counts[grade--]) {
        bar = float(n_above) + 0.5f * float(counts[grade]) > quota ? max(bar, min(grade, kGrades - 2)) : bar;
    }
    return int(lanes_max(float(bar)));
}

// One warp lists a split's rows, in order. A lane has eight of a block's, which are a byte of the bitmap.
__global__ void __launch_bounds__(kWarp) find(const Call call) {
    if (!call.scouts()) {
        return;
    }
    if (call.is_slow()) {
        return update_scales(call, kv_head(), split() * kWarp + lane_index(), call.n_splits * kWarp);
    }
    const int bar    = choose_bar(call);
    int32_t * list   = call.found_rows(kv_head(), split());
    auto *    bitmap = reinterpret_cast<uint8_t *>(call.state.scout.found + kv_head() * call.state.scout.n_words);

    int n_found = 0;
    for (int block = split(); block < count_blocks(call); block += call.n_splits) {
        const int   byte  = block * kWarp + lane_index();
        const uint2 eight = __ldg(reinterpret_cast<const uint2 *>(call.work.grades_of(kv_head())) + byte);

        uint32_t bits = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            bits |= uint32_t(int((i < 4 ? eight.x : eight.y) >> i % 4 * 8 & 0xFF) > bar) << i;
        }
        bitmap[byte] = uint8_t(bits);

        const int to_mine = lanes_prefix(__popc(bits));
        for (int at = n_found + to_mine - __popc(bits); bits; bits &= bits - 1) {
            list[at++] = 8 * byte + __ffs(int(bits)) - 1;
        }
        n_found += __shfl_sync(kAllLanes, to_mine, kWarp - 1);
    }
    if (lane_index() == 0) {
        call.work.n_found[kv_head() * call.n_splits + split()] = n_found;
    }
}

} // namespace

cudaError_t launch_scout(const Call & call, cudaStream_t stream) {
    if (!call.p.shape.has_codes) {
        return cudaSuccess;
    }
    const dim3  grid(call.p.shape.n_head_kv, call.n_splits);
    cudaError_t error = launch<Shared>(grade, grid, kCodeRows, call, stream);
    error             = error != cudaSuccess ? error : launch<char>(find, grid, kWarp, call, stream);
    return error != cudaSuccess ? error : launch_sweep_found(call, stream);
}

} // namespace sfi::cuda
