// SFI's state in one llama_context. It has the last word on what a step is: no plan can make it use a stale selection.
#pragma once

#include "device.h"
#include "ggml-cpp.h"
#include "op/op.h"

#include <array>
#include <map>
#include <string>
#include <vector>

class llama_kv_cache;
struct llama_memory_i;
struct llama_ubatch;

namespace sfi {

class Context {
  public:
    // `cache` holds the global layers, and outlives this. With `no_alloc` it is only there to be measured.
    Context(llama_kv_cache & cache, int max_selected, bool scouts, bool no_alloc);

    int max_selected() const { return max_selected_; }

    bool scouts() const { return scouts_; }

    sfi_status status() const;

    const std::string & kernel() const { return kernel_; }

    bool is_on_gpu() const { return on_gpu_; }

    void set_plans(const sfi_plan * plans, size_t n);

    void set_sparse_reading(int begin, int end) { sparse_begin_ = begin, sparse_end_ = end; }

    void watch(int begin, int end) { watch_begin_ = begin, watch_end_ = end; }

    // Whether each of a batch's tokens is to take a step of its own.
    bool steps_through(const llama_ubatch & ubatch) const;

    // See sfi_take_back. `memory` holds all the layers.
    void take_back(llama_memory_i & memory, int n_kept);

    void invalidate();

    // Some layer does not see the prompt's last queries, so no selection can pool them.
    void forgo_pooling() { max_pool_ = 0; }

    // Whether each cell's index is its position, with `ubatch` (already placed) as the last cells.
    // Only then can a step address rows without a mask.
    bool in_order(const llama_ubatch & ubatch);

    // Rows up to the last used one.
    int count_rows() const;

    // Uses up plans, and counts the steps: one for each token, or one in all if `masked`. Called once for a graph run.
    const std::vector<Step> & begin_steps(const llama_ubatch & ubatch, bool masked, bool causal);

    // The layer's LayerState tensor, allocated beside `k` on first use.
    ggml_tensor * layer_state(int il, const Shape & shape, const ggml_tensor * k, const Home & home);

    bool has_layers() const { return !layers_.empty(); }

    // The layers' states, and the CPU op's scratch. A GPU's scratch is part of the graph.
    std::map<ggml_backend_buffer_type_t, size_t> memory_breakdown() const;

    int copy_peaks(int position, sfi_peak * peaks) const;
    int copy_selected(int il, int kv_head, int32_t * rows) const;
    int copy_scouted(int il, int kv_head, int32_t * rows) const;

  private:
    struct Layer {
        Shape                   shape;
        ggml_context_ptr        context;
        ggml_backend_buffer_ptr buffer;
        ggml_tensor *           state;

        // Only a layer in host memory has codes.
        ScoutState scout() const { return LayerState(shape, state->data).scout; }
    };

    void notice_edits();
    Step begin_step(const sfi_plan & plan, int n_rows, int n_tokens);
    bool plan_slow(const sfi_plan & plan, Step & step);
    void plan_fast(const sfi_plan & plan, Step & step);

    // The mean over all KV heads that scout, of a figure that `total` adds up for one layer.
    template <class F> double mean_over_scouts(F total) const;

    int count_prompt_queries(int most, int n_rows) const;
    int count_reply_queries(int n_queries) const;

    llama_kv_cache & cache_;
    const int        max_selected_;
    const bool       scouts_;
    const bool       no_alloc_;

    std::map<int, Layer> layers_; // by model layer: some models share one KV between layers

    std::vector<sfi_plan> plans_;
    size_t                next_plan_ = 0;
    std::vector<Step>     steps_; // of the current graph run

    int sparse_begin_ = 0; // positions
    int sparse_end_   = 0;
    int watch_begin_  = 0;
    int watch_end_    = 0;

    bool        on_gpu_ = false; // in any layer
    sfi_status  status_{};
    int64_t     scratch_bytes_ = 0;
    std::string kernel_;

    uint32_t     n_ordered_ = 0; // leading cells known to hold their own position
    int          n_coded_   = 0; // leading rows whose codes are current
    int          n_held_    = 0; // 0: there is no current selection
    sfi_selector selector_{};    // that made the selection

    int n_fast_      = 0;               // steps since the selection began
    int least_group_ = SFI_MAX_QUERIES; // query heads for each KV head, over the layers

    int                           max_pool_ = SFI_MAX_POOL;
    std::array<int, SFI_MAX_POOL> stored_positions_; // of the prompt's stored queries; -1 for none
};

} // namespace sfi
