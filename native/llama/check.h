// The self-check: GPUs, drivers and compilers vary more than any test can cover, so each is tried before it is trusted.
#pragma once

#include "op/node.h"

namespace sfi {

inline constexpr const char * kNoGpuMemory = "SFI's buffers do not fit in the GPU's memory";

// Runs every kind of step with the device's own op, or else the `portable` form, and with the CPU op, on a small cache
// with this layer's head size, types and query heads. Null if they agree, and otherwise the reason not to use the
// device. Unless `runs`, it only asks whether the device has the ops.
const char * self_check(ggml_backend_dev_t device, bool portable, const Shape & layer, bool runs);

} // namespace sfi
