// A row is a lane, so no sum is horizontal. Each four of its channels are unpacked once for all of a KV head's queries,
// and meet them in a product of bytes. With a head size of 128, a row is 32 bytes where its key is 256.
#include "guess.h"

#include "bits.h"
#include "codes.h"
#include "op/scout.h"
#include "softmax.h"
#include "tile.h"

#include <algorithm>
#include <cmath>

namespace sfi::cpu {

using namespace simd;

namespace {

constexpr int kQueries = 4;                       // that share the unpacking
constexpr int kVectors = kRegisters < 32 ? 2 : 4; // of rows, which share the broadcast of a query's weights

constexpr uint16_t kOneInF16 = 0x3C00;

// A query against a patch: a row's logit is about centre + its size * (unit * (weights . its levels) + offset).
struct CodedQuery {
    int8_t weights[kMaxHeadSize];
    float  centre;
    float  unit;
    float  offset;
    float  doubt;

    void set(const Shape & s, const float * q, const Patch & patch) {
        Vec top = splat(kTiny), sums[4] = {zero(), zero(), zero(), zero()};
        for (int d = 0; d < s.d_k; d += kLanes) {
            const Vec weight = mul(load(q + d), load_f16(patch.spread + d));

            top     = max(abs(weight), top);
            sums[0] = fma(load(q + d), load_f16(patch.mean + d), sums[0]);
            sums[2] = fma(weight, weight, sums[2]);
        }
        const float most = float(max_weight(s.d_k)), size = largest(top) / most;
        const Vec   to_units = splat(1.0f / size);
        for (int d = 0; d < s.d_k; d += kLanes) {
            const Vec weight = mul(mul(load(q + d), load_f16(patch.spread + d)), to_units);
            const Vec whole  = round(max(weight, splat(-most))); // never NaN
            store_i8(weights + d, whole);
            sums[1] = add(sums[1], whole);
        }
        float totals[4];
        sum4(sums, totals);
        centre = s.scale * totals[0];
        unit   = s.scale * size;
        offset = -kMiddleLevel * totals[1] * unit;
        doubt  = kDoubt * s.scale * std::sqrt(totals[2]);
    }
};

using Logits = float[kCodeRows];

template <int NQ>
void guess_rows(const CodedQuery * queries, const Patch & patch, int d_k, const void * next, Logits * logits) {
    const int    n_words = d_k / kWordChannels;
    const size_t stride  = word_offset(kLanes, 0, d_k);
    for (int first = 0; first < kCodeRows; first += kVectors * kLanes) {
        const uint8_t * codes = patch.codes + word_offset(first, 0, d_k);

        QuadSums sums[NQ][kVectors];
        SFI_UNROLL
        for (int i = 0; i < NQ * kVectors; ++i) {
            sums[i / kVectors][i % kVectors] = QuadSums{};
        }
        for (int word = 0; word < n_words; ++word, codes += 4 * kLanes) {
            prefetch_bytes(next, kVectors * 4 * kLanes);
            next = ahead(next, kVectors * 4 * kLanes);
            SFI_UNROLL
            for (int pair = 0; pair < 4; ++pair) {
                Quads levels[kVectors];
                SFI_UNROLL
                for (int x = 0; x < kVectors; ++x) {
                    levels[x] = load_two_bits(codes + x * stride, pair);
                }
                SFI_UNROLL
                for (int j = 0; j < NQ; ++j) {
                    const Quads weights = splat_quad(queries[j].weights + word * kWordChannels + 4 * pair);
                    SFI_UNROLL
                    for (int x = 0; x < kVectors; ++x) {
                        sums[j][x] = in_register(mac_quads(sums[j][x], levels[x], weights));
                    }
                }
            }
        }
        SFI_UNROLL
        for (int x = 0; x < kVectors; ++x) {
            const Vec sizes = load_f16(patch.sizes + first + x * kLanes);
            SFI_UNROLL
            for (int j = 0; j < NQ; ++j) {
                const Vec along = fma(quads_to_float(sums[j][x]), splat(queries[j].unit), splat(queries[j].offset));
                store(logits[j] + first + x * kLanes, fma(along, sizes, splat(queries[j].centre)));
            }
        }
    }
}

// A bit for each of a block's rows that the step reads anyway, or that is no row.
struct Hidden {
    uint64_t words[kCodeRows / 64];

    Hidden(const Step & step, const LayerState & state, int kv_head, int block) {
        // A slow step checks the scout alone.
        const bool has_held = step.kind == SFI_STEP_FAST && step.n_held > 0;
        const auto below    = [](int n) { return n <= 0 ? 0 : n >= 64 ? ~uint64_t(0) : (uint64_t(1) << n) - 1; };
        for (int i = 0, first = block * kCodeRows; i < kCodeRows / 64; ++i, first += 64) {
            words[i] = below(step.selector.n_sink - first) | ~below(step.recent_start - first) |
                       (first < step.recent_start && has_held ? state.held[kv_head * state.n_words + first / 64] : 0);
        }
        const int32_t * end = step.echo + (step.kind == SFI_STEP_FAST ? step.n_echo : 0);
        for (const int32_t * row = std::lower_bound(step.echo, end, block * kCodeRows);
             row < end && *row / kCodeRows == block; ++row) {
            words[*row % kCodeRows / 64] |= uint64_t(1) << *row % 64;
        }
    }

    void mask(float * logits) const {
        for (int i = 0; i < kCodeRows / 64; ++i) {
            for_each_bit(words[i], 64 * i, [&](int row) { logits[row] = kMasked; });
        }
    }
};

// Returns the sum of the weights.
float weigh(const float * logits, float & top, uint16_t * weights) {
    Vec tops[4] = {splat(kNoMax), splat(kNoMax), splat(kNoMax), splat(kNoMax)};
    for (int i = 0; i < kCodeRows; i += 4 * kLanes) {
        SFI_UNROLL
        for (int j = 0; j < 4; ++j) {
            tops[j] = max(load(logits + i + j * kLanes), tops[j]); // passes over a NaN
        }
    }
    top = largest(max(max(tops[0], tops[1]), max(tops[2], tops[3])));

    const Vec shift     = splat(top);
    Vec       masses[2] = {zero(), zero()};
    for (int i = 0; i < kCodeRows; i += 2 * kLanes) {
        SFI_UNROLL
        for (int j = 0; j < 2; ++j) {
            const Vec weight = rough_exp(sub(load(logits + i + j * kLanes), shift));
            store_f16(weights + i + j * kLanes, weight);
            masses[j] = add(masses[j], weight);
        }
    }
    return sum(add(masses[0], masses[1]));
}

} // namespace

void Guesses::guess(const Params & p, const LayerState & state, int kv_head, int block, bool fetches) const {
    const Shape & s     = p.shape;
    const Patch   patch = state.scout.patch(s, kv_head, block);
    const Hidden  hidden(*p.step, state, kv_head, block);

    if (fetches) {
        prefetch_bytes(ahead(patch.mean, Patch::bytes(s)), sizeof(uint16_t) * (patch.value - patch.mean));
    }
    QueryGroups<kQueries>(group_).each([&](auto count, int first) {
        constexpr int kCount = decltype(count)::value;
        first += kv_head * group_;

        CodedQuery queries[kCount];
        for (int j = 0; j < kCount; ++j) {
            queries[j].set(s, p.query(0, first + j), patch);
        }
        alignas(Arena::kAlign) Logits logits[kCount];
        guess_rows<kCount>(queries, patch, s.d_k, ahead(patch.codes, fetches ? Patch::bytes(s) : 0), logits);

        for (int j = 0, head = first; j < kCount; ++j, ++head) {
            for (int i = 0; s.softcap != 0.0f && i < kCodeRows; i += kLanes) {
                store(logits[j] + i, softcap(load(logits[j] + i), s.softcap));
            }
            hidden.mask(logits[j]);

            float & top         = tops(head)[block];
            masses(head)[block] = weigh(logits[j], top, weights(head, block));
            hopes(head)[block]  = top + queries[j].doubt;
            if (queries[j].doubt > kMostDoubt) {
                std::transform(logits[j], logits[j] + kCodeRows, weights(head, block),
                               [](float x) { return x > kMasked ? kOneInF16 : uint16_t(0); });
                hopes(head)[block] += queries[j].doubt;
                top                 = kNoMax;
                masses(head)[block] = 0.0f;
            }
        }
    });
}

} // namespace sfi::cpu
