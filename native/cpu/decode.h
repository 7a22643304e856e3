// One token's step, which is dense, slow or fast; or up to SFI_MAX_STEPS fast steps that read one selection.
#pragma once

#include "attend.h"

namespace sfi::cpu {

size_t decode_work_size(const Shape & shape, int n_threads);

void decode(const Params & p, const Team & team, void * work);

} // namespace sfi::cpu
