// The C API between the Python wrapper and our libllama. sfi_gguf/runtime/native.py mirrors it.
#pragma once

#include <stdint.h>

#if defined(_WIN32)
#define SFI_API __declspec(dllexport)
#else
#define SFI_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

struct llama_batch;
struct llama_context;
struct llama_context_params;
struct llama_model;

enum { SFI_MAX_ECHO = 512, SFI_MAX_POOL = 16, SFI_MAX_QUERIES = 8, SFI_MAX_LOOK_AHEAD = 256 };

// A token and its draft. A GPU's products for a vector take 8, beyond which a batch is no longer nearly free.
enum { SFI_MAX_STEPS = 16, SFI_MAX_GPU_DRAFT = 7 };

enum sfi_step_kind { SFI_STEP_DENSE = 0, SFI_STEP_SLOW = 1, SFI_STEP_FAST = 2 };

// How a slow step chooses rows. docs/attention.md gives the formulas.
struct sfi_selector {
    int32_t n_sink;
    int32_t n_recent;   // recent starts this many rows before the slow step's own
    int32_t n_selected; // for each KV head; with the scout it may be 0
    int32_t n_pool;     // the prompt's last queries that a reply's first selection also hears
    int32_t n_queries;  // that a later one aims to hear for each KV head; fast steps make up the number
    int32_t look_ahead; // rows after a hit that share its score
    int32_t refine;     // run the published prior, fusion, Soft-NMS and head exclusivity
    int32_t n_scout; // the most rows that a fast step is meant to find from the keys' codes, in a layer's mean KV head
};

// What a context is made for.
struct sfi_options {
    struct sfi_selector largest;  // of its plans. Without n_scout here, there is no room for the keys' codes
    int32_t             portable; // use that form of the op in every layer, even where the back end has one of its own
    int32_t             stock;    // use upstream's attention
    int32_t             reserves; // only reserve a cache in host memory: rows are usable after sfi_commit
    int32_t             n_draft; // the longest draft; a hybrid model gets snapshots of its state for as many as suit it
    int32_t             n_in_ram;     // of the global layers on a GPU, the first so many keep their KV in host memory
    int32_t             reads_on_cpu; // a batch's attention is not brought to a GPU with a copy of such a layer's KV
};

// What the wrapper wants of one token's step. Without a plan, a token is read densely.
struct sfi_plan {
    int32_t             kind;
    struct sfi_selector selector; // slow steps, and fast steps that have to become slow
    int32_t             n_echo;
    int32_t             echo[SFI_MAX_ECHO]; // fast steps; rows that are not candidates are dropped
};

// Of the watched rows, the one that a query head attended to most in a step, and its share of that head's attention.
struct sfi_peak {
    int32_t row; // -1 if the step read none
    float   share;
};

struct sfi_status {
    int64_t steps[3];       // by sfi_step_kind; a dense batch counts as one
    int64_t rows_read;      // by steps, those taken back too, in the mean KV head of a global layer
    int64_t rows_total;     // that dense attention would have read in those steps
    int64_t state_bytes;    // at most: the packed rows, the codes, their index and the scratch
    int64_t row_bytes;      // of K and V in all global layers, for one row
    int64_t code_bytes;     // the same for the scout's codes
    int32_t last_kind;      // of the last step
    int32_t recent_start;   // of the current selection
    int32_t scattered;      // rows are not in position order, so every step is dense
    int32_t inexact_drafts; // a batch of steps rounds otherwise than single ones
    int32_t cpu_layers;     // global layers on the CPU op
    int32_t other_layers;   // and on a GPU's op or the portable form
    int32_t has_gpu;        // the model has layers there
    int32_t reads_on_cpu;   // every batch's attention is the CPU op's, so it can be sparse
    float
        found_share; // of the last slow step's attention, what a fast one would have read; negative if it is not known
};

// Bytes in host memory, then on GPUs.
struct sfi_footprint {
    int64_t weights[2];
    int64_t context[2]; // the caches, the compute buffers and SFI's state
    int64_t checkpoint; // the part of the caches that cannot be rewound: windows and recurrent states
    int64_t gpu_caches; // global layers whose KV is on a GPU, and could be in host memory
};

// What a token takes, beside attention. Of experts, only those that it uses count.
struct sfi_work {
    int64_t weight_bytes; // that a step reads
    int64_t operations;   // multiplications and additions, for a token of a prompt, which needs no logits
};

struct sfi_gpu {
    const char * name;
    const char * backend;    // such as "CUDA", "Vulkan" or "MTL"
    const char * problem;    // why no model will use it, or null
    int64_t      free_bytes; // 0 if there is a problem
    int64_t      driver;     // its version, in the maker's own encoding; 0 where it comes with the system
    int32_t      integrated; // its memory is the host's
};

// What llama.cpp's mixes of types depend on, in a model without experts.
struct sfi_outline {
    const char * architecture;
    int32_t      n_layers;
    int32_t      n_heads;
    int32_t      n_kv_heads;
};

struct sfi_tensor {
    const char * name;
    int64_t      n_columns;
    int64_t      n_rows;
    int32_t      type; // a ggml_type
};

// Sets the type that llama_model_quantize would give each tensor for this llama_ftype. They are all of the model's, in
// the order of their layers. False, with an error in the log, if it cannot.
SFI_API int32_t sfi_choose_types(const struct sfi_outline * outline, int32_t file_type, struct sfi_tensor * tensors,
                                 int32_t n_tensors);

// Rounds rows to a ggml_type that needs no importance matrix, on any thread. False if the result is not finite.
SFI_API int32_t sfi_quantize_rows(int32_t type, const float * values, int64_t n_rows, int64_t n_columns, void * stored);

// llama_init_from_model. If SFI does not cover the model or the settings, the context is a stock one with the caller's
// settings, and `*reason` is a static string that says why.
SFI_API struct llama_context * sfi_init_from_model(struct llama_model *                model,
                                                   const struct llama_context_params * params,
                                                   const struct sfi_options * options, const char ** reason);

// The instruction set of the CPU op.
SFI_API const char * sfi_kernel_name(void);

// The GPUs that a model would use, and those that it would if they had no problem. False past the last. It wakes them.
SFI_API int32_t sfi_get_gpu(int32_t index, struct sfi_gpu * gpu);

// For benchmarks: the bytes a second that the first of them reads from its memory, or 0.
SFI_API double sfi_measure_gpu_bandwidth(void);

// The seconds for `n_tokens` times one of `n_matrices` 4-bit matrices of 4,096 by 4,096, on the first of them or else
// as the CPU would do it for SFI. 0 if it cannot be done.
SFI_API double sfi_time_product(int32_t on_gpu, int32_t n_matrices, int32_t n_tokens, int32_t n_threads);

// For benchmarks, on this thread: the fastest loops that the CPU op's instructions allow. One reads memory, and the
// other multiplies bytes in L1 and returns its number of operations.
SFI_API void    sfi_stream(const void * bytes, int64_t size);
SFI_API int64_t sfi_multiply(int32_t n_rounds);

SFI_API void sfi_get_work(const struct llama_model * model, struct sfi_work * work);

// Gives a cache that was only reserved the memory for its first `n_rows`. False if there is none.
SFI_API int32_t sfi_commit(struct llama_context * ctx, int32_t n_rows);

// llama_decode and llama_synchronize, for `n` contexts of one model, each with its batch and its status. On the CPU
// they run as one graph, which reads each weight once for up to SFI_MAX_STEPS tokens. The threads last, and running out
// of memory is a status.
//
// A decode on the CPU stops at the next node once `*cancel` is not 0; that may be null. A callback into Python would
// wait for the interpreter lock at every node.
SFI_API void sfi_decode(struct llama_context * const * contexts, const struct llama_batch * batches, int32_t n,
                        int32_t * cancel, int32_t * statuses);

// Lends a context those threads for `work`, which decodes in it. Returns its result, or 0 if it throws.
SFI_API int32_t sfi_with_threads(struct llama_context * ctx, int32_t (*work)(void *), void * data);

// What a context takes, or would take if its model was loaded with `no_alloc`.
SFI_API void sfi_get_footprint(struct llama_context * ctx, struct sfi_footprint * footprint);

// llama_state_seq_save_file for sequence 0 and no tokens, to a new or empty file. It stops once `*cancel` is not 0.
// Returns the bytes, or 0.
SFI_API int64_t sfi_save_cache(struct llama_context * ctx, const char * path, const int32_t * cancel);

// Reads what sfi_save_cache wrote into an empty cache. Returns the bytes, or 0.
SFI_API int64_t sfi_load_cache(struct llama_context * ctx, const char * path, const int32_t * cancel);

// Makes an empty cache a copy of another of the same model and types. Of global layers only the first `n_rows` get
// their values, so the caller has to remove the rest. False if it failed or was cancelled.
SFI_API int32_t sfi_copy_cache(struct llama_context * ctx, struct llama_context * source, int32_t n_rows,
                               const int32_t * cancel);

// From a call with 1 to one with 0, a failed assertion on this thread makes a model or a context fail to load, where
// it would abort the process. The pairs nest.
SFI_API void sfi_catch_aborts(int32_t on);

// For benchmarks: fill an empty cache with `n_rows` random rows, as if a prompt had been read. False if it cannot.
// A hybrid's recurrent state stays empty, and begins with the next token.
SFI_API int32_t sfi_fill_cache(struct llama_context * ctx, int32_t n_rows);

// These take a context that SFI accepted.

// Where the op runs: "cuda", "portable", the CPU's instruction set, or several, as in "cuda+avx2". It lasts as long as
// the context.
SFI_API const char * sfi_get_kernel(struct llama_context * ctx);

// After a change to the graph's outputs, such as a head for drafts makes. llama.cpp would size its buffers again in the
// next decode, and that drops the codes and the stored queries. This does it now, and keeps them. False if it fails.
SFI_API int32_t sfi_note_new_outputs(struct llama_context * ctx);

// The quickest kind of step that a token at `position` can take: fast while the last slow step still serves, and dense
// where rows are not at their positions. A plan for a quicker one is not followed.
SFI_API int32_t sfi_get_quickest_kind(struct llama_context * ctx, int32_t position);

// Up to this many rows, layers that are not on the CPU op take upstream's attention in every step. At first it is 0.
SFI_API void sfi_set_break_even(struct llama_context * ctx, int32_t n_rows);

// Of the last such layer, on tensors of its own with `n_rows`: the seconds of upstream's attention and of a fast step.
// False if they do not fit. `name` gets what they depend on, beside the device; with no rows, that is all it does.
SFI_API int32_t sfi_time_steps(struct llama_context * ctx, int32_t n_rows, double seconds[2], char name[256]);

// One plan for each token of the next decode. Several are for tokens that are known beforehand: each takes the step
// that it would take alone, and the weights are read once. That needs logits for every token. Unless every layer is on
// the CPU op, they must also be all dense, or all fast with the scout. Otherwise the batch is dense.
SFI_API void sfi_set_plans(struct llama_context * ctx, const struct sfi_plan * plans, int32_t n_plans);

// Removes the tokens from position `n_kept` on. Where they are a draft, which is fewer than SFI_MAX_STEPS at the end of
// the last batch and no slow step, it is as if they had not been there. Otherwise the selection is lost.
SFI_API void sfi_take_back(struct llama_context * ctx, int32_t n_kept);

// Until the next sfi_set_plans, batches may read the tokens at these positions sparsely, in layers on the CPU.
SFI_API void sfi_set_sparse_reading(struct llama_context * ctx, int32_t begin, int32_t end);

// From now on, steps find their peaks among these rows. An empty range, as at first, turns that off.
SFI_API void sfi_watch(struct llama_context * ctx, int32_t begin, int32_t end);

// Copies the peaks of the step at `position`, one of the last decode's last SFI_MAX_STEPS, for each head of each global
// layer on the CPU op, and of a few others. Returns their number, which is 0 if that step found none. With null `peaks`
// it only counts.
SFI_API int32_t sfi_get_peaks(struct llama_context * ctx, int32_t position, struct sfi_peak * peaks);

SFI_API void sfi_get_status(struct llama_context * ctx, struct sfi_status * status);

// For tests: the last sfi::Step of the last decode.
SFI_API void sfi_get_step(struct llama_context * ctx, void * step);

// For tests: copy a KV head's selected rows, in slot order, and return their number. -1 if the layer has no selection.
SFI_API int32_t sfi_get_selected(struct llama_context * ctx, int32_t layer, int32_t kv_head, int32_t * rows);

// The same for the rows that the last fast step scouted, ascending, with its bar.
SFI_API int32_t sfi_get_scouted(struct llama_context * ctx, int32_t layer, int32_t kv_head, int32_t * rows,
                                float * bar);

#ifdef __cplusplus
}
#endif
