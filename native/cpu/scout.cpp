#include "scout.h"

#include "bits.h"
#include "op/scout.h"
#include "rows.h"

#include <algorithm>
#include <cmath>

namespace sfi::cpu {

using namespace simd;

float log_mass_beside_candidates(const Params & p, int head, const float * logits) {
    const auto each = [&](auto f) {
        std::for_each(logits, logits + p.step->selector.n_sink, f);
        std::for_each(logits + p.step->recent_start, logits + p.step->n_rows, f);
        f(p.sink_logits ? p.sink_logits[head] : kMasked);
    };
    float top = kNoMax, mass = 0.0f;
    each([&](float x) { top = std::max(top, x); });
    each([&](float x) { mass += std::exp(std::max(x - top, kExpFloor)); });
    return top + std::log(mass);
}

void shift_tail(const Params & p, const Guesses & guesses, const Partials & partials, Range parts, int head) {
    const float total = guesses.total(head);

    float mass = 0.0f;
    for (int part = parts.begin; part < parts.end; ++part) {
        mass += std::exp(std::max(partials.max(part, head) - total, kExpFloor));
    }
    const float shift = tail_shift(partials.first(parts.begin).log_mass(p, head), total + std::log(mass), total);
    for (int part = parts.begin; part < parts.end; ++part) {
        partials.max(part, head) += shift;
    }
}

void Scout::normalize(int j, float log_held) const {
    float * const shares = scratch_.to_shares + j * scratch_.stride;
    float * const claims = scratch_.to_claims + j * scratch_.stride;

    // The lanes past the last block get no mass.
    const int  n      = round_up(n_blocks_, kLanes);
    const auto padded = [&](const float * from, float * to, float value) {
        std::fill(std::copy_n(from, n_blocks_, to), to + n, value);
    };
    padded(guesses_.tops(first_head_ + j), shares, kMasked);
    padded(guesses_.masses(first_head_ + j), claims, 0.0f);

    Vec tops = splat(std::max(kNoMax, log_held)), masses = zero();
    for (int i = 0; i < n; i += kLanes) {
        tops = max(load(shares + i), tops);
    }
    const float top = largest(tops);
    for (int i = 0; i < n; i += kLanes) {
        store(shares + i, exp(sub(load(shares + i), splat(top))));
        masses = fma(load(shares + i), load(claims + i), masses);
    }
    const float total      = sum(masses) + std::exp(log_held - top);
    scratch_.log_masses[j] = top + std::log(total);

    padded(guesses_.hopes(first_head_ + j), claims, kMasked);
    for (int i = 0; i < n; i += kLanes) {
        store(shares + i, mul(load(shares + i), splat(1.0f / total)));
        store(claims + i, exp(min(sub(load(claims + i), splat(scratch_.log_masses[j])), splat(kMostLogClaim))));
    }
}

// No weight is over 1.
bool Scout::has_claims_above(float bar, int block) const {
    bool any = false;
    for (int j = 0; j < s_.group(); ++j) {
        any |= scratch_.to_claims[j * scratch_.stride + block] > bar;
    }
    return any;
}

void Scout::get_claims(int block, float * claims) const {
    std::fill_n(claims, kCodeRows, 0.0f);
    for (int j = 0; j < s_.group(); ++j) {
        const uint16_t * weights  = guesses_.weights(first_head_ + j, block);
        const Vec        to_claim = splat(scratch_.to_claims[j * scratch_.stride + block]);
        for (int i = 0; i < kCodeRows; i += kLanes) {
            store(claims + i, max(mul(load_f16(weights + i), to_claim), load(claims + i))); // passes over a NaN
        }
    }
}

// Lists a block's rows after the first n, each with its claim, and returns the new length.
int Scout::draw(int block, const float * claims, float bar, int n) const {
    const int first = block * kCodeRows, recent_start = p_.step->recent_start;

    float lots[kCodeRows];
    for (int i = 0; i < kCodeRows; ++i) {
        lots[i] = lot_of(recent_start, kv_head_, first + i);
    }
    for (int done = 0; done < kCodeRows; done += 64) {
        uint64_t found = 0;
        SFI_UNROLL
        for (int i = 0; i < 64; i += kLanes) {
            const Vec least = mul(max(load(lots + done + i), splat(kLeastChance)), splat(bar));
            found |= uint64_t(greater_bits(load(claims + done + i), least)) << i;
        }
        for_each_bit(found, done, [&](int i) {
            scratch_.rows[n]          = first + i;
            scratch_.log_weights[n++] = claims[i];
        });
    }
    return n;
}

// Without `claims`, all of the block's rows are under `least`.
void Scout::add_to_tail(int block, const float * claims, float least, const Partials & partials, int tail) const {
    const uint16_t * value = state_.patch(s_, kv_head_, block).value;
    for (int j = 0, head = first_head_; j < s_.group(); ++j, ++head) {
        float mass = guesses_.masses(head)[block];
        if (claims) {
            const uint16_t * weights = guesses_.weights(head, block);

            Vec sums[2] = {zero(), zero()};
            SFI_UNROLL
            for (int i = 0; i < kCodeRows; i += kLanes) {
                const Vec weight     = keep_if_greater(load_f16(weights + i), splat(least), load(claims + i));
                sums[i / kLanes % 2] = add(sums[i / kLanes % 2], weight);
            }
            mass = sum(add(sums[0], sums[1]));
        }
        const float share  = mass * scratch_.to_shares[j * scratch_.stride + block];
        float *     values = partials.values(tail, head);
        for (int d = 0; d < s_.d_v; d += kLanes) {
            store(values + d, fma(load_f16(value + d), splat(share), load(values + d)));
        }
        partials.mass(tail, head) += share;
    }
}

void Scout::mark(int n) const {
    uint64_t * const found = state_.found + kv_head_ * state_.n_words;
    for (int block = part_; block < n_blocks_; block += n_parts_) {
        std::fill_n(found + block * kCodeRows / 64, kCodeRows / 64, 0);
    }
    std::for_each(scratch_.rows, scratch_.rows + n, [&](int row) { found[row / 64] |= uint64_t(1) << row % 64; });
}

int Scout::find(float bar, const Partials & partials, int tail, bool marks) const {
    partials.clear(tail, {first_head_, first_head_ + s_.group()});

    const float least = kLeastChance * bar;

    int n = 0;
    for (int block = part_; block < n_blocks_; block += n_parts_) {
        const int next = std::min(block + n_parts_, n_blocks_ - 1);
        prefetch_bytes(state_.patch(s_, kv_head_, next).value, sizeof(uint16_t) * s_.d_v);
        prefetch_bytes(guesses_.weights(first_head_, next), sizeof(uint16_t) * kCodeRows * s_.group());

        if (has_claims_above(least, block)) {
            float claims[kCodeRows];
            get_claims(block, claims);
            n = draw(block, claims, bar, n);
            add_to_tail(block, claims, least, partials, tail);
        } else {
            add_to_tail(block, nullptr, least, partials, tail);
        }
    }

    if (marks) {
        mark(n);
    }

    float * const weights = scratch_.log_weights;
    std::fill_n(weights + n, kLanes, bar);
    for (int i = 0; i < n; i += kLanes) {
        store(weights + i, log(max(div(splat(bar), load(weights + i)), splat(1.0f))));
    }

    // The mass goes into the logarithm, so that a tail of next to nothing cannot push rows that were read out of the
    // merge.
    for (int j = 0, head = first_head_; j < s_.group(); ++j, ++head) {
        if (part_ == 0) {
            guesses_.total(head) = scratch_.log_masses[j];
        }
        if (float & mass = partials.mass(tail, head); mass > kTiny) {
            float * values = partials.values(tail, head);
            std::transform(values, values + s_.d_v, values, [unit = 1.0f / mass](float x) { return x * unit; });
            partials.max(tail, head) = scratch_.log_masses[j] + std::log(kTailWeight * mass);
            mass                     = 1.0f;
        }
    }
    return n;
}

// RungTerms, for a vector of rows at a time.
void Scout::check(const float * logits, size_t stride, const Partials & all, Rung * ladder) const {
    float * const log_masses = scratch_.log_masses;
    for (int j = 0; j < s_.group(); ++j) {
        log_masses[j] = all.log_mass(p_, first_head_ + j);
    }
    for (int block = part_; block < n_blocks_; block += n_parts_) {
        const int first = block * kCodeRows, end = std::min(p_.step->recent_start - first, kCodeRows);
        const int begin = std::clamp(p_.step->selector.n_sink - first, 0, end);

        float claims[kCodeRows], shares[kCodeRows] = {}, squares[kCodeRows] = {};
        get_claims(block, claims);
        for (int j = 0; j < s_.group(); ++j) {
            float x[kCodeRows];
            std::fill_n(x, kCodeRows, kMasked);
            std::copy(logits + j * stride + first + begin, logits + j * stride + first + end, x + begin);
            for (int i = 0; i < kCodeRows; i += kLanes) {
                const Vec share = exp(min(sub(load(x + i), splat(log_masses[j])), zero()));
                store(shares + i, add(load(shares + i), share));
                store(squares + i, fma(share, share, load(squares + i)));
            }
        }
        // Rows that are all in the tail stay there on the higher rungs.
        float terms[4] = {};
        bool  any      = true;
        for (int rung = 0; rung < kRungs; ++rung) {
            if (any) {
                const Vec one = splat(1.0f), least = splat(kLeastChance), to_chance = splat(1.0f / bar_at(rung));

                Vec sums[4] = {zero(), zero(), zero(), zero()};
                for (int i = 0; i < kCodeRows; i += kLanes) {
                    const Vec chance = min(mul(load(claims + i), to_chance), one);
                    const Vec read   = keep_if_greater(chance, chance, least);

                    sums[0] = add(sums[0], read);
                    sums[1] = fma(load(shares + i), sub(one, read), sums[1]);
                    sums[2] = fma(load(squares + i), sub(div(one, max(chance, least)), one), sums[2]);
                }
                sum4(sums, terms);
                any = terms[0] > 0.0f;
            }
            ladder[rung].rows += to_fixed(terms[0]);
            ladder[rung].missed += to_fixed(terms[1]);
            ladder[rung].error += to_fixed(terms[2]);
        }
    }
}

} // namespace sfi::cpu
