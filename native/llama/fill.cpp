// Fills a cache in place, so that a benchmark reaches a depth in seconds where reading a prompt takes an hour.
#include "accept.h"
#include "llama-batch.h"
#include "llama-context.h"
#include "llama-kv-cache.h"
#include "llama-model.h"
#include "sfi.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

namespace {

// Each cache row is a different window of one pool of normal values, so no two rows tie.
void fill_tensor(ggml_tensor * tensor, size_t n_rows, const std::vector<float> & pool, std::mt19937 & random) {
    std::vector<char> bytes(ggml_row_size(tensor->type, int64_t(pool.size())));
    ggml_quantize_chunk(tensor->type, pool.data(), bytes.data(), 0, 1, int64_t(pool.size()), nullptr);

    const size_t block     = ggml_type_size(tensor->type);
    const size_t n_windows = (bytes.size() - tensor->nb[1]) / block;

    // Many rows at a time, since each copy to a GPU waits for it.
    std::vector<char> rows(1024 * tensor->nb[1]);
    for (size_t done = 0, end = n_rows * tensor->nb[1]; done < end; done += rows.size()) {
        const size_t size = std::min(rows.size(), end - done);
        for (size_t at = 0; at < size; at += tensor->nb[1]) {
            std::copy_n(bytes.data() + random() % n_windows * block, tensor->nb[1], rows.data() + at);
        }
        ggml_backend_tensor_set(tensor, rows.data(), done, size);
    }
}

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

    std::mt19937       random(0);
    std::vector<float> pool(1 << 21);
    std::generate(pool.begin(), pool.end(),
                  [&, normal = std::normal_distribution<float>()]() mutable { return normal(random); });
    for (const uint32_t il : cache.get_layer_ids()) {
        fill_tensor(cache.get_k_storage(int32_t(il)), n_kept, pool, random);
        fill_tensor(cache.get_v_storage(int32_t(il)), is_v_transposed ? cache.get_size() : n_kept, pool, random);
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
