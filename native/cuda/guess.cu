// The scout's first pass: every candidate's logit, as its code tells it. A warp has a patch to itself, which on a slow
// step it first codes if that is due. Four channels meet a query in one product of bytes.
#include "codes.cuh"

namespace sfi::cuda {

namespace {

constexpr int kWarps   = 2;
constexpr int kQueries = 4; // that share the unpacking

// A query against a patch: a row's logit is about centre + its size * (unit * (weights . its levels) + offset).
struct CodedQuery {
    uint4 weights[kMaxHeadSize / kWordChannels];
    float centre;
    float unit;
    float offset;
    float doubt;
};

struct Shared {
    CodedQuery queries[kWarps][kQueries];
};

__device__ __forceinline__ void code_query(const Shape & s, const float * q, const Patch & patch, CodedQuery & query) {
    float top = 1e-30f, centre = 0.0f, squares = 0.0f, total = 0.0f;
#pragma unroll 4
    for (int d = lane_index(); d < s.d_k; d += kWarp) {
        const float weight = q[d] * to_float(patch.spread[d]);

        top = fmaxf(top, fabsf(weight));
        centre += q[d] * to_float(patch.mean[d]);
        squares += weight * weight;
    }
    const float most = float(max_weight(s.d_k)), size = lanes_max(top) / most;
#pragma unroll 4
    for (int d = lane_index(); d < s.d_k; d += kWarp) {
        const float whole = rintf(fmaxf(q[d] * to_float(patch.spread[d]) / size, -most)); // never NaN

        reinterpret_cast<int8_t *>(query.weights)[d] = int8_t(whole);
        total += whole;
    }
    centre = lanes_sum(centre), squares = lanes_sum(squares), total = lanes_sum(total);
    if (lane_index() == 0) {
        query.centre = s.scale * centre;
        query.unit   = s.scale * size;
        query.offset = -kMiddleLevel * total * query.unit;
        query.doubt  = kDoubt * s.scale * sqrtf(squares);
    }
}

__device__ __forceinline__ void multiply(const Patch & patch, int d_k, const CodedQuery * queries, int n,
                                         int (&sums)[kQueries][kRun]) {
#pragma unroll 2
    for (int word = 0; word < d_k / kWordChannels; ++word) {
        const uint4 *  at  = reinterpret_cast<const uint4 *>(words_of(patch, word));
        const uint4    low = at[0], high = at[1];
        const uint32_t codes[kRun] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int j = 0; j < kQueries; ++j) {
            const uint4    all        = j < n ? queries[j].weights[word] : uint4{};
            const uint32_t weights[4] = {all.x, all.y, all.z, all.w};
#pragma unroll
            for (int i = 0; i < 4 * kRun; ++i) {
                sums[j][i / 4] = dot_bytes(codes[i / 4] >> i % 4 * 2 & 0x03030303, weights[i % 4], sums[j][i / 4]);
            }
        }
    }
}

// A bit for each of this lane's rows that the step reads anyway, or that is no row. A slow step checks the scout alone.
__device__ __forceinline__ uint32_t hidden_rows(const Call & call, int kv_head, int block) {
    const Step & step  = *call.p.step;
    const int    first = block * kCodeRows + lane_index() * kRun;
    const auto   below = [&](int row) { return (1u << min(max(row - first, 0), kRun)) - 1; };

    uint32_t bits = below(step.selector.n_sink) | ~below(step.recent_start);
    if (call.is_slow()) {
        return bits;
    }
    if (step.n_held > 0 && first < step.recent_start) {
        bits |= call.held(kv_head)[first / kWarp] >> first % kWarp;
    }
    int low = 0;
    for (int high = step.n_echo; low < high;) {
        const int middle = (low + high) / 2;
        step.echo[middle] < first ? low = middle + 1 : high = middle;
    }
    for (; low < step.n_echo && step.echo[low] < first + kRun; ++low) {
        bits |= 1u << (step.echo[low] - first);
    }
    return bits;
}

__device__ __forceinline__ void weigh(const Call & call, int head, int block, const CodedQuery & query,
                                      const int (&sums)[kRun], const float (&sizes)[kRun], uint32_t hidden) {
    float x[kRun], top = Softmax::empty().max, mass = 0.0f;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
        const float logit = query.centre + sizes[i] * (query.unit * float(sums[i]) + query.offset);

        x[i] = hidden >> i & 1 ? kMasked : fmaxf(capped(logit, call.p.shape.softcap), kMasked); // never NaN
        top  = fmaxf(top, x[i]);
    }
    top = lanes_max(top);

    const bool ranks_rows = !(query.doubt > kMostDoubt);
#pragma unroll
    for (float & weight : x) {
        mass += weight = ranks_rows ? __expf(weight - top) : float(weight > kMasked);
    }
    store_run(call.work.weights_of(head, block), x);

    mass = lanes_sum(mass);
    if (lane_index() == 0) {
        call.work.guess_of(head, block) = ranks_rows ? Guess{{top, mass}, top + query.doubt, kMasked}
                                                     : Guess{Softmax::empty(), top + 2.0f * query.doubt, kMasked};
    }
}

// The patches are in memory order.
__global__ void __launch_bounds__(kWarps * kWarp, 8) guess(const Call call) {
    const Params & p       = call.p;
    const Shape &  s       = p.shape;
    const int      index   = int(blockIdx.x) * kWarps + warp_index();
    const int      kv_head = index % s.n_head_kv, block = index / s.n_head_kv;
    if (!p.scouts() || block >= p.step->count_blocks()) {
        return;
    }
    const Patch patch = call.state.scout.patch(s, kv_head, block);
    if (call.is_slow() && block >= p.step->n_coded / kCodeRows) {
        code_patch(p, kv_head, block, patch);
    }
    if (call.is_slow() && index == 0 && lane_index() < kRungs) {
        call.state.scout.ladder[lane_index()] = {}; // the second pass adds to it
    }
    const uint32_t hidden  = hidden_rows(call, kv_head, block);
    CodedQuery *   queries = shared<Shared>().queries[warp_index()];

    float sizes[kRun];
    load_run(patch.sizes, sizes);
    for (int done = 0; done < s.group(); done += kQueries) {
        const int first = kv_head * s.group() + done, n = min(s.group() - done, kQueries);
        for (int j = 0; j < n; ++j) {
            code_query(s, p.query(0, first + j), patch, queries[j]);
        }
        __syncwarp();

        int sums[kQueries][kRun] = {};
        multiply(patch, s.d_k, queries, n, sums);
#pragma unroll
        for (int j = 0; j < kQueries; ++j) {
            if (j < n) {
                weigh(call, first + j, block, queries[j], sums[j], sizes, hidden);
            }
        }
        __syncwarp(); // only for the memory model: the sums above hold the warp together too
    }
}

} // namespace

cudaError_t launch_guess(const Call & call, cudaStream_t stream) {
    const int n_patches = int(call.work.n_blocks) * call.p.shape.n_head_kv;
    return launch<Shared>(guess, dim3(ceil_div(n_patches, kWarps)), kWarps * kWarp, call, stream);
}

} // namespace sfi::cuda
