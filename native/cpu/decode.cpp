// A step is bound by memory, so the threads split the rows rather than the heads: each share of the cache is walked
// once, in memory order, for all heads, and the shares are merged at the end.
//
// The fast steps of a draft go through each phase together. Each does the arithmetic that it would do alone, in the
// same order.
#include "decode.h"

#include "codes.h"
#include "pack.h"
#include "peaks.h"
#include "queries.h"
#include "scout.h"
#include "select.h"
#include "softmax.h"
#include "walk.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace sfi::cpu {

using namespace simd;

namespace {

// One thread's scratch for a step. A KV head's queries are consecutive: probe by probe, and head by head within a
// probe.
struct Scratch {
    float * floats;  // [n_head * probes][d_k]
    Term *  terms;   // the same, for quantized keys
    float * unit;    // [n_head * probes]
    float * logits;  // [n_head * probes][kTileRows]
    float * weights; // [n_head][kTileRows]

    // Steps take turns at a tile, so they share the last two.
    Scratch(const Shape & s, int n_probes, int step, Arena & arena) {
        const size_t n_queries = size_t(s.n_head) * n_probes, before = step * n_queries;

        floats  = arena.take<float>(s.n_tokens * n_queries * s.d_k, before * s.d_k);
        terms   = arena.take<Term>(s.n_tokens * n_queries * s.d_k, before * s.d_k);
        unit    = arena.take<float>(s.n_tokens * n_queries, before);
        logits  = arena.take<float>(n_queries * kTileRows);
        weights = arena.take<float>(size_t(s.n_head) * kTileRows);
    }

    static size_t size(const Shape & s, int n_probes) {
        Arena         arena(nullptr);
        const Scratch scratch(s, n_probes, 0, arena);
        return arena.size();
    }
};

// A thread's rows come in up to this many shares, each of at least kShareRows rows.
constexpr int kMaxShares = 8;
constexpr int kShareRows = 512;

struct StepWork {
    Partials  partials;
    Peaks     peaks;
    ScoutWork scout;

    StepWork(const Shape & s, int n_threads, int n_shares, Arena & arena) :
        partials(s, n_shares, arena),
        peaks(s, n_shares, arena),
        scout(s, n_threads, arena) {}
};

struct Work {
    JobQueue                  queue;
    size_t                    scratch_size;
    char *                    scratch; // [n_threads]
    std::optional<StepWork>   steps[SFI_MAX_STEPS];
    std::optional<SelectWork> select; // for a step alone
    std::optional<PackWork>   pack;

    Work(const Shape & s, int n_threads, int n_shares, int n_probes, Arena & arena) :
        queue(arena),
        scratch_size(Scratch::size(s, n_probes)),
        scratch(arena.take<char>(n_threads * scratch_size)) {
        for (int i = 0; i < s.n_tokens; ++i) {
            steps[i].emplace(s.with_tokens(1), n_threads, n_shares, arena);
        }
        if (s.n_tokens == 1) {
            select.emplace(s, n_probes, arena);
            pack.emplace(s, arena);
        }
    }
};

// One thread's part in one step's softmax.
class Pass {
  public:
    Pass(const Params & p, const Work & work, const StepWork & step, const Scratch & scratch) :
        p_(p),
        s_(p_.shape),
        work_(work),
        partials_(step.partials),
        peaks_(step.peaks),
        scratch_(scratch),
        state_(p.shape, p.state),
        group_(s_.group()),
        n_queries_(group_ * count_probes(p)) {
        prepare_queries();
    }

    const Params & params() const { return p_; }

    // To that share's partial softmax.
    void add(const Tile & t, int share) const {
        score(t);
        if (p_.kind() == SFI_STEP_SLOW) {
            keep_for_selector(t);
        }
        hide(t);
        if (watches(p_)) {
            watch(t, share);
        }
        for (int head = t.heads.begin * group_; head < t.heads.end * group_; ++head) {
            weigh(t.n_padded, share, head);
        }
        with_block_type(s_.type_v, [&](auto tag) {
            using Block = typename decltype(tag)::type;
            (t.is_warm ? add_tile<Block, true> : add_tile<Block, false>)(s_, t.heads, t.v, scratch_.weights,
                                                                         partials_.values(share, 0));
        });
    }

  private:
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

    void score(const Tile & t) const {
        with_block_type(s_.type_k, [&](auto tag) {
            score_tile<typename decltype(tag)::type>(s_, t.heads, t.k, {scratch_.floats, scratch_.terms, n_queries_},
                                                     scratch_.logits);
        });
        if (s_.type_k == KvType::f16 && s_.softcap == 0.0f) {
            return;
        }
        for (int query = t.heads.begin * n_queries_; query < t.heads.end * n_queries_; ++query) {
            const Vec unit = splat(s_.type_k == KvType::f16 ? 1.0f : scratch_.unit[query]);
            for (float *x = logits_of(query), *end = x + t.n_padded; x < end; x += kLanes) {
                const Vec logit = mul(load(x), unit);
                store(x, s_.softcap == 0.0f ? logit : softcap(logit, s_.softcap));
            }
        }
    }

    // Copies the logits out in row order. A slow step's rows are one run, so a stream's are consecutive.
    void keep_for_selector(const Tile & t) const {
        for (int stream = 0; stream < kStreams; ++stream) {
            int n = 0;
            for (; stream + n * kStreams < t.k.n && t.row[stream + n * kStreams] != Tile::kNoRow; ++n) {}

            for (int head = 0; head < s_.n_head_kv && n > 0; ++head) {
                for (int j = 0; j < n_queries_; ++j) {
                    const float * in  = logits_of(head * n_queries_ + j) + stream;
                    float *       out = work_.select->logits(head) + j * work_.select->stride() + t.row[stream];
                    for (int i = 0; i < n; ++i) {
                        out[i] = in[i * kStreams];
                    }
                }
                for (int i = 0; p_.step->selector.refine && i < n; ++i) {
                    float key[kMaxHeadSize];
                    read_row(s_.type_k, t.k.at[stream + i * kStreams] + head * s_.k_bytes(), s_.d_k, key);
                    work_.select->key_norms(head)[t.row[stream] + i] = squared_norm(key, s_.d_k);
                }
            }
        }
    }

    // Takes out padding, masked rows, and the echo rows that a KV head also holds among its packed ones.
    void hide(const Tile & t) const {
        for (int i = 0; i < t.n_padded; ++i) {
            const bool from_all = t.row[i] == Tile::kNoRow || (p_.mask && p_.mask[t.row[i]] != 0);
            for (int head = t.heads.begin; (from_all || t.is_echo[i]) && head < t.heads.end; ++head) {
                if (from_all || state_.holds(head, t.row[i])) {
                    for (int j = 0; j < group_; ++j) {
                        logits_of(head * n_queries_ + j)[i] = kMasked;
                    }
                }
            }
        }
    }

    void watch(const Tile & t, int share) const {
        std::optional<WatchedRows> rows;
        for (int head = t.heads.begin; head < t.heads.end; ++head) {
            if (!rows || t.is_packed) {
                rows.emplace(*p_.step, t, t.is_packed ? state_.slots + size_t(head) * s_.max_selected : nullptr);
            }
            for (int j = 0; j < group_; ++j) {
                peaks_.add(share, head * group_ + j, logits_of(head * n_queries_ + j), *rows);
            }
        }
    }

    // The online softmax: a tile's logits become weights under the query's running maximum.
    void weigh(int n, int share, int head) const {
        const float * logits      = own_logits(head);
        float *       weights     = scratch_.weights + head * kTileRows;
        float &       running_max = partials_.max(share, head);
        float &       mass        = partials_.mass(share, head);

        Vec top = load(logits);
        for (int i = kLanes; i < n; i += kLanes) {
            top = max(top, load(logits + i));
        }
        if (greater_bits(top, splat(running_max))) {
            const float new_max = largest(top);
            const Vec   shrink  = exp(splat(running_max - new_max));
            float *     values  = partials_.values(share, head);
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
            total = simd::add(total, weight);
        }
        mass += sum(total);
    }

    const Params     p_;
    const Shape &    s_;
    const Work &     work_;
    const Partials & partials_;
    const Peaks &    peaks_;
    const Scratch    scratch_;
    const LayerState state_;
    const int        group_;
    const int        n_queries_; // for each KV head
};

// It is the same for all fast steps after a slow one.
int count_shares(const Params & p, const RowList & cached, int n_threads) {
    const int n_rows = p.kind() == SFI_STEP_FAST ? p.step->n_held + p.step->selector.n_recent : cached.size();
    return n_threads * std::clamp(n_rows / (kShareRows * n_threads), 1, kMaxShares);
}

using Passes = std::optional<Pass>[SFI_MAX_STEPS];

void read_scouted_rows(const Passes & passes, int n_steps, const Team & team, const Work & work) {
    std::optional<Scout> scouts[SFI_MAX_STEPS];
    for (int i = 0; i < n_steps; ++i) {
        scouts[i].emplace(passes[i]->params(), team, work.steps[i]->scout);
    }
    const auto phase = [&](auto f) {
        for (int i = 0; i < n_steps; ++i) {
            f(*scouts[i], i);
        }
        team.sync();
    };
    phase([&](Scout & scout, int i) { scout.code_queries(work.steps[i]->partials); });
    phase([&](Scout & scout, int) { scout.survey_blocks(); });
    phase([&](Scout & scout, int) { scout.grade_rows(); });
    phase([&](Scout & scout, int i) {
        scout.find([&](int head, const int32_t * rows, int n) {
            gather(passes[i]->params(), head, rows, n, [&](const Tile & tile) { passes[i]->add(tile, team.ith); });
        });
    });
    for (int i = 0; i < n_steps; ++i) {
        scouts[i]->count();
    }
}

} // namespace

size_t decode_work_size(const Shape & shape, int n_threads) {
    Arena      arena(nullptr);
    const Work work(shape, n_threads, n_threads * kMaxShares,
                    shape.n_tokens == 1 && shape.max_selected ? kMaxProbes : 1, arena);
    return arena.size();
}

void decode(const Params & p, const Team & team, void * memory) {
    const Shape & s = p.shape;

    RowList cached[SFI_MAX_STEPS] = {};
    for (int i = 0; i < s.n_tokens; ++i) {
        cached[i] = cache_rows(p.part(i, 1));
    }
    const int n_shares = count_shares(p, cached[0], team.nth);

    Arena      arena(memory);
    const Work work(s, team.nth, n_shares, count_probes(p), arena);

    Passes passes;
    for (int i = 0; i < s.n_tokens; ++i) {
        Arena mine(work.scratch + team.ith * work.scratch_size);
        passes[i].emplace(p.part(i, 1), work, *work.steps[i], Scratch(s, count_probes(p), i, mine));
    }
    const auto read = [&](int share) {
        for (int i = 0; i < s.n_tokens; ++i) {
            work.steps[i]->partials.clear(share);
            work.steps[i]->peaks.clear(share);
            walk(s, cached[i], share, n_shares, i > 0, [&](const Tile & tile) { passes[i]->add(tile, share); });
        }
        if (p.kind() == SFI_STEP_FAST) {
            walk(s, packed_rows(p), share, n_shares, s.n_tokens > 1, [&](const Tile & tile) {
                std::for_each(passes, passes + s.n_tokens, [&](const auto & pass) { pass->add(tile, share); });
            });
        }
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
        read_scouted_rows(passes, s.n_tokens, team, work);
    }
    for (int i = 0; i < s.n_tokens; ++i) {
        const StepWork & step = *work.steps[i];
        step.partials.merge(passes[i]->params(), team);
        if (watches(passes[i]->params())) {
            step.peaks.merge(passes[i]->params(), team, step.partials);
        }
    }

    if (p.kind() == SFI_STEP_SLOW) {
        if (scouts(p)) {
            update_codes(p, team);
        }
        select(p, team, *work.select);
        pack(p, team, *work.select, *work.pack);
        if (scouts(p)) {
            prepare_scout(p, team, *work.select, work.steps[0]->partials);
        }
    }
}

} // namespace sfi::cpu
