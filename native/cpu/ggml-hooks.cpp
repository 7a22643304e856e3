#include "ggml-hooks.h"

#include "attend.h"
#include "ggml-cpu-impl.h"
#include "op/node.h"
#include "pace.h"
#include "product.h"
#include "simd.h"
#include "waiting.h"

#include <optional>
#include <utility>

namespace {

using namespace sfi::cpu;

Team team_of(const ggml_compute_params * compute) {
    const auto barrier = [](void * pool) { ggml_barrier(static_cast<ggml_threadpool *>(pool)); };
    return {compute->ith, compute->nth, barrier, compute->threadpool};
}

std::optional<WeightType> type_of(const ggml_tensor * weights) {
    if (!weights->buffer || weights->view_src) {
        return std::nullopt;
    }
    if (ggml_backend_buffer_is_host(weights->buffer) && !weights->extra) {
        switch (weights->type) {
            case GGML_TYPE_Q8_0: return WeightType::q8_0;
            case GGML_TYPE_Q5_K: return WeightType::q5_k;
            case GGML_TYPE_Q6_K: return WeightType::q6_k;
            default: break;
        }
    }
    if (weights->extra && std::strcmp(ggml_backend_buffer_name(weights->buffer), "CPU_REPACK") == 0) {
        switch (weights->type) {
            case GGML_TYPE_Q4_0: return WeightType::q4_0x8;
            case GGML_TYPE_Q4_K: return WeightType::q4_kx8;
            default: break;
        }
    }
    return std::nullopt;
}

// Arm is left to upstream, whose kernels there have instructions for whole tiles.
#if defined(SFI_SIMD_X86)
constexpr bool kHasProduct = true;
#else
constexpr bool kHasProduct = false;
#endif

std::optional<Product> product_of(const ggml_tensor * node) {
    if (!kHasProduct || !sfi::is_marked_product(node)) {
        return std::nullopt;
    }
    const ggml_tensor * weights = node->src[0];
    const ggml_tensor * x       = node->src[1];
    const ggml_tensor * choices = node->op == GGML_OP_MUL_MAT_ID ? node->src[2] : nullptr;

    const auto type = type_of(weights);
    if (!type || !(choices || ggml_is_matrix(weights)) || weights->ne[1] % kInterleavedRows != 0 ||
        x->type != GGML_TYPE_F32 || !ggml_is_contiguous(x) || !ggml_is_contiguous(node) ||
        (choices && (choices->nb[0] != sizeof(int32_t) || (x->ne[1] != 1 && x->ne[1] != choices->ne[0])))) {
        return std::nullopt;
    }
    return Product{*type,
                   int32_t(weights->ne[1]),
                   int32_t(weights->ne[0]),
                   int32_t(choices ? choices->ne[1] : ggml_nrows(x)),
                   static_cast<const char *>(weights->data),
                   static_cast<const float *>(x->data),
                   static_cast<float *>(node->data),
                   choices ? Experts{int32_t(weights->ne[2]), int32_t(choices->ne[0]), x->ne[1] == 1,
                                     static_cast<const int32_t *>(choices->data), choices->nb[1] / sizeof(int32_t)}
                           : Experts{}};
}

bool takes_product(const ggml_tensor * node) { return product_of(node).has_value(); }

} // namespace

void ggml_compute_forward_sfi_attn(const ggml_compute_params * compute, ggml_tensor * dst) {
    attend(sfi::params_of(dst), team_of(compute), compute->wdata);
}

size_t ggml_sfi_attn_work_size(const ggml_tensor * dst, int n_threads) {
    return work_size(sfi::shape_of(dst), n_threads);
}

bool ggml_sfi_product([[maybe_unused]] const ggml_compute_params * compute, ggml_tensor * dst) {
    const auto p = product_of(dst);
#if defined(SFI_SIMD_X86)
    if (p) {
        product(*p, team_of(compute), compute->wdata);
    }
#endif
    return p.has_value();
}

bool ggml_sfi_product_work_size([[maybe_unused]] int n_threads, const ggml_tensor * dst,
                                [[maybe_unused]] size_t * size) {
    const auto p = product_of(dst);
#if defined(SFI_SIMD_X86)
    if (p) {
        *size = product_work_size(*p, n_threads);
    }
#endif
    return p.has_value();
}

void ggml_sfi_wait_while(const void * word, int value, void (*relax)()) {
    wait_while(*static_cast<const std::atomic<int> *>(word), value, relax);
}

void ggml_sfi_wake_waiters() { wake_waiters(); }

void * ggml_sfi_get_proc_address(const char * name) {
    const std::pair<const char *, void *> functions[] = {
        {"ggml_sfi_kernel_name", reinterpret_cast<void *>(kernel_name)},
        {"ggml_sfi_takes_product", reinterpret_cast<void *>(takes_product)},
        {"ggml_sfi_stream", reinterpret_cast<void *>(stream)},
        {"ggml_sfi_multiply", reinterpret_cast<void *>(multiply_in_cache)},
    };
    for (const auto & [known, function] : functions) {
        if (std::strcmp(name, known) == 0) {
            return function;
        }
    }
    return nullptr;
}
