// Turns plans into steps. It has the last word on what a step is: no plan can make it use a stale selection.
// It is a plain value, so a copy can try a plan out.
#pragma once

#include "op/op.h"

#include <array>

namespace sfi {

class Planner {
  public:
    Planner(int max_selected, bool has_codes) : max_selected_(max_selected), has_codes_(has_codes) { invalidate(); }

    // The step of `n_tokens` that end a cache of `n_rows`. Unless `in_order`, rows are not at their positions.
    Step begin(const sfi_plan & plan, int n_rows, int n_tokens, bool in_order);

    // Undoes the last step, which was not slow. Its row was in recent, so the selection stays.
    void take_back(const Step & step);

    // The cache has changed from this row on.
    void notice_edit(int first);

    void forget_queries();
    void invalidate();

    // Some layer does not see the prompt's last queries, so no selection can pool them.
    void forgo_pooling() { max_pool_ = 0; }

    void add_layer(const Shape & shape);

    int                  max_selected() const { return max_selected_; }
    bool                 is_fresh() const { return is_fresh_; }
    int                  n_held() const { return n_held_; }
    const sfi_selector & selector() const { return selector_; }
    int                  recent_start() const { return recent_start_; }

  private:
    bool plan_slow(const sfi_plan & plan, Step & step);
    void plan_fast(const sfi_plan & plan, Step & step);
    void forget_from(int row);
    void drop_selection() { is_fresh_ = false, n_held_ = 0; }

    int count_prompt_queries(int most, int n_rows) const;
    int count_reply_queries(int n_queries) const;

    int  max_selected_;
    bool has_codes_;

    int          n_coded_      = 0;     // leading rows whose codes are current
    bool         is_fresh_     = false; // the last slow step still serves
    int          n_held_       = 0;
    int          recent_start_ = 0;
    sfi_selector selector_{}; // that made the selection

    int n_fast_      = 0;               // steps since the selection began
    int least_group_ = SFI_MAX_QUERIES; // query heads for each KV head, over the layers

    int                           max_pool_ = SFI_MAX_POOL;
    std::array<int, SFI_MAX_POOL> stored_positions_; // of the prompt's stored queries; -1 for none
};

} // namespace sfi
