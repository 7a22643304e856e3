// Coding the keys, which a slow step does for the scout.
#pragma once

#include "attend.h"
#include "simd.h"

namespace sfi::cpu {

// Where the four bytes with a row's channels from 16 * word on are, in Patch::codes. A vector has a row in each lane.
inline size_t word_offset(int row, int word, int d_k) {
    return 4 * (size_t(row / simd::kLanes * (d_k / kWordChannels) + word) * simd::kLanes + row % simd::kLanes);
}

// Codes the blocks from step->n_coded on that have a candidate.
void update_codes(const Params & p, const Team & team);

} // namespace sfi::cpu
