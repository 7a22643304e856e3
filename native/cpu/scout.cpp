#include "scout.h"

#include "bits.h"
#include "tile.h"

#include <algorithm>
#include <cmath>

namespace sfi::cpu {

using namespace simd;

namespace {

// Grades stand for shares of the held rows' attention from e^-12 to e^4.
constexpr float kGradesPerNat = 16.0f;
constexpr float kMiddleGrade  = -4.0f; // in nats
constexpr int   kLowest = Tally::kLowest, kHighest = Tally::kHighest;

// One row's grade in this many is counted.
constexpr int kSample = 16;

// In units of the norm of a query's weights, which is about the spread of its logits in a block. A code hides more from
// a sharp query, so its guesses are raised by kDoubt. Without that, the heads that look facts up miss them.
constexpr float kDoubt = 1.2f;
constexpr float kReach = 3.5f;

// Of the mean weight.
constexpr float kLeastWeight = 0.8f;

// The mean query looks into this many blocks, times the root of their number: a quarter of them at 32k.
constexpr float kLooks = 3.0f;

uint32_t four_times(int byte) { return uint32_t(byte & 0xFF) * 0x01010101u; }

// A one-bit code is coarse, so two savings add little to its error. Channels of little weight are left out: half of
// them or more, with a sixteenth of the variance. And the weights are rounded so that a byte holds their whole sum.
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

// The bracket of a CodedQuery for each row of a block.
SFI_INLINE void add_weights(const uint8_t * codes, const CodedQuery & query, const Weight * weights, int8_t * sums) {
    constexpr int kVectors = std::min(kCodeRows / kByteLanes, 8);
    for (int first = 0; first < kCodeRows; first += kVectors * kByteLanes) {
        Bytes totals[kVectors];
        SFI_UNROLL
        for (int i = 0; i < kVectors; ++i) {
            totals[i] = splat_byte(&query.start);
        }
        for (const Weight *w = weights, *end = weights + query.n_weights; w < end; ++w) {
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

SFI_INLINE float dot(const float * a, const float * b, int n) {
    Vec total = zero();
    for (int d = 0; d < n; d += kLanes) {
        total = fma(load(a + d), load(b + d), total);
    }
    return sum(total);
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
        if (grade<kHighest && float(n_above) + 0.5f * float(count)> n) {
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

// What each query can hope to find in each block, from the block's mean alone.
void Scout::survey_blocks() const {
    int32_t * counts = work_.blocks.start(team_);
    for (int block = team_.ith; block < n_blocks_; block += team_.nth) {
        for (int head = 0; head < s_.n_head; ++head) {
            const float * mean = state_.scout.means + channel(block, head / group_);
            for (int d = 0; head % group_ == 0 && d < s_.d_k; d += 16) {
                prefetch(ahead(mean + d, sizeof(float) * channel(team_.nth, 0)));
            }
            const float centre = s_.scale * dot(p_.query(0, head), mean, s_.d_k);
            const float best   = centre + work_.queries[head].reach;
            const float capped = s_.softcap == 0.0f ? best : s_.softcap * std::tanh(best / s_.softcap);
            const float hope   = kGradesPerNat * (capped - work_.log_masses[head] - kMiddleGrade) + 0.5f - kLowest;

            const int at      = block * s_.n_head + head;
            work_.centres[at] = centre;
            work_.hopes[at]   = int8_t(hope > 0.0f ? int(std::min(hope, 255.0f)) + kLowest : kLowest); // also for a NaN
            ++counts[work_.hopes[at]];
        }
    }
}

bool Scout::any_looks(int block, int kv_head) const {
    const int8_t * hopes = work_.hopes + block * s_.n_head + kv_head * group_;
    return *std::max_element(hopes, hopes + group_) > least_hope_;
}

void Scout::grade_rows() {
    least_hope_ = work_.blocks.bar(team_, kLooks * std::sqrt(share_ * float(n_blocks_)) * float(s_.n_head));

    const auto echo_from = [&](int block) {
        const int32_t * echo = p_.step->echo;
        return int(std::lower_bound(echo, echo + p_.step->n_echo, block * kCodeRows) - echo);
    };
    int32_t * counts = work_.rows.start(team_);
    for (int block = team_.ith; block < n_blocks_; block += team_.nth) {
        const Range echo = {echo_from(block), echo_from(block + 1)};
        for (int kv_head = 0; kv_head < s_.n_head_kv; ++kv_head) {
            // A query reads its channels in an order that tells a hardware prefetcher little.
            if (const int next = block + team_.nth; next < n_blocks_ && any_looks(next, kv_head)) {
                prefetch_bytes(state_.scout.codes + channel(next, kv_head) * kCodeBytes, size_t(s_.d_k) * kCodeBytes);
            }
            int n_looks = 0;
            for (int head = kv_head * group_; head < (kv_head + 1) * group_; ++head) {
                if (looks(block, head)) {
                    grade(block, head, n_looks++ == 0);
                }
            }
            if (n_looks > 0) {
                leave_out_read_rows(block, kv_head, echo);
                // One row of each run, and each time another, in case the text has a period.
                for (int i = 0; i < kCodeRows / kSample; ++i) {
                    ++counts[grades(block, kv_head)[i * kSample + i % kSample]];
                }
            }
        }
    }
}

// A row's grade is the best of those that its KV head's queries give it.
void Scout::grade(int block, int head, bool is_first) const {
    const CodedQuery & query = work_.queries[head];

    alignas(64) int8_t sums[kCodeRows];
    add_weights(state_.scout.codes + channel(block, head / group_) * kCodeBytes, query,
                work_.weights + size_t(head) * s_.d_k, sums);

    int8_t *   out  = grades(block, head / group_);
    const auto keep = [&](auto grade_of) {
        for (int i = 0; i < kCodeRows; i += kLanes) {
            const Vec so_far = is_first ? splat(kLowest) : load_i8(out + i);
            store_i8(out + i, min(max(grade_of(load_i8(sums + i)), so_far), splat(kHighest))); // max passes over a NaN
        }
    };
    const float base = work_.centres[block * s_.n_head + head] + query.offset;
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

// `echo` are the entries of the step's list that lie in this block.
void Scout::leave_out_read_rows(int block, int kv_head, Range echo) const {
    const int first = block * kCodeRows, n_candidates = std::min(p_.step->recent_start - first, kCodeRows);
    int8_t *  out = grades(block, kv_head);

    std::fill_n(out, std::clamp(p_.step->selector.n_sink - first, 0, kCodeRows), int8_t(kLowest));
    std::fill(out + n_candidates, out + kCodeRows, int8_t(kLowest));
    for (int i = echo.begin; i < echo.end; ++i) {
        out[p_.step->echo[i] - first] = kLowest;
    }
    const uint64_t * held = state_.held + kv_head * state_.n_words + first / 64;
    for (int i = 0; i < n_candidates; i += 64) {
        for_each_bit(held[i / 64], i, [&](int row) { out[row] = kLowest; });
    }
}

int Scout::choose_bar() const {
    return work_.rows.bar(team_, share_ * float(p_.step->selector.n_scout) * float(s_.n_head_kv) / kSample);
}

int Scout::list_rows(int kv_head, int bar, int32_t * rows) const {
    int n = 0;
    for (int block = team_.ith; block < n_blocks_; block += team_.nth) {
        const bool has_grades = any_looks(block, kv_head);
        for (int first = 0; first < kCodeRows; first += 64) {
            uint64_t word = 0;
            for (int i = 0; has_grades && i < 64; i += kLanes) {
                word |= uint64_t(greater_bits(load_i8(grades(block, kv_head) + first + i), splat(float(bar)))) << i;
            }
            state_.scout.found[kv_head * state_.scout.n_words + (block * kCodeRows + first) / 64] = word;
            for_each_bit(word, block * kCodeRows + first, [&](int row) { rows[n++] = row; });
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
