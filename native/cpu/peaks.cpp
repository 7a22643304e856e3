#include "peaks.h"

#include <cmath>

namespace sfi::cpu {

using namespace simd;

WatchedRows::WatchedRows(const Step & step, const Tile & t, const int32_t * slots) : n(t.n_padded) {
    std::copy_n(t.row, n, row);
    for (int i = 0; slots && i < n; ++i) {
        row[i] = row[i] == Tile::kNoRow ? Tile::kNoRow : slots[row[i]];
    }
    const auto begin = uint32_t(step.watch_begin), size = uint32_t(step.watch_end) - begin;
    for (int i = 0; i < n; ++i) {
        bias[i] = uint32_t(row[i]) - begin < size ? 0.0f : kMasked;
    }
}

void Peaks::add(int part, int head, const float * logits, const WatchedRows & rows) const {
    Best & best = best_[part * stride_ + head];

    Vec top = splat(kMasked);
    for (int i = 0; i < rows.n; i += kLanes) {
        top = max(top, simd::add(load(logits + i), load(rows.bias + i)));
    }
    if (!greater_bits(top, splat(best.logit))) {
        return;
    }
    const float logit = largest(top);
    for (int i = 0; i < rows.n; ++i) {
        if (logits[i] + rows.bias[i] == logit) {
            best = {rows.row[i], logit};
            return;
        }
    }
}

void Peaks::merge(const Params & p, const Team & team, const Partials & partials) const {
    sfi_peak *  out   = LayerState(p.shape, p.state).peaks_at(p.shape, p.step->n_rows - 1);
    const Range heads = team.share(p.shape.n_head);
    for (int head = heads.begin; head < heads.end; ++head) {
        Best best = best_[head];
        for (int part = 1; part < n_parts_; ++part) {
            const Best & other = best_[part * stride_ + head];
            best               = other.logit > best.logit ? other : best;
        }
        out[head] = {best.row, std::exp(best.logit - partials.log_mass(p, head))};
    }
}

} // namespace sfi::cpu
