// The CPU op: raw pointers, one parameter struct, and the caller's threads.
#pragma once

#include "op/op.h"

#include <atomic>
#include <memory>
#include <new>

namespace sfi::cpu {

struct Range {
    int begin;
    int end;

    int size() const { return end - begin; }
};

// Part i of `count` near-equal parts of [0, n).
inline Range part_of(int n, int i, int count) {
    return {int(int64_t(n) * i / count), int(int64_t(n) * (i + 1) / count)};
}

// The threads that run one call together.
struct Team {
    int ith;
    int nth;
    void (*barrier)(void * context);
    void * context;

    void  sync() const { barrier(context); }
    Range share(int n) const { return part_of(n, ith, nth); }
};

// Work memory has Arena::kAlign bytes of slack for this.
inline void * aligned(void * work) {
    size_t slack = Arena::kAlign;
    return std::align(Arena::kAlign, 0, work, slack);
}

// Fewer would leave threads idle at the end, and each has a cost of its own.
constexpr int kJobsPerThread = 4;

// Hands out jobs as threads come free, for CPUs whose cores differ. No result may depend on who ran which job.
class JobQueue {
  public:
    explicit JobQueue(Arena & arena) : next_(arena.take<std::atomic<int>>(1)) {}

    // The team has to sync between this and `run`.
    void open(const Team & team) const {
        if (team.ith == 0) {
            new (next_) std::atomic<int>(team.nth);
        }
    }

    template <class F> void run(const Team & team, int n_jobs, F f) const {
        for (int job = team.ith; job < n_jobs; job = next_->fetch_add(1, std::memory_order_relaxed)) {
            f(job);
        }
    }

  private:
    std::atomic<int> * next_;
};

// Bytes of scratch for a call on up to `n_threads` threads. It holds nothing between calls.
size_t work_size(const Shape & shape, int n_threads);

// Every thread of the team calls this with the same `params` and `work`.
void attend(const Params & params, const Team & team, void * work);

const char * kernel_name();

} // namespace sfi::cpu
