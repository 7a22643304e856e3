// The scout's constants. docs/architecture.md has the formulas.
#pragma once

namespace sfi {

// A grade is a guessed share of the held rows' attention, from e^-12 to e^4, on a logarithmic scale in a byte.
constexpr int   kGrades       = 256;
constexpr float kGradesPerNat = 16.0f;
constexpr float kLeastShare   = -12.0f; // in nats

// In units of the norm of a query's weights, which is about the spread of its logits in a block. A code hides more from
// a sharp query, so its guesses are raised by kDoubt. Without that, the heads that look facts up miss them.
constexpr float kDoubt = 1.2f;

} // namespace sfi
