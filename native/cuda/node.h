// The CUDA op as ggml sees it, short of anything that needs a device.
#pragma once

#include "attend.h"
#include "op/node.h"

namespace sfi::cuda {

inline bool supports(const ggml_tensor * node) {
    const Shape shape = shape_of(node);
    return shape.n_tokens == 1 && node->src[kSrcStep] && !node->src[kSrcMask] && !reason_to_decline(shape);
}

inline cudaError_t attend(const ggml_tensor * node, int n_multiprocessors, cudaStream_t stream) {
    return attend(params_of(node), scratch_of(node), n_multiprocessors, stream);
}

// The DeviceOp, or null for another name.
inline void * proc_address(const char * name, decltype(DeviceOp::probe) probe) {
    static DeviceOp op{"cuda", reason_to_decline, work_size, probe};
    return std::strcmp(name, DeviceOp::kProcName) == 0 ? &op : nullptr;
}

} // namespace sfi::cuda
