// Runs a grid on one CPU thread, with a fibre for each CUDA thread.
//
// The schedule is as unfair as CUDA allows. A thread runs until it has to meet others, and a warp until it reaches a
// barrier, so without a barrier one reads what another has not yet written, or has overwritten. Blocks, warps and lanes
// come forwards, backwards or shuffled. Shared memory starts as NaNs, and ASan guards its end.
//
// SFI_EMULATOR_SKIP=FILE:LINE leaves out the barrier there and says so, for tests of the tests.
#include "blocks.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <ucontext.h>
#include <vector>

dim3 threadIdx, blockIdx, gridDim;

namespace sfi::cuda {
uint4 block_memory[emulator::kSharedBytes / sizeof(uint4)];
}

// This file is never sanitized, but the kernels beside it may be.
extern "C" {
[[gnu::weak]] void __asan_poison_memory_region(const volatile void *, size_t);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void *, size_t);

// ASan's stacks for returned frames would not follow a change of fibre.
const char * __asan_default_options() { return "detect_stack_use_after_return=0"; }
}

namespace emulator {

namespace {

enum class State { at_warp, at_block, done };

// swapcontext makes a system call, and these are a few instructions.
struct Continuation {
    void * registers[5];
};

[[gnu::noipa]] void resume(Continuation & to) { __builtin_longjmp(to.registers, 1); }

[[gnu::noipa]] void change(Continuation & from, Continuation & to) {
    if (!__builtin_setjmp(from.registers)) {
        resume(to);
    }
}

struct Fibre {
    Continuation next;
    bool         exists;
    State        state;
    Site         site;
    unsigned     n_exchanges;
};

// The odd size keeps the stacks' tops out of each other's cache sets.
alignas(64) char stacks[kMaxThreads][(128 << 10) + 1088];

Fibre                         fibres[kMaxThreads];
Continuation                  scheduler;
Registers                     exchanged[2]; // a lane may start one exchange while others still read the last
const std::function<void()> * current_kernel;

[[noreturn]] void fail(const char * what, Site site) {
    std::fprintf(stderr, "emulator: %s at %s:%d\n", what, site.file, site.line);
    std::exit(1);
}

void wait(State state, Site site) {
    Fibre & fibre = fibres[threadIdx.x];
    fibre.state   = state;
    fibre.site    = site;
    change(fibre.next, scheduler);
}

void live() {
    for (;;) {
        (*current_kernel)();
        wait(State::done, {"the kernel's end", 0});
    }
}

[[gnu::noipa]] void start(unsigned thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp   = stacks[thread];
    context.uc_stack.ss_size = sizeof stacks[thread];
    makecontext(&context, live, 0);
    fibres[thread].exists = true;
    if (!__builtin_setjmp(scheduler.registers)) {
        setcontext(&context);
    }
}

void run_thread(unsigned thread) {
    threadIdx.x = thread;
    fibres[thread].exists ? change(scheduler, fibres[thread].next) : start(thread);
}

std::vector<unsigned> some_order(unsigned n) {
    static std::minstd_rand random;

    std::vector<unsigned> order(n);
    std::iota(order.begin(), order.end(), 0);
    if (const auto kind = random() % 3; kind == 1) {
        std::reverse(order.begin(), order.end());
    } else if (kind == 2) {
        std::shuffle(order.begin(), order.end(), random);
    }
    return order;
}

// What all these threads wait for.
State common_state(const Fibre * first, unsigned n) {
    for (const Fibre * fibre = first; fibre < first + n; ++fibre) {
        if (fibre->state != first->state || fibre->site.line != first->site.line) {
            fail("some threads do not come to the meeting", first->state == State::done ? fibre->site : first->site);
        }
    }
    return first->state;
}

void run_warp(unsigned first) {
    const std::vector<unsigned> lanes = some_order(32);
    do {
        for (const unsigned lane : lanes) {
            run_thread(first + lane);
        }
    } while (common_state(fibres + first, 32) == State::at_warp);
}

bool is_skipped(Site site) {
    static const char * const skip = std::getenv("SFI_EMULATOR_SKIP");
    if (!skip || std::strrchr(site.file, '/') + (":" + std::to_string(site.line)) != std::string("/") + skip) {
        return false;
    }
    [[maybe_unused]] static const int said = std::fprintf(stderr, "left out the barrier at %s\n", skip);
    return true;
}

} // namespace

void sync_block(Site site) {
    if (!is_skipped(site)) {
        wait(State::at_block, site);
    }
}

void sync_warp(Site site) {
    if (!is_skipped(site)) {
        wait(State::at_warp, site);
    }
}

const Registers & exchange(std::array<uint32_t, 3> mine, Site site) {
    Registers & registers = exchanged[fibres[threadIdx.x].n_exchanges++ % 2];
    for (size_t i = 0; i < mine.size(); ++i) {
        registers[i][threadIdx.x % 32] = mine[i];
    }
    wait(State::at_warp, site);
    return registers;
}

const uint32_t * exchange(unsigned mask, uint32_t value, Site site) {
    if (mask != 0xFFFFFFFF) {
        fail("only whole warps are emulated", site);
    }
    return exchange({value}, site)[0].data();
}

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()> & kernel) {
    char * const memory = reinterpret_cast<char *>(sfi::cuda::block_memory);
    if (__asan_poison_memory_region) {
        __asan_unpoison_memory_region(memory, kSharedBytes);
        __asan_poison_memory_region(memory + shared_bytes, kSharedBytes - shared_bytes);
    }
    current_kernel = &kernel;
    gridDim        = grid;

    for (const unsigned index : some_order(grid.x * grid.y)) {
        blockIdx = {index % grid.x, index / grid.x, 0};
        std::memset(memory, 0xFF, shared_bytes);
        do {
            for (const unsigned warp : some_order(block.x / 32)) {
                run_warp(warp * 32);
            }
        } while (common_state(fibres, block.x) == State::at_block);
    }
}

} // namespace emulator
