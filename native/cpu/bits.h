// Bitmaps of rows.
#pragma once

#include <cstdint>

#if defined(_MSC_VER)
#include <intrin.h>
#endif

namespace sfi::cpu {

inline int lowest_bit(uint64_t word) {
#if defined(_MSC_VER)
    unsigned long index;
    _BitScanForward64(&index, word);
    return int(index);
#else
    return __builtin_ctzll(word);
#endif
}

// Calls f(first + i) for each bit i of the word, from the lowest.
template <class F> void for_each_bit(uint64_t word, int first, F f) {
    for (; word; word &= word - 1) {
        f(first + lowest_bit(word));
    }
}

} // namespace sfi::cpu
