// On x86 the products are int16, which has twice the throughput of f32 and more bits than the f16 that upstream
// rounds queries to. Each operand is scaled so that no sum can leave an int32:
//   Q . K   both to a Euclidean norm of kTermRange (Cauchy-Schwarz);
//   P . V   a tile's weights to a sum of kTermRange, and each column of V to a maximum of kTermRange.
#include "group.h"

#include <algorithm>
#include <cmath>

namespace sfi::cpu {

using namespace simd;

namespace {

// A constant, so that the product needs no register for it. An odd number of cache lines, to use every set.
constexpr int kKeyStride = kMaxHeadSize + 64 / sizeof(Term);

// Writes a Q or K row as Terms and returns their unit. `row` has room for n_terms floats.
float pack_row(float * row, int n, int n_terms, Term * out) {
    std::fill(row + n, row + n_terms, 0.0f);
    const float norm = std::sqrt(squared_norm(row, n)) + kTiny;
    to_terms(row, n_terms, kTermRange / norm, out);
    return norm / kTermRange;
}

} // namespace

GroupScratch::GroupScratch(const Shape & s, void * base) :
    k_terms(round_up(s.d_k, kTermsPerPack)),
    v_stride(s.d_v + 16) {
    const size_t n_queries = max_group_size(s);

    Arena arena(base);
    q       = arena.take<Term>(n_queries * k_terms);
    q_unit  = arena.take<float>(n_queries);
    max     = arena.take<float>(n_queries);
    mass    = arena.take<float>(n_queries);
    values  = arena.take<float>(n_queries * s.d_v);
    k       = arena.take<Term>(kGroupTile * kKeyStride);
    k_unit  = arena.take<float>(kGroupTile);
    k_bias  = arena.take<float>(kGroupTile);
    v       = arena.take<Term>(kGroupTile * v_stride);
    v_unit  = arena.take<float>(s.d_v);
    logits  = arena.take<float>(kGroupTile * kPanel);
    weights = arena.take<Term>(kGroupTile * kPanel);
    staging = arena.take<float>(std::max(kGroupTile * kBlock, kMaxHeadSize));
    size    = arena.size();
}

QueryGroup::QueryGroup(const Params & p, const Visible * visible, const GroupScratch & scratch, int kv_head,
                       Range queries) :
    p_(p),
    s_(p.shape),
    visible_(visible),
    t_(scratch),
    head_(kv_head),
    first_(queries.begin),
    n_queries_(queries.size()),
    n_panels_(ceil_div(n_queries_, kPanel)) {
    pack_queries();
    std::fill_n(t_.max, n_panels_ * kPanel, kNoMax);
    std::fill_n(t_.mass, n_panels_ * kPanel, 0.0f);
    std::fill_n(t_.values, size_t(n_panels_) * kPanel * s_.d_v, 0.0f);
}

void QueryGroup::read(const Rows & rows) {
    rows_ = rows;
    for (int row = rows.range.begin; row < rows.range.end; row += kGroupTile) {
        const int n = std::min(kGroupTile, rows.range.end - row);
        pack_keys(row, n);
        with_block_type(s_.type_v, [&](auto tag) { pack_values<typename decltype(tag)::type>(row, n); });
        for (int panel = 0; panel < n_panels_; ++panel) {
            attend_panel(panel, row, n);
        }
    }
}

void QueryGroup::write(const Partials & partials, int part) const {
    for (int query = 0; query < n_queries_; ++query) {
        const int     index  = index_of(query);
        const float * column = t_.values + size_t(query / kPanel) * s_.d_v * kPanel + query % kPanel;
        float *       out    = partials.values(part, index);
        for (int d = 0; d < s_.d_v; ++d) {
            out[d] = column[d * kPanel];
        }
        partials.max(part, index)  = max_of(query);
        partials.mass(part, index) = mass_of(query);
    }
}

void QueryGroup::pack_queries() {
    for (int query = 0; query < n_panels_ * kPanel; ++query) {
        std::copy_n(p_.query(token_of(query), head_of(query)), s_.d_k, t_.staging);
        t_.q_unit[query] = s_.scale * pack_row(t_.staging, s_.d_k, t_.k_terms, t_.k);
        set_column<Wide>(t_.q + size_t(query / kPanel) * kPanel * t_.k_terms, query % kPanel, t_.k, t_.k_terms);
    }
}

// A tile with an odd number of rows repeats its last one, which is then masked.
void QueryGroup::pack_keys(int row, int n) {
    for (int i = 0; i < round_up(n, 2); ++i) {
        const int at = row + std::min(i, n - 1);
        read_row(s_.type_k, key(at), s_.d_k, t_.staging);
        t_.k_bias[i] = rows_.log_weights ? rows_.log_weights[at] : 0.0f;
        t_.k_unit[i] = pack_row(t_.staging, s_.d_k, t_.k_terms, t_.k + i * kKeyStride);
    }
}

template <class Block> void QueryGroup::pack_values(int row, int n) {
    for_each_block<Block>(s_.d_v, [&](auto count, int d, size_t offset) {
        constexpr int kVecs = decltype(count)::value;

        Vec top[kVecs];
        std::fill_n(top, kVecs, splat(kTiny));
        for (int i = 0; i < round_up(n, 2); ++i) {
            float * block = t_.staging + i * kBlock;
            read_block<Block, kVecs>(value(row + std::min(i, n - 1)) + offset, block);
            SFI_UNROLL
            for (int x = 0; x < kVecs; ++x) {
                top[x] = max(abs(load(block + x * kLanes)), top[x]);
            }
        }
        for (int x = 0; x < kVecs; ++x) {
            const Vec to_range = div(splat(kTermRange), top[x]);
            store(t_.v_unit + d + x * kLanes, div(top[x], splat(kTermRange)));
            for (int i = 0; i < round_up(n, 2); i += kDepth) {
                Vec rows[kDepth];
                for (int j = 0; j < kDepth; ++j) {
                    rows[j] = mul(load(t_.staging + (i + j) * kBlock + x * kLanes), to_range);
                }
                store_cells(t_.v + i * t_.v_stride + (d + x * kLanes) * kDepth, to_cells(rows));
            }
        }
    });
}

void QueryGroup::attend_panel(int panel, int row, int n_tile) {
    const Range tokens = {token_of(panel * kPanel), token_of((panel + 1) * kPanel - 1) + 1};
    const Sight sight  = rows_.index ? Sight{rows_.range, rows_.range} : sight_of(visible_, tokens);
    const int   n      = std::min(n_tile, sight.rows.end - row);
    if (n <= 0 || row + n <= sight.rows.begin) {
        return;
    }
    const int n_even = round_up(n, 2);

    score(panel, n_even);
    if (n < n_even || row < sight.open.begin || row + n > sight.open.end) {
        hide(panel, row, n, n_even);
    }

    // The last panels prefetch the next tile. A head's rows share few cache sets, so earlier would be too early.
    const int   n_last = std::min(n_panels_, 4);
    const int   n_next = panel < n_panels_ - n_last ? 0 : std::clamp(rows_.range.end - row - kGroupTile, 0, kGroupTile);
    const Range share  = part_of(n_next, panel - (n_panels_ - n_last), n_last);
    Vec         shrink[kPanelVecs];
    Vec         unit[kPanelVecs];
    weigh(panel, n_even, {row + kGroupTile + share.begin, row + kGroupTile + share.end}, shrink, unit);

    float *       values = t_.values + size_t(panel) * s_.d_v * kPanel;
    const float * v_unit = t_.v_unit;
    multiply<Wide, kDepth>(t_.v, t_.v_stride * kDepth, s_.d_v, t_.weights, n_even / kDepth,
                           [&](int d, int x, Vec product) SFI_INLINE_LAMBDA {
                               float * out = values + d * kPanel + x * kLanes;
                               store(out, fma(mul(product, unit[x]), splat(v_unit[d]), mul(load(out), shrink[x])));
                           });
}

void QueryGroup::score(int panel, int n) {
    const float * q_unit = t_.q_unit + panel * kPanel;
    const float * k_unit = t_.k_unit;
    const float * k_bias = t_.k_bias;
    float *       logits = t_.logits;
    multiply<Wide, kKeyStride>(t_.k, kDepth, n, t_.q + size_t(panel) * kPanel * t_.k_terms, t_.k_terms / kDepth,
                               [&](int i, int x, Vec product) SFI_INLINE_LAMBDA {
                                   const Vec logit =
                                       fma(mul(product, load(q_unit + x * kLanes)), splat(k_unit[i]), splat(k_bias[i]));
                                   store(logits + i * kPanel + x * kLanes, logit);
                               });
    if (s_.softcap != 0.0f) {
        for (int i = 0; i < n * kPanel; i += kLanes) {
            const Vec bias = splat(k_bias[i / kPanel]);
            store(logits + i, add(softcap(sub(load(logits + i), bias), s_.softcap), bias));
        }
    }
}

void QueryGroup::hide(int panel, int row, int n, int n_even) {
    for (int lane = 0; lane < kPanel; ++lane) {
        const uint16_t * mask = p_.mask + size_t(token_of(panel * kPanel + lane)) * s_.n_kv;
        for (int i = 0; i < n_even; ++i) {
            if (i >= n || (!rows_.index && mask[row + i] != 0)) {
                t_.logits[i * kPanel + lane] = kMasked;
            }
        }
    }
}

// The online softmax: turns the logits into `weights` in units of `unit`. Earlier sums are to shrink by `shrink`.
void QueryGroup::weigh(int panel, int n, Range ahead, Vec * shrink, Vec * unit) {
    for (int x = 0; x < kPanelVecs; ++x) {
        float * logits      = t_.logits + x * kLanes;
        float * running_max = t_.max + panel * kPanel + x * kLanes;
        float * mass        = t_.mass + panel * kPanel + x * kLanes;

        Vec top = load(running_max);
        for (int i = 0; i < n; i += 2) {
            top = max(max(load(logits + i * kPanel), load(logits + (i + 1) * kPanel)), top);
        }
        shrink[x] = exp(sub(load(running_max), top));
        store(running_max, top);

        Vec total = zero();
        for (int i = 0; i < n; ++i) {
            if (x < 2 && i < ahead.size()) {
                prefetch_bytes(x ? value(ahead.begin + i) : key(ahead.begin + i), x ? s_.v_bytes() : s_.k_bytes());
            }
            const Vec weight = exp(sub(load(logits + i * kPanel), top));
            store(logits + i * kPanel, weight);
            total = add(total, weight);
        }
        store(mass, fma(load(mass), shrink[x], total));

        unit[x]            = mul(max(total, splat(kTiny)), splat(1.0f / kTermRange));
        const Vec to_range = div(splat(1.0f), unit[x]);
        for (int i = 0; i < n; i += kDepth) {
            Vec rows[kDepth];
            for (int j = 0; j < kDepth; ++j) {
                rows[j] = mul(load(logits + (i + j) * kPanel), to_range);
            }
            store_cells(t_.weights + i * kPanel + x * kTermsPerPack, to_cells(rows));
        }
    }
}

} // namespace sfi::cpu
