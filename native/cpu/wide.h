// The weights' product for a prompt's batch.
#pragma once

#include "routes.h"

namespace sfi::cpu {

size_t wide_work_size(const Product & p, int n_threads);
void   wide_product(const Product & p, const Routes & routes, const Team & team, void * work);

} // namespace sfi::cpu
