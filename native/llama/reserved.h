// A KV cache that never moves: it has the addresses for its full length, and memory for the rows in use.
#pragma once

struct llama_context;
struct llama_context_params;
struct llama_model;

namespace sfi {

// llama_init_from_model, with a cache whose host memory is not touched until it is used.
// If `waits`, the global layers' rows are usable only after `commit_rows`.
llama_context * new_llama_context(llama_model & model, const llama_context_params & params, bool waits,
                                  int n_in_ram = 0);

// For the first `n_rows`, and the padding that llama.cpp reads after them. False without the memory.
bool commit_rows(llama_context & ctx, int n_rows);

} // namespace sfi
