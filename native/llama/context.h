// SFI's state in one llama_context: it follows the cache, and hands the wrapper's plans to the planner.
#pragma once

#include "layers.h"
#include "planner.h"
#include "portable/layer.h"

#include <memory>
#include <utility>
#include <vector>

class llama_kv_cache;
struct llama_memory_i;
struct llama_ubatch;

namespace sfi {

class Context {
  public:
    // `cache` holds the global layers, and outlives this. With `no_alloc` it is only there to be measured.
    // With `has_grids` (M-RoPE) a picture has fewer positions than rows. What we call a position is always a row.
    Context(llama_kv_cache & cache, const sfi_options & options, bool no_alloc, bool has_gpu, bool has_grids);

    const sfi_options & options() const { return options_; }

    // That form has far more nodes, and llama.cpp reserves some 20 KB of addresses for each that a graph may have.
    bool may_be_portable() const { return has_gpu_ || options_.portable; }

    int max_selected() const { return planner_.max_selected(); }

    const Layers & layers() const { return layers_; }

    // The layer's state, allocated beside `k` on first use.
    const Layer & layer(int il, const Shape & shape, const ggml_tensor * k, const Home & home);

    // A decode must have ended.
    sfi_status status();

    void set_plans(const sfi_plan * plans, size_t n);

    void set_sparse_reading(int begin, int end) { sparse_begin_ = begin, sparse_end_ = end; }

    void watch(int begin, int end) { watch_begin_ = begin, watch_end_ = end; }

    portable::Range watched() const { return {std::max(watch_begin_, 0), watch_end_}; }

    // The peaks that the graph which is about to run finds in stock ops. They last as long as that graph.
    void expect_peaks(std::weak_ptr<const std::vector<portable::Peaks>> peaks) { graph_peaks_ = std::move(peaks); }

    void set_break_even(int n_rows) { break_even_ = n_rows; }

    // Whether the layers that are not on the CPU op leave the step at `position`, and its draft, to upstream because
    // the context is short. Where that ends, what slow steps have done for the CPU op's layers alone is dropped.
    bool is_below_break_even(int position);

    // Whether each of a batch's tokens is to take a step of its own.
    bool steps_through(const llama_ubatch & ubatch) const;

    // See sfi_take_back. `memory` holds all the layers.
    void take_back(llama_memory_i & memory, int n_kept);

    void invalidate() { planner_.invalidate(); }

    template <class F> void keeping_state(F work) {
        const Planner planner = planner_;
        work();
        planner_ = planner;
    }

    void forgo_pooling() { planner_.forgo_pooling(); }

    void note_inexact_drafts() { status_.inexact_drafts = true; }

    // Whether the cells are as they were appended, with `ubatch` (already placed) as the last.
    // Only then can a step address rows without a mask.
    bool in_order(const llama_ubatch & ubatch);

    // See sfi_get_quickest_kind.
    int quickest_kind(int position);

    // Rows up to the last used one.
    int count_rows() const;

    // What begin_steps would make of the last `n` tokens, if they are in order.
    std::vector<Step> next_steps(int n) const;

    // A slow step and the fast one after it, in a full cache of `n_rows`.
    std::pair<Step, Step> usual_steps(int n_rows) const;

    // The slow or fast step of the options that takes the most memory, in a full cache of `n_rows`.
    Step largest_step(int kind, int n_rows) const;

    // Uses up plans, and counts the steps: one for each token, or one in all if `masked`. Called once for a graph run.
    const std::vector<Step> & begin_steps(const llama_ubatch & ubatch, bool masked, bool causal);

    // Of the last graph run. A dense one before the first.
    Step last_step() const { return steps_.empty() ? Step{} : steps_.back(); }

    int copy_peaks(int position, sfi_peak * peaks) const;
    int copy_selected(int il, int kv_head, int32_t * rows) const;
    int copy_scouted(int il, int kv_head, int32_t * rows, float * bar) const;

  private:
    void             notice_edits();
    int              count_if_in_order();
    const sfi_plan & next_plan() const;
    Step             begin_step(const sfi_plan & plan, int n_rows, int n_tokens);

    llama_kv_cache &  cache_;
    const sfi_options options_;
    const bool        has_gpu_;
    const bool        has_grids_;

    Layers  layers_;
    Planner planner_;

    std::vector<sfi_plan> plans_;
    size_t                next_plan_ = 0;
    std::vector<Step>     steps_; // of the current graph run

    int sparse_begin_ = 0; // positions
    int sparse_end_   = 0;
    int watch_begin_  = 0;
    int watch_end_    = 0;

    int  break_even_    = 0;
    bool is_stock_      = false; // the last steps were below it
    bool has_lone_slow_ = false; // a slow step was

    std::weak_ptr<const std::vector<portable::Peaks>> graph_peaks_;

    sfi_status status_{};
    bool       has_new_check_ = false;
    double     rows_read_     = 0.0; // less those that the CPU op scouted
    uint32_t   n_ordered_     = 0;   // leading cells known to be in order
};

} // namespace sfi
