// With so few tokens there is no time to unpack the weights to memory. They go from the stream to registers, and the
// tokens take turns at them.
#include "thin.h"

#include "simd.h"

#if defined(SFI_SIMD_X86)

#if defined(__AVX512VNNI__) && defined(__AVX512VL__)
#include "thin-avx512.h"
#else
#include "thin-avx2.h"
#endif

namespace sfi::cpu {

namespace {

using thin::kRows;

constexpr size_t kJobBytes = 256 << 10; // at least, since a job starts with nothing prefetched

template <class Weights> class Run {
    using Form = thin::Form<Weights>;

  public:
    Run(const Product & p, Arena & arena) :
        p_(p),
        n_pieces_(ceil_div(p.n_columns, Form::kColumns)),
        queue_(arena),
        pieces_(arena.take<typename Form::Piece>(size_t(n_pieces_) *
                                                 std::min(p.n_uses(), SFI_MAX_STEPS * p.experts.count))) {}

    void run(const Routes & routes, const Team & team) const {
        const RouteList list = routes.thin();

        queue_.open(team);
        share_out(
            list, team, [&](const Route & route) { return n_pieces_ * route.n; },
            [&](const Route & route, int i) {
                const int column = i / route.n * Form::kColumns;
                pieces_of(route)[i].set(routes.x(route.first + i % route.n) + column,
                                        std::min(Form::kColumns, p_.n_columns - column));
            });
        team.sync();

        const size_t strip_size = kRows * Weights::bytes(p_.n_columns);
        const int    per_matrix = p_.n_rows / kRows, n_strips = list.n * per_matrix;
        const size_t per_thread = n_strips * strip_size / kJobBytes / team.nth;
        const int    n_jobs     = team.nth * int(std::clamp<size_t>(per_thread, 1, 4 * kJobsPerThread));
        queue_.run(team, n_jobs, [&](int job) {
            const Range strips = part_of(n_strips, job, n_jobs);
            for (int i = strips.begin; i < strips.end; ++i) {
                const Route & route = list.routes[i / per_matrix];
                const int     strip = i % per_matrix;
                const char *  first = p_.weights + (size_t(route.matrix) * per_matrix + strip) * strip_size;

                __m256 results[SFI_MAX_STEPS];
                if (route.n == 1) {
                    Form::multiply(first, p_.n_columns, pieces_of(route), Int<1>{}, results);
                } else {
                    Form::multiply(first, p_.n_columns, pieces_of(route), route.n, results);
                }
                for (int use = 0; use < route.n; ++use) {
                    _mm256_storeu_ps(routes.out(route.first + use) + strip * kRows, results[use]);
                }
            }
        });
    }

  private:
    typename Form::Piece * pieces_of(const Route & route) const { return pieces_ + size_t(route.first) * n_pieces_; }

    const Product &        p_;
    const int              n_pieces_; // of a token
    JobQueue               queue_;
    typename Form::Piece * pieces_;
};

} // namespace

size_t thin_work_size(const Product & p) {
    Arena arena(nullptr);
    with_weights(p.type, [&](auto tag) { const Run<typename decltype(tag)::type> run(p, arena); });
    return arena.size();
}

void thin_product(const Product & p, const Routes & routes, const Team & team, void * work) {
    Arena arena(work);
    with_weights(p.type, [&](auto tag) { Run<typename decltype(tag)::type>(p, arena).run(routes, team); });
}

} // namespace sfi::cpu

#endif
