#include "ggml-hooks.h"

#include "attend.h"
#include "ggml-cpu-impl.h"
#include "op/node.h"
#include "pace.h"
#include "product.h"
#include "recurrent.h"
#include "router.h"
#include "simd.h"
#include "waiting.h"

#include <algorithm>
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
    if (!kHasProduct || !sfi::is_product(node) || !sfi::is_marked(node)) {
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

float * floats(const ggml_tensor * t) { return static_cast<float *>(t->data); }

bool are_plain(std::initializer_list<const ggml_tensor *> tensors) {
    return std::all_of(tensors.begin(), tensors.end(), [](const ggml_tensor * t) {
        return t->type == GGML_TYPE_F32 && ggml_is_contiguous(t) && t->ne[3] == 1;
    });
}

// A router's matrix has few rows. For a larger one in floats, upstream's tiles are quicker.
std::optional<Scores> scores_of(const ggml_tensor * node) {
    const ggml_tensor *weights = node->src[0], *x = node->src[1];
    if (node->op != GGML_OP_MUL_MAT || !sfi::is_marked(node) || weights->op != GGML_OP_NONE || !weights->buffer ||
        !ggml_backend_buffer_is_host(weights->buffer) || !are_plain({weights, x, node}) || !ggml_is_matrix(weights) ||
        weights->ne[0] % Scores::kUnit != 0 || 4 * weights->ne[1] > weights->ne[0]) {
        return std::nullopt;
    }
    return Scores{int(weights->ne[1]), int(weights->ne[0]), int(ggml_nrows(x)),
                  floats(weights),     floats(x),           floats(node)};
}

bool takes_product(const ggml_tensor * node) { return product_of(node) || scores_of(node); }

bool run_delta_rule(const ggml_tensor * node, const Team & team) {
    const ggml_tensor *v = node->src[2], *gate = node->src[3], *state = node->src[5];
    if (v->ne[0] % DeltaRule::kUnit != 0 || gate->ne[0] != 1 || !are_plain({gate, state})) {
        return false; // a gate for each channel, or several sequences
    }
    const auto by_head = [&](int i) {
        const ggml_tensor * t = node->src[i];
        return ByHead{floats(t), int(t->ne[1]), t->nb[1] / sizeof(float), t->nb[2] / sizeof(float)};
    };
    delta_rule({int(v->ne[0]), int(v->ne[2]), node->op_params[0], by_head(0), by_head(1), by_head(2), by_head(3),
                by_head(4), floats(state), floats(node), floats(node) + ggml_nelements(v)},
               team);
    return true;
}

// False if it has a form that is left to upstream.
bool run_small_op(const ggml_tensor * node, const Team & team) {
    const ggml_tensor *a = node->src[0], *b = node->src[1];
    if (node->op == GGML_OP_GATED_DELTA_NET) {
        return run_delta_rule(node, team);
    }
    if (const auto scores = scores_of(node)) {
        score(*scores, team);
    } else if (node->op == GGML_OP_SSM_CONV && are_plain({a, b, node}) && ggml_is_matrix(a) &&
               b->ne[0] == Convolution::kWidth && b->ne[1] % Convolution::kTile == 0) {
        convolve({int(b->ne[1]), int(node->ne[1]), floats(a), floats(b), floats(node)}, team);
    } else if (node->op == GGML_OP_MUL && are_plain({a, b, node}) && b->ne[0] == 1 && ggml_nrows(b) == ggml_nrows(a)) {
        weigh_rows(floats(a), floats(b), int(ggml_nrows(a)), size_t(a->ne[0]), floats(node), team);
    } else {
        return false;
    }
    return true;
}

} // namespace

void ggml_compute_forward_sfi_attn(const ggml_compute_params * compute, ggml_tensor * dst) {
    attend(sfi::params_of(dst), team_of(compute), compute->wdata);
}

size_t ggml_sfi_attn_work_size(const ggml_tensor * dst, int n_threads) {
    return work_size(sfi::shape_of(dst), n_threads);
}

bool ggml_sfi_forward(const ggml_compute_params * compute, ggml_tensor * dst) {
    if (!sfi::is_marked(dst)) {
        return false;
    }
    const auto p = product_of(dst);
#if defined(SFI_SIMD_X86)
    if (p) {
        product(*p, team_of(compute), compute->wdata);
    }
#endif
    return p || run_small_op(dst, team_of(compute));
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
