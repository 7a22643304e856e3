#include "planner.h"

#include <algorithm>
#include <utility>

namespace sfi {

Step Planner::begin(const sfi_plan & plan, int n_rows, int n_tokens, bool in_order) {
    Step step{};
    step.n_rows = n_rows;
    step.kind   = plan.kind;

    if (step.kind == SFI_STEP_FAST && is_fresh_) {
        plan_fast(plan, step);
    } else if (step.kind == SFI_STEP_DENSE || !plan_slow(plan, step)) {
        step.kind = SFI_STEP_DENSE;
        drop_selection();
        for (int at = step.n_rows - std::min<int>(n_tokens, SFI_MAX_POOL); at < step.n_rows; ++at) {
            stored_positions_[at % SFI_MAX_POOL] = in_order ? at : -1;
        }
    }
    return step;
}

void Planner::take_back(const Step & step) {
    n_fast_ -= step.kind == SFI_STEP_FAST;
    forget_from(step.n_rows - 1);
}

void Planner::notice_edit(int first) {
    drop_selection();
    forget_from(first);
}

// Queries from before the row still belong to this history: a regenerated reply pools the same ones.
void Planner::forget_from(int row) {
    n_coded_ = std::min(n_coded_, row / kCodeRows * kCodeRows);
    std::replace_if(stored_positions_.begin(), stored_positions_.end(), [&](int at) { return at >= row; }, -1);
}

void Planner::forget_queries() {
    drop_selection();
    stored_positions_.fill(-1);
}

void Planner::invalidate() {
    n_coded_ = 0;
    forget_queries();
}

void Planner::add_layer(const Shape & shape) { least_group_ = std::min(least_group_, shape.group()); }

// False if there is no candidate, or no way to find one.
bool Planner::plan_slow(const sfi_plan & plan, Step & step) {
    sfi_selector selector = plan.selector;
    selector.n_sink       = std::clamp(selector.n_sink, 0, step.n_rows);
    selector.look_ahead   = std::clamp<int>(selector.look_ahead, 0, SFI_MAX_LOOK_AHEAD);

    const int recent_start = step.n_rows - 1 - std::clamp(selector.n_recent, 0, step.n_rows);
    selector.n_selected    = std::min({selector.n_selected, max_selected_, recent_start - selector.n_sink});
    if (recent_start <= selector.n_sink || selector.n_selected < (selector.n_scout > 0 && has_codes_ ? 0 : 1)) {
        return false;
    }
    // Slots are only ever added, and the portable form keeps none while it scouts.
    if (selector.n_selected < n_held_ || (selector.n_scout > 0) != (selector_.n_scout > 0)) {
        n_held_ = 0;
    }

    if (n_held_ == 0) {
        n_fast_         = 0;
        selector.n_pool = selector.n_selected > 0 ? count_prompt_queries(selector.n_pool, step.n_rows) : 0;
    } else {
        const int n_stored = n_fast_ / kQueryStride;
        selector.n_pool    = std::min(count_reply_queries(selector.n_queries), n_stored);
        step.reply_query   = (n_stored - selector.n_pool) % kReplyQueries;
    }

    is_fresh_     = true;
    step.kind     = SFI_STEP_SLOW;
    step.selector = selector_ = selector;
    step.n_held               = std::exchange(n_held_, selector.n_selected);
    step.recent_start = recent_start_ = recent_start;

    // The step codes every block that has a candidate. One that is not yet full is coded again next time.
    step.n_coded = n_coded_;
    if (selector.n_scout > 0) {
        n_coded_ = std::max(n_coded_, std::min(round_up(recent_start, kCodeRows), step.n_rows / kCodeRows * kCodeRows));
    }
    return true;
}

// The stored ones that lead up to a step without a gap.
int Planner::count_prompt_queries(int most, int n_rows) const {
    most  = std::min({most, max_pool_, n_rows - 1});
    int n = 0;
    for (int at = n_rows - 2; n < most && stored_positions_[at % SFI_MAX_POOL] == at; --at) {
        ++n;
    }
    return n;
}

// That a refresh needs beside its own, for a KV head to hear `n_queries`.
int Planner::count_reply_queries(int n_queries) const {
    return ceil_div<int>(std::clamp<int>(n_queries, 1, SFI_MAX_QUERIES), least_group_) - 1;
}

void Planner::plan_fast(const sfi_plan & plan, Step & step) {
    step.selector     = selector_;
    step.n_held       = n_held_;
    step.recent_start = recent_start_;

    step.reply_query = ++n_fast_ % kQueryStride == 0 ? (n_fast_ / kQueryStride - 1) % kReplyQueries : kNotStored;

    const auto is_candidate = [&](int row) { return row >= selector_.n_sink && row < step.recent_start; };
    const int  n_asked      = std::clamp<int>(plan.n_echo, 0, SFI_MAX_ECHO);
    int32_t *  end          = std::copy_if(plan.echo, plan.echo + n_asked, step.echo, is_candidate);
    std::sort(step.echo, end);
    step.n_echo = int(std::unique(step.echo, end) - step.echo);
}

} // namespace sfi
