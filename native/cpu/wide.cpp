// A job is a strip of the weights' rows. It unpacks a span of them once, to L1, and runs it against every panel of
// tokens, so the inner loop is only broadcasts and products.
#include "wide.h"

#include "simd.h"

#if defined(SFI_SIMD_X86)

#include "wide-forms.h"

namespace sfi::cpu {

namespace {

using namespace wide;

constexpr int kMaxPanels = 256 / kPanel; // of a job

int count_panels(const Route & route) { return ceil_div(route.n, kPanel); }

template <class Weights> class Run {
    using Tokens = typename Form<Weights>::Tokens;

    struct alignas(Arena::kAlign) Scratch {
        float                         sums[kMaxPanels][kStrip * kPanel];
        typename Form<Weights>::Strip strip;
    };

    struct Job {
        const Route & route;
        const char *  weights;
        Range         rows;
        Range         panels;
    };

  public:
    Run(const Product & p, int n_threads, Arena & arena) :
        p_(p),
        n_spans_(ceil_div(p.n_columns, kSpan)),
        queue_(arena),
        tokens_(arena.take<Tokens>(size_t(n_spans_) * (p.n_uses() / kPanel + p.experts.count))),
        scratch_(arena.take<Scratch>(n_threads)) {}

    void run(const Routes & routes, const Team & team) const {
        const RouteList list = routes.wide();

        queue_.open(team);
        share_out(
            list, team, [&](const Route & route) { return count_panels(route) * n_spans_; },
            [&](const Route & route, int i) { pack_tokens(routes, route, i / n_spans_, i % n_spans_); });
        team.sync();

        // Each group of tokens unpacks the weights again, so there are only as many as keep the threads busy.
        int most = 0;
        for (const Route & route : list) {
            most = std::max(count_panels(route), most);
        }
        const int n_strips = ceil_div(p_.n_rows, kStrip);
        const int n_groups =
            std::clamp(ceil_div(kJobsPerThread * team.nth, list.n * n_strips), ceil_div(most, kMaxPanels), most);
        const int n_jobs = list.n * n_groups * n_strips;

        const auto job_at = [&](int i) {
            const Route & route = list.routes[i / n_strips / n_groups];
            const int     row   = i % n_strips * kStrip;
            return Job{route,
                       p_.weights + (size_t(route.matrix) * p_.n_rows + row) * Weights::bytes(p_.n_columns),
                       {row, std::min(row + kStrip, p_.n_rows)},
                       part_of(count_panels(route), i / n_strips % n_groups, n_groups)};
        };
        queue_.run(team, n_jobs, [&](int i) {
            if (const Job job = job_at(i); job.panels.size() > 0) {
                // That is this thread's next, if all keep pace.
                multiply_strip(routes, job, job_at((i + team.nth) % n_jobs), scratch_[team.ith]);
            }
        });
    }

  private:
    Range columns_of(int span) const { return {span * kSpan, std::min((span + 1) * kSpan, p_.n_columns)}; }

    // A route's panels. Each route before it may have left part of one empty.
    Tokens * tokens_of(const Routes & routes, const Route & route, int span) const {
        const size_t before = route.first / kPanel + (&route - routes.wide().routes);
        return tokens_ + before * n_spans_ + size_t(span) * count_panels(route);
    }

    // The last token also pads the last panel.
    void pack_tokens(const Routes & routes, const Route & route, int panel, int span) const {
        const Range columns = columns_of(span);
        Tokens &    tokens  = tokens_of(routes, route, span)[panel];
        for (int column = 0; column < kPanel; ++column) {
            const int use = route.first + std::min(panel * kPanel + column, route.n - 1);
            tokens.set(column, routes.x(use) + columns.begin, columns.size());
        }
        tokens.finish();
    }

    void multiply_strip(const Routes & routes, const Job & job, const Job & next_job, Scratch & t) const {
        const Range  rows = job.rows, panels = job.panels;
        const size_t row_size = Weights::bytes(p_.n_columns);
        const int    n_rows   = rows.size();
        const char * first    = job.weights;
        prefetch_bytes(first, n_rows * row_size);

        // The next strip comes in a few lines at a time, between the tiles.
        const char * next     = next_job.weights;
        size_t       n_ahead  = 0;
        const size_t n_next   = next_job.rows.size() * row_size;
        const size_t per_tile = round_up<size_t>(n_next / (n_spans_ * panels.size() * (n_rows / kTileRows)) + 1, 64);

        std::memset(t.sums, 0, panels.size() * sizeof t.sums[0]);
        for (int span = 0; span < n_spans_; ++span) {
            t.strip.set(first, n_rows, p_.n_columns, columns_of(span));
            for (int panel = panels.begin; panel < panels.end; ++panel) {
                // Each token's results go to a line of their own, which is fetched while the last span is multiplied.
                const int  n_done = span < n_spans_ - 1 ? 0 : std::min(kPanel, job.route.n - panel * kPanel);
                const auto out_of = [&](int token) {
                    return routes.out(job.route.first + panel * kPanel + token) + rows.begin;
                };
                for (int token = 0; token < n_done; ++token) {
                    for (int row = 0; row < n_rows; row += int(64 / sizeof(float))) {
                        prefetch_to_write(out_of(token) + row);
                    }
                }

                const Tokens & tokens = tokens_of(routes, job.route, span)[panel];
                float *        sums   = t.sums[panel - panels.begin];
                for (int row = 0; row < n_rows; row += kTileRows) {
                    for (const size_t end = std::min(n_ahead + per_tile, n_next); n_ahead < end; n_ahead += 64) {
                        prefetch(next + n_ahead);
                    }
                    t.strip.multiply(row, tokens, columns_of(span).size(), sums);
                }
                for (int token = 0; token < n_done; ++token) {
                    float * out = out_of(token);
                    for (int row = 0; row < n_rows; row += kInterleavedRows) {
                        float eight[kInterleavedRows];
                        SFI_UNROLL
                        for (int i = 0; i < kInterleavedRows; ++i) {
                            eight[i] = sums[(row + i) * kPanel + token];
                        }
                        std::memcpy(out + row, eight, sizeof eight);
                    }
                }
            }
        }
    }

    const Product & p_;
    const int       n_spans_;
    JobQueue        queue_;
    Tokens *        tokens_; // [route][n_spans][its panels]
    Scratch *       scratch_;
};

} // namespace

size_t wide_work_size(const Product & p, int n_threads) {
    Arena arena(nullptr);
    with_weights(p.type, [&](auto tag) { const Run<typename decltype(tag)::type> run(p, n_threads, arena); });
    return arena.size();
}

void wide_product(const Product & p, const Routes & routes, const Team & team, void * work) {
    Arena arena(work);
    with_weights(p.type, [&](auto tag) { Run<typename decltype(tag)::type>(p, team.nth, arena).run(routes, team); });
}

} // namespace sfi::cpu

#endif
