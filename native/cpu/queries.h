// Probes: the queries that a step scores the rows with. Probe 0 is the step's own. A slow step may also score them
// with stored queries, which only the Selector hears.
#pragma once

#include "attend.h"

#include <algorithm>

namespace sfi::cpu {

inline int count_probes(const Params & p) { return 1 + (p.kind() == SFI_STEP_SLOW ? p.step->selector.n_pool : 0); }

inline float * stored_query(const Params & p, int at, int head) {
    const Shape & s = p.shape;
    return LayerState(s, p.state).queries + (size_t(at) * s.n_head + head) * s.d_k;
}

inline const float * probe_query(const Params & p, int head, int probe) {
    return probe == 0 ? p.query(0, head) : stored_query(p, p.step->probe_at(probe), head);
}

// For a later selection.
inline void store_queries(const Params & p, const Team & team) {
    const Shape & s     = p.shape;
    const Range   heads = team.share(s.n_head);
    for (int token = std::max(0, s.n_tokens - SFI_MAX_POOL); token < s.n_tokens; ++token) {
        const int at = p.step->store_at(p.step->n_rows - s.n_tokens + token);
        for (int head = heads.begin; at != kNotStored && head < heads.end; ++head) {
            std::copy_n(p.query(token, head), s.d_k, stored_query(p, at, head));
        }
    }
}

} // namespace sfi::cpu
