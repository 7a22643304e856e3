// Every stage is a vector pass over the candidates, and nothing is sorted. The stages of docs/attention.md are
// numbered here as there.
#include "select.h"

#include "op/selector.h"
#include "simd.h"
#include "softmax.h"

#include <algorithm>
#include <cmath>

namespace sfi::cpu {

using namespace simd;

namespace {

// Arrays here start at the first candidate. Passes run on to a whole vector, so the lanes past the end are set first.
void pad(float * x, int n, float value) { std::fill_n(x + n, 64, value); }

template <class F> void transform(float * out, int n, F f) {
    for (int i = 0; i < n; i += kLanes) {
        store(out + i, f(i));
    }
}

template <class F> float total(int n, F f) {
    Vec sums[4] = {zero(), zero(), zero(), zero()};
    for (int i = 0; i < n; i += 4 * kLanes) {
        SFI_UNROLL
        for (int j = 0; j < 4; ++j) {
            sums[j] = add(sums[j], f(i + j * kLanes));
        }
    }
    return sum(add(add(sums[0], sums[1]), add(sums[2], sums[3])));
}

float maximum(const float * x, int n) {
    Vec top = splat(kNoMax);
    for (int i = 0; i < n; i += 2 * kLanes) {
        top = max(max(load(x + i), load(x + i + kLanes)), top);
    }
    return largest(top);
}

// x[j] = max over d in 0..reach of (x[j - d] - slope * d). Each pass doubles the reach, and runs backwards so that
// it reads only what it has not yet written.
void spread(float * x, int n, int reach, float slope) {
    std::fill_n(x - reach, reach, kMasked);
    for (int covered = 0; covered < reach;) {
        const int shift = std::min(covered + 1, reach - covered);
        for (int i = round_up(n, kLanes) - kLanes; i >= 0; i -= kLanes) {
            store(x + i, max(load(x + i), sub(load(x + i - shift), splat(slope * float(shift)))));
        }
        covered += shift;
    }
}

// 1a. Turns a query's logits into the square roots of its softmax, short of the factor that it returns.
float root_softmax(float * x, int n, float & log_mass) {
    pad(x, n, kMasked);
    const Vec top = splat(maximum(x, n));

    const float mass = total(n, [&](int i) {
        const Vec root = exp(mul(sub(load(x + i), top), splat(0.5f)));
        store(x + i, root);
        return mul(root, root);
    });
    log_mass         = largest(top) + std::log(mass);
    return mass > 0.0f ? 1.0f / std::sqrt(mass) : 0.0f;
}

// 1b. The evidence f: the square of the queries' mean root, summing to 1.
void gather_evidence(const float * roots, size_t stride, const float * weights, int n_queries, int n, float * f) {
    const float mass = total(n, [&](int i) {
        Vec mean = zero();
        for (int j = 0; j < n_queries; ++j) {
            mean = fma(load(roots + j * stride + i), splat(weights[j]), mean);
        }
        mean = max(mean, splat(1e-18f));
        store(f + i, mul(mean, mean));
        return mul(mean, mean);
    });
    transform(f, n, [&](int i) { return mul(load(f + i), splat(1.0f / mass)); });
}

// 2. The prior r, summing to 1, written over the squared key norms.
void make_prior(float * r, int n) {
    float lane[kLanes];
    for (int i = 0; i < kLanes; ++i) {
        lane[i] = float(i);
    }
    const auto log_of = [](Vec x) { return log(max(x, splat(kFloor))); };
    const Vec  last   = splat(float(std::max(n - 1, 1)));

    pad(r, n, 1.0f);
    transform(r, n, [&](int i) {
        const Vec u     = min(div(add(load(lane), splat(float(i))), last), splat(1.0f));
        const Vec decay = mul(exp(mul(log_of(u), splat(kDecayPower))), splat(-kDecay));
        const Vec place = fma(log_of(sub(splat(1.0f), u)), splat(kBrakePower), decay);
        return exp(fma(place, splat(kPositionPower), mul(log_of(load(r + i)), splat(-0.25f))));
    });
    pad(r, n, 0.0f);
    const float mass = std::max(total(n, [&](int i) { return load(r + i); }), kFloor);
    transform(r, n, [&](int i) { return mul(load(r + i), splat(1.0f / mass)); });
}

// 3. Mixes the prior into the evidence.
void fuse(float * f, const float * r, int n) {
    pad(f, n, 0.0f);
    const auto  gap      = [&](int i) { return sub(load(f + i), load(r + i)); };
    const float along    = total(n, [&](int i) { return mul(load(f + i), gap(i)); });
    const float distance = total(n, [&](int i) { return mul(gap(i), gap(i)); });
    const float lambda   = std::clamp(along / std::max(distance, kFloor), 0.0f, kMaxFusion);
    transform(f, n, [&](int i) { return fma(gap(i), splat(-lambda), load(f + i)); });
}

// 4. Soft-NMS.
void suppress_neighbours(float * z, float * peak, int n) {
    std::copy_n(z, n, peak);
    pad(peak, n, kMasked);
    spread(peak, n + kNmsRadius, 2 * kNmsRadius, 0.0f);
    transform(z, n, [&](int i) {
        return fma(sub(load(z + i), load(peak + i + kNmsRadius)), splat(kNmsStrength), load(z + i));
    });
}

// 5. Heads compete for each row. The threads split the rows.
void separate_heads(const SelectWork & work, int n_heads, int first, int n, const Team & team) {
    const Range vectors = team.share(ceil_div(n, kLanes));
    for (int i = first + vectors.begin * kLanes; i < first + vectors.end * kLanes; i += kLanes) {
        const auto cooled = [&](int head) { return mul(load(work.scores(head) + i), splat(1.0f / kHeadTemperature)); };

        Vec top  = splat(kNoMax);
        Vec mass = zero();
        for (int head = 0; head < n_heads; ++head) {
            top = max(cooled(head), top);
        }
        for (int head = 0; head < n_heads; ++head) {
            mass = add(mass, exp(sub(cooled(head), top)));
        }
        const Vec log_mass = add(top, log(mass));
        for (int head = 0; head < n_heads; ++head) {
            float * z = work.scores(head) + i;
            store(z, fma(sub(cooled(head), log_mass), splat(kHeadStrength), load(z)));
        }
    }
}

// 7. Sets the bits of the k best rows, ties going to the newest. Bisects for the threshold: some 20 counting passes.
// `z` starts at row 0 here.
void keep_best(float * z, Range candidates, int k, uint64_t * chosen, size_t n_words) {
    std::fill_n(z, candidates.begin, kMasked);
    pad(z, candidates.end, kMasked);

    // Fewer than k, or exactly k, rows score above `high`. More than k score above `low`, which is under any score.
    float low     = -250.0f;
    float high    = maximum(z, candidates.end);
    int   n_above = 0;
    for (int pass = 0; pass < 48 && n_above < k; ++pass) {
        const float middle = 0.5f * (low + high);
        const int   count =
            int(total(candidates.end, [&](int i) { return keep_if_greater(splat(1.0f), load(z + i), splat(middle)); }));
        if (count > k) {
            low = middle;
        } else {
            high    = middle;
            n_above = count;
        }
    }

    std::fill_n(chosen, n_words, 0);
    for (int i = 0; i < candidates.end; i += kLanes) {
        chosen[i / 64] |= uint64_t(greater_bits(load(z + i), splat(high))) << (i % 64);
    }

    // The second round is for NaN scores, from a broken model: the slots must be filled whatever comes in.
    for (const bool any : {false, true}) {
        for (int i = candidates.end - 1; i >= candidates.begin && n_above < k; --i) {
            if (!(z[i] > high) && (z[i] > low) != any) {
                chosen[i / 64] |= uint64_t(1) << (i % 64);
                ++n_above;
            }
        }
    }
}

} // namespace

void select(const Params & p, const Team & team, const SelectWork & work) {
    const Shape &        s        = p.shape;
    const sfi_selector & selector = p.step->selector;

    const int first     = selector.n_sink;
    const int n         = p.step->recent_start - first;
    const int n_queries = work.n_queries();

    const Range queries = team.share(s.n_head_kv * n_queries);
    for (int i = queries.begin; i < queries.end; ++i) {
        const int head = i / n_queries, j = i % n_queries;

        work.weights(head)[j] =
            root_softmax(work.logits(head) + j * work.stride() + first, n, work.log_masses(head)[j]);
    }
    team.sync();

    const Range heads = team.share(s.n_head_kv);
    for (int head = heads.begin; head < heads.end; ++head) {
        float * z = work.scores(head) + first;
        gather_evidence(work.logits(head) + first, work.stride(), work.weights(head), n_queries, n, z);
        if (selector.refine) {
            make_prior(work.key_norms(head) + first, n);
            fuse(z, work.key_norms(head) + first, n);
        }
        transform(z, n, [&](int i) { return log(max(load(z + i), splat(kFloor))); });
        if (selector.refine) {
            suppress_neighbours(z, work.spare(head), n);
        }
    }

    if (selector.refine) {
        team.sync();
        separate_heads(work, s.n_head_kv, first, n, team);
        team.sync();
    }

    for (int head = heads.begin; head < heads.end; ++head) {
        spread(work.scores(head) + first, n, selector.look_ahead, kLookAheadSlope); // 6.
        keep_best(work.scores(head), {first, first + n}, selector.n_selected, work.chosen(head), work.n_words());
    }
}

} // namespace sfi::cpu
