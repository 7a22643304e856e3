#include "pace.h"

#include "panel.h"

namespace sfi::cpu {

using namespace simd;

// A core has more lines in flight with several streams than with one.
float stream(const void * bytes, size_t size) {
    constexpr size_t kStreams = 4, kLine = 64, kAhead = 2048;

    const size_t part = size / kStreams / kLine * kLine;
    Vec          top  = zero();
    for (size_t at = 0; at < part; at += kLine) {
        SFI_UNROLL
        for (size_t i = 0; i < kStreams; ++i) {
            const void * line = ahead(bytes, i * part + at);
            prefetch(ahead(line, kAhead));
            top = max(load(static_cast<const float *>(line)), top);
        }
    }
    return largest(top);
}

int64_t multiply_in_cache(int n_rounds) {
    constexpr int kColumns = 512;

    alignas(64) uint8_t rows[kPanelRows * kColumns];
    alignas(64) int8_t  panel[kPanel * kColumns];
    std::fill_n(rows, sizeof rows, uint8_t(1));
    std::fill_n(panel, sizeof panel, int8_t(1));

    Vec total = zero();
    for (int round = 0; round < n_rounds; ++round) {
        rows[round % kColumns] ^= 1; // so that no round is the same as the last
        multiply_rows<Narrow, kColumns, kPanelRows>(rows, Narrow::kDepth, 0, panel, kColumns / Narrow::kDepth,
                                                    [&](int, int, Vec x) SFI_INLINE_LAMBDA { total = max(x, total); });
    }
    return largest(total) > 0.0f ? int64_t(2) * n_rounds * kPanelRows * kPanel * kColumns : 0;
}

} // namespace sfi::cpu
