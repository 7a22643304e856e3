// The CUDA op: one token and no mask, in two launches, three more for the scout and two for a selection. Their shapes
// and arguments depend only on `Params`, and the kind of step is read on the device, so a captured graph replays for
// any step.
#pragma once

#include "op/op.h"

#include <cuda_runtime.h>

namespace sfi::cuda {

// Why the op does not take a layer of this shape, or null.
const char * reason_to_decline(const Shape & shape);

// Why this build's kernels cannot start on the current GPU, or null. ggml would abort at the first of them.
const char * probe();

// Bytes of scratch for a call. It holds nothing between calls.
size_t work_size(const Shape & shape);

// Queues a step on `stream`; it neither waits nor allocates. All pointers are the device's. The memory of K and of V
// starts and ends on 16-byte boundaries, and so does every f16 row.
cudaError_t attend(const Params & params, void * work, int n_multiprocessors, cudaStream_t stream);

} // namespace sfi::cuda
