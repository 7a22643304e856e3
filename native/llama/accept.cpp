#include "accept.h"

#include "device.h"
#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-model.h"
#include "op/standalone.h"

#include <set>
#include <tuple>
#include <typeinfo>

namespace sfi {

namespace {

// Not a subclass: those are the natively sparse caches.
template <class T> T * exactly(llama_memory_i * memory) {
    return memory && typeid(*memory) == typeid(T) ? static_cast<T *>(memory) : nullptr;
}

// Of a step, as far as it can be known before there is a graph.
Shape shape_of_layer(const llama_hparams & hparams, uint32_t il, KvType type_k, KvType type_v) {
    constexpr int kSomeRows = 256;

    Shape shape{};
    shape.n_tokens     = 1;
    shape.n_head       = int32_t(hparams.n_head(il));
    shape.n_head_kv    = int32_t(hparams.n_head_kv(il));
    shape.d_k          = int32_t(hparams.n_embd_head_k(il));
    shape.d_v          = int32_t(hparams.n_embd_head_v(il));
    shape.type_k       = type_k;
    shape.type_v       = type_v;
    shape.n_kv         = kSomeRows;
    shape.n_ctx        = kSomeRows;
    shape.max_selected = kSomeRows;
    shape.scale        = 1.0f;
    shape.softcap      = hparams.attn_soft_cap ? hparams.f_attn_logit_softcapping : 0.0f;
    return shape;
}

} // namespace

std::optional<KvType> kv_type(ggml_type type) {
    switch (type) {
        case GGML_TYPE_F16: return KvType::f16;
        case GGML_TYPE_Q8_0: return KvType::q8_0;
        case GGML_TYPE_Q4_0: return KvType::q4_0;
        default: return std::nullopt;
    }
}

const char * reason_to_decline(const llama_model & model, const llama_context_params & params,
                               const sfi_options & options) {
    const llama_hparams & hparams = model.hparams;

    if (hparams.vocab_only) {
        return "only the vocabulary is loaded";
    }
    if (params.embeddings) {
        return "an embedding context generates no tokens";
    }
    if (params.n_seq_max > 1) {
        return "the context holds several sequences";
    }
    if (llama_model_is_recurrent(&model)) {
        return "a recurrent model has no KV cache";
    }
    if (llama_model_has_encoder(&model) || llama_model_is_diffusion(&model) || !hparams.causal_attn ||
        params.attention_type == LLAMA_ATTENTION_TYPE_NON_CAUSAL) {
        return "the model is not a causal decoder";
    }
    if (hparams.is_mla()) {
        return "the model uses multi-head latent attention (MLA)";
    }
    if (hparams.use_alibi || hparams.f_max_alibi_bias > 0.0f) {
        return "the model uses ALiBi position biases";
    }

    const auto type_k = kv_type(params.type_k);
    const auto type_v = kv_type(params.type_v);
    if (!type_k || !type_v) {
        return "the KV cache type is not f16, q8_0 or q4_0";
    }

    std::set<std::tuple<ggml_backend_dev_t, int, int, int, int>> seen;
    for (uint32_t il = 0; il < hparams.n_layer(); ++il) {
        const Shape s = shape_of_layer(hparams, il, *type_k, *type_v);
        const bool  in_ram =
            !params.offload_kqv || (uint32_t(options.n_in_ram) >= hparams.n_layer() && !hparams.is_swa(il));
        ggml_backend_dev_t device =
            in_ram ? ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU) : model.dev_layer(int(il));
        if (s.n_head_kv == 0 || s.n_head == 0 || !seen.emplace(device, s.n_head, s.n_head_kv, s.d_k, s.d_v).second) {
            continue;
        }
        if (!supports_head_size(s.type_k, s.d_k) || !supports_head_size(s.type_v, s.d_v)) {
            return "the head size is over 512, or not a multiple of 16 (32 with a quantized KV cache)";
        }
        if (const char * reason = reason_against(device, op_of(device, options.portable != 0), s, !model.no_alloc())) {
            return reason;
        }
    }
    return nullptr;
}

bool can_hold_cache(const llama_model & model, const llama_context_params & params, int n_in_ram) {
    const llama_hparams & hparams = model.hparams;
    const int64_t         n_ctx   = params.n_ctx ? params.n_ctx : hparams.n_ctx_train;

    const auto can_hold = [&](ggml_backend_dev_t gpu, ggml_type type, int64_t width) {
        const ggml_context_ptr context = new_context();
        const auto             write   = [&](int64_t n_rows) {
            return ggml_set_rows(context.get(), ggml_new_tensor_2d(context.get(), type, width, n_rows),
                                 ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, width),
                                 ggml_new_tensor_1d(context.get(), GGML_TYPE_I64, 1));
        };
        // What it cannot do at any size is for llama.cpp to refuse.
        return width == 0 || width % ggml_blck_size(type) || !ggml_backend_dev_supports_op(gpu, write(1)) ||
               ggml_backend_dev_supports_op(gpu, write(round_up<int64_t>(n_ctx, 256)));
    };
    for (uint32_t il = 0; params.offload_kqv && !hparams.vocab_only && il < hparams.n_layer(); ++il) {
        ggml_backend_dev_t device  = model.dev_layer(int(il));
        const bool         is_long = hparams.is_swa(il) ? params.swa_full : uint32_t(n_in_ram) < hparams.n_layer();
        if (is_gpu(device) && is_long &&
            !(can_hold(device, params.type_k, hparams.n_embd_k_gqa(il)) &&
              can_hold(device, params.type_v, hparams.n_embd_v_gqa(il)))) {
            return false;
        }
    }
    return true;
}

Caches find_caches(llama_memory_i * memory) {
    if (auto * plain = exactly<llama_kv_cache>(memory)) {
        return {plain, nullptr};
    }
    if (auto * iswa = exactly<llama_kv_cache_iswa>(memory)) {
        return {iswa->get_base(), iswa->get_swa()};
    }
    if (auto * hybrid = exactly<llama_memory_hybrid>(memory)) {
        return find_caches(hybrid->get_mem_attn());
    }
    if (auto * hybrid = exactly<llama_memory_hybrid_iswa>(memory)) {
        return find_caches(hybrid->get_mem_attn());
    }
    return {};
}

} // namespace sfi
