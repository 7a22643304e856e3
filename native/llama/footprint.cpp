// A context's memory, from llama.cpp's own account of its buffers.
#include "accept.h"
#include "context.h"
#include "llama-context.h"
#include "llama-kv-cache.h"
#include "llama-model.h"
#include "sfi.h"

namespace {

// Repacked weights are not `is_host`, but belong to the CPU's device.
bool is_on_gpu(ggml_backend_buffer_type_t type) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(type);
    return device && !ggml_backend_buft_is_host(type) && ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_CPU;
}

int64_t total(const std::map<ggml_backend_buffer_type_t, size_t> & sizes) {
    int64_t sum = 0;
    for (const auto & entry : sizes) {
        sum += int64_t(entry.second);
    }
    return sum;
}

} // namespace

void sfi_get_footprint(llama_context * ctx, sfi_footprint * footprint) {
    *footprint = {};
    for (const auto & [type, bytes] : ctx->memory_breakdown()) {
        footprint->weights[is_on_gpu(type)] += int64_t(bytes.model);
        footprint->context[is_on_gpu(type)] += int64_t(bytes.context + bytes.compute);
    }
    if (const auto & ours = ctx->get_cparams().sfi) {
        for (const auto & [type, bytes] : ours->layers().memory_breakdown()) {
            footprint->context[is_on_gpu(type)] += int64_t(bytes);
        }
        // A draft's peaks: logits and their watched part, and on Vulkan a copy of K.
        if (const sfi::Layer * layer = ours->layers().last_off_cpu_op()) {
            const sfi::Shape & s = layer->shape;
            footprint->context[sfi::is_gpu(layer->device)] +=
                s.n_ctx * int64_t(2 * sizeof(float) * (1 + SFI_MAX_GPU_DRAFT) * s.n_head + s.n_head_kv * s.k_bytes());
        }
        const llama_kv_cache & cache = *sfi::find_caches(ctx->get_memory()).global;
        // The plan knows only the sum of several GPUs' memory, and their pipeline would keep four copies of a layer's
        // KV.
        for (const uint32_t il :
             ctx->get_model().devices.size() == 1 ? cache.get_layer_ids() : std::vector<uint32_t>()) {
            footprint->gpu_caches += is_on_gpu(ggml_backend_buffer_get_type(cache.get_k_storage(int32_t(il))->buffer));
        }
    }

    const llama_model & model = ctx->get_model();
    if (llama_model_is_recurrent(&model) || llama_model_is_hybrid(&model) || llama_model_n_swa(&model) > 0) {
        const llama_memory_i * memory = ctx->get_memory();
        const sfi::Caches      caches = sfi::find_caches(ctx->get_memory());

        const auto    bytes = [](const llama_memory_i * part) { return part ? total(part->memory_breakdown()) : 0; };
        const int64_t recurrent = bytes(memory) - bytes(caches.global) - bytes(caches.windowed);
        footprint->checkpoint   = bytes(caches.windowed) + recurrent / (1 + llama_n_rs_seq(ctx)); // without snapshots
    }
}
