// The op's contract, for every back end: plain data, and no ggml header.
#pragma once

#include "sfi.h"

#include <cstddef>
#include <cstdint>

#if defined(__CUDACC__)
#define SFI_HOST_DEVICE __host__ __device__
#else
#define SFI_HOST_DEVICE
#endif

namespace sfi {

enum class KvType : int32_t { f16, q8_0, q4_0 };

// Quantized rows are blocks of 32 values behind one f16 scale.
constexpr int kBlock = 32;

SFI_HOST_DEVICE constexpr size_t row_bytes(KvType type, int n_values) {
    const size_t per_block = type == KvType::f16 ? 2 * kBlock : type == KvType::q8_0 ? 2 + kBlock : 2 + kBlock / 2;
    return n_values * per_block / kBlock;
}

constexpr int kMaxHeadSize = 512;

constexpr bool supports_head_size(KvType type, int n) {
    return n > 0 && n <= kMaxHeadSize && n % (type == KvType::f16 ? kBlock / 2 : kBlock) == 0;
}

template <class T> SFI_HOST_DEVICE constexpr T ceil_div(T n, T step) { return (n + step - 1) / step; }
template <class T> SFI_HOST_DEVICE constexpr T round_up(T n, T step) { return ceil_div(n, step) * step; }

// Probes are the queries that a step scores the rows with: its own, then stored ones that only the Selector hears.
constexpr int kMaxProbes = 1 + SFI_MAX_POOL;

// Fixed for a graph node, and stored in its op_params.
struct Shape {
    int32_t n_tokens;
    int32_t n_head;
    int32_t n_head_kv;
    int32_t d_k;
    int32_t d_v;
    KvType  type_k;
    KvType  type_v;
    int32_t n_kv;         // rows in the K and V views: the used ones and some padding
    int32_t n_ctx;        // rows in the whole cache
    int32_t max_selected; // slots for each KV head
    float   scale;
    float   softcap;   // 0: none
    int32_t has_codes; // for the scout

    SFI_HOST_DEVICE int    group() const { return n_head / n_head_kv; }
    SFI_HOST_DEVICE size_t k_bytes() const { return row_bytes(type_k, d_k); }
    SFI_HOST_DEVICE size_t v_bytes() const { return row_bytes(type_v, d_v); }

    // Otherwise the layer only runs dense.
    SFI_HOST_DEVICE bool is_sparse() const { return max_selected > 0 || has_codes; }
    SFI_HOST_DEVICE int  max_probes() const { return max_selected > 0 ? kMaxProbes : 1; }

    Shape with_tokens(int n) const {
        Shape s    = *this;
        s.n_tokens = n;
        return s;
    }
};

// Fast steps from one stored query to the next. Three of them then spread over a usual sentence.
constexpr int kQueryStride = 8;

// A layer stores the prompt's last queries, by position modulo SFI_MAX_POOL, and after them a ring of the reply's. The
// ring has room for a draft's too, so one that is taken back has overwritten none that a slow step will hear.
constexpr int kReplyQueries  = SFI_MAX_QUERIES - 1 + SFI_MAX_STEPS / kQueryStride;
constexpr int kStoredQueries = SFI_MAX_POOL + kReplyQueries;
constexpr int kNotStored     = -1;

// What steps over a full cache need on any back end, give or take the partial softmaxes. A slow one has a float for
// each row, query head and probe, and for the Selector's three arrays. A draft's have an f16 guess each. Layers share
// it.
inline size_t step_scratch_bytes(const Shape & s) {
    const size_t slow  = sizeof(float) * (s.max_probes() + 3),
                 draft = s.has_codes ? sizeof(uint16_t) * SFI_MAX_STEPS : 0;
    return size_t(s.n_ctx) * s.n_head * (slow > draft ? slow : draft);
}

// The scout codes the keys in blocks of rows, with two bits for each channel. In a word of four bytes, channel i is
// bits 2 * (i / 4) and up of byte i % 4, so a shift and a mask give four neighbours.
constexpr int kCodeRows = 256, kWordChannels = 16;

// One step, the same for all layers. It travels in an input tensor, so that one graph serves every kind of step.
// The glue has checked it: n_sink <= echo < recent_start < n_rows, and n_selected fits the candidates and the slots.
struct Step {
    int32_t      kind;
    int32_t      n_rows;       // in the cache, with this step's own
    int32_t      recent_start; // candidates are the rows from selector.n_sink up to here
    int32_t      n_held;       // slots that hold a current row as the step begins; with 0, `held` means nothing
    sfi_selector selector;     // n_pool counts the stored queries that are usable
    int32_t      n_echo;
    int32_t      echo[SFI_MAX_ECHO]; // ascending
    int32_t      reply_query;  // in the ring: where a fast step's goes, or kNotStored; the first that a slow one hears
    int32_t      n_coded;      // rows whose codes are current as a slow step begins, in whole blocks
    int32_t      sparse_begin; // the positions of a batch's tokens that may be read sparsely
    int32_t      sparse_end;
    int32_t      watch_begin; // the rows among which each head's peak is found, on the CPU
    int32_t      watch_end;

    // Those that have a candidate.
    SFI_HOST_DEVICE int count_blocks() const { return ceil_div(recent_start, kCodeRows); }

    // Where the query at `position`, one of this step's, is stored.
    SFI_HOST_DEVICE int store_at(int position) const {
        if (kind == SFI_STEP_DENSE) {
            return position % SFI_MAX_POOL;
        }
        return kind == SFI_STEP_FAST && reply_query != kNotStored ? SFI_MAX_POOL + reply_query : kNotStored;
    }

    // Where probes 1 to selector.n_pool are: a new selection hears the prompt, and a refresh hears the reply.
    SFI_HOST_DEVICE int probe_at(int probe) const {
        return n_held == 0 ? (n_rows - 1 - probe) % SFI_MAX_POOL
                           : SFI_MAX_POOL + (reply_query + probe - 1) % kReplyQueries;
    }
};

// Lays out 64-byte aligned arrays one after another. Over a null base it only measures them.
class Arena {
  public:
    static constexpr size_t kAlign = 64;

    explicit Arena(void * base) : base_(static_cast<char *>(base)) {}

    // Returns the address of element `at`.
    template <class T> T * take(size_t count, size_t at = 0) {
        T * array = base_ ? reinterpret_cast<T *>(base_ + size_) + at : nullptr;
        size_ += round_up(count * sizeof(T), kAlign);
        return array;
    }

    size_t size() const { return size_; }

  private:
    char * base_;
    size_t size_ = 0;
};

// One KV head's part of a block, as the scout sees it. All but the codes are f16.
struct Patch {
    uint16_t * mean;   // [d_k] of the keys
    uint16_t * spread; // [d_k] their standard deviation
    uint16_t * sizes;  // [kCodeRows]
    uint16_t * value;  // [d_v] the mean
    uint8_t *  codes;  // a word for each row and kWordChannels, in an order that suits the back end

    SFI_HOST_DEVICE static size_t count_halves(const Shape & s) { return round_up(2 * s.d_k + kCodeRows + s.d_v, 32); }
    SFI_HOST_DEVICE static size_t bytes(const Shape & s) { return 2 * count_halves(s) + kCodeRows * s.d_k / 4; }

    SFI_HOST_DEVICE Patch(const Shape & s, uint16_t * base) :
        mean(base),
        spread(mean + s.d_k),
        sizes(spread + s.d_k),
        value(sizes + kCodeRows),
        codes(reinterpret_cast<uint8_t *>(base + count_halves(s))) {}
};

// A slow step tries a ladder of bars on its own queries. These are one bar's sums over the layer, in fixed point, so
// that their order does not matter.
struct Rung {
    static constexpr float kOne = 0x1p32f;

    int64_t rows;   // that a fast step would read, on average
    int64_t missed; // of the heads' attention
    int64_t error;  // the variance of their shares

    SFI_HOST_DEVICE Rung operator+(const Rung & other) const {
        return {rows + other.rows, missed + other.missed, error + other.error};
    }
};

constexpr int kRungs = 10;

// What the scout keeps.
struct ScoutState {
    size_t     n_blocks;
    size_t     n_words;
    int64_t *  n_read;    // rows, by all fast steps and KV heads
    Rung *     ladder;    // [kRungs]
    uint64_t * found;     // [n_head_kv][n_words] a bit for each row that the last fast step scouted
    uint16_t * patches;   // [n_blocks][n_head_kv]
    size_t     zeros_end; // in the arena: what follows `ladder` is written before it is read

    ScoutState() = default;

    ScoutState(const Shape & s, Arena & arena) :
        n_blocks(ceil_div(s.n_ctx, kCodeRows)),
        n_words(n_blocks * kCodeRows / 64) {
        n_read    = arena.take<int64_t>(1);
        ladder    = arena.take<Rung>(kRungs);
        zeros_end = arena.size();
        found     = arena.take<uint64_t>(s.n_head_kv * n_words);
        patches   = arena.take<uint16_t>(n_blocks * s.n_head_kv * Patch::bytes(s) / 2);
    }

    SFI_HOST_DEVICE Patch patch(const Shape & s, int kv_head, int block) const {
        return {s, patches + (size_t(block) * s.n_head_kv + kv_head) * (Patch::bytes(s) / 2)};
    }
};

// What a layer keeps between steps, in one tensor beside its K.
struct LayerState {
    size_t     n_words; // of a head's bitmap
    int32_t *  slots;   // [n_head_kv][max_selected] the cache row in each slot, in no order
    uint64_t * held;    // [n_head_kv][n_words] a bit for each cache row that is in a slot
    float *    queries; // [kStoredQueries][n_head][d_k]
    sfi_peak * peaks;   // [SFI_MAX_STEPS][n_head] of the last steps, by position
    char *     k;       // [max_selected][n_head_kv] packed rows, laid out and typed like the cache
    char *     v;
    size_t     queries_offset;
    ScoutState scout{};    // if the shape has codes
    size_t     index_size; // of what has to start as zeros
    size_t     size;

    LayerState(const Shape & s, void * base) : n_words(ceil_div<size_t>(s.n_ctx, 64)) {
        const size_t n_slots = size_t(s.n_head_kv) * s.max_selected;

        Arena arena(base);
        slots          = arena.take<int32_t>(n_slots);
        held           = arena.take<uint64_t>(s.n_head_kv * n_words);
        queries_offset = arena.size();
        queries        = arena.take<float>(size_t(kStoredQueries) * s.n_head * s.d_k);
        peaks          = arena.take<sfi_peak>(size_t(SFI_MAX_STEPS) * s.n_head);
        index_size     = arena.size();
        if (s.has_codes) {
            scout      = ScoutState(s, arena);
            index_size = scout.zeros_end;
        }
        k    = arena.take<char>(n_slots * s.k_bytes());
        v    = arena.take<char>(n_slots * s.v_bytes());
        size = arena.size();
    }

    sfi_peak * peaks_at(const Shape & s, int position) const { return peaks + position % SFI_MAX_STEPS * s.n_head; }

    bool holds(int head, int row) const { return held[head * n_words + row / 64] >> (row % 64) & 1; }
};

// One call of the op. A cache row holds all KV heads, one after another. Strides are in bytes.
struct Params {
    Shape shape;

    const char * q; // [n_tokens][n_head][d_k] f32
    size_t       q_token_stride;
    size_t       q_head_stride;
    const char * k; // [n_kv][n_head_kv][d_k]
    size_t       k_stride;
    const char * v; // [n_kv][n_head_kv][d_v]
    size_t       v_stride;

    // [n_tokens][n_kv] f16, 0 or -inf. Only steps over rows in position order may have none, and only they may be slow
    // or fast. Without a mask, each token has a Step of its own.
    const uint16_t * mask;
    const float *    sink_logits; // [n_head] or null: a logit that joins the softmax and has no value (gpt-oss)
    const Step *     step;        // null, with `state`, in a layer that only runs dense
    void *           state;       // see LayerState
    float *          out;         // [n_tokens][n_head][d_v]

    SFI_HOST_DEVICE int kind() const { return step && !mask ? step->kind : SFI_STEP_DENSE; }

    SFI_HOST_DEVICE bool scouts() const {
        return shape.has_codes && kind() != SFI_STEP_DENSE && step->selector.n_scout > 0;
    }

    SFI_HOST_DEVICE const float * query(int token, int head) const {
        return reinterpret_cast<const float *>(q + token * q_token_stride + head * q_head_stride);
    }

    // The call for `n` of the tokens.
    Params part(int first, int n) const {
        Params p         = *this;
        p.shape.n_tokens = n;
        p.q += first * q_token_stride;
        p.out += size_t(first) * shape.n_head * shape.d_v;
        p.mask = mask ? mask + size_t(first) * shape.n_kv : nullptr;
        p.step = mask ? step : step + first;
        return p;
    }

    SFI_HOST_DEVICE const char * key(int row, int kv_head) const {
        return k + row * k_stride + kv_head * shape.k_bytes();
    }
    SFI_HOST_DEVICE const char * value(int row, int kv_head) const {
        return v + row * v_stride + kv_head * shape.v_bytes();
    }
};

// The sources of a GGML_OP_SFI_ATTN node.
enum Source { kSrcQ, kSrcK, kSrcV, kSrcMask, kSrcSinkLogits, kSrcStep, kSrcState };

} // namespace sfi
