#include "attend.h"

#include "batch.h"
#include "decode.h"
#include "queries.h"
#include "simd.h"

#include <algorithm>

namespace sfi::cpu {

namespace {

// From `first` on: the fast steps that read one selection, or else one step.
int count_together(const Params & p, int first) {
    const int most = std::min<int>(p.shape.n_tokens - first, SFI_MAX_STEPS);

    int n = 0;
    for (; n < most && p.step[first + n].kind == SFI_STEP_FAST; ++n) {}
    return std::max(n, 1);
}

} // namespace

size_t work_size(const Shape & shape, int n_threads) {
    size_t size = decode_work_size(shape.with_tokens(1), n_threads);
    if (shape.n_tokens > 1) {
        const Shape steps = shape.with_tokens(shape.is_sparse() ? std::min<int>(shape.n_tokens, SFI_MAX_STEPS) : 1);
        size              = std::max({size, decode_work_size(steps, n_threads), batch_work_size(shape, n_threads)});
    }
    return Arena::kAlign + size;
}

void attend(const Params & params, const Team & team, void * work) {
    work = aligned(work);
    if (params.mask) {
        if (params.step) {
            store_queries(params, team);
        }
        return (params.shape.n_tokens == 1 ? decode : batch)(params, team, work);
    }
    for (int first = 0, n; first < params.shape.n_tokens; first += n) {
        if (first > 0) {
            team.sync();
        }
        n = count_together(params, first);
        for (int token = first; token < first + n; ++token) {
            store_queries(params.part(token, 1), team);
        }
        decode(params.part(first, n), team, work);
    }
}

const char * kernel_name() { return simd::kName; }

} // namespace sfi::cpu
