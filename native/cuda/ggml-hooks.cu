#include "ggml-hooks.h"

#include "ggml-cuda/common.cuh"
#include "node.h"

void ggml_cuda_sfi_attn(ggml_backend_cuda_context & context, ggml_tensor * dst) {
    CUDA_CHECK(sfi::cuda::attend(dst, ggml_cuda_info().devices[context.device].nsm, context.stream()));
}

bool ggml_cuda_sfi_attn_supported(int device, const ggml_tensor * dst) {
    return turing_mma_available(ggml_cuda_info().devices[device].cc) && sfi::cuda::supports(dst);
}

void * ggml_cuda_sfi_proc_address(const char * name) {
    if (std::strcmp(name, sfi::kDriverProcName) == 0) {
        return reinterpret_cast<void *>(+[](ggml_backend_dev_t) -> int64_t {
            int version = 0;
            return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
        });
    }
    return sfi::cuda::proc_address(name, [](ggml_backend_dev_t device) -> const char * {
        int index = 0;
        while (ggml_backend_reg_dev_get(ggml_backend_dev_backend_reg(device), index) != device) {
            ++index;
        }
        // ggml_cuda_set_device would abort where the GPU is busy or out of memory.
        const cudaError_t error = cudaSetDevice(ggml_cuda_info().devices[index].physical_device);
        return error == cudaSuccess ? sfi::cuda::probe() : cudaGetErrorString(cudaGetLastError());
    });
}
