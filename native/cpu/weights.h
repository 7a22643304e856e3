// Unpacking upstream's weight types to one form, in which a block of 32 weights is scale * quants - offset.
#pragma once

#include "product.h"
#include "simd.h"

namespace sfi::cpu {

constexpr int kSpan       = 256; // columns that are unpacked at a time
constexpr int kSpanBlocks = kSpan / kBlock;

// A span of one row.
struct Unpacked {
    uint8_t quants[kSpan];
    float   scale[kSpanBlocks];
    float   offset[kSpanBlocks];
};

SFI_INLINE float half_at(const char * p) {
    float lanes[simd::kLanes];
    simd::store(lanes, simd::splat_f16(p));
    return lanes[0];
}

SFI_INLINE void split_nibbles(const char * eight_bytes, uint64_t flip, uint8_t * low, uint8_t * high) {
    constexpr uint64_t kLow = 0x0F0F0F0F0F0F0F0F;

    uint64_t bytes;
    std::memcpy(&bytes, eight_bytes, 8);
    const uint64_t halves[2] = {(bytes ^ flip) & kLow, (bytes ^ flip) >> 4 & kLow};
    std::memcpy(low, &halves[0], 8);
    std::memcpy(high, &halves[1], 8);
}

// Each type has `bytes(n)`, the size of n columns of one row, and `unpack`, which takes kInterleavedRows rows of
// `n_columns` and writes their columns in `span`.

struct Q8Weights {
    static constexpr int kMaxQuant = 255;

    static constexpr size_t bytes(int n) { return row_bytes(KvType::q8_0, n); }

    static void unpack(const char * rows, int n_columns, Range span, Unpacked * out) {
        for (int r = 0; r < kInterleavedRows; ++r) {
            const char * block = rows + r * bytes(n_columns) + bytes(span.begin);
            for (int b = 0; b < span.size() / kBlock; ++b, block += bytes(kBlock)) {
                uint64_t words[kBlock / 8];
                std::memcpy(words, block + 2, kBlock);
                for (uint64_t & word : words) {
                    word ^= 0x8080808080808080;
                }
                std::memcpy(out[r].quants + b * kBlock, words, kBlock);
                out[r].scale[b]  = half_at(block);
                out[r].offset[b] = 128.0f * out[r].scale[b];
            }
        }
    }
};

// A block of 8 rows: their scales, the first 8 bytes of each, then the last 8 of each. The nibbles are signed.
struct Q4Weights {
    static constexpr int kMaxQuant = 15;

    static constexpr size_t bytes(int n) { return row_bytes(KvType::q4_0, n); }

    static void unpack(const char * rows, int, Range span, Unpacked * out) {
        const char * block = rows + kInterleavedRows * bytes(span.begin);
        for (int b = 0; b < span.size() / kBlock; ++b, block += kInterleavedRows * bytes(kBlock)) {
            for (int r = 0; r < kInterleavedRows; ++r) {
                uint8_t * quants = out[r].quants + b * kBlock;
                split_nibbles(block + 16 + 8 * r, 0x8888888888888888, quants, quants + 16);
                split_nibbles(block + 80 + 8 * r, 0x8888888888888888, quants + 8, quants + 24);
                out[r].scale[b]  = half_at(block + 2 * r);
                out[r].offset[b] = 8.0f * out[r].scale[b];
            }
        }
    }
};

// A span of 8 rows: their scales' units, their offsets' units, 12 bytes for each block, then the nibbles. The 12 bytes
// hold a 6-bit scale and offset for each row. A run of 32 bytes of nibbles holds two blocks.
struct Q4KWeights {
    static constexpr int kMaxQuant = 15;

    static constexpr size_t bytes(int n) { return size_t(n) / kSpan * 144; }

    static void unpack(const char * rows, int, Range span, Unpacked * out) {
        const char * first = rows + kInterleavedRows * bytes(span.begin);
        SFI_UNROLL
        for (int r = 0; r < kInterleavedRows; ++r) {
            const float scale_unit = half_at(first + 2 * r), offset_unit = half_at(first + 16 + 2 * r);
            for (int b = 0; b < kSpanBlocks; ++b) {
                const auto * six = reinterpret_cast<const uint8_t *>(first) + 32 + 12 * b + r % 4;
                out[r].scale[b]  = scale_unit * float(r < 4 ? six[0] & 63 : (six[8] & 15) | six[0] >> 6 << 4);
                out[r].offset[b] = offset_unit * float(r < 4 ? six[4] & 63 : six[8] >> 4 | six[4] >> 6 << 4);
            }
            for (int i = 0; i < 16; ++i) {
                uint8_t * quants = out[r].quants + i / 4 * 2 * kBlock + i % 4 * 8;
                split_nibbles(first + 128 + 64 * i + 8 * r, 0, quants, quants + kBlock);
            }
        }
    }
};

} // namespace sfi::cpu
