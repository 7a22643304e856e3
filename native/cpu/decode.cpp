// A step is bound by memory, so the threads split the rows rather than the heads: each share of the cache is walked
// once, in memory order, for all heads, and the shares are merged at the end.
#include "decode.h"

#include "codes.h"
#include "mask.h"
#include "pack.h"
#include "queries.h"
#include "scout.h"
#include "select.h"
#include "softmax.h"
#include "tile.h"

#include <algorithm>
#include <cmath>

namespace sfi::cpu {

using namespace simd;

namespace {

// Rows of K and V as one list: sink, echo, then a run. Only a fast step's rows in the cache have the first two.
struct RowList {
    const char * k;
    size_t       k_stride;
    const char * v;
    size_t       v_stride;

    Range           run;
    int             n_sink = 0;
    int             n_echo = 0;
    const int32_t * echo   = nullptr;

    int size() const { return n_sink + n_echo + run.size(); }

    bool is_echo(int i) const { return i >= n_sink && i < n_sink + n_echo; }

    int operator[](int i) const {
        return i >= n_sink + n_echo ? run.begin + i - n_sink - n_echo : i >= n_sink ? echo[i - n_sink] : i;
    }
};

RowList cache_rows(const Params & p) {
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

RowList packed_rows(const Params & p) {
    const Shape &    s = p.shape;
    const LayerState state(s, p.state);
    return {state.k, s.n_head_kv * s.k_bytes(), state.v, s.n_head_kv * s.v_bytes(), {0, p.step->n_held}};
}

// One thread's scratch. A KV head's queries are consecutive: probe by probe, and head by head within a probe.
struct Scratch {
    float * floats;  // [n_head * probes][d_k]
    Term *  terms;   // the same, for quantized keys
    float * unit;    // [n_head * probes]
    float * logits;  // [n_head * probes][kTileRows]
    float * weights; // [n_head][kTileRows]

    Scratch(const Shape & s, Arena & arena) {
        const size_t n_queries = size_t(s.n_head) * (s.max_selected ? kMaxProbes : 1);

        floats  = arena.take<float>(n_queries * s.d_k);
        terms   = arena.take<Term>(n_queries * s.d_k);
        unit    = arena.take<float>(n_queries);
        logits  = arena.take<float>(n_queries * kTileRows);
        weights = arena.take<float>(size_t(s.n_head) * kTileRows);
    }

    static size_t size(const Shape & s) {
        Arena         arena(nullptr);
        const Scratch scratch(s, arena);
        return arena.size();
    }
};

// A thread's rows come in up to this many shares, each of at least kShareRows rows.
constexpr int kMaxShares = 8;
constexpr int kShareRows = 512;

struct Work {
    JobQueue   queue;
    Partials   partials;
    char *     scratch; // [n_threads]
    SelectWork select;
    PackWork   pack;
    ScoutWork  scout;

    Work(const Shape & s, int n_threads, int n_shares, int n_probes, Arena & arena) :
        queue(arena),
        partials(s, n_shares, arena),
        scratch(arena.take<char>(n_threads * Scratch::size(s))),
        select(s, n_probes, arena),
        pack(s, arena),
        scout(s, n_threads, arena) {}
};

// One thread's pass over the shares that it takes.
class Pass {
  public:
    Pass(const Params & p, const Work & work, const Scratch & scratch) :
        p_(p),
        s_(p.shape),
        work_(work),
        scratch_(scratch),
        state_(p.shape, p.state),
        group_(s_.group()),
        n_queries_(group_ * count_probes(p)) {
        prepare_queries();
    }

    // Adds a share of the rows to that share's partial softmax.
    void read(const RowList & rows, int share, int n_shares) {
        const Range mine = part_of(rows.size(), share, n_shares);

        // Long streams get an odd length, so that they do not all fall into the same cache sets.
        constexpr int kDeep  = kTileRows / kStreams;
        int           length = ceil_div(mine.size(), kStreams);
        length |= length > kDeep;

        heads_ = {0, s_.n_head_kv};
        for (int depth = 0; depth < length; depth += kDeep) {
            k_.n = v_.n = std::min(kDeep, length - depth) * kStreams;
            n_padded_   = round_up(k_.n, kLanes);
            for (int i = 0; i < n_padded_; ++i) {
                const int index = mine.begin + i % kStreams * length + depth + i / kStreams;
                const int row   = rows[std::min(index, mine.end - 1)];

                k_.at[i]    = rows.k + row * rows.k_stride;
                v_.at[i]    = rows.v + row * rows.v_stride;
                k_.next[i]  = ahead(k_.at[i], 1024); // hardware prefetchers stop at page ends
                v_.next[i]  = ahead(v_.at[i], 1024);
                row_[i]     = i < k_.n && index < mine.end ? row : kNoRow;
                is_echo_[i] = rows.is_echo(index);
            }
            add_tile_to(share);
        }
    }

    // The same for scattered rows of one KV head. Each is fetched while earlier ones are read.
    void gather(int head, const int32_t * rows, int n, int share) {
        constexpr int kAhead = 16;

        heads_ = {head, head + 1};
        for (int i = 0; i < std::min(n, kAhead); ++i) {
            prefetch_bytes(p_.k + rows[i] * p_.k_stride + head * s_.k_bytes(), s_.k_bytes());
            prefetch_bytes(p_.v + rows[i] * p_.v_stride + head * s_.v_bytes(), s_.v_bytes());
        }
        for (int first = 0; first < n; first += kTileRows) {
            k_.n = v_.n = round_up(std::min(kTileRows, n - first), kStreams);
            n_padded_   = round_up(k_.n, kLanes);
            for (int i = 0; i < n_padded_; ++i) {
                const int row = rows[std::min(first + i, n - 1)], later = rows[std::min(first + i + kAhead, n - 1)];

                k_.at[i]    = p_.k + row * p_.k_stride;
                v_.at[i]    = p_.v + row * p_.v_stride;
                k_.next[i]  = p_.k + later * p_.k_stride;
                v_.next[i]  = p_.v + later * p_.v_stride;
                row_[i]     = first + i < n ? row : kNoRow;
                is_echo_[i] = false;
            }
            add_tile_to(share);
        }
    }

  private:
    static constexpr int kNoRow = -1; // an entry that only pads a tile

    void add_tile_to(int share) {
        score();
        if (p_.kind() == SFI_STEP_SLOW) {
            keep_for_selector();
        }
        hide();
        for (int head = heads_.begin * group_; head < heads_.end * group_; ++head) {
            weigh(share, head);
        }
        with_block_type(s_.type_v, [&](auto tag) {
            add_tile<typename decltype(tag)::type>(s_, heads_, v_, scratch_.weights, work_.partials.values(share, 0));
        });
    }

    void prepare_queries() {
        for (int j = 0; j < s_.n_head_kv * n_queries_; ++j) {
            const int     head = j / n_queries_ * s_.group() + j % s_.group();
            float *       out  = scratch_.floats + size_t(j) * s_.d_k;
            const float * q    = probe_query(p_, head, j % n_queries_ / s_.group());
            for (int d = 0; d < s_.d_k; d += kLanes) {
                store(out + d, mul(load(q + d), splat(s_.scale)));
            }
            if (s_.type_k != KvType::f16) {
                scratch_.unit[j] = to_terms(out, scratch_.terms + size_t(j) * s_.d_k);
            }
        }
    }

    // 16 bits a value, where ggml's own quantized dot products give the query 8.
    float to_terms(const float * q, Term * out) const {
        Vec top = splat(kTiny);
        for (int d = 0; d < s_.d_k; d += kLanes) {
            top = max(max(load(q + d), sub(zero(), load(q + d))), top);
        }
        const float to_range = kTermRange / largest(top);
        for (int d = 0; d < s_.d_k; ++d) {
            const float x = q[d] * to_range;
            out[d]        = Term(kDepth == 1 ? x : x + std::copysign(0.5f, x));
        }
        return 1.0f / to_range;
    }

    float * logits_of(int query) const { return scratch_.logits + query * kTileRows; }

    // Of a query head's own query, which is its first probe.
    float * own_logits(int head) const { return logits_of(head / group_ * n_queries_ + head % group_); }

    void score() {
        with_block_type(s_.type_k, [&](auto tag) {
            score_tile<typename decltype(tag)::type>(s_, heads_, k_, {scratch_.floats, scratch_.terms, n_queries_},
                                                     scratch_.logits);
        });
        if (s_.type_k == KvType::f16 && s_.softcap == 0.0f) {
            return;
        }
        for (int query = heads_.begin * n_queries_; query < heads_.end * n_queries_; ++query) {
            const Vec unit = splat(s_.type_k == KvType::f16 ? 1.0f : scratch_.unit[query]);
            for (float *x = logits_of(query), *end = x + n_padded_; x < end; x += kLanes) {
                const Vec logit = mul(load(x), unit);
                store(x, s_.softcap == 0.0f ? logit : softcap(logit, s_.softcap));
            }
        }
    }

    // Copies the logits out in row order. A slow step's rows are one run, so a stream's are consecutive.
    void keep_for_selector() const {
        for (int stream = 0; stream < kStreams; ++stream) {
            int n = 0;
            for (; stream + n * kStreams < k_.n && row_[stream + n * kStreams] != kNoRow; ++n) {}

            for (int head = 0; head < s_.n_head_kv && n > 0; ++head) {
                for (int j = 0; j < n_queries_; ++j) {
                    const float * in  = logits_of(head * n_queries_ + j) + stream;
                    float *       out = work_.select.logits(head) + j * work_.select.stride() + row_[stream];
                    for (int i = 0; i < n; ++i) {
                        out[i] = in[i * kStreams];
                    }
                }
                for (int i = 0; p_.step->selector.refine && i < n; ++i) {
                    float key[kMaxHeadSize];
                    read_row(s_.type_k, k_.at[stream + i * kStreams] + head * s_.k_bytes(), s_.d_k, key);
                    work_.select.key_norms(head)[row_[stream] + i] = squared_norm(key, s_.d_k);
                }
            }
        }
    }

    // Takes out padding, masked rows, and the echo rows that a KV head also holds among its packed ones.
    void hide() const {
        for (int i = 0; i < n_padded_; ++i) {
            const bool from_all = row_[i] == kNoRow || (p_.mask && p_.mask[row_[i]] != 0);
            for (int head = heads_.begin; (from_all || is_echo_[i]) && head < heads_.end; ++head) {
                if (from_all || state_.holds(head, row_[i])) {
                    for (int j = 0; j < group_; ++j) {
                        logits_of(head * n_queries_ + j)[i] = kMasked;
                    }
                }
            }
        }
    }

    // The online softmax: a tile's logits become weights under the query's running maximum.
    void weigh(int share, int head) const {
        const float * logits      = own_logits(head);
        float *       weights     = scratch_.weights + head * kTileRows;
        float &       running_max = work_.partials.max(share, head);
        float &       mass        = work_.partials.mass(share, head);
        const int     n           = n_padded_;

        Vec top = load(logits);
        for (int i = kLanes; i < n; i += kLanes) {
            top = max(top, load(logits + i));
        }
        if (greater_bits(top, splat(running_max))) {
            const float new_max = largest(top);
            const Vec   shrink  = exp(splat(running_max - new_max));
            float *     values  = work_.partials.values(share, head);
            for (int d = 0; d < s_.d_v; d += kLanes) {
                store(values + d, mul(load(values + d), shrink));
            }
            mass *= largest(shrink);
            running_max = new_max;
        }

        const Vec shift = splat(running_max);
        Vec       total = zero();
        for (int i = 0; i < n; i += kLanes) {
            const Vec weight = exp(sub(load(logits + i), shift));
            store(weights + i, weight);
            total = add(total, weight);
        }
        mass += sum(total);
    }

    const Params &   p_;
    const Shape &    s_;
    const Work &     work_;
    const Scratch &  scratch_;
    const LayerState state_;
    const int        group_;
    const int        n_queries_; // for each KV head

    // The current tile.
    Range    heads_{}; // KV heads
    TileRows k_;
    TileRows v_;
    int      n_padded_; // entries, in whole vectors
    int      row_[kTileRows];
    bool     is_echo_[kTileRows];
};

} // namespace

size_t decode_work_size(const Shape & shape, int n_threads) {
    Arena      arena(nullptr);
    const Work work(shape, n_threads, n_threads * kMaxShares, kMaxProbes, arena);
    return arena.size();
}

void decode(const Params & p, const Team & team, void * memory) {
    const RowList cached   = cache_rows(p);
    const RowList packed   = p.kind() == SFI_STEP_FAST ? packed_rows(p) : RowList{};
    const int     n_rows   = cached.size() + packed.size();
    const int     n_shares = team.nth * std::clamp(n_rows / (kShareRows * team.nth), 1, kMaxShares);

    Arena         arena(memory);
    const Work    work(p.shape, team.nth, n_shares, count_probes(p), arena);
    Arena         mine(work.scratch + team.ith * Scratch::size(p.shape));
    const Scratch scratch(p.shape, mine);

    Pass       pass(p, work, scratch);
    const auto read = [&](int share) {
        work.partials.clear(share);
        pass.read(cached, share, n_shares);
        pass.read(packed, share, n_shares);
    };
    if (n_shares == team.nth) {
        read(team.ith); // a short step is spared a barrier
    } else {
        work.queue.open(team);
        team.sync();
        work.queue.run(team, n_shares, read);
    }

    team.sync();
    if (scouts(p) && p.kind() == SFI_STEP_FAST) {
        Scout scout(p, team, work.scout);
        scout.find(work.partials, [&](int head, const int32_t * rows, int n) { pass.gather(head, rows, n, team.ith); });
        team.sync();
        scout.count();
    }
    work.partials.merge(p, team);

    if (p.kind() == SFI_STEP_SLOW) {
        if (scouts(p)) {
            update_codes(p, team);
        }
        select(p, team, work.select);
        pack(p, team, work.select, work.pack);
        if (scouts(p)) {
            prepare_scout(p, team, work.select, work.partials);
        }
    }
}

} // namespace sfi::cpu
