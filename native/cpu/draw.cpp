#include "draw.h"

#include <cmath>

namespace sfi::cpu {

using namespace simd;

namespace {

// A query needs a probe of its own if its logits may differ from an earlier probe's by more than the root of this, at a
// key that lies straight along their difference. The less attention it pays to far rows, the more it may differ.
constexpr float kReach = 40.0f;

// A row is certain to be read if it holds this share of a probe's attention, over the root of the probe's followers.
constexpr float kCertainShare = 1.0f / 64;

// The most that a drawn row counts for. Without a limit, one wrong guess could take over a softmax.
constexpr float kMaxLogWeight = 4.1588831f; // of 64

// Keys are rounded to 6 bits, over 5 standard deviations each way.
constexpr float kKeyTop = 63.0f, kKeyMiddle = 32.0f, kStepsPerSpread = 6.4f;

constexpr int kStretch   = 96; // rows of a job
constexpr int kKeyStride = kMaxHeadSize + 64;

float squared_distance(const float * a, const float * b, int n) {
    Vec squares = zero();
    for (int d = 0; d < n; d += kLanes) {
        const Vec difference = sub(load(a + d), load(b + d));
        squares              = fma(difference, difference, squares);
    }
    return sum(squares);
}

// The least unit in which these weights are bytes whose products with a key cannot overflow QuadSums. There, channels
// 0 and 1 of every four share one int16, and 2 and 3 another.
float unit_for(const float * weights, int n) {
    float top = kTiny, positive[2] = {}, negative[2] = {};
    for (int c = 0; c < n; ++c) {
        top = std::max(top, std::abs(weights[c]));
        positive[c / 2 % 2] += std::max(weights[c], 0.0f);
        negative[c / 2 % 2] += std::max(-weights[c], 0.0f);
    }
    const float room = INT16_MAX / kKeyTop - 0.25f * float(n); // rounding may add a half to each
    return std::max(top / INT8_MAX, std::max({positive[0], positive[1], negative[0], negative[1]}) / room);
}

// From 0 to 1. Multiples of the golden ratio fill that range evenly.
float phase_of(uint32_t n) { return float(n * 0x9E3779B9u >> 8) * 0x1p-24f; }

} // namespace

struct Draw::Scratch {
    float *   points; // [kChunk][d_k] queries, scaled so that their squared distance is a variance of logits
    uint8_t * keys;   // [kStretch][kKeyStride]
    float *   best;   // [kStretch][kLanes]
    float *   grades; // [kStretch] the logarithm of each row's chance, before it is cut to 1
    size_t    size;

    Scratch(const Shape & s, char * base, int thread) {
        Arena arena(base ? base + thread * Scratch(s, nullptr, 0).size : nullptr);
        points = arena.take<float>(size_t(kChunk) * s.d_k);
        keys   = arena.take<uint8_t>(kStretch * kKeyStride);
        best   = arena.take<float>(kStretch * kLanes);
        grades = arena.take<float>(kStretch);
        size   = arena.size();
    }
};

Draw::Draw(const Shape & s, int n_threads, Arena & arena) :
    s_(s),
    n_panels_(ceil_div(s.n_tokens * s.group(), kPanel)),
    n_stretches_(ceil_div(s.n_kv, kStretch)),
    queue_(arena),
    sample_(arena.take<int32_t>(Landscape::kSampled)),
    sampled_(arena.take<Sampled>(size_t(s.n_tokens) * s.n_head)),
    mean_(arena.take<float>(size_t(s.n_head_kv) * s.d_k)),
    spread_(arena.take<float>(size_t(s.n_head_kv) * s.d_k)),
    n_probes_(arena.take<std::atomic<int>>(s.n_head_kv)),
    probes_(arena.take<Probes>(size_t(s.n_head_kv) * n_panels_)),
    weights_(arena.take<int8_t>(size_t(s.n_head_kv) * n_panels_ * kPanel * s.d_k)),
    rows_(arena.take<int32_t>(size_t(s.n_head_kv) * s.n_kv)),
    log_weights_(arena.take<float>(size_t(s.n_head_kv) * s.n_kv)),
    counts_(arena.take<int>(size_t(s.n_head_kv) * n_stretches_)),
    scratch_(arena.take<char>(n_threads * Scratch(s, nullptr, 0).size)) {}

void Draw::begin(const Params & p, const Landscape & land, const Team & team) const {
    queue_.open(team);
    const Range entries = team.share(Landscape::kSampled);
    for (int i = entries.begin; i < entries.end; ++i) {
        sample_[i] = land.sampled(i);
    }

    const Range heads = team.share(s_.n_head_kv);
    for (int head = heads.begin; head < heads.end; ++head) {
        measure_keys(p, land, head);

        // The lanes that no probe takes want no row.
        new (n_probes_ + head) std::atomic<int>(0);
        Probes none{};
        std::fill_n(none.bar, kPanel, -kNoMax);
        std::fill_n(probes_ + head * n_panels_, n_panels_, none);
    }
}

void Draw::measure_keys(const Params & p, const Landscape & land, int kv_head) const {
    float * mean   = mean_ + kv_head * s_.d_k;
    float * spread = spread_ + kv_head * s_.d_k;
    std::fill_n(mean, s_.d_k, 0.0f);
    std::fill_n(spread, s_.d_k, 0.0f);

    // Welford's method: some channels lie far from zero.
    float key[kMaxHeadSize];
    for (int i = 0; i < Landscape::kSampled; ++i) {
        read_row(s_.type_k, p.key(land.sampled(i), kv_head), s_.d_k, key);
        for (int d = 0; d < s_.d_k; d += kLanes) {
            const Vec off   = sub(load(key + d), load(mean + d));
            const Vec moved = fma(off, splat(1.0f / float(i + 1)), load(mean + d));
            store(mean + d, moved);
            store(spread + d, fma(off, sub(load(key + d), moved), load(spread + d)));
        }
    }
    for (int d = 0; d < s_.d_k; d += kLanes) {
        store(spread + d, sqrt(fma(load(spread + d), splat(1.0f / Landscape::kSampled), splat(kTiny))));
    }
}

void Draw::note_sample(const QueryGroup & group, int n_queries) const {
    for (int query = 0; query < n_queries; ++query) {
        sampled_[group.index_of(query)] = {group.max_of(query), group.mass_of(query)};
    }
}

void Draw::choose_probes(const Params & p, const Landscape & land, const Partials & held, const Team & team) const {
    const Scratch scratch(s_, scratch_, team.ith);
    const Range   heads = team.share(s_.n_head);
    for (int head = heads.begin; head < heads.end; ++head) {
        choose_probes(p, land, held, head, scratch);
    }
}

void Draw::choose_probes(const Params & p, const Landscape & land, const Partials & held, int head,
                         const Scratch & t) const {
    // A query's need is its share of attention on far rows. The best sampled row may be a rare one, so it stands only
    // for itself.
    float log_mass[kChunk], need[kChunk], mean_need = 0.0f;
    for (int token = 0; token < s_.n_tokens; ++token) {
        const int       query   = token * s_.n_head + head;
        const Sampled & sampled = sampled_[query];
        const float     known   = held.log_mass(p, query);
        const float     top     = std::exp(std::max(sampled.max - known, kExpFloor));
        const float     unread  = top * (sampled.mass - 1.0f) * float(land.stride - 1);

        log_mass[token] = known + std::log1p(unread);
        need[token]     = (unread + top * sampled.mass) / (1.0f + unread);
        mean_need += need[token] / float(s_.n_tokens);
    }

    // Each query follows the latest probe within its reach, or becomes one.
    const float * spread = spread_ + head / s_.group() * s_.d_k;
    int           leaders[kChunk], followers[kChunk], n = 0;
    for (int token = 0; token < s_.n_tokens; ++token) {
        float * point = t.points + n * s_.d_k;
        for (int d = 0; d < s_.d_k; d += kLanes) {
            store(point + d, mul(mul(load(p.query(token, head) + d), load(spread + d)), splat(s_.scale)));
        }
        const float reach = kReach / float(s_.d_k) / std::sqrt(0.5f * (need[token] + mean_need));

        int i = n - 1;
        for (; i >= 0 && squared_distance(point, t.points + i * s_.d_k, s_.d_k) > reach; --i) {}
        if (i < 0) {
            leaders[i = n++] = token;
            followers[i]     = 0;
        }
        ++followers[i];
    }

    for (int i = 0; i < n; ++i) {
        const int   token    = leaders[i];
        const float by_share = log_mass[token] + std::log(kCertainShare / std::sqrt(float(followers[i])));
        // A query that looks everywhere has no row above that bar. This one then takes them all.
        const float by_sample = sampled_[token * s_.n_head + head].max - 1.0f - 3.0f * std::log(need[token]);
        add_probe(p, token, head, std::min(by_share, by_sample));
    }
}

// Probes take the lanes in any order, since a row's grade is a maximum.
void Draw::add_probe(const Params & p, int token, int head, float bar) const {
    const int     kv_head = head / s_.group();
    const float * query   = p.query(token, head);
    const float * mean    = mean_ + kv_head * s_.d_k;
    const float * spread  = spread_ + kv_head * s_.d_k;

    float weights[kMaxHeadSize];
    Vec   at_mean = zero();
    for (int d = 0; d < s_.d_k; d += kLanes) {
        store(weights + d, mul(load(query + d), load(spread + d)));
        at_mean = fma(load(query + d), load(mean + d), at_mean);
    }
    const float unit = unit_for(weights, s_.d_k);

    int8_t bytes[kMaxHeadSize];
    Vec    total = zero();
    for (int d = 0; d < s_.d_k; d += kLanes) {
        const Vec whole = max(round(div(load(weights + d), splat(unit))), splat(-INT8_MAX)); // never NaN
        store_i8(bytes + d, whole);
        total = add(total, whole);
    }

    const int index = n_probes_[kv_head].fetch_add(1, std::memory_order_relaxed);
    const int lane  = index % kPanel;
    Probes &  panel = probes_[kv_head * n_panels_ + index / kPanel];

    panel.unit[lane]   = s_.scale * unit / kStepsPerSpread;
    panel.offset[lane] = s_.scale * sum(at_mean) - kKeyMiddle * sum(total) * panel.unit[lane];
    panel.bar[lane]    = bar;
    set_column<Narrow>(weights_of(kv_head, index / kPanel), lane, bytes, s_.d_k);
}

// A job takes all the heads of its rows, which lie side by side.
void Draw::draw_rows(const Params & p, const Landscape & land, const Team & team) const {
    const Scratch scratch(s_, scratch_, team.ith);
    queue_.run(team, ceil_div(land.far.size(), kStretch), [&](int stretch) {
        const int   first = land.far.begin + stretch * kStretch;
        const Range rows  = {first, std::min(first + kStretch, land.far.end)};
        for (int head = 0; head < s_.n_head_kv; ++head) {
            grade(p, head, rows, scratch);
            counts_[head * n_stretches_ + stretch] = draw(land, head, rows, scratch.grades);
        }
    });
}

// It grades a whole stretch, which may run on into the near rows.
void Draw::grade(const Params & p, int kv_head, Range rows, const Scratch & t) const {
    static_assert(kStretch <= Landscape::kNear);

    float key[kMaxHeadSize], factor[kMaxHeadSize], shift[kMaxHeadSize];
    for (int d = 0; d < s_.d_k; d += kLanes) {
        const Vec steps = div(splat(kStepsPerSpread), load(spread_ + kv_head * s_.d_k + d));
        store(factor + d, steps);
        store(shift + d, sub(splat(kKeyMiddle), mul(load(mean_ + kv_head * s_.d_k + d), steps)));
    }
    for (int i = 0; i < kStretch; ++i) {
        if (kv_head == 0) {
            prefetch_bytes(p.key(rows.begin + i + 8, 0), s_.n_head_kv * s_.k_bytes());
        }
        read_row(s_.type_k, p.key(rows.begin + i, kv_head), s_.d_k, key);
        for (int d = 0; d < s_.d_k; d += kLanes) {
            const Vec steps = fma(load(key + d), load(factor + d), load(shift + d));
            store_i8(reinterpret_cast<int8_t *>(t.keys) + i * kKeyStride + d, min(max(steps, zero()), splat(kKeyTop)));
        }
    }

    float * const best = t.best;
    std::fill_n(best, kStretch * kLanes, kNoMax);
    const auto is_certain = [&](int i) { return greater_bits(load(best + i * kLanes), zero()) != 0; };

    // Where every row is certain, the other probes have nothing to add.
    const int n_panels = ceil_div(n_probes_[kv_head].load(std::memory_order_relaxed), kPanel);
    for (int panel = 0, n_certain = 0; panel < n_panels && n_certain < kStretch; ++panel) {
        const Probes & probes = probes_[kv_head * n_panels_ + panel];
        const float    cap    = s_.softcap;
        multiply<Narrow, kKeyStride>(
            t.keys, Narrow::kDepth, kStretch, weights_of(kv_head, panel), s_.d_k / Narrow::kDepth,
            [&](int i, int x, Vec product) SFI_INLINE_LAMBDA {
                const Vec logit = fma(product, load(probes.unit + x * kLanes), load(probes.offset + x * kLanes));
                const Vec grade = sub(cap == 0.0f ? logit : softcap(logit, cap), load(probes.bar + x * kLanes));
                store(best + i * kLanes, max(grade, load(best + i * kLanes)));
            });
        for (; n_certain < kStretch && is_certain(n_certain); ++n_certain) {}
    }
    for (int i = 0; i < kStretch; ++i) {
        t.grades[i] = std::min(0.0f, largest(load(best + i * kLanes)));
    }
}

// Systematic sampling: a row is drawn each time that the sum of the chances passes a whole number. It then counts for
// the inverse of its chance, so that on average the softmax is that of all rows.
int Draw::draw(const Landscape & land, int kv_head, Range rows, const float * grades) const {
    float chances[kStretch];
    for (int i = 0; i < kStretch; i += kLanes) {
        store(chances + i, exp(load(grades + i)));
    }
    const int first = ceil_div(std::max(rows.begin - land.first_sampled, 0), land.stride);
    for (int i = first; i < Landscape::kSampled && land.sampled(i) < rows.end; ++i) {
        chances[land.sampled(i) - rows.begin] = 0.0f;
    }

    const size_t start = size_t(kv_head) * s_.n_kv + (rows.begin - land.far.begin);

    // In fixed point, so that a certain row is always drawn.
    constexpr int kOne  = 1 << 24;
    uint32_t      total = uint32_t(kOne * phase_of(rows.begin / kStretch + 7 * land.far.end + kv_head));
    for (int i = 0; i < rows.size(); ++i) {
        rows_[start + total / kOne]        = rows.begin + i;
        log_weights_[start + total / kOne] = std::min(-grades[i], kMaxLogWeight);
        total += uint32_t(std::min(1.0f, chances[i]) * kOne);
    }
    return int(total / kOne);
}

void Draw::close_gaps(const Landscape & land, const Team & team) const {
    const Range heads = team.share(s_.n_head_kv);
    for (int head = heads.begin; head < heads.end; ++head) {
        int32_t * rows        = rows_ + size_t(head) * s_.n_kv;
        float *   log_weights = log_weights_ + size_t(head) * s_.n_kv;
        int *     counts      = counts_ + head * n_stretches_;
        for (int stretch = 1; stretch < ceil_div(land.far.size(), kStretch); ++stretch) {
            std::memmove(rows + counts[0], rows + stretch * kStretch, counts[stretch] * sizeof *rows);
            std::memmove(log_weights + counts[0], log_weights + stretch * kStretch,
                         counts[stretch] * sizeof *log_weights);
            counts[0] += counts[stretch];
        }
    }
}

Rows Draw::rows_of(int kv_head) const {
    const size_t start = size_t(kv_head) * s_.n_kv;
    return {{0, counts_[kv_head * n_stretches_]}, rows_ + start, log_weights_ + start};
}

} // namespace sfi::cpu
