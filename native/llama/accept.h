// What SFI covers. docs/models.md is the table of it.
#pragma once

#include "ggml.h"
#include "op/op.h"

#include <optional>

class llama_kv_cache;
struct llama_context_params;
struct llama_memory_i;
struct llama_model;

namespace sfi {

std::optional<KvType> kv_type(ggml_type type);

// Why a context with these settings would have to run as stock, or null.
const char * reason_to_decline(const llama_model & model, const llama_context_params & params,
                               const sfi_options & options);

// Whether each GPU can write to a layer's cache of this size. Where one cannot, llama.cpp aborts the process.
bool can_hold_cache(const llama_model & model, const llama_context_params & params, int n_in_ram);

struct Caches {
    llama_kv_cache * global   = nullptr; // null: not a kind of memory that SFI knows
    llama_kv_cache * windowed = nullptr;
};

Caches find_caches(llama_memory_i * memory);

} // namespace sfi
