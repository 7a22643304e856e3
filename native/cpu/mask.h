// Reading upstream's attention mask, whose entries are +0 or -inf.
#pragma once

#include "attend.h"

#include <algorithm>
#include <climits>
#include <cstring>

namespace sfi::cpu {

// The rows that one token sees.
struct Visible {
    Range rows;     // from the first to the last
    int   open_end; // no row is masked from rows.begin up to here
};

// The rows that any of some tokens sees, and where the rows that all of them see begin and end.
struct Sight {
    Range rows;
    Range open;
};

inline Sight sight_of(const Visible * visible, Range tokens) {
    Sight sight = {{INT_MAX, 0}, {0, INT_MAX}};
    for (int token = tokens.begin; token < tokens.end; ++token) {
        const Visible & v = visible[token];
        sight.rows        = {std::min(sight.rows.begin, v.rows.begin), std::max(sight.rows.end, v.rows.end)};
        sight.open        = {std::max(sight.open.begin, v.rows.begin), std::min(sight.open.end, v.open_end)};
    }
    return sight;
}

inline Visible scan_mask(const uint16_t * mask, int n) {
    // Whether the 16 entries from i on all equal `entry`.
    const auto run_of = [&](int i, uint16_t entry) {
        uint64_t words[4];
        std::memcpy(words, mask + i, sizeof words);
        const uint64_t four = entry * 0x0001000100010001ull;
        return ((words[0] ^ four) | (words[1] ^ four) | (words[2] ^ four) | (words[3] ^ four)) == 0;
    };
    const auto skip = [&](int i, uint16_t entry) {
        for (; i + 16 <= n && run_of(i, entry); i += 16) {}
        for (; i < n && mask[i] == entry; ++i) {}
        return i;
    };

    constexpr uint16_t kHidden = 0xFC00;
    for (; n >= 16 && run_of(n - 16, kHidden); n -= 16) {}
    for (; n > 0 && mask[n - 1] == kHidden; --n) {}
    const int begin = skip(0, kHidden);
    return {{begin, n}, skip(begin, 0)};
}

} // namespace sfi::cpu
