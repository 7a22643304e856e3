// A step is bound by memory, so the threads split the rows rather than the heads: each share of the cache is walked
// once, in memory order, for all heads, and the shares are merged at the end. The threads take their jobs from a queue:
//
//   1. the rows that the step reads anyway, and on a fast step the scout's guesses
//   2. on a fast step, the rows that the scout finds, and its tail
//
// The fast steps of a draft go through each phase together. Each does the arithmetic that it would do alone, in the
// same order.
#include "decode.h"

#include "codes.h"
#include "op/scout.h"
#include "pack.h"
#include "pass.h"
#include "queries.h"
#include "scout.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace sfi::cpu {

namespace {

// A thread's rows come in up to this many shares, each of at least kShareRows rows.
constexpr int kMaxShares = 8;
constexpr int kShareRows = 512;

// A softmax's parts are the shares, then the rows found by each of the scout's parts, and then their tails.
struct StepWork {
    Partials partials;
    Peaks    peaks;
    Guesses  guesses;

    StepWork(const Shape & s, int n_shares, int n_finds, Arena & arena) :
        partials(s, n_shares + 2 * n_finds, arena),
        peaks(s, n_shares + n_finds, arena),
        guesses(s, arena) {}
};

// What each thread adds up for the layer.
struct alignas(Arena::kAlign) Tally {
    int64_t n_found;
    Rung    ladder[kRungs];
};

struct Work {
    JobQueue                  queues[2];
    size_t                    scratch_size;
    char *                    scratch; // [n_threads] a ScoutScratch and a PassScratch
    Tally *                   tallies; // [n_threads]
    std::optional<StepWork>   steps[SFI_MAX_STEPS];
    std::optional<SelectWork> select; // for a step alone
    std::optional<PackWork>   pack;

    Work(const Shape & s, int n_threads, int n_shares, int n_finds, int n_probes, Arena & arena) :
        queues{JobQueue(arena), JobQueue(arena)},
        scratch_size(scratch_size_of(s, n_probes)),
        scratch(arena.take<char>(n_threads * scratch_size)),
        tallies(arena.take<Tally>(n_threads)) {
        for (int i = 0; i < s.n_tokens; ++i) {
            steps[i].emplace(s.with_tokens(1), n_shares, n_finds, arena);
        }
        if (s.n_tokens == 1) {
            select.emplace(s, n_probes, arena);
            pack.emplace(s, arena);
        }
    }

    static size_t scratch_size_of(const Shape & s, int n_probes) {
        Arena              arena(nullptr);
        const ScoutScratch scout(s, arena);
        const PassScratch  pass(s, n_probes, 0, arena);
        return arena.size();
    }
};

// It is the same for all fast steps after a slow one.
int count_shares(const Params & p, int n_threads) {
    const int n_rows = p.kind() == SFI_STEP_FAST ? p.step->n_held + p.step->selector.n_recent : cache_rows(p).size();
    return n_threads * std::clamp(n_rows / (kShareRows * n_threads), 1, kMaxShares);
}

// One thread's part in a step, or in a draft's fast steps.
class Steps {
  public:
    Steps(const Params & p, const Team & team, Arena & arena) :
        p_(p),
        s_(p.shape),
        team_(team),
        state_(s_, p.state),
        n_shares_(count_shares(p.part(0, 1), team.nth)),
        n_parts_(p.scouts() ? count_scout_parts(s_, team.nth) : 0),
        n_finds_(p.kind() == SFI_STEP_FAST ? n_parts_ : 0),
        work_(s_, team.nth, n_shares_, n_finds_, count_probes(p), arena),
        mine_(work_.scratch + team.ith * work_.scratch_size),
        scout_scratch_(s_, mine_),
        tally_(work_.tallies[team.ith] = {}) {
        for (int i = 0; i < s_.n_tokens; ++i) {
            Arena            rest = mine_;
            const StepWork & step = *work_.steps[i];
            cached_[i]            = cache_rows(p.part(i, 1));
            passes_[i].emplace(p.part(i, 1), step.partials, step.peaks, work_.select ? &*work_.select : nullptr,
                               PassScratch(s_, count_probes(p), i, rest));
        }
    }

    void attend() const {
        const int n_jobs = n_finds_ * s_.n_head_kv;
        if (n_shares_ + n_jobs == team_.nth) {
            read(team_.ith); // a short step is spared a barrier
        } else {
            open_queues();
            work_.queues[0].run(team_, n_shares_ + n_jobs,
                                [&](int job) { job < n_shares_ ? read(job) : guess(job - n_shares_); });
        }
        team_.sync();

        if (n_jobs > 0) {
            const float bar = bar_at(choose_rung(state_.scout.ladder, s_, p_.step->selector));
            work_.queues[1].run(team_, s_.n_tokens * n_jobs, [&](int job) { find(job / n_jobs, job % n_jobs, bar); });
            team_.sync();
            for (int i = 0; team_.ith == 0 && i < team_.nth; ++i) {
                *state_.scout.n_read += work_.tallies[i].n_found;
            }
        }
        for (int i = 0; i < s_.n_tokens; ++i) {
            const StepWork & step  = *work_.steps[i];
            const Range      heads = team_.share(n_finds_ > 0 ? s_.n_head : 0); // those that this thread merges
            for (int head = heads.begin; head < heads.end; ++head) {
                shift_tail(p_, step.guesses, step.partials, {n_shares_ + n_finds_, n_shares_ + 2 * n_finds_}, head);
            }
            step.partials.merge(passes_[i]->params(), team_);
            if (watches(passes_[i]->params())) {
                step.peaks.merge(passes_[i]->params(), team_, step.partials);
            }
        }
    }

    // What a slow step leaves for the fast ones.
    void refresh() const {
        if (p_.scouts()) {
            update_codes(p_, team_);
            check_scout();
        }
        if (p_.step->selector.n_selected > 0) {
            select(p_, team_, *work_.select);
            pack(p_, team_, *work_.select, *work_.pack);
        }
    }

  private:
    void open_queues() const {
        for (const JobQueue & queue : work_.queues) {
            queue.open(team_);
        }
        team_.sync();
    }

    void read(int share) const {
        const int n_steps = s_.n_tokens;
        for (int i = 0; i < n_steps; ++i) {
            work_.steps[i]->partials.clear(share);
            work_.steps[i]->peaks.clear(share, {0, s_.n_head});
            walk(s_, cached_[i], share, n_shares_, i > 0, [&](const Tile & tile) { passes_[i]->add(tile, share); });
        }
        if (p_.kind() == SFI_STEP_FAST) {
            walk(s_, packed_rows(p_), share, n_shares_, n_steps > 1, [&](const Tile & tile) {
                std::for_each(passes_, passes_ + n_steps, [&](const auto & pass) { pass->add(tile, share); });
            });
        }
    }

    // A run of the patches, in memory order. A draft's steps take turns at each while it is in L1.
    void guess(int job) const {
        const Range patches = part_of(p_.step->count_blocks() * s_.n_head_kv, job, n_parts_ * s_.n_head_kv);
        for (int at = patches.begin; at < patches.end; ++at) {
            for (int i = 0; i < s_.n_tokens; ++i) {
                work_.steps[i]->guesses.guess(passes_[i]->params(), state_, at % s_.n_head_kv, at / s_.n_head_kv,
                                              i == 0);
            }
        }
    }

    void find(int i, int job, float bar) const {
        const int        kv_head = job % s_.n_head_kv, part = job / s_.n_head_kv, share = n_shares_ + part;
        const Pass &     pass = *passes_[i];
        const StepWork & step = *work_.steps[i];

        const Range heads = {kv_head * s_.group(), (kv_head + 1) * s_.group()};
        step.partials.clear(share, heads);
        step.peaks.clear(share, heads);

        const Scout scout(pass.params(), step.guesses, scout_scratch_, kv_head, part, n_parts_,
                          [&](int head) { return step.partials.first(n_shares_).log_mass(pass.params(), head); });
        const int   n = scout.find(bar, step.partials, share + n_finds_, i == s_.n_tokens - 1);

        Lift lift{scout_scratch_.log_weights, scout_scratch_.log_masses, std::log(kMostBars * bar)};
        gather(pass.params(), kv_head, scout_scratch_.rows, n, [&](const Tile & tile) {
            pass.add(tile, share, &lift);
            lift.log_weights += kTileRows;
        });
        tally_.n_found += n;
    }

    // The scout tries this step's own queries, whose exact attention is known.
    void check_scout() const {
        const StepWork & step   = *work_.steps[0];
        const int        n_jobs = n_parts_ * s_.n_head_kv;

        open_queues();
        work_.queues[0].run(team_, n_jobs, [&](int job) { guess(job); });
        team_.sync();
        work_.queues[1].run(team_, n_jobs, [&](int job) {
            const int     kv_head = job % s_.n_head_kv;
            const float * logits  = work_.select->logits(kv_head);
            const size_t  stride  = work_.select->stride();
            Scout(p_, step.guesses, scout_scratch_, kv_head, job / s_.n_head_kv, n_parts_, [&](int head) {
                return log_mass_beside_candidates(p_, head, logits + head % s_.group() * stride);
            }).check(logits, stride, step.partials, tally_.ladder);
        });
        team_.sync();

        for (int rung = 0; team_.ith == 0 && rung < kRungs; ++rung) {
            Rung & total = state_.scout.ladder[rung] = {};
            for (int i = 0; i < team_.nth; ++i) {
                total = total + work_.tallies[i].ladder[rung];
            }
        }
    }

    const Params &     p_;
    const Shape &      s_;
    const Team &       team_;
    const LayerState   state_;
    const int          n_shares_;
    const int          n_parts_; // of a KV head's blocks, for the scout
    const int          n_finds_; // those that read rows
    const Work         work_;
    Arena              mine_; // this thread's scratch
    const ScoutScratch scout_scratch_;
    Tally &            tally_;

    RowList             cached_[SFI_MAX_STEPS] = {};
    std::optional<Pass> passes_[SFI_MAX_STEPS];
};

} // namespace

size_t decode_work_size(const Shape & shape, int n_threads) {
    Arena      arena(nullptr);
    const Work work(shape, n_threads, n_threads * kMaxShares, count_scout_parts(shape, n_threads),
                    shape.n_tokens == 1 ? shape.max_probes() : 1, arena);
    return arena.size();
}

void decode(const Params & p, const Team & team, void * memory) {
    Arena       arena(memory);
    const Steps steps(p, team, arena);
    steps.attend();
    if (p.kind() == SFI_STEP_SLOW) {
        steps.refresh();
    }
}

} // namespace sfi::cpu
