#include "accept.h"
#include "check.h"
#include "context.h"
#include "device.h"
#include "llama-context.h"
#include "llama-impl.h"
#include "llama-kv-cache.h"
#include "llama-model.h"
#include "reserved.h"
#include "sfi.h"

#include <algorithm>
#include <exception>

namespace {

sfi::Context & context_of(llama_context * ctx) { return *ctx->get_cparams().sfi; }

bool is_on_gpu(const llama_kv_cache & cache) {
    const auto layers = cache.get_layer_ids();
    return std::any_of(layers.begin(), layers.end(), [&](uint32_t il) {
        return !ggml_backend_buffer_is_host(cache.get_k_storage(int32_t(il))->buffer);
    });
}

// A drafted token can be taken back only with a snapshot of the recurrent state before it, which is 50 MB on a 4B
// model. llama.cpp makes none for an architecture that cannot have them.
uint32_t count_snapshots(const llama_model & model, const llama_context_params & params, const sfi_options & options) {
    constexpr int64_t kMostBytes = 320 << 20, kFewest = 3, kFreeBytes = 16 << 20;

    if (!llama_model_is_hybrid(&model) || options.n_draft <= 0) {
        return 0;
    }
    int64_t bytes = 1;
    for (uint32_t il = 0; il < model.hparams.n_layer(); ++il) {
        bytes += model.hparams.is_recr(il) ? sizeof(float) * (model.hparams.n_embd_r() + model.hparams.n_embd_s()) : 0;
    }
    const int64_t n_batch = std::min({params.n_batch, params.n_ubatch, params.n_ctx ? params.n_ctx : UINT32_MAX});
    const int64_t wanted  = std::max(kMostBytes / bytes - 1, kFewest);
    const int64_t afforded =
        std::max(int64_t(llama_model_size(&model) / 8), kFreeBytes) / bytes - 1; // beside the weights
    const int64_t most = model.devices.empty() ? options.n_draft : std::min<int>(options.n_draft, SFI_MAX_GPU_DRAFT);
    return uint32_t(std::clamp<int64_t>(std::min({wanted, afforded, n_batch - 2}), 0, most));
}

// Null on success. What only the graph can tell is found here, by building it once.
const char * attach(llama_context & ctx, const sfi_options & options) {
    llama_kv_cache * cache = sfi::find_caches(ctx.get_memory()).global;
    if (!cache) {
        return "the model has a sparse attention or a cache of its own";
    }
    const llama_model & model = ctx.get_model();
    try {
        ctx.set_sfi(std::make_shared<sfi::Context>(*cache, options, model.no_alloc(), !model.devices.empty(),
                                                   model.hparams.n_pos_per_embd() > 1));
        ctx.sched_reserve();
    } catch (const sfi::Declined & declined) {
        return declined.reason;
    } catch (const std::exception &) {
        return is_on_gpu(*cache) ? sfi::kNoGpuMemory : "SFI's buffers do not fit in memory";
    }
    return context_of(&ctx).layers().empty() ? "no layer of the model has plain, global attention" : nullptr;
}

} // namespace

llama_context * sfi_init_from_model(llama_model * model, const llama_context_params * params,
                                    const sfi_options * options, const char ** reason) {
    if (!sfi::can_hold_cache(*model, *params, options->n_in_ram)) {
        *reason = "a layer's cache is larger than any tensor that the GPU takes";
        LLAMA_LOG_ERROR("%s\n", *reason);
        return nullptr;
    }
    *reason = options->stock ? "upstream's attention was asked for" : sfi::reason_to_decline(*model, *params, *options);
    if (!*reason) {
        // The op reads V row by row, which is flash attention's layout.
        llama_context_params ours = *params;
        ours.flash_attn_type      = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        ours.offload_kqv &= options->n_in_ram == 0 || model->devices.size() == 1; // which also ends their pipeline
        ours.n_rs_seq = std::max(ours.n_rs_seq, count_snapshots(*model, ours, *options));

        llama_context * ctx = sfi::new_llama_context(*model, ours, options->reserves != 0, options->n_in_ram);
        *reason             = ctx ? attach(*ctx, *options) : "the model does not run with flash attention's layout";
        if (!*reason) {
            return ctx;
        }
        llama_free(ctx);
    }
    llama_context_params stock = *params;
    stock.offload_kqv &= options->n_in_ram == 0;
    return options->reserves ? sfi::new_llama_context(*model, stock, true) : llama_init_from_model(model, stock);
}

int32_t sfi_commit(llama_context * ctx, int32_t n_rows) { return sfi::commit_rows(*ctx, n_rows); }

const char * sfi_kernel_name() { return sfi::cpu_kernel_name(); }

const char * sfi_get_kernel(llama_context * ctx) { return context_of(ctx).layers().kernel().c_str(); }

int32_t sfi_note_new_outputs(llama_context * ctx) {
    try {
        context_of(ctx).keeping_state([&] { ctx->sched_reserve(); });
        return true;
    } catch (const std::exception & error) {
        LLAMA_LOG_ERROR("%s\n", error.what());
        return false;
    }
}

int32_t sfi_get_quickest_kind(llama_context * ctx, int32_t position) {
    if (ctx->needs_reserve()) { // that drops the selection, and the next decode will do it
        context_of(ctx).invalidate();
    }
    return ctx->get_cparams().causal_attn ? context_of(ctx).quickest_kind(position) : SFI_STEP_DENSE;
}

void sfi_set_break_even(llama_context * ctx, int32_t n_rows) { context_of(ctx).set_break_even(n_rows); }

void sfi_set_plans(llama_context * ctx, const sfi_plan * plans, int32_t n_plans) {
    context_of(ctx).set_plans(plans, size_t(std::max(n_plans, 0)));
}

void sfi_take_back(llama_context * ctx, int32_t n_kept) { context_of(ctx).take_back(*ctx->get_memory(), n_kept); }

void sfi_set_sparse_reading(llama_context * ctx, int32_t begin, int32_t end) {
    context_of(ctx).set_sparse_reading(begin, end);
}

void sfi_watch(llama_context * ctx, int32_t begin, int32_t end) { context_of(ctx).watch(begin, end); }

int32_t sfi_get_peaks(llama_context * ctx, int32_t position, sfi_peak * peaks) {
    return context_of(ctx).copy_peaks(position, peaks);
}

void sfi_get_status(llama_context * ctx, sfi_status * status) { *status = context_of(ctx).status(); }

void sfi_get_step(llama_context * ctx, void * step) { *static_cast<sfi::Step *>(step) = context_of(ctx).last_step(); }

int32_t sfi_get_selected(llama_context * ctx, int32_t layer, int32_t kv_head, int32_t * rows) {
    ctx->synchronize();
    return context_of(ctx).copy_selected(layer, kv_head, rows);
}

int32_t sfi_get_scouted(llama_context * ctx, int32_t layer, int32_t kv_head, int32_t * rows, float * bar) {
    ctx->synchronize();
    return context_of(ctx).copy_scouted(layer, kv_head, rows, bar);
}
