// On idle cores most waits are far shorter than a wake-up, so spinning is best. Beside a busy process, the thread that
// is waited for often needs the very core that spins. Yielding is no cure: it gives a whole time slice to that process.
#include "waiting.h"

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace sfi::cpu {

namespace {

constexpr std::chrono::microseconds kLongestSpin(100);

// After this many sleeps in a row, whether to try spinning again: less and less often.
bool tries_to_spin(unsigned n_sleeps) { return (n_sleeps & (n_sleeps - 1)) == 0 || n_sleeps % 128 == 0; }

// For all barriers, since a thread that is woken for another only goes back to sleep.
struct Sleepers {
    std::mutex              mutex;
    std::condition_variable woken;
    std::atomic<int>        count{0};
};

// Never destroyed: a thread may still be waiting when the process exits.
Sleepers & sleepers() {
    static Sleepers * const all = new Sleepers;
    return *all;
}

template <class F> bool spin_until(F is_over, void (*relax)()) {
    const auto end = std::chrono::steady_clock::now() + kLongestSpin;
    do {
        for (int i = 0; i < 64; ++i) {
            if (is_over()) {
                return true;
            }
            relax();
        }
    } while (std::chrono::steady_clock::now() < end);
    return false;
}

} // namespace

void wait_while(const std::atomic<int> & word, int value, void (*relax)()) {
#if defined(__GLIBC__)
    // Otherwise it is allocated on first use, and glibc ends the process if that fails.
    [[gnu::tls_model("initial-exec")]]
#endif
    thread_local unsigned n_sleeps = 0;

    const auto is_over = [&] { return word.load() != value; };
    if (tries_to_spin(n_sleeps) && spin_until(is_over, relax)) {
        n_sleeps = 0;
        return;
    }
    ++n_sleeps;

    Sleepers &       all = sleepers();
    std::unique_lock lock(all.mutex);
    ++all.count;
    all.woken.wait(lock, is_over);
    --all.count;
}

void wake_waiters() {
    if (Sleepers & all = sleepers(); all.count.load() > 0) {
        // Whoever counted itself has seen the change, or is asleep by the time that the mutex is free.
        { const std::lock_guard lock(all.mutex); }
        all.woken.notify_all();
    }
}

} // namespace sfi::cpu
