// What a benchmark sets its times against: a token's work, and the CPU's best pace.
#include "device.h"
#include "llama-model.h"
#include "sfi.h"

#include <cstdlib>

void sfi_stream(const void * bytes, int64_t size) {
    sfi::cpu_function<float(const void *, size_t)>("ggml_sfi_stream")(bytes, size_t(size));
}

int64_t sfi_multiply(int32_t n_rounds) { return sfi::cpu_function<int64_t(int)>("ggml_sfi_multiply")(n_rounds); }

void sfi_get_work(const llama_model * model, sfi_work * work) {
    const int64_t n_experts = model->hparams.n_expert, n_used = model->hparams.n_expert_used_max();

    const uint32_t      n_layers = model->hparams.n_layer();
    const llama_layer & layer    = model->layers[n_layers - 1];
    const std::string   last     = "blk." + std::to_string(n_layers - 1) + ".";

    *work = {};
    for (const auto & entry : model->tensors_by_name) {
        const ggml_tensor * t = entry.second;
        if (entry.first.rfind("blk.", 0) == 0 && uint32_t(std::atoi(entry.first.c_str() + 4)) >= n_layers) {
            continue; // a head for drafts
        }
        if (t != model->output && (t == model->tok_embd || t == model->pos_embd || t == model->per_layer_tok_embd)) {
            continue; // a token reads one row
        }
        const auto used = [&](int64_t n) {
            return n_experts > 1 && t->ne[2] == n_experts ? n / n_experts * n_used : n;
        };
        work->weight_bytes += used(int64_t(ggml_nbytes(t)));
        // Of the last layer, a prompt needs only K and V.
        const bool in_last = entry.first.rfind(last, 0) == 0;
        const bool is_kv   = in_last && (t == layer.wk || t == layer.wv || t == layer.wqkv);
        if (t != model->output && !ggml_is_vector(t) && (!in_last || is_kv)) {
            work->operations += 2 * used(ggml_nelements(t));
        }
    }
}
