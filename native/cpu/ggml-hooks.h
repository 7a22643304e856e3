// What the patched CPU back end calls.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_compute_params;
struct ggml_tensor;

void ggml_compute_forward_sfi_attn(const struct ggml_compute_params * params, struct ggml_tensor * dst);

size_t ggml_sfi_attn_work_size(const struct ggml_tensor * dst, int n_threads);

// Both return false for a node that is not ours.
bool ggml_sfi_forward(const struct ggml_compute_params * params, struct ggml_tensor * dst);
bool ggml_sfi_product_work_size(int n_threads, const struct ggml_tensor * dst, size_t * size);

// See waiting.h. `word` is an atomic_int.
void ggml_sfi_wait_while(const void * word, int value, void (*relax)(void));
void ggml_sfi_wake_waiters(void);

// What libllama may ask of this variant, or null: see native/llama/device.h.
void * ggml_sfi_get_proc_address(const char * name);

#ifdef __cplusplus
}
#endif
