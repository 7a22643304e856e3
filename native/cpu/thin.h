// The weights' product for a step or a draft, and for an expert that few tokens chose.
#pragma once

#include "routes.h"

namespace sfi::cpu {

size_t thin_work_size(const Product & p);
void   thin_product(const Product & p, const Routes & routes, const Team & team, void * work);

} // namespace sfi::cpu
