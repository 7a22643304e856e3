// Bare loops, which no kernel can beat. A benchmark times them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sfi::cpu {

// Reads memory. The result means nothing.
float stream(const void * bytes, size_t size);

// Multiplies bytes that stay in L1, and returns the number of multiplications and additions.
int64_t multiply_in_cache(int n_rounds);

} // namespace sfi::cpu
