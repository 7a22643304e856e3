#include "attend.h"

#include "batch.h"
#include "decode.h"
#include "queries.h"
#include "simd.h"

#include <algorithm>

namespace sfi::cpu {

namespace {

Shape one_token(Shape shape) {
    shape.n_tokens = 1;
    return shape;
}

void run(const Params & params, const Team & team, void * work) {
    if (params.step) {
        store_queries(params, team);
    }
    (params.shape.n_tokens == 1 ? decode : batch)(params, team, work);
}

} // namespace

size_t work_size(const Shape & shape, int n_threads) {
    const size_t for_batch = shape.n_tokens > 1 ? batch_work_size(shape, n_threads) : 0;
    return Arena::kAlign + std::max(for_batch, decode_work_size(one_token(shape), n_threads));
}

void attend(const Params & params, const Team & team, void * work) {
    work = aligned(work);
    if (params.mask) {
        return run(params, team, work);
    }
    for (int token = 0; token < params.shape.n_tokens; ++token) {
        if (token > 0) {
            team.sync();
        }
        run(params.part(token, 1), team, work);
    }
}

const char * kernel_name() { return simd::kName; }

} // namespace sfi::cpu
