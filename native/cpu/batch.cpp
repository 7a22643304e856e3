// Cuts a batch into jobs. A job is one KV head, a group of its queries and some rows.
#include "batch.h"

#include "draw.h"
#include "group.h"

#include <algorithm>

namespace sfi::cpu {

namespace {

// A KV head's queries, in whole panels: in `n_wanted` groups, if they are neither too large nor too small.
struct Groups {
    int n_queries;
    int n_panels;
    int count;

    Groups(const Shape & s, int n_wanted) :
        n_queries(s.n_tokens * s.group()),
        n_panels(ceil_div(n_queries, kPanel)),
        count(std::clamp(n_wanted, ceil_div(n_queries, max_group_size(s)), n_panels)) {}

    // The last queries see the most rows, so they go first.
    Range operator[](int i) const {
        const Range panels = part_of(n_panels, count - 1 - i, count);
        return {panels.begin * kPanel, std::min(panels.end * kPanel, n_queries)};
    }
};

// A job has to pack its queries and merge its sums, which takes as long as some 30 rows.
constexpr int kLeastRows = 4 * kGroupTile;

// Into how many parts one group's rows are cut, if all groups have as many.
int count_parts(const Shape & s, int n_threads, int n_kv_heads) {
    return std::min(ceil_div(kJobsPerThread * n_threads, n_kv_heads * Groups(s, 1).count),
                    ceil_div(s.n_kv, kLeastRows));
}

// What both kinds of batch have.
class Batch {
  public:
    Batch(const Shape & s, int n_threads, int n_parts, Arena & arena) :
        queue(arena),
        visible(arena.take<Visible>(s.n_tokens)),
        partials(s, n_parts, arena),
        scratch_size_(GroupScratch(s, nullptr).size),
        scratch_(arena.take<char>(n_threads * scratch_size_)) {}

    // Calls f(group, its queries, part) for each part of each group.
    template <class F> void run(const Params & p, const Team & team, int n_parts, F f) const {
        const int          n_heads = p.shape.n_head_kv;
        const Groups       groups(p.shape, ceil_div(kJobsPerThread * team.nth, n_heads * n_parts));
        const GroupScratch scratch = scratch_of(p, team);
        queue.run(team, groups.count * n_parts * n_heads, [&](int job) {
            const Range queries = groups[job / n_heads / n_parts];
            const int   part    = job / n_heads % n_parts;

            QueryGroup group(p, visible, scratch, job % n_heads, queries);
            f(group, queries, part);
            group.write(partials, part);
        });
    }

    GroupScratch scratch_of(const Params & p, const Team & team) const {
        return {p.shape, scratch_ + team.ith * scratch_size_};
    }

    JobQueue  queue;
    Visible * visible; // [n_tokens]
    Partials  partials;

  private:
    size_t scratch_size_;
    char * scratch_; // [n_threads]
};

class DenseBatch {
  public:
    DenseBatch(const Shape & s, int n_threads, Arena & arena) :
        n_parts_(count_parts(s, n_threads, s.n_head_kv)),
        batch_(s, n_threads, n_parts_, arena) {}

    void run(const Params & p, const Team & team) const {
        const Shape & s = p.shape;

        batch_.queue.open(team);
        const Range tokens = team.share(s.n_tokens);
        for (int token = tokens.begin; token < tokens.end; ++token) {
            batch_.visible[token] = scan_mask(p.mask + size_t(token) * s.n_kv, s.n_kv);
        }
        team.sync();

        batch_.run(p, team, n_parts_, [&](QueryGroup & group, Range queries, int part) {
            const Range all =
                sight_of(batch_.visible, {queries.begin / s.group(), ceil_div(queries.end, s.group())}).rows;
            const Range mine = part_of(all.size(), part, n_parts_);
            group.read({{all.begin + mine.begin, all.begin + mine.end}});
        });
        team.sync();
        batch_.partials.merge(p, team);
    }

  private:
    int   n_parts_;
    Batch batch_;
};

// Part 0 has the rows that are always read, and the others those that were drawn.
class SparseBatch {
  public:
    SparseBatch(const Shape & s, int n_threads, Arena & arena) :
        n_parts_(1 + count_parts(s, n_threads, 1)),
        batch_(s, n_threads, n_parts_, arena),
        queue_(arena),
        draw_(s, n_threads, arena) {}

    void run(const Params & p, int position, const Team & team) const {
        const Shape &   s = p.shape;
        const Landscape land(position);

        batch_.queue.open(team);
        queue_.open(team);
        draw_.begin(p, land, team);
        const Range tokens = team.share(s.n_tokens);
        for (int token = tokens.begin; token < tokens.end; ++token) {
            batch_.visible[token] = {{0, position + token + 1}, position + token + 1};
        }
        const Range parts = team.share(n_parts_);
        for (int part = parts.begin; part < parts.end; ++part) {
            batch_.partials.leave_empty(part);
        }
        team.sync();

        batch_.run(p, team, 1, [&](QueryGroup & group, Range queries, int) {
            group.read(draw_.sample());
            draw_.note_sample(group, queries.size());
            group.read({{0, land.far.begin}});
            group.read({{land.far.end, position + ceil_div(queries.end, s.group())}});
        });
        team.sync();
        draw_.choose_probes(p, land, batch_.partials, team);
        team.sync();
        draw_.draw_rows(p, land, team);
        team.sync();
        draw_.close_gaps(land, team);
        team.sync();
        read_drawn(p, team);
        team.sync();
        batch_.partials.merge(p, team);
    }

  private:
    // Heads draw very different numbers of rows, so each is cut in proportion.
    void read_drawn(const Params & p, const Team & team) const {
        const Shape & s = p.shape;

        int n_rows = 0;
        for (int head = 0; head < s.n_head_kv; ++head) {
            n_rows += draw_.rows_of(head).range.size();
        }
        const int n_wanted  = kJobsPerThread * team.nth;
        const int part_size = std::max(ceil_div(n_rows * Groups(s, 1).count, n_wanted), kLeastRows);

        const auto parts_of = [&](int head) {
            return std::min(ceil_div(draw_.rows_of(head).range.size(), part_size), n_parts_ - 1);
        };
        int n_parts = 0;
        for (int head = 0; head < s.n_head_kv; ++head) {
            n_parts += parts_of(head);
        }

        const Groups       groups(s, n_wanted / std::max(n_parts, 1));
        const GroupScratch scratch = batch_.scratch_of(p, team);
        queue_.run(team, n_parts * groups.count, [&](int job) {
            int head = 0, part = job / groups.count;
            for (; part >= parts_of(head); part -= parts_of(head++)) {}

            Rows rows  = draw_.rows_of(head);
            rows.range = part_of(rows.range.size(), part, parts_of(head));
            QueryGroup group(p, batch_.visible, scratch, head, groups[job % groups.count]);
            group.read(rows);
            group.write(batch_.partials, 1 + part);
        });
    }

    int      n_parts_;
    Batch    batch_;
    JobQueue queue_;
    Draw     draw_;
};

template <class Kind> size_t size_of(const Shape & s, int n_threads) {
    Arena      arena(nullptr);
    const Kind kind(s, n_threads, arena);
    return arena.size();
}

Shape with_tokens(Shape shape, int n_tokens) {
    shape.n_tokens = n_tokens;
    return shape;
}

// Whether a chunk is read sparsely. A few tokens would not repay the draw.
bool is_sparse(const Step & step, Range positions) {
    return positions.size() >= kChunk / 8 && positions.end <= step.sparse_end &&
           positions.begin >= std::max<int>(step.sparse_begin, Landscape::kLeastPosition);
}

} // namespace

size_t batch_work_size(const Shape & s, int n_threads) {
    size_t size = size_of<DenseBatch>(s, n_threads);
    // A smaller chunk may have more parts.
    for (int n = 1; s.is_sparse() && n <= std::min(s.n_tokens, kChunk); ++n) {
        size = std::max({size, size_of<DenseBatch>(with_tokens(s, n), n_threads),
                         size_of<SparseBatch>(with_tokens(s, n), n_threads)});
    }
    return size;
}

void batch(const Params & p, const Team & team, void * memory) {
    const int  n_tokens  = p.shape.n_tokens;
    const int  first     = p.step ? p.step->n_rows - n_tokens : 0;
    const bool in_chunks = p.shape.is_sparse() && p.step->sparse_begin < first + n_tokens && first < p.step->sparse_end;
    const int  n_chunks  = in_chunks ? ceil_div(n_tokens, kChunk) : 1;

    for (int i = 0; i < n_chunks; ++i) {
        if (i > 0) {
            team.sync();
        }
        const Range  tokens = part_of(n_tokens, i, n_chunks);
        const Params chunk  = p.part(tokens.begin, tokens.size());

        Arena arena(memory);
        if (in_chunks && is_sparse(*p.step, {first + tokens.begin, first + tokens.end})) {
            SparseBatch(chunk.shape, team.nth, arena).run(chunk, first + tokens.begin, team);
        } else {
            DenseBatch(chunk.shape, team.nth, arena).run(chunk, team);
        }
    }
}

} // namespace sfi::cpu
