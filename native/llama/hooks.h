// What the patched libllama calls. Each does nothing in a context without SFI.
#pragma once

#include "ggml-backend.h"

#include <cstdint>

struct llama_cparams;
struct llama_hparams;
struct llm_graph_context;

namespace sfi {

// A layer's attention on our op, or null to leave it to build_attn_mha, whose arguments these are.
// `is_global`: kq_mask is the plain mask of the full-length cache, with no sliding window.
ggml_tensor * build_attn(const llm_graph_context & graph, ggml_tensor * q, ggml_tensor * k, ggml_tensor * v,
                         ggml_tensor * kq_b, ggml_tensor * kq_mask, ggml_tensor * kv_rows, ggml_tensor * sinks,
                         ggml_tensor * v_mla, bool is_global, float kq_scale, int il);

// Has the CPU take our product for a batch, and skip what no output or cache depends on.
void finish_graph(const llm_graph_context & graph);

// Runs a graph, perhaps as one with the graphs of other contexts.
ggml_status compute(ggml_backend_sched_t sched, ggml_cgraph * graph);

// A buffer for a KV cache's tensors that takes memory only as rows are committed, or null to leave it to upstream.
// `by_rows`: each tensor has a cell's values side by side.
ggml_backend_buffer_t reserve_cache(ggml_context * tensors, ggml_backend_buffer_type_t type, bool by_rows);

// Whether the KV of a layer on this device is to be in host memory. It is asked once for each layer, in order.
bool keeps_in_ram(ggml_backend_dev_t device, bool has_window);

// How many more nodes a graph may have than upstream allows for.
uint32_t count_extra_nodes(const llama_cparams & cparams, const llama_hparams & hparams);

// Whether a model with this many GPU layers may use a device. This one applies to every model.
bool may_use(ggml_backend_device * device, int32_t n_gpu_layers);

// Drops the selection: a graph run failed, or an adapter, a control vector or causality was set.
void invalidate(const llama_cparams & cparams);

} // namespace sfi
