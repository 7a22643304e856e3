// Runs the CPU op on cases from stdin, without ggml, so that it can be cross-compiled and sanitized.
// The layer's state lasts from one call to the next.
#include "cpu/attend.h"
#include "protocol.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace {

class Barrier {
  public:
    explicit Barrier(int n_threads) : n_threads_(n_threads) {}

    void wait() {
        std::unique_lock<std::mutex> lock(mutex_);
        const int                    round = n_arrived_++ / n_threads_;
        passed_.notify_all();
        passed_.wait(lock, [&] { return n_arrived_ / n_threads_ > round; });
    }

  private:
    const int               n_threads_;
    int                     n_arrived_ = 0;
    std::mutex              mutex_;
    std::condition_variable passed_;
};

void run(const sfi::Params & params, int n_threads) {
    // All ones is a NaN, so scratch that is read before it is written shows in the result.
    Bytes   work(sfi::cpu::work_size(params.shape, n_threads), char(0xFF));
    Barrier barrier(n_threads);

    std::vector<std::thread> threads;
    for (int i = 0; i < n_threads; ++i) {
        threads.emplace_back([&, i] {
            const auto wait = [](void * context) { static_cast<Barrier *>(context)->wait(); };
            sfi::cpu::attend(params, {i, n_threads, wait, &barrier}, work.data());
        });
    }
    for (std::thread & thread : threads) {
        thread.join();
    }
}

} // namespace

int main() {
    greet(sfi::cpu::kernel_name());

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
        run(p, request->header.n_threads);

        send(out.data(), out.size() * sizeof(float));
        send(sfi::LayerState(s, state.data()).slots, size_t(s.n_head_kv) * s.max_selected * sizeof(int32_t));
        if (s.has_codes) {
            const sfi::ScoutState scout = sfi::LayerState(s, state.data()).scout;
            send(scout.found, s.n_head_kv * scout.n_words * sizeof(uint64_t));
            send(scout.need, s.n_head * sizeof(float));
            send(scout.n_read, sizeof *scout.n_read);
        }
    }
}
