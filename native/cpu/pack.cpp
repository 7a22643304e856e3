#include "pack.h"

#include "bits.h"
#include "rows.h"

#include <algorithm>

namespace sfi::cpu {

namespace {

// Gives each newly chosen row an evicted row's slot, or an unused one. Returns how many slots it listed in `changed`.
int assign_slots(const uint64_t * chosen, size_t n_words, int n_held, uint64_t * held, int32_t * slots,
                 int32_t * changed) {
    int n_changed = 0;
    int slot      = 0;
    for (size_t w = 0; w < n_words; ++w) {
        for_each_bit(chosen[w] & ~held[w], int(w) * 64, [&](int row) {
            for (; slot < n_held && (chosen[slots[slot] / 64] >> (slots[slot] % 64) & 1); ++slot) {}
            slots[slot]          = row;
            changed[n_changed++] = slot++;
        });
        held[w] = chosen[w];
    }
    return n_changed;
}

} // namespace

void pack(const Params & p, const Team & team, const SelectWork & selection, const PackWork & work) {
    const Shape &    s = p.shape;
    const LayerState state(s, p.state);

    const Range heads = team.share(s.n_head_kv);
    for (int head = heads.begin; head < heads.end; ++head) {
        uint64_t * held = state.held + head * state.n_words;
        if (p.step->n_held == 0) {
            std::fill_n(held, state.n_words, 0);
        }
        const size_t first   = size_t(head) * s.max_selected;
        work.n_changed[head] = assign_slots(selection.chosen(head), selection.n_words(), p.step->n_held, held,
                                            state.slots + first, work.changed + first);
    }
    team.sync();

    // The rows are scattered, so each is prefetched a few copies before its own.
    constexpr int kAhead  = 6;
    const size_t  k_bytes = s.k_bytes();
    const size_t  v_bytes = s.v_bytes();
    for (int head = 0; head < s.n_head_kv; ++head) {
        const int32_t * slots   = state.slots + size_t(head) * s.max_selected;
        const int32_t * changed = work.changed + size_t(head) * s.max_selected;

        const auto key    = [&](int i) { return p.k + slots[changed[i]] * p.k_stride + head * k_bytes; };
        const auto value  = [&](int i) { return p.v + slots[changed[i]] * p.v_stride + head * v_bytes; };
        const auto packed = [&](int i) { return size_t(changed[i]) * s.n_head_kv + head; };

        const Range mine = team.share(work.n_changed[head]);
        for (int i = mine.begin; i < mine.end; ++i) {
            if (i + kAhead < mine.end) {
                prefetch_bytes(key(i + kAhead), k_bytes);
                prefetch_bytes(value(i + kAhead), v_bytes);
                prefetch_bytes(state.k + packed(i + kAhead) * k_bytes, k_bytes);
                prefetch_bytes(state.v + packed(i + kAhead) * v_bytes, v_bytes);
            }
            std::memcpy(state.k + packed(i) * k_bytes, key(i), k_bytes);
            std::memcpy(state.v + packed(i) * v_bytes, value(i), v_bytes);
        }
    }
}

} // namespace sfi::cpu
