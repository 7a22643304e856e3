// Runs a team as if each thread had a core of its own, all of one speed, and counts each thread's work.
// The unit of work is a basic block: -fsanitize-coverage=trace-pc calls `tick` in each. One thread runs at a time,
// the one whose clock is the furthest behind, so the counts do not depend on the machine.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

class Lockstep {
  public:
    explicit Lockstep(int n_threads) : threads_(n_threads) {}

    // Runs f as thread i.
    template <class F> void run(int i, F f) {
        {
            std::unique_lock<std::mutex> lock(mutex_);
            threads_[i].turn.wait(lock, [&] { return running_ == i; });
        }
        current_ = this;
        f();
        hand_over(State::finished);
        current_ = nullptr;
    }

    void wait() { hand_over(State::waiting); }

    static void tick() {
        if (current_ && ++n_ticks_ == kQuantum) {
            current_->hand_over(State::ready);
        }
    }

    // Each thread's work, and last the time that the whole call took.
    std::vector<int64_t> counts() const {
        std::vector<int64_t> counts;
        for (const Thread & thread : threads_) {
            counts.push_back(thread.work);
        }
        counts.push_back(latest());
        return counts;
    }

  private:
    static constexpr int kQuantum = 1000;

    enum class State { ready, waiting, finished };

    struct Thread {
        State                   state = State::ready;
        int64_t                 clock = 0;
        int64_t                 work  = 0;
        std::condition_variable turn;
    };

    int64_t latest() const {
        const auto earlier = [](const Thread & a, const Thread & b) { return a.clock < b.clock; };
        return std::max_element(threads_.begin(), threads_.end(), earlier)->clock;
    }

    void hand_over(State state) {
        current_ = nullptr; // the library's inline functions may be the op's copies, which tick
        std::unique_lock<std::mutex> lock(mutex_);

        const int me = running_;
        threads_[me].clock += n_ticks_;
        threads_[me].work += n_ticks_;
        threads_[me].state = state;

        if (std::all_of(threads_.begin(), threads_.end(), [](const Thread & t) { return t.state == State::waiting; })) {
            const int64_t now = latest();
            for (Thread & thread : threads_) {
                thread.state = State::ready;
                thread.clock = now;
            }
        }
        const auto sooner = [](const Thread & a, const Thread & b) {
            return a.state != b.state ? a.state < b.state : a.clock < b.clock;
        };
        running_ = int(std::min_element(threads_.begin(), threads_.end(), sooner) - threads_.begin());
        threads_[running_].turn.notify_one();
        threads_[me].turn.wait(lock, [&] { return running_ == me || state == State::finished; });

        lock.unlock();
        n_ticks_ = 0;
        current_ = this;
    }

    static inline thread_local Lockstep * current_ = nullptr;
    static inline thread_local int        n_ticks_ = 0;

    std::vector<Thread> threads_;
    std::mutex          mutex_;
    int                 running_ = 0;
};
