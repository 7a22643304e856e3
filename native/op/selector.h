// The Selector's constants. docs/attention.md has the formulas.
#pragma once

namespace sfi {

// The published ones: the authors' LongBench setting.
constexpr float kDecay           = 0.568f;
constexpr float kDecayPower      = 1.8f;
constexpr float kBrakePower      = 0.4f;
constexpr float kPositionPower   = 0.7f;
constexpr float kMaxFusion       = 0.01f;
constexpr int   kNmsRadius       = 16;
constexpr float kNmsStrength     = 0.5f;
constexpr float kHeadStrength    = 0.35f;
constexpr float kHeadTemperature = 2.0f;

constexpr float kLookAheadSlope = 0.1f;
constexpr float kFloor          = 1e-30f; // keeps logarithms finite

} // namespace sfi
