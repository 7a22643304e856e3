#include "softmax.h"

#include "simd.h"

#include <algorithm>
#include <cmath>

namespace sfi::cpu {

using namespace simd;

namespace {

float sink_logit(const Params & p, int query) {
    return p.sink_logits ? p.sink_logits[query % p.shape.n_head] : kMasked;
}

} // namespace

void Partials::clear(int part, Range queries) const {
    std::fill(values(part, queries.begin), values(part, queries.end), 0.0f);
    leave_empty(part, queries);
}

void Partials::leave_empty(int part, Range queries) const {
    for (int query = queries.begin; query < queries.end; ++query) {
        max(part, query)  = kNoMax;
        mass(part, query) = 0.0f;
    }
}

float Partials::top(const Params & p, int query) const {
    float top = std::max(sink_logit(p, query), kNoMax);
    for (int part = 0; part < n_parts_; ++part) {
        top = std::max(top, max(part, query));
    }
    return top;
}

float Partials::log_mass(const Params & p, int query) const {
    const float top   = this->top(p, query);
    float       total = std::exp(sink_logit(p, query) - top);
    for (int part = 0; part < n_parts_; ++part) {
        total += std::exp(std::max(max(part, query) - top, kExpFloor)) * mass(part, query);
    }
    return top + std::log(total);
}

void Partials::merge(const Params & p, const Team & team) const {
    const Range mine = team.share(n_queries_);
    for (int query = mine.begin; query < mine.end; ++query) {
        const float top = this->top(p, query);

        float * out   = p.out + size_t(query) * d_v_;
        float   total = std::exp(sink_logit(p, query) - top);
        std::fill_n(out, d_v_, 0.0f);
        for (int part = 0; part < n_parts_; ++part) {
            if (max(part, query) - top <= kExpFloor) {
                continue;
            }
            const float weight = std::exp(max(part, query) - top);
            total += weight * mass(part, query);
            for (int d = 0; d < d_v_; d += kLanes) {
                store(out + d, fma(load(values(part, query) + d), splat(weight), load(out + d)));
            }
        }

        const Vec normalize = splat(total == 0.0f ? 0.0f : 1.0f / total);
        for (int d = 0; d < d_v_; d += kLanes) {
            store(out + d, mul(load(out + d), normalize));
        }
    }
}

} // namespace sfi::cpu
