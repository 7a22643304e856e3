// Instructions that C++ lacks, written from their definitions in the PTX manual.
#include "blocks.h"
#include "cuda_fp16.h"

#include <array>

namespace {

const std::array<float, 1 << 16> kHalves = [] {
    std::array<float, 1 << 16> values;
    for (unsigned i = 0; i < values.size(); ++i) {
        const uint16_t bits = uint16_t(i);
        _Float16       half;
        std::memcpy(&half, &bits, sizeof half);
        values[i] = float(half);
    }
    return values;
}();

float half_of(uint32_t pair, int i) { return kHalves[pair >> 16 * i & 0xFFFF]; }

// Tensor cores truncate their sums.
float toward_zero(double x) {
    const float rounded = float(x);
    return std::fabs(rounded) > std::fabs(x) ? std::nextafter(rounded, 0.0f) : rounded;
}

} // namespace

__half2 __floats2half2_rn(float x, float y) {
    const _Float16 halves[2] = {_Float16(x), _Float16(y)};
    __half2        pair;
    std::memcpy(&pair, halves, sizeof pair);
    return pair;
}

float2 __half22float2(__half2 pair) { return {half_of(pair.bits, 0), half_of(pair.bits, 1)}; }

__half2 __hsub2(__half2 a, __half2 b) {
    return __floats2half2_rn(half_of(a.bits, 0) - half_of(b.bits, 0), half_of(a.bits, 1) - half_of(b.bits, 1));
}

__half2 __hmul2(__half2 a, __half2 b) {
    return __floats2half2_rn(half_of(a.bits, 0) * half_of(b.bits, 0), half_of(a.bits, 1) * half_of(b.bits, 1));
}

uint32_t __byte_perm(uint32_t x, uint32_t y, uint32_t selector) {
    const uint64_t bytes  = uint64_t(y) << 32 | x;
    uint32_t       result = 0;
    for (int i = 0; i < 4; ++i) {
        result |= uint32_t(bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
    }
    return result;
}

unsigned __ballot_sync(unsigned mask, bool vote, emulator::Site site) {
    const uint32_t * votes = emulator::exchange(mask, vote, site);
    unsigned         bits  = 0;
    for (int lane = 0; lane < 32; ++lane) {
        bits |= votes[lane] << lane;
    }
    return bits;
}

void emulated_mma_m16n8k8(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t b, emulator::Site site) {
    const emulator::Registers & registers = emulator::exchange({a0, a1, b}, site);

    const auto a_at = [&](int row, int k) { return half_of(registers[row / 8][row % 8 * 4 + k / 2], k % 2); };
    const auto b_at = [&](int k, int column) { return half_of(registers[2][column * 4 + k / 2], k % 2); };

    const int lane = int(threadIdx.x % 32);
    for (int i = 0; i < 4; ++i) {
        double sum = d[i];
        for (int k = 0; k < 8; ++k) {
            sum += double(a_at(lane / 4 + i / 2 * 8, k)) * b_at(k, lane % 4 * 2 + i % 2);
        }
        d[i] = toward_zero(sum);
    }
}
