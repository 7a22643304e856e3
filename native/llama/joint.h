// Runs several contexts' graphs as one, so that their steps share a pass over the weights.
#pragma once

#include "ggml-backend.h"

#include <optional>
#include <vector>

namespace sfi {

// The graphs are allocated on the CPU, and their inputs are set. Without a result none has run, since there was no
// memory to join them.
std::optional<ggml_status> compute_jointly(ggml_backend_t cpu, const std::vector<ggml_cgraph *> & graphs);

} // namespace sfi
