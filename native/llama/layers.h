// What SFI keeps for each global layer, in the memory where that layer's K is.
#pragma once

#include "device.h"
#include "ggml-cpp.h"
#include "portable/state.h"

#include <map>
#include <string>

namespace sfi {

struct Layer {
    Shape                   shape;
    Op                      op;
    ggml_backend_dev_t      device;
    ggml_context_ptr        context;
    ggml_backend_buffer_ptr buffer;
    ggml_tensor *           native = nullptr; // a LayerState
    portable::State         portable;
    float                   bar       = 0.0f; // that the last slow step chose
    float                   n_scouted = 0.0f; // the rows that it expects a fast step to find, in all KV heads

    // [n_head][SFI_MAX_POOL][d_k], where the prompt's last queries go.
    ggml_tensor * prompt_queries(ggml_context * graph) const;
};

class Layers {
  public:
    // With `no_alloc` they are only there to be measured.
    explicit Layers(bool no_alloc) : no_alloc_(no_alloc) {}

    // Allocated beside `k` on first use.
    const Layer & get(int il, const Shape & shape, const ggml_tensor * k, const Home & home);

    bool empty() const { return layers_.empty(); }

    // Only the CPU op takes steps of mixed kinds at once, and can do without a batch's last queries.
    bool all_on_cpu_op() const { return n_on_cpu_op_ == size(); }
    int  n_on_cpu_op() const { return n_on_cpu_op_; }
    int  size() const { return int(layers_.size()); }

    const Layer * last_off_cpu_op() const; // or null

    // The CPU op finds its peaks on the way. Elsewhere that takes a pass over K, so only a few layers do it.
    bool is_probed(int il) const;

    const std::string & kernel() const { return kernel_; }

    int64_t state_bytes() const;
    int64_t row_bytes() const;
    int64_t code_bytes() const;

    // In the mean KV head: the rows of a fast step, less those that the CPU op scouts; and those, for all steps so far.
    // Here and below, `is_stock`: the layers that are not on the CPU op took upstream's attention.
    double count_rows_read(const Step & step, bool is_stock) const;
    double count_rows_scouted() const;

    // After a slow step: takes note of each layer's bar. Returns the share of the mean head's attention that a fast
    // step would have read, or -1 if no layer knows.
    float read_checks(const sfi_selector & selector, bool is_stock);

    // The states, and the CPU op's scratch. Any other op's scratch is part of the graph.
    std::map<ggml_backend_buffer_type_t, size_t> memory_breakdown() const;

    int copy_peaks(int position, sfi_peak * peaks) const;
    int copy_selected(int il, int kv_head, int n_held, int32_t * rows) const;
    int copy_scouted(int il, int kv_head, int n_candidates, int32_t * rows, float * bar) const;

  private:
    const Layer * find(int il, int kv_head) const;
    size_t        scratch_bytes() const;

    // The mean over the KV heads of the layers that pass `counts`, of a figure that `total` adds up for one layer.
    template <class P, class F> double mean(P counts, F total) const;

    const bool no_alloc_;

    std::map<int, Layer> layers_; // by model layer: some models share one KV between layers
    int                  n_on_cpu_op_ = 0;
    std::string          kernel_;
};

} // namespace sfi
