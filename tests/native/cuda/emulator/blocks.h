#pragma once

#include "cuda_runtime.h"

#include <array>

namespace emulator {

constexpr unsigned kMaxThreads  = 1024;
constexpr size_t   kSharedBytes = 48 << 10;

using Registers = std::array<std::array<uint32_t, 32>, 3>; // [register][lane]

// The whole warp's registers, once it has come. They last until this thread's next exchange.
const Registers & exchange(std::array<uint32_t, 3> mine, Site site);

} // namespace emulator
