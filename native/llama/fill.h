// Random rows, for timings.
#pragma once

#include "ggml.h"

#include <random>
#include <vector>

namespace sfi {

// Each row is a different window of one pool of normal values, so no two rows tie.
class RandomRows {
  public:
    explicit RandomRows(size_t pool_size);

    // The first `n_rows` of a tensor, where a row has `row_bytes`.
    void fill(ggml_tensor * tensor, size_t row_bytes, size_t n_rows);

  private:
    std::mt19937       random_{0};
    std::vector<float> pool_;
};

} // namespace sfi
