// Fills a cache in place, so that a benchmark reaches a depth in seconds where reading a prompt takes an hour.
#include "fill.h"

#include "accept.h"
#include "llama-batch.h"
#include "llama-context.h"
#include "llama-kv-cache.h"
#include "llama-model.h"
#include "sfi.h"

#include <algorithm>
#include <numeric>

sfi::RandomRows::RandomRows(size_t pool_size) : pool_(pool_size) {
    std::generate(pool_.begin(), pool_.end(),
                  [&, normal = std::normal_distribution<float>()]() mutable { return normal(random_); });
}

void sfi::RandomRows::fill(ggml_tensor * tensor, size_t row_bytes, size_t n_rows) {
    std::vector<char> bytes(ggml_row_size(tensor->type, int64_t(pool_.size())));
    ggml_quantize_chunk(tensor->type, pool_.data(), bytes.data(), 0, 1, int64_t(pool_.size()), nullptr);

    const size_t block     = ggml_type_size(tensor->type);
    const size_t n_windows = (bytes.size() - row_bytes) / block;

    // Many rows at a time, since each copy to a GPU waits for it.
    std::vector<char> rows(1024 * row_bytes);
    for (size_t done = 0, end = n_rows * row_bytes; done < end; done += rows.size()) {
        const size_t size = std::min(rows.size(), end - done);
        for (size_t at = 0; at < size; at += row_bytes) {
            std::copy_n(bytes.data() + random_() % n_windows * block, row_bytes, rows.data() + at);
        }
        ggml_backend_tensor_set(tensor, rows.data(), done, size);
    }
}

namespace {

// A sliding window's cache may have room for only the last of the rows.
void fill_cache(llama_kv_cache & cache, const llama_model & model, uint32_t n_rows, bool is_v_transposed) {
    const uint32_t n_kept = std::min(n_rows, cache.get_size());

    llama_seq_id       sequence = 0;
    llama_batch_allocr allocator(model.hparams.n_pos_per_embd(), false);
    llama_ubatch       ubatch = allocator.ubatch_reserve(n_kept, 1);
    std::iota(ubatch.pos, ubatch.pos + n_kept, llama_pos(n_rows - n_kept));
    std::fill_n(ubatch.n_seq_id, n_kept, 1);
    std::fill_n(ubatch.seq_id, n_kept, &sequence);

    llama_kv_cache::slot_info slots{0, 0, {0}, {std::vector<uint32_t>(ubatch.n_tokens)}};
    std::iota(slots.idxs[0].begin(), slots.idxs[0].end(), 0);
    cache.apply_ubatch(slots, ubatch);

    sfi::RandomRows rows(1 << 21);
    for (const uint32_t il : cache.get_layer_ids()) {
        ggml_tensor *k = cache.get_k_storage(int32_t(il)), *v = cache.get_v_storage(int32_t(il));
        rows.fill(k, k->nb[1], n_kept);
        rows.fill(v, v->nb[1], is_v_transposed ? cache.get_size() : n_kept);
    }
}

} // namespace

int32_t sfi_fill_cache(llama_context * ctx, int32_t n_rows) {
    const llama_model & model  = ctx->get_model();
    const sfi::Caches   caches = sfi::find_caches(ctx->get_memory());

    if (n_rows <= 0 || !caches.global || model.hparams.is_mla() || caches.global->get_cells(0).get_used() > 0 ||
        uint32_t(n_rows) > caches.global->get_size()) {
        return false;
    }
    for (llama_kv_cache * cache : {caches.global, caches.windowed}) {
        if (cache) {
            fill_cache(*cache, model, uint32_t(n_rows), !ctx->get_cparams().flash_attn);
        }
    }
    return true;
}
