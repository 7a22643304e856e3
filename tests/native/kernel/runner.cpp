// Runs the CPU op on cases from stdin, without ggml, so that it can be cross-compiled and sanitized.
// The layer's state lasts from one call to the next. With an argument, it runs the weights' product instead.
#include "cpu/attend.h"
#include "cpu/product.h"
#include "cpu/simd.h"
#include "cpu/waiting.h"
#include "lockstep.h"
#include "protocol.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>
#include <vector>

namespace {

#if defined(SFI_COUNT_WORK)
using Barrier = Lockstep;

extern "C" void __sanitizer_cov_trace_pc() { Lockstep::tick(); }
#else
// As ggml's, with our way of waiting.
class Barrier {
  public:
    explicit Barrier(int n_threads) : n_threads_(n_threads) {}

    template <class F> void run(int, F f) { f(); }

    void wait() {
        const int round = n_passed_;
        if (++n_arrived_ < n_threads_) {
            return sfi::cpu::wait_while(n_passed_, round, [] {});
        }
        n_arrived_ = 0;
        ++n_passed_;
        sfi::cpu::wake_waiters();
    }

    std::vector<int64_t> counts() const { return {}; }

  private:
    const int        n_threads_;
    std::atomic<int> n_arrived_{0};
    std::atomic<int> n_passed_{0};
};
#endif

// Calls f(team, work) on each thread, and sends the counts of their work, if there are any.
template <class F> void run(int n_threads, size_t work_size, F f) {
    // All ones is a NaN, so scratch that is read before it is written shows in the result.
    Bytes   work(work_size, char(0xFF));
    Barrier barrier(n_threads);

    std::vector<std::thread> threads;
    for (int i = 0; i < n_threads; ++i) {
        threads.emplace_back([&, i] {
            const auto wait = [](void * context) { static_cast<Barrier *>(context)->wait(); };
            barrier.run(i, [&] { f(sfi::cpu::Team{i, n_threads, wait, &barrier}, work.data()); });
        });
    }
    for (std::thread & thread : threads) {
        thread.join();
    }
    if (const auto counts = barrier.counts(); !counts.empty()) {
        send(counts.data(), counts.size() * sizeof counts[0]);
    }
}

// Each request is the type, rows, columns, tokens, threads, experts and uses; the weights; x; and any choices.
void serve_products() {
#if defined(SFI_SIMD_X86)
    for (Bytes header; !(header = receive()).empty();) {
        int32_t n[7];
        std::memcpy(n, header.data(), sizeof n);
        const Bytes weights = receive(), x = receive(), choices = receive();

        std::vector<float> out(size_t(n[1]) * n[3] * n[6], NAN);
        sfi::cpu::Product  p{sfi::cpu::WeightType(n[0]),
                             n[1],
                             n[2],
                             n[3],
                             weights.data(),
                             reinterpret_cast<const float *>(x.data()),
                             out.data(),
                             {}};
        if (!choices.empty()) {
            p.experts = {n[5], n[6], x.size() == sizeof(float) * n[2] * n[3],
                         reinterpret_cast<const int32_t *>(choices.data()), choices.size() / sizeof(int32_t) / n[3]};
        }
        run(n[4], product_work_size(p, n[4]), [&](const auto & team, void * work) { product(p, team, work); });
        send(out.data(), out.size() * sizeof(float));
    }
#endif
}

void serve_attention() {
    Bytes state;
    while (const auto request = Request::next()) {
        const sfi::Shape & s = request->header.shape;
        if (request->header.new_layer) {
            const sfi::LayerState layout(s, nullptr);
            state = Bytes(layout.size, char(0xFF));
            std::fill_n(state.begin(), layout.index_size, 0);
        }
        std::vector<float> out(size_t(s.n_tokens) * s.n_head * s.d_v);

        sfi::Params p = request->params([](const Bytes & bytes) { return bytes.data(); });
        p.state       = p.step ? state.data() : nullptr;
        p.out         = out.data();

        const int n_threads = request->header.n_threads;
        run(n_threads, sfi::cpu::work_size(s, n_threads),
            [&](const auto & team, void * work) { attend(p, team, work); });

        send(out.data(), out.size() * sizeof(float));
        send(sfi::LayerState(s, state.data()).slots, size_t(s.n_head_kv) * s.max_selected * sizeof(int32_t));
        if (s.has_codes) {
            const sfi::ScoutState scout = sfi::LayerState(s, state.data()).scout;
            send(scout.found, s.n_head_kv * scout.n_words * sizeof(uint64_t));
            send(scout.ladder, sfi::kRungs * sizeof *scout.ladder);
            send(scout.n_read, sizeof *scout.n_read);
        }
        if (p.step && p.step->watch_end > 0) {
            send(sfi::LayerState(s, state.data()).peaks_at(s, p.step->n_rows - 1), s.n_head * sizeof(sfi_peak));
        }
    }
}

} // namespace

int main(int argc, char **) {
    greet(sfi::cpu::kernel_name());
    (argc > 1 ? serve_products : serve_attention)();
}
