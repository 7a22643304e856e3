// What a slow step leaves for the scout: the keys' codes, and how much each head needs it.
#pragma once

#include "select.h"
#include "softmax.h"

namespace sfi::cpu {

// Codes the blocks from step->n_coded on that have a candidate. The team must sync before `prepare_scout`.
void update_codes(const Params & p, const Team & team);

// Follows select(), and a sync.
void prepare_scout(const Params & p, const Team & team, const SelectWork & selection, const Partials & partials);

} // namespace sfi::cpu
