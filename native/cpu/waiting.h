// How a thread waits at a barrier.
#pragma once

#include <atomic>

namespace sfi::cpu {

// Spins while that pays, and otherwise sleeps. `relax` is the CPU's pause instruction.
void wait_while(const std::atomic<int> & word, int value, void (*relax)());

// Call this after a sequentially consistent change to such a word.
void wake_waiters();

} // namespace sfi::cpu
