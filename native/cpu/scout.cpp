#include "scout.h"

#include "bits.h"
#include "tile.h"

#include <algorithm>
#include <cmath>

namespace sfi::cpu {

using namespace simd;

namespace {

constexpr float kMiddleGrade = kLeastShare + float(kGrades / 2) / kGradesPerNat; // in nats
constexpr int   kLowest = Tally::kLowest, kHighest = Tally::kHighest;

// One row's grade in this many is counted.
constexpr int kSample = 16;

// In kDoubt's units. A fact that is looked up is a lone row far above its block's mean: at 3.5, such blocks are missed.
constexpr float kReach = 7.0f;

// Of the mean weight.
constexpr float kLeastWeight = 0.4f;

// The mean query looks into this many blocks, times the root of (blocks x rows to find): half of them at 32k.
constexpr float kLooks = 0.135f;

float blocks_to_look_into(int n_blocks, int n_scout, float share) {
    return kLooks * std::sqrt(share * float(n_blocks) * float(std::max(n_scout, kCodeRows)));
}

uint32_t four_times(int byte) { return uint32_t(byte & 0xFF) * 0x01010101u; }

// A one-bit code is coarse, so two savings add little to its error. Channels of little weight, about a third of
// them, are left out. And the weights are rounded so that a byte holds their whole sum.
CodedQuery code_query(const float * q, const float * scale, float q_scale, int d_k, Weight * weights) {
    const auto size_of = [](Vec x) { return max(x, sub(zero(), x)); };

    float x[kMaxHeadSize];
    Vec   sizes = zero();
    for (int d = 0; d < d_k; d += kLanes) {
        store(x + d, mul(mul(load(q + d), splat(q_scale)), load(scale + d)));
        sizes = add(sizes, size_of(load(x + d)));
    }
    if (!(sum(sizes) > kTiny && sum(sizes) < 1.0f / kTiny)) {
        return {};
    }
    const float norm  = std::sqrt(squared_norm(x, d_k));
    const Vec   least = splat(kLeastWeight * sum(sizes) / float(d_k));

    sizes = zero();
    for (int d = 0; d < d_k; d += kLanes) {
        store(x + d, keep_if_greater(load(x + d), size_of(load(x + d)), least));
        sizes = add(sizes, size_of(load(x + d)));
    }
    for (float to_units = 240.0f / sum(sizes);; to_units *= 0.9f) {
        int8_t whole[kMaxHeadSize];
        for (int d = 0; d < d_k; d += kLanes) {
            store_i8(whole + d, max(min(mul(load(x + d), splat(to_units)), splat(127.0f)), splat(-127.0f)));
        }
        int n = 0, total = 0, negative = 0;
        for (int d = 0; d < d_k; ++d) {
            total += std::abs(whole[d]);
            negative += std::max(-whole[d], 0);
            weights[n] = {four_times(whole[d]), uint32_t(d * kCodeBytes)};
            n += whole[d] != 0;
        }
        if (total <= 255) {
            return {float(256 - total) / to_units + kDoubt * norm, 2.0f / to_units, kReach * norm,
                    four_times(negative - 128), n};
        }
    }
}

// The bracket of a CodedQuery for each row of a block. A query reads its channels in an order that tells a hardware
// prefetcher little, so the `next` codes are fetched meanwhile, two lines for each weight.
SFI_INLINE void add_weights(const uint8_t * codes, const uint8_t * next, int d_k, const CodedQuery & query,
                            const Weight * weights, int8_t * sums) {
    constexpr int   kVectors   = std::min(kCodeRows / kByteLanes, 8);
    const uint8_t * last_lines = next + d_k * kCodeBytes - 128;
    for (int first = 0; first < kCodeRows; first += kVectors * kByteLanes) {
        Bytes totals[kVectors];
        SFI_UNROLL
        for (int i = 0; i < kVectors; ++i) {
            totals[i] = splat_byte(&query.start);
        }
        for (const Weight *w = weights, *end = weights + query.n_weights; w < end; ++w) {
            prefetch_bytes(next, 128);
            next = std::min(next + 128, last_lines);

            const Bytes     weight = splat_byte(&w->value);
            const uint8_t * bits   = codes + first / 8 + w->offset;
            SFI_UNROLL
            for (int i = 0; i < kVectors; ++i) {
                totals[i] = add_where(totals[i], load_flags(bits, i), weight);
            }
        }
        SFI_UNROLL
        for (int i = 0; i < kVectors; ++i) {
            store_bytes(sums + first + i * kByteLanes, totals[i]);
        }
    }
}

// out[i] = q . (the i-th of four vectors). One dot product alone would wait for each of its additions.
SFI_INLINE void dot4(const float * q, const float * const * x, int n, float * out) {
    Vec totals[4] = {zero(), zero(), zero(), zero()};
    for (int d = 0; d < n; d += kLanes) {
        SFI_UNROLL
        for (int i = 0; i < 4; ++i) {
            totals[i] = fma(load(q + d), load(x[i] + d), totals[i]);
        }
    }
    sum4(totals, out);
}

} // namespace

int32_t * Tally::start(const Team & team) const {
    std::fill_n(counts_ + team.ith * kGrades, kGrades, 0);
    return counts_ + team.ith * kGrades - kLowest;
}

int Tally::bar(const Team & team, float n) const {
    int n_above = 0;
    for (int grade = kHighest; grade > kLowest; --grade) {
        int count = 0;
        for (int thread = 0; thread < team.nth; ++thread) {
            count += counts_[thread * kGrades + grade - kLowest];
        }
        if (float(n_above) + 0.5f * float(count) > n && grade != kHighest) {
            return grade;
        }
        n_above += count;
    }
    return kLowest;
}

Scout::Scout(const Params & p, const Team & team, const ScoutWork & work) :
    p_(p),
    s_(p.shape),
    team_(team),
    work_(work),
    state_(p.shape, p.state),
    n_blocks_(ceil_div(p.step->recent_start, kCodeRows)),
    group_(s_.group()),
    share_(p.step->mean_need > 0.0f ? state_.scout.mean_need(s_) / p.step->mean_need : 1.0f) {}

void Scout::code_queries(const Partials & held) const {
    const Range heads = team_.share(s_.n_head);
    for (int head = heads.begin; head < heads.end; ++head) {
        work_.log_masses[head] = held.log_mass(p_, head);
        work_.queries[head]    = code_query(p_.query(0, head), state_.scout.scale + channel(0, head / group_), s_.scale,
                                            s_.d_k, work_.weights + size_t(head) * s_.d_k);
    }
}

// What each query can hope to find in each block, from the block's mean alone. Four blocks go together.
void Scout::survey_blocks() const {
    const Shape s      = s_; // the stores to bytes could change any member
    const int   nth    = team_.nth;
    int32_t *   counts = work_.blocks.start(team_);
    for (int first = team_.ith; first < n_blocks_; first += 4 * nth) {
        const int n = std::min(ceil_div(n_blocks_ - first, nth), 4);
        for (int kv_head = 0, head = 0; kv_head < s.n_head_kv; ++kv_head) {
            const float * means[4];
            for (int i = 0; i < 4; ++i) {
                means[i] = state_.scout.means + channel(first + std::min(i, n - 1) * nth, kv_head);
                prefetch_bytes(ahead(means[i], sizeof(float) * channel(4 * nth, 0)), sizeof(float) * s.d_k);
            }
            for (const int end = head + group_; head < end; ++head) {
                float dots[4];
                dot4(p_.query(0, head), means, s.d_k, dots);

                const float reach = work_.queries[head].reach, zero = work_.log_masses[head] + kMiddleGrade;
                for (int i = 0; i < n; ++i) {
                    const float centre = s.scale * dots[i], best = centre + reach;
                    const float capped = s.softcap == 0.0f ? best : s.softcap * std::tanh(best / s.softcap);
                    const float above  = kGradesPerNat * (capped - zero) + 0.5f - kLowest;
                    const int   hope   = int(std::min(std::max(0.0f, above), 255.0f)) + kLowest; // a NaN is the lowest

                    const int at      = (first + i * nth) * s.n_head + head;
                    work_.centres[at] = centre;
                    work_.hopes[at]   = int8_t(hope);
                    ++counts[hope];
                }
            }
        }
    }
}

bool Scout::any_looks(int block, int kv_head) const {
    const int8_t * hopes = work_.hopes + block * s_.n_head + kv_head * group_;
    return *std::max_element(hopes, hopes + group_) > least_hope_;
}

// This thread's next one that a query looks into. Past the last, its block is too large.
Scout::Patch Scout::next_patch(Patch patch) const {
    do {
        patch = patch.kv_head + 1 < s_.n_head_kv ? Patch{patch.block, patch.kv_head + 1}
                                                 : Patch{patch.block + team_.nth, 0};
    } while (patch.block < n_blocks_ && !any_looks(patch.block, patch.kv_head));
    return patch;
}

void Scout::grade_rows() {
    least_hope_ =
        work_.blocks.bar(team_, blocks_to_look_into(n_blocks_, p_.step->selector.n_scout, share_) * float(s_.n_head));

    const int32_t * echo   = p_.step->echo;
    int32_t *       counts = work_.rows.start(team_);
    for (Patch patch = next_patch({team_.ith, -1}); patch.block < n_blocks_;) {
        const Patch next  = next_patch(patch);
        const int   first = patch.block * kCodeRows, last = p_.step->recent_start - 1;

        int n_looks = 0;
        for (int head = patch.kv_head * group_; head < (patch.kv_head + 1) * group_; ++head) {
            if (looks(patch.block, head)) {
                grade(patch, head, n_looks++ == 0, next.block < n_blocks_ ? next : patch);
            }
        }
        echo = std::find_if(echo, p_.step->echo + p_.step->n_echo, [&](int row) { return row >= first; });
        leave_out_shared_rows(patch, echo);

        // One row of each run, and each time another, in case the text has a period.
        const int8_t * graded = grades(patch.block, patch.kv_head);
        for (int i = 0; i < kCodeRows / kSample; ++i) {
            const int row = i * kSample + i % kSample;
            counts[graded[row]] += !state_.holds(patch.kv_head, std::min(first + row, last));
        }
        patch = next;
    }
}

// A row's grade is the best of those that its KV head's queries give it.
void Scout::grade(Patch patch, int head, bool is_first, Patch next) const {
    const CodedQuery & query = work_.queries[head];

    alignas(64) int8_t sums[kCodeRows];
    add_weights(codes(patch), codes(next), s_.d_k, query, work_.weights + size_t(head) * s_.d_k, sums);

    int8_t *   out  = grades(patch.block, patch.kv_head);
    const auto keep = [&](auto grade_of) {
        for (int i = 0; i < kCodeRows; i += kLanes) {
            const Vec so_far = is_first ? splat(kLowest) : load_i8(out + i);
            store_i8(out + i, min(max(grade_of(load_i8(sums + i)), so_far), splat(kHighest))); // max passes over a NaN
        }
    };
    const float base = work_.centres[patch.block * s_.n_head + head] + query.offset;
    const float zero = work_.log_masses[head] + kMiddleGrade;
    if (const float cap = s_.softcap; cap == 0.0f) {
        keep([unit = splat(kGradesPerNat * query.unit), offset = splat(kGradesPerNat * (base - zero))](Vec x) {
            return fma(x, unit, offset);
        });
    } else {
        keep([&](Vec x) {
            return mul(sub(softcap(fma(x, splat(query.unit), splat(base)), cap), splat(zero)), splat(kGradesPerNat));
        });
    }
}

// The rows that every head reads anyway. `echo` is the first entry of the step's list that is not in an earlier block.
void Scout::leave_out_shared_rows(Patch patch, const int32_t * echo) const {
    const int first = patch.block * kCodeRows, n_candidates = std::min(p_.step->recent_start - first, kCodeRows);
    int8_t *  out = grades(patch.block, patch.kv_head);

    std::fill_n(out, std::clamp(p_.step->selector.n_sink - first, 0, kCodeRows), int8_t(kLowest));
    std::fill(out + n_candidates, out + kCodeRows, int8_t(kLowest));
    for (const int32_t * end = p_.step->echo + p_.step->n_echo; echo < end && *echo < first + kCodeRows; ++echo) {
        out[*echo - first] = kLowest;
    }
}

int Scout::choose_bar() const {
    return work_.rows.bar(team_, share_ * float(p_.step->selector.n_scout) * float(s_.n_head_kv) / kSample);
}

int Scout::list_rows(int kv_head, int bar, int32_t * rows) const {
    int n = 0;
    for (int block = team_.ith; block < n_blocks_; block += team_.nth) {
        const bool has_grades = any_looks(block, kv_head);
        for (int i = 0; i < kCodeRows; i += 64) {
            const int first = block * kCodeRows + i;

            uint64_t word = 0;
            if (has_grades && first < p_.step->recent_start) {
                word = bytes_above(grades(block, kv_head) + i, int8_t(bar)) &
                       ~state_.held[kv_head * state_.n_words + first / 64];
            }
            state_.scout.found[kv_head * state_.scout.n_words + first / 64] = word;
            for_each_bit(word, first, [&](int row) { rows[n++] = row; });
        }
    }
    return n;
}

void Scout::count() const {
    if (team_.ith == 0) {
        *state_.scout.n_read += std::accumulate(work_.n_found, work_.n_found + team_.nth, 0);
    }
}

} // namespace sfi::cpu
