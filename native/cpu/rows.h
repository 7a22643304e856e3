// Reading K and V rows of each cache type, a block of values at a time.
#pragma once

#include "op/op.h"
#include "simd.h"

#include <type_traits>

namespace sfi::cpu {

template <int N> using Int = std::integral_constant<int, N>;

// A block of a row: `value(i)` is its i-th vector, short of `scale()` if the type has one.
struct F16Block {
    static constexpr bool   kQuantized = false;
    static constexpr size_t kBytes     = row_bytes(KvType::f16, kBlock);

    const char * data;

    SFI_INLINE explicit F16Block(const char * block) : data(block) {}

    SFI_INLINE simd::Vec value(int i) const { return simd::load_f16(data + 2 * simd::kLanes * i); }
};

struct Q8Block {
    static constexpr bool   kQuantized = true;
    static constexpr size_t kBytes     = row_bytes(KvType::q8_0, kBlock);

    const char * data;

    SFI_INLINE explicit Q8Block(const char * block) : data(block) {}

    SFI_INLINE const int8_t * quants() const { return reinterpret_cast<const int8_t *>(data + 2); }
    SFI_INLINE simd::Vec scale() const { return simd::splat_f16(data); }
    SFI_INLINE simd::Vec value(int i) const { return simd::load_i8(quants() + simd::kLanes * i); }
};

struct Q4Block {
    static constexpr bool   kQuantized = true;
    static constexpr size_t kBytes     = row_bytes(KvType::q4_0, kBlock);

    const char * data;
    alignas(32) int8_t unpacked[kBlock];

    SFI_INLINE explicit Q4Block(const char * block) : data(block) { simd::unpack_nibbles(block + 2, unpacked); }

    SFI_INLINE const int8_t * quants() const { return unpacked; }
    SFI_INLINE simd::Vec scale() const { return simd::splat_f16(data); }
    SFI_INLINE simd::Vec value(int i) const { return simd::load_i8(unpacked + simd::kLanes * i); }
};

template <class T> struct Tag {
    using type = T;
};

// Calls f(Tag<Block>) with the block type of `type`.
template <class F> SFI_INLINE auto with_block_type(KvType type, F f) {
    switch (type) {
        case KvType::q8_0: return f(Tag<Q8Block>{});
        case KvType::q4_0: return f(Tag<Q4Block>{});
        default: return f(Tag<F16Block>{});
    }
}

// Calls f(Int<vectors>, first value, byte offset) for each block of a row. An f16 row may end in half a block.
template <class Block, class F> SFI_INLINE void for_each_block(int n_values, F f) {
    int    d      = 0;
    size_t offset = 0;
    for (; d + kBlock <= n_values; d += kBlock, offset += Block::kBytes) {
        f(Int<kBlock / simd::kLanes>{}, d, offset);
    }
    if constexpr (!Block::kQuantized) {
        if (d < n_values) {
            f(Int<kBlock / 2 / simd::kLanes>{}, d, offset);
        }
    }
}

// The first N vectors of a block, scaled.
template <class Block, int N> SFI_INLINE void read_block(const char * data, float * out) {
    const Block block(data);
    SFI_UNROLL
    for (int i = 0; i < N; ++i) {
        simd::Vec x = block.value(i);
        if constexpr (Block::kQuantized) {
            x = simd::mul(x, block.scale());
        }
        simd::store(out + i * simd::kLanes, x);
    }
}

inline void read_row(KvType type, const char * row, int n_values, float * out) {
    with_block_type(type, [&](auto tag) {
        using Block = typename decltype(tag)::type;
        for_each_block<Block>(n_values, [&](auto n, int d, size_t offset) {
            read_block<Block, decltype(n)::value>(row + offset, out + d);
        });
    });
}

SFI_INLINE float squared_norm(const float * x, int n) {
    simd::Vec squares = simd::zero();
    for (int d = 0; d < n; d += simd::kLanes) {
        squares = simd::fma(simd::load(x + d), simd::load(x + d), squares);
    }
    return simd::sum(squares);
}

// An address that may lie past the array, which a prefetch allows.
SFI_INLINE const char * ahead(const void * p, size_t n_bytes) {
    return reinterpret_cast<const char *>(reinterpret_cast<uintptr_t>(p) + n_bytes);
}

SFI_INLINE void prefetch_bytes(const void * p, size_t n) {
    for (size_t i = 0; i < n; i += 64) {
        simd::prefetch(ahead(p, i));
    }
}

// Operands of integer products are scaled to this size: just under 2^15, so that rounding cannot overflow an int16.
constexpr float kTermRange = 32700.0f;

// Keeps a division by an all-zero operand's size finite.
constexpr float kTiny = 1e-20f;

} // namespace sfi::cpu
