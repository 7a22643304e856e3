#include "attend.h"

#include "batch.h"
#include "decode.h"
#include "queries.h"
#include "simd.h"

#include <algorithm>
#include <memory>

namespace sfi::cpu {

namespace {

Shape one_token(Shape shape) {
    shape.n_tokens = 1;
    return shape;
}

// The call that one token of a batch would be alone.
Params one_token(Params p, int token) {
    p.shape = one_token(p.shape);
    p.q += token * p.q_token_stride;
    p.step += token;
    p.out += size_t(token) * p.shape.n_head * p.shape.d_v;
    return p;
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
    size_t slack = Arena::kAlign;
    std::align(Arena::kAlign, 0, work, slack);

    if (params.mask) {
        return run(params, team, work);
    }
    for (int token = 0; token < params.shape.n_tokens; ++token) {
        if (token > 0) {
            team.sync();
        }
        run(one_token(params, token), team, work);
    }
}

const char * kernel_name() { return simd::kName; }

} // namespace sfi::cpu
