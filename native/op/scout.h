// The scout's rules, for every back end. docs/attention.md has the formulas.
#pragma once

#include "op.h"

#include <cmath>

namespace sfi {

// A channel's code is one of four levels, a row's root mean square apart.
constexpr float kMiddleLevel = 1.5f;

// The least normal f16, so that a spread can be divided by.
constexpr float kLeastSpread = 0x1p-14f;

// A query's weights are bytes up to this size, at which the products with half of a row's levels fit an int16.
SFI_HOST_DEVICE constexpr int max_weight(int d_k) { return d_k <= 160 ? 127 : 2 * 32767 / (3 * d_k); }

// A guess errs by this share of the spread of its query's logits in the block: two bits leave 12% of a normal variance.
// A row's claim is its share of attention if the guess is one such error too low. Without that, sharp queries miss
// facts.
constexpr float kDoubt = 0.346f;

// With a larger error than this, in nats, the codes cannot rank a block's rows. The block then has no guessed mass, and
// all its rows have one claim: that of its best guess, if it were two errors too low.
constexpr float kMostDoubt = 5.0f;

// So that a claim is finite.
constexpr float kMostLogClaim = 20.0f;

// A row whose claim is over the bar is read. A weaker one is read with a chance of claim / bar, and weighted by the
// inverse, down to this chance.
constexpr float kLeastChance = 1.0f / 16;

// No weight lifts a row's share above this many bars, so that one which was guessed far too low cannot take over.
constexpr float kMostBars = 4.0f;

// The rows under the least chance count for this much of their guessed mass, with their block's mean value. Their own
// values lie between that and those of the rows that are read.
constexpr float kTailWeight = 0.5f;

// What is added to the tail's logits. Where the rows that were read prove weaker than their guesses, the tail shrinks
// with them, so it never has more than its guessed share. The arguments are logarithms of masses.
SFI_HOST_DEVICE inline float tail_shift(float read, float tail, float all_as_guessed) {
    const float share = expf(tail - all_as_guessed) / kTailWeight;
    return fminf(read - all_as_guessed - logf(fmaxf(1.0f - share, 1e-6f)), 0.0f);
}

// From 0 to 1: a row is read if its chance is above this. Multiples of the golden ratio fill that range evenly. The
// steps between two slow ones draw alike, so that a draft's tokens find many of their rows in the CPU's caches.
SFI_HOST_DEVICE inline float lot_of(int recent_start, int kv_head, int row) {
    const uint32_t n = uint32_t(row) + 101u * uint32_t(kv_head) + 37u * uint32_t(recent_start);
    return float(int32_t(n * 0x9E3779B9u >> 8)) * 0x1p-24f;
}

// The bars that a slow step tries, each twice the one before.
SFI_HOST_DEVICE inline float bar_at(int rung) { return 3.75e-4f * float(1 << rung); }

// One query says too little to go far from the usual bar, so only the lowest rungs compete. The others are for a layer
// that would read more rows than it may.
constexpr int kUsualRungs = 4;

// The squared error in the heads' shares that one more row read is worth.
constexpr float kRowPrice = 6e-7f;

// What one row adds to a rung. `share` and `square` are the sum of its exact shares over a KV head's queries, and that
// of their squares.
struct RungTerms {
    float rows;
    float missed;
    float error;

    SFI_HOST_DEVICE RungTerms(float claim, float bar, float share, float square) {
        const float chance = claim < bar ? claim / bar : 1.0f;

        rows   = chance > kLeastChance ? chance : 0.0f;
        missed = share * (1.0f - rows);
        error  = square * (1.0f / (chance > kLeastChance ? chance : kLeastChance) - 1.0f);
    }
};

// A broken model's NaN counts as 0.
SFI_HOST_DEVICE inline int64_t to_fixed(float x) { return x > 0.0f && x < 0x1p30f ? int64_t(x * Rung::kOne) : 0; }

// The rung with the least error for its rows, or the next one up that reads no more rows than the layer may.
SFI_HOST_DEVICE inline int choose_rung(const Rung * ladder, const Shape & s, const sfi_selector & selector) {
    const float most_rows = float(selector.n_scout) * float(s.n_head_kv);
    const auto  cost      = [&](int i) { return float(ladder[i].error) + kRowPrice * float(ladder[i].rows); };

    int best = 0;
    for (int i = 1; i < kUsualRungs; ++i) {
        best = cost(i) < cost(best) ? i : best;
    }
    for (; best < kRungs - 1 && float(ladder[best].rows) > most_rows * Rung::kOne; ++best) {}
    return best;
}

} // namespace sfi
