// The portable form of the op: a step, or a draft's steps, as a graph of stock ggml ops, for any back end that has
// them. docs/gpu.md has the design. This file says what a step reads, and which steps can share a graph.
#pragma once

#include "op/op.h"

#include <algorithm>
#include <tuple>

namespace sfi::portable {

// The scout's code is the mean key of a span of rows, and it finds whole spans. With longer spans a lone fact drowns;
// with shorter ones, grading them costs most of what a fast step saves.
constexpr int kSpan = 8;

constexpr int kLeastScouted = 1280; // rows

// Metal takes lists of such lengths. It also lets recent grow for this many steps in one graph.
constexpr int kListStep = 256;

// With the scout there is no selection: for the same number of rows, more spans are nearer to dense attention.
inline bool scouts(const Shape & s, const Step & step) { return s.has_codes && step.selector.n_scout > 0; }

struct Range {
    int begin;
    int end;

    int  size() const { return end - begin; }
    bool has(int i) const { return i >= begin && i < end; }
};

// The rows that a head may or may not read. Every head reads all the others.
inline Range candidates(const Step & step, bool in_spans) {
    const int unit = in_spans ? kSpan : 1, end = step.recent_start / unit * unit;
    return {std::min(round_up(step.selector.n_sink, unit), end), end};
}

// All that a step's graph depends on, beside the shape. The rest of the step travels in input tensors.
struct Form {
    int  kind   = SFI_STEP_DENSE;
    bool scouts = false;
    int  n_own  = 0; // rows that each KV head chooses for itself

    // A fast step's list has, in this order: echo, the rows that all heads share, padding, and the head's own.
    int n_echo   = 0; // slots; the scout counts echo among its spans
    int n_listed = 0;

    // A slow step's.
    Range uncoded{};
    int   n_probes   = 0;
    int   look_ahead = 0;
    bool  refine     = false;

    Form(const Shape & s, const Step & step) : kind(step.kind) {
        if (kind == SFI_STEP_DENSE) {
            return;
        }
        const sfi_selector & selector = step.selector;

        scouts = portable::scouts(s, step);
        // Spans are coarser than rows, and echo takes up to 256 of them, so the limit is four times as high.
        const int n_candidates = candidates(step, scouts).size();
        const int n_scouted    = std::min(4 * selector.n_scout, kLeastScouted + n_candidates / 8);
        n_own = scouts ? std::min(round_up(selector.n_selected + n_scouted, kSpan), n_candidates) : selector.n_selected;

        if (kind == SFI_STEP_FAST) {
            n_echo   = scouts ? 0 : round_up(std::max(step.n_echo, 1), kListStep);
            n_listed = round_up(n_echo + step.n_rows - n_candidates + n_own, kListStep);
        } else if (scouts) {
            uncoded = {step.n_coded, std::min(round_up(step.recent_start, kCodeRows), s.n_kv)};
        } else {
            n_probes   = 1 + selector.n_pool;
            look_ahead = selector.look_ahead;
            refine     = selector.refine != 0;
        }
    }

    bool operator==(const Form & other) const { return tied() == other.tied(); }

  private:
    std::tuple<int, bool, int, int, int, int, int, int, int, bool> tied() const {
        return {kind, scouts, n_own, n_echo, n_listed, uncoded.begin, uncoded.end, n_probes, look_ahead, refine};
    }
};

// By a KV head in a fast step. An echo row that is also selected counts twice, as for the native op.
inline int count_rows_read(const Shape & s, const Step & step) {
    const Form form(s, step);
    return step.n_rows - candidates(step, form.scouts).size() + form.n_own + (form.scouts ? 0 : step.n_echo);
}

} // namespace sfi::portable
