// The matrix product of a batch. Queries or tokens lie across the lanes, so K, V and the weights are never transposed,
// and a softmax needs no horizontal operation.
#pragma once

#include "rows.h"

#include <algorithm>

namespace sfi::cpu {

constexpr int kPanelVecs = simd::kRegisters >= 32 && simd::kLanes <= 4 ? 4 : 2;
constexpr int kPanel     = kPanelVecs * simd::kLanes; // columns
constexpr int kPanelRows = 6;                         // of the register tile

// A product of Terms: see simd.h.
struct Wide {
    static constexpr int kDepth = simd::kDepth;

    using Left  = simd::Term;
    using Right = simd::Term;
    using Cells = simd::Cells;
    using Sums  = simd::Sums;

    static SFI_INLINE Cells splat(const Left * p) { return simd::splat_cell(p); }
    static SFI_INLINE Cells load(const Right * p) { return simd::load_cells(p); }
    static SFI_INLINE Sums  mac(Sums sums, Cells a, Cells b) { return simd::mac(sums, a, b); }
    static SFI_INLINE simd::Vec to_float(Sums sums) { return simd::to_float(sums); }
};

// A product of bytes, at twice the speed or more.
struct Narrow {
    static constexpr int kDepth = 4;

    using Left  = uint8_t;
    using Right = int8_t;
    using Cells = simd::Quads;
    using Sums  = simd::QuadSums;

    static SFI_INLINE Cells splat(const Left * p) { return simd::splat_quad(p); }
    static SFI_INLINE Cells load(const Right * p) { return simd::load_quads(p); }
    static SFI_INLINE Sums  mac(Sums sums, Cells a, Cells b) { return simd::in_register(simd::mac_quads(sums, a, b)); }
    static SFI_INLINE simd::Vec to_float(Sums sums) { return simd::quads_to_float(sums); }
};

// A panel is [n / kDepth][kPanel] cells.
template <class Kind>
SFI_INLINE void set_column(typename Kind::Right * panel, int column, const typename Kind::Right * values, int n) {
    for (int d = 0; d < n; d += Kind::kDepth) {
        std::memcpy(panel + d * kPanel + column * Kind::kDepth, values + d, Kind::kDepth * sizeof *values);
    }
}

// Calls done(i, x, row i of `a` . vector x of the panel) for NR rows from `first`.
// Cell c of row i is at a + i * kRowStride + c * cell_stride.
template <class Kind, int kRowStride, int NR, class Done>
SFI_INLINE void multiply_rows(const typename Kind::Left * a, size_t cell_stride, int first,
                              const typename Kind::Right * panel, int n_cells, Done && done) {
    using namespace simd;
    typename Kind::Sums sums[NR][kPanelVecs];
    SFI_UNROLL
    for (int i = 0; i < NR; ++i) {
        SFI_UNROLL
        for (int x = 0; x < kPanelVecs; ++x) {
            sums[i][x] = typename Kind::Sums{};
        }
    }

    const auto * left = a + first * kRowStride;
    for (int c = 0; c < n_cells; ++c, left += cell_stride, panel += kPanel * Kind::kDepth) {
        typename Kind::Cells right[kPanelVecs];
        SFI_UNROLL
        for (int x = 0; x < kPanelVecs; ++x) {
            right[x] = in_register(Kind::load(panel + x * kLanes * Kind::kDepth));
        }
        SFI_UNROLL
        for (int i = 0; i < NR; ++i) {
            const auto cell = Kind::splat(left + i * kRowStride);
            SFI_UNROLL
            for (int x = 0; x < kPanelVecs; ++x) {
                sums[i][x] = Kind::mac(sums[i][x], cell, right[x]);
            }
        }
    }

    SFI_UNROLL
    for (int i = 0; i < NR; ++i) {
        SFI_UNROLL
        for (int x = 0; x < kPanelVecs; ++x) {
            done(first + i, x, Kind::to_float(sums[i][x]));
        }
    }
}

// The same for an even number of rows.
template <class Kind, int kRowStride, class Done>
SFI_INLINE void multiply(const typename Kind::Left * a, size_t cell_stride, int n_rows,
                         const typename Kind::Right * panel, int n_cells, Done done) {
    int i = 0;
    for (; i + kPanelRows <= n_rows; i += kPanelRows) {
        multiply_rows<Kind, kRowStride, kPanelRows>(a, cell_stride, i, panel, n_cells, done);
    }
    if (n_rows - i == 4) {
        multiply_rows<Kind, kRowStride, 4>(a, cell_stride, i, panel, n_cells, done);
    } else if (n_rows - i == 2) {
        multiply_rows<Kind, kRowStride, 2>(a, cell_stride, i, panel, n_cells, done);
    }
}

constexpr int kTermsPerPack = simd::kLanes * simd::kDepth;

// Rounds n scaled floats, in whole packs, to Terms. Their order changes, in the same way for every operand.
SFI_INLINE void to_terms(const float * values, int n, float factor, simd::Term * out) {
    using namespace simd;
    for (int d = 0; d < n; d += kTermsPerPack) {
        Vec x[kDepth];
        for (int i = 0; i < kDepth; ++i) {
            x[i] = mul(load(values + d + i * kLanes), splat(factor));
        }
        store_cells(out + d, to_cells(x));
    }
}

} // namespace sfi::cpu
