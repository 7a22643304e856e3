// The GPUs that a model may use.
#pragma once

#include "ggml-backend.h"

namespace sfi {

// Null if there is none.
ggml_backend_dev_t first_gpu();

} // namespace sfi
