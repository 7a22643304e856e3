#include "context.h"

#include "llama-batch.h"
#include "llama-kv-cache.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

namespace sfi {

namespace {

constexpr sfi_plan kDense{};

} // namespace

Context::Context(llama_kv_cache & cache, const sfi_options & options, bool no_alloc, bool has_gpu, bool has_grids) :
    cache_(cache),
    options_(options),
    has_gpu_(has_gpu),
    has_grids_(has_grids),
    layers_(no_alloc),
    planner_(std::clamp<int>(options.largest.n_selected, 0, int(cache.get_size())), options.largest.n_scout > 0) {
    status_.found_share = -1.0f;
}

const Layer & Context::layer(int il, const Shape & shape, const ggml_tensor * k, const Home & home) {
    planner_.add_layer(shape);
    return layers_.get(il, shape, k, home);
}

sfi_status Context::status() {
    if (std::exchange(has_new_check_, false)) {
        status_.found_share = layers_.read_checks(planner_.selector(), is_stock_);
    }
    sfi_status status   = status_;
    status.rows_read    = std::llround(rows_read_ + layers_.count_rows_scouted());
    status.state_bytes  = layers_.state_bytes();
    status.row_bytes    = layers_.row_bytes();
    status.code_bytes   = layers_.code_bytes();
    status.recent_start = planner_.recent_start();
    status.cpu_layers   = layers_.n_on_cpu_op();
    status.other_layers = layers_.size() - layers_.n_on_cpu_op();
    status.has_gpu      = has_gpu_;
    status.reads_on_cpu = layers_.all_on_cpu_op() && (!has_gpu_ || options_.reads_on_cpu);
    return status;
}

void Context::set_plans(const sfi_plan * plans, size_t n) {
    plans_.assign(plans, plans + n);
    next_plan_ = 0;
    set_sparse_reading(0, 0);
}

bool Context::steps_through(const llama_ubatch & ubatch) const {
    // A model may drop the tokens that are no outputs before its last layers, and cut the mask to match.
    if (ubatch.n_tokens > plans_.size() - next_plan_ || std::count(ubatch.output, ubatch.output + ubatch.n_tokens, 0)) {
        return false;
    }
    const std::vector<Step> steps = layers_.all_on_cpu_op() ? std::vector<Step>() : next_steps(int(ubatch.n_tokens));
    return steps.size() <= SFI_MAX_STEPS && std::all_of(steps.begin(), steps.end(), [&](const Step & step) {
               const bool scouts =
                   step.kind == SFI_STEP_FAST && step.selector.n_scout > 0 && options_.largest.n_scout > 0;
               return step.kind == steps[0].kind && (scouts || step.kind == SFI_STEP_DENSE);
           });
}

bool Context::is_below_break_even(int position) {
    if (position >= break_even_ && std::exchange(has_lone_slow_, false)) {
        planner_.invalidate();
    }
    return position < break_even_;
}

void Context::notice_edits() {
    const uint32_t first = std::exchange(cache_.first_edited, UINT32_MAX);
    if (first < n_ordered_) {
        n_ordered_ = first;
        planner_.notice_edit(int(first));
    }
}

void Context::take_back(llama_memory_i & memory, int n_kept) {
    notice_edits();
    const auto n_rows = uint32_t(count_rows());
    const auto n_back = size_t(n_rows) - size_t(n_kept);
    const bool is_draft =
        n_ordered_ == n_rows && n_back < std::min<size_t>(steps_.size(), SFI_MAX_STEPS) &&
        steps_.back().n_rows == int(n_rows) &&
        std::none_of(steps_.end() - n_back, steps_.end(), [](const Step & step) { return step.kind == SFI_STEP_SLOW; });
    memory.seq_rm(0, uint32_t(n_kept) < n_ordered_ ? cache_.get_cells(0).pos_get(n_kept) : n_kept, -1);
    if (!is_draft) {
        return;
    }
    n_ordered_ = std::min(n_ordered_, std::exchange(cache_.first_edited, UINT32_MAX));
    for (size_t i = 0; i < n_back; ++i, steps_.pop_back()) {
        status_.steps[steps_.back().kind] -= 1;
        planner_.take_back(steps_.back());
    }
    status_.last_kind = steps_.back().kind;
}

// The rows, or -1.
int Context::count_if_in_order() {
    notice_edits();

    const llama_kv_cells & cells = cache_.get_cells(0);
    const auto             fits  = [&](uint32_t i) {
        return has_grids_ && i > 0 ? cells.pos_get(i) >= cells.pos_get(i - 1) : cells.pos_get(i) == llama_pos(i);
    };
    while (n_ordered_ < cells.get_used() && !cells.is_empty(n_ordered_) && fits(n_ordered_)) {
        ++n_ordered_;
    }
    return n_ordered_ == cells.get_used() ? int(n_ordered_) : -1;
}

bool Context::in_order(const llama_ubatch & ubatch) {
    const int first = count_if_in_order() - int(ubatch.n_tokens);
    return ubatch.pos && first >= 0 && cache_.get_cells(0).pos_get(first) == ubatch.pos[0];
}

int Context::quickest_kind(int position) {
    is_below_break_even(position);
    return count_if_in_order() != position ? SFI_STEP_DENSE : planner_.is_fresh() ? SFI_STEP_FAST : SFI_STEP_SLOW;
}

int Context::count_rows() const { return int(cache_.get_cells(0).used_max_p1()); }

const sfi_plan & Context::next_plan() const { return next_plan_ < plans_.size() ? plans_[next_plan_] : kDense; }

std::vector<Step> Context::next_steps(int n) const {
    Planner           planner = planner_;
    std::vector<Step> steps;
    for (int i = 0; i < n; ++i) {
        const sfi_plan & plan = next_plan_ + i < plans_.size() ? plans_[next_plan_ + i] : kDense;
        steps.push_back(planner.begin(plan, count_rows() - n + 1 + i, 1, true));
    }
    return steps;
}

std::pair<Step, Step> Context::usual_steps(int n_rows) const {
    sfi_plan plan{SFI_STEP_SLOW, options_.largest, 0, {}};
    plan.selector.n_selected = std::min(plan.selector.n_selected, n_rows / 2);

    Planner    planner(max_selected(), options_.largest.n_scout > 0);
    const Step slow = planner.begin(plan, n_rows - 1, 1, true);
    plan.kind       = SFI_STEP_FAST;
    return {slow, planner.begin(plan, n_rows, 1, true)};
}

Step Context::largest_step(int kind, int n_rows) const {
    Step step = Planner(max_selected(), options_.largest.n_scout > 0)
                    .begin({SFI_STEP_SLOW, options_.largest, 0, {}}, n_rows, 1, true);
    if (step.kind == SFI_STEP_SLOW) {
        step.kind   = kind;
        step.n_echo = SFI_MAX_ECHO;
        step.selector.n_pool =
            std::clamp<int>(std::max(options_.largest.n_pool, options_.largest.n_queries - 1), 0, SFI_MAX_POOL);
    }
    return step;
}

const std::vector<Step> & Context::begin_steps(const llama_ubatch & ubatch, bool masked, bool causal) {
    status_.scattered  = !in_order(ubatch);
    const int n_tokens = int(ubatch.n_tokens);

    is_stock_ = is_below_break_even(count_rows() - n_tokens);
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
            steps_.push_back(begin_step(next_plan(), count_rows() - later, 1));
            next_plan_                = std::min(next_plan_ + 1, plans_.size());
            steps_.back().watch_begin = watched().begin;
            steps_.back().watch_end   = watched().end;
        }
    }
    // Without logits, the last layer computes no queries.
    if (layers_.all_on_cpu_op() && std::all_of(ubatch.output, ubatch.output + n_tokens, std::logical_not<>())) {
        planner_.forget_queries();
    }
    return steps_;
}

Step Context::begin_step(const sfi_plan & plan, int n_rows, int n_tokens) {
    Step step = planner_.begin(plan, n_rows, n_tokens, !status_.scattered);
    has_new_check_ |= step.kind == SFI_STEP_SLOW;
    has_lone_slow_ |= step.kind == SFI_STEP_SLOW && is_stock_ && !layers_.all_on_cpu_op();
    status_.last_kind = step.kind;
    status_.steps[step.kind] += 1;
    if (n_tokens == 1) {
        rows_read_ += step.kind == SFI_STEP_FAST ? layers_.count_rows_read(step, is_stock_) : step.n_rows;
        status_.rows_total += step.n_rows;
    }
    return step;
}

int Context::copy_peaks(int position, sfi_peak * peaks) const {
    const auto found_them = [&](const Step & step) {
        return step.n_rows - 1 == position && step.watch_begin < step.watch_end;
    };
    const auto first = steps_.end() - std::min<size_t>(steps_.size(), SFI_MAX_STEPS);
    const auto step  = std::find_if(first, steps_.end(), found_them);
    if (step == steps_.end()) {
        return 0;
    }
    int n = layers_.copy_peaks(position, peaks);
    if (const auto found = graph_peaks_.lock()) {
        for (const portable::Peaks & layer : *found) {
            n += layer.copy(int(step - steps_.begin()), step->watch_begin, peaks ? peaks + n : nullptr);
        }
    }
    return n;
}

int Context::copy_selected(int il, int kv_head, int32_t * rows) const {
    return layers_.copy_selected(il, kv_head, planner_.n_held(), rows);
}

int Context::copy_scouted(int il, int kv_head, int32_t * rows, float * bar) const {
    const Step step        = last_step();
    const bool has_scouted = step.kind == SFI_STEP_FAST && step.selector.n_scout > 0;
    return layers_.copy_scouted(il, kv_head, has_scouted ? step.recent_start : 0, rows, bar);
}

} // namespace sfi
