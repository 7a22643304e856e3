// The weights' product for a step or a draft, on x86. A token's result is the same, bit for bit, whatever others it
// comes with.
#pragma once

#include "product.h"

namespace sfi::cpu {

// For up to SFI_MAX_STEPS tokens.
size_t thin_work_size(const Product & p);
void   thin_product(const Product & p, const Team & team, void * work);

} // namespace sfi::cpu
