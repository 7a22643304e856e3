#include "context.h"

#include "llama-batch.h"
#include "llama-kv-cache.h"
#include "pages.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace sfi {

Context::Context(llama_kv_cache & cache, int max_selected, bool scouts, bool no_alloc) :
    cache_(cache),
    max_selected_(std::clamp<int>(max_selected, 0, int(cache.get_size()))),
    scouts_(scouts),
    no_alloc_(no_alloc) {
    invalidate();
}

template <class F> double Context::mean_over_scouts(F total) const {
    double sum     = 0.0;
    int    n_heads = 0;
    for (const auto & entry : layers_) {
        if (const Layer & layer = entry.second; layer.shape.has_codes && !no_alloc_) {
            sum += total(layer);
            n_heads += layer.shape.n_head_kv;
        }
    }
    return sum / std::max(n_heads, 1);
}

sfi_status Context::status() const {
    sfi_status status = status_;
    status.rows_read += int64_t(mean_over_scouts([](const Layer & layer) { return double(*layer.scout().n_read); }));
    return status;
}

void Context::invalidate() {
    n_held_ = n_coded_ = 0;
    stored_positions_.fill(-1);
}

void Context::set_plans(const sfi_plan * plans, size_t n) {
    plans_.assign(plans, plans + n);
    next_plan_ = 0;
    set_sparse_reading(0, 0);
}

bool Context::steps_through(const llama_ubatch & ubatch) const {
    // A model may drop the tokens that are no outputs before its last layers, and cut the mask to match.
    return !on_gpu_ && ubatch.n_tokens <= plans_.size() - next_plan_ &&
           std::all_of(ubatch.output, ubatch.output + ubatch.n_tokens, [](int8_t is_output) { return is_output != 0; });
}

void Context::notice_edits() {
    const uint32_t first = std::exchange(cache_.first_edited, UINT32_MAX);
    if (first >= n_ordered_) {
        return;
    }
    n_ordered_ = first;
    n_held_    = 0;
    n_coded_   = std::min(n_coded_, int(first) / kCodeRows * kCodeRows);
    // Queries from before the edit still belong to this history: a regenerated reply pools the same ones.
    std::replace_if(stored_positions_.begin(), stored_positions_.end(), [&](int at) { return at >= int(first); }, -1);
}

void Context::take_back(llama_memory_i & memory, int n_kept) {
    notice_edits();
    const auto n_rows = uint32_t(count_rows());
    const auto n_back = size_t(n_rows) - size_t(n_kept);
    const bool is_draft =
        n_ordered_ == n_rows && n_back < std::min<size_t>(steps_.size(), SFI_MAX_STEPS) &&
        steps_.back().n_rows == int(n_rows) &&
        std::none_of(steps_.end() - n_back, steps_.end(), [](const Step & step) { return step.kind == SFI_STEP_SLOW; });
    memory.seq_rm(0, n_kept, -1);
    if (!is_draft) {
        return;
    }
    // The rows were all in recent, so no selection or code knows of them.
    const int n_held = n_held_;
    notice_edits();
    n_held_ = n_held;
    for (size_t i = 0; i < n_back; ++i, steps_.pop_back()) {
        status_.steps[steps_.back().kind] -= 1;
        n_fast_ -= steps_.back().kind == SFI_STEP_FAST;
    }
    status_.last_kind = steps_.back().kind;
}

bool Context::in_order(const llama_ubatch & ubatch) {
    notice_edits();

    const llama_kv_cells & cells = cache_.get_cells(0);
    const uint32_t         used  = cells.get_used();
    while (n_ordered_ < used && !cells.is_empty(n_ordered_) && cells.pos_get(n_ordered_) == llama_pos(n_ordered_)) {
        ++n_ordered_;
    }
    return n_ordered_ == used && ubatch.pos && ubatch.pos[0] + int64_t(ubatch.n_tokens) == used;
}

int Context::count_rows() const { return int(cache_.get_cells(0).used_max_p1()); }

const std::vector<Step> & Context::begin_steps(const llama_ubatch & ubatch, bool masked, bool causal) {
    static constexpr sfi_plan kDense{};

    status_.scattered  = !in_order(ubatch);
    const int n_tokens = int(ubatch.n_tokens);

    steps_.clear();
    if (masked) {
        next_plan_ = plans_.size();
        steps_.push_back(begin_step(kDense, count_rows(), n_tokens));
        if (causal && !status_.scattered) {
            steps_.back().sparse_begin = sparse_begin_;
            steps_.back().sparse_end   = sparse_end_;
        }
    } else {
        for (int later = n_tokens - 1; later >= 0; --later) {
            const sfi_plan & plan = next_plan_ < plans_.size() ? plans_[next_plan_++] : kDense;
            steps_.push_back(begin_step(plan, count_rows() - later, 1));
            if (!on_gpu_) {
                steps_.back().watch_begin = std::max(watch_begin_, 0);
                steps_.back().watch_end   = watch_end_;
            }
        }
    }
    // Without logits, the last layer computes no queries.
    if (!on_gpu_ && std::all_of(ubatch.output, ubatch.output + n_tokens, std::logical_not<>())) {
        n_held_ = 0;
        stored_positions_.fill(-1);
    }
    return steps_;
}

Step Context::begin_step(const sfi_plan & plan, int n_rows, int n_tokens) {
    Step step{};
    step.n_rows = n_rows;
    step.kind   = plan.kind;

    if (step.kind == SFI_STEP_FAST && n_held_ > 0) {
        plan_fast(plan, step);
    } else if (step.kind == SFI_STEP_DENSE || !plan_slow(plan, step)) {
        step.kind = SFI_STEP_DENSE;
        n_held_   = 0;
        for (int at = step.n_rows - std::min<int>(n_tokens, SFI_MAX_POOL); at < step.n_rows; ++at) {
            stored_positions_[at % SFI_MAX_POOL] = status_.scattered ? -1 : at;
        }
    }

    status_.last_kind = step.kind;
    status_.steps[step.kind] += 1;
    if (n_tokens == 1) {
        const int in_fast_step = step.selector.n_sink + step.n_held + step.n_echo + step.n_rows - step.recent_start;
        status_.rows_read += step.kind == SFI_STEP_FAST ? in_fast_step : step.n_rows;
        status_.rows_total += step.n_rows;
    }
    return step;
}

// False if there is nothing to select from.
bool Context::plan_slow(const sfi_plan & plan, Step & step) {
    sfi_selector selector = plan.selector;
    selector.n_sink       = std::clamp(selector.n_sink, 0, step.n_rows);
    selector.look_ahead   = std::clamp<int>(selector.look_ahead, 0, SFI_MAX_LOOK_AHEAD);

    const int recent_start = step.n_rows - 1 - std::clamp(selector.n_recent, 0, step.n_rows);
    selector.n_selected    = std::min({selector.n_selected, max_selected_, recent_start - selector.n_sink});
    if (selector.n_selected <= 0) {
        return false;
    }
    // Slots are only ever added.
    if (selector.n_selected < n_held_) {
        n_held_ = 0;
    }

    if (n_held_ == 0) {
        n_fast_         = 0;
        selector.n_pool = count_prompt_queries(selector.n_pool, step.n_rows);
    } else {
        const int n_stored = n_fast_ / kQueryStride;
        selector.n_pool    = std::min(count_reply_queries(selector.n_queries), n_stored);
        step.reply_query   = (n_stored - selector.n_pool) % kReplyQueries;
    }

    step.kind     = SFI_STEP_SLOW;
    step.selector = selector_ = selector;
    step.n_held               = std::exchange(n_held_, selector.n_selected);
    step.recent_start = status_.recent_start = recent_start;

    // The step codes every block that has a candidate. One that is not yet full is coded again next time.
    step.n_coded = n_coded_;
    if (selector.n_scout > 0) {
        n_coded_ = std::max(n_coded_, std::min(round_up(recent_start, kCodeRows), step.n_rows / kCodeRows * kCodeRows));
    }
    return true;
}

// The stored ones that lead up to a step without a gap.
int Context::count_prompt_queries(int most, int n_rows) const {
    most  = std::min({most, max_pool_, n_rows - 1});
    int n = 0;
    for (int at = n_rows - 2; n < most && stored_positions_[at % SFI_MAX_POOL] == at; --at) {
        ++n;
    }
    return n;
}

// That a refresh needs beside its own, for a KV head to hear `n_queries`.
int Context::count_reply_queries(int n_queries) const {
    return ceil_div<int>(std::clamp<int>(n_queries, 1, SFI_MAX_QUERIES), least_group_) - 1;
}

void Context::plan_fast(const sfi_plan & plan, Step & step) {
    step.selector     = selector_;
    step.n_held       = n_held_;
    step.recent_start = status_.recent_start;
    step.mean_need    = float(mean_over_scouts(
        [](const Layer & layer) { return double(layer.shape.n_head_kv) * layer.scout().mean_need(layer.shape); }));

    step.reply_query = ++n_fast_ % kQueryStride == 0 ? (n_fast_ / kQueryStride - 1) % kReplyQueries : kNotStored;

    const auto is_candidate = [&](int row) { return row >= selector_.n_sink && row < step.recent_start; };
    const int  n_asked      = std::clamp<int>(plan.n_echo, 0, SFI_MAX_ECHO);
    int32_t *  end          = std::copy_if(plan.echo, plan.echo + n_asked, step.echo, is_candidate);
    std::sort(step.echo, end);
    step.n_echo = int(std::unique(step.echo, end) - step.echo);
}

ggml_tensor * Context::layer_state(int il, const Shape & shape, const ggml_tensor * k, const Home & home) {
    if (const auto found = layers_.find(il); found != layers_.end()) {
        return found->second.state;
    }

    const LayerState layout(shape, nullptr);

    ggml_context_ptr context(ggml_init({ggml_tensor_overhead(), nullptr, true}));
    ggml_tensor *    state = new_state(context.get(), shape);
    ggml_format_name(state, "sfi_state_l%d", il);

    ggml_backend_buffer_ptr buffer = llama_memory_bufs::alloc_buf(
        context.get(), ggml_backend_buffer_get_type(k->view_src->buffer), no_alloc_, "SFI's state");
    if (!no_alloc_) {
        use_huge_pages(buffer.get());
        // The packed rows are left untouched, and so take no memory until a context outgrows the budget.
        ggml_backend_tensor_memset(state, 0, 0, layout.index_size);
    }

    const auto scratch = int64_t(selector_scratch_bytes(shape));
    status_.state_bytes += int64_t(layout.size) + std::max<int64_t>(scratch - scratch_bytes_, 0);
    scratch_bytes_ = std::max(scratch_bytes_, scratch);
    status_.row_bytes += int64_t(shape.n_head_kv * (shape.k_bytes() + shape.v_bytes()));

    if (const std::string name = home.op ? home.op->name : cpu_kernel_name(); kernel_.find(name) == std::string::npos) {
        kernel_ = kernel_.empty() ? name : home.op ? name + "+" + kernel_ : kernel_ + "+" + name;
    }
    least_group_ = std::min(least_group_, shape.group());
    on_gpu_ |= home.op != nullptr;
    layers_.emplace(il, Layer{shape, std::move(context), std::move(buffer), state});
    return state;
}

std::map<ggml_backend_buffer_type_t, size_t> Context::memory_breakdown() const {
    std::map<ggml_backend_buffer_type_t, size_t> bytes;

    bool on_host = false;
    for (const auto & entry : layers_) {
        const Layer & layer = entry.second;
        bytes[ggml_backend_buffer_get_type(layer.buffer.get())] += ggml_nbytes(layer.state);
        on_host |= ggml_backend_buft_is_host(ggml_backend_buffer_get_type(layer.buffer.get()));
    }
    bytes[ggml_backend_cpu_buffer_type()] += on_host ? size_t(scratch_bytes_) : 0;
    return bytes;
}

int Context::copy_peaks(int position, sfi_peak * peaks) const {
    const auto found_them = [&](const Step & step) {
        return step.n_rows - 1 == position && step.watch_begin < step.watch_end;
    };
    if (std::none_of(steps_.end() - std::min<size_t>(steps_.size(), SFI_MAX_STEPS), steps_.end(), found_them)) {
        return 0;
    }
    int n = 0;
    for (const auto & entry : layers_) {
        const Shape & s = entry.second.shape;
        if (peaks) {
            std::copy_n(LayerState(s, entry.second.state->data).peaks_at(s, position), s.n_head, peaks + n);
        }
        n += s.n_head;
    }
    return n;
}

int Context::copy_selected(int il, int kv_head, int32_t * rows) const {
    const auto found = layers_.find(il);
    if (found == layers_.end() || kv_head < 0 || kv_head >= found->second.shape.n_head_kv) {
        return -1;
    }
    // The slots lead the state.
    const size_t offset = size_t(kv_head) * max_selected_ * sizeof(int32_t);
    ggml_backend_tensor_get(found->second.state, rows, offset, n_held_ * sizeof(int32_t));
    return n_held_;
}

int Context::copy_scouted(int il, int kv_head, int32_t * rows) const {
    const auto found = layers_.find(il);
    if (found == layers_.end() || kv_head < 0 || kv_head >= found->second.shape.n_head_kv) {
        return -1;
    }
    const ScoutState scout       = found->second.scout();
    const bool       has_scouted = scout.found && selector_.n_scout > 0 && status_.last_kind == SFI_STEP_FAST;

    int n = 0;
    for (int row = 0; has_scouted && row < status_.recent_start; ++row) {
        if (scout.found[kv_head * scout.n_words + row / 64] >> (row % 64) & 1) {
            rows[n++] = row;
        }
    }
    return n;
}

} // namespace sfi
