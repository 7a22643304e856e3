// Times one layer's attention on the first GPU: upstream's flash attention, and our op in each kind of step.
// Both run through ggml as a model runs them, so with captured graphs.
#include "ggml-alloc.h"
#include "op/standalone.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

namespace {

using namespace sfi;

// The spread of the logits, at which the scout reads as many rows of a random cache as it does of a real one.
constexpr float kSharpness = 3.0f;

// Qwen3-4B's attention, and the default settings.
Shape shape_at(int n_rows, KvType type) {
    return {1, 32, 8, 128, 128, type, type, n_rows, n_rows, 0, kSharpness / std::sqrt(128.0f), 0.0f, 1};
}

Step step_of(const Shape & s, int kind, int n_coded) {
    Step step{};
    step.kind              = kind;
    step.n_rows            = s.n_kv;
    step.selector.n_sink   = 4;
    step.selector.n_recent = std::min(256, s.n_kv / 4);
    step.selector.n_scout  = 2048;
    step.recent_start      = s.n_kv - step.selector.n_recent - 32;
    step.n_echo            = 70;
    step.reply_query       = kNotStored;
    step.n_coded           = n_coded;
    for (int i = 0; i < step.n_echo; ++i) {
        step.echo[i] = 4 + i * ((step.recent_start - 4) / step.n_echo);
    }
    return step;
}

// Normal values, in pieces that start anywhere in one pool.
void fill(ggml_tensor * tensor) {
    static std::mt19937             random;
    static const std::vector<float> pool = [] {
        std::vector<float> values(1 << 20);
        std::generate(values.begin(), values.end(),
                      [normal = std::normal_distribution<float>()]() mutable { return normal(random); });
        return values;
    }();

    const int64_t     n = std::min<int64_t>(ggml_nelements(tensor), pool.size() / 2);
    std::vector<char> bytes(ggml_row_size(tensor->type, n));
    for (size_t at = 0; at < ggml_nbytes(tensor); at += bytes.size()) {
        ggml_quantize_chunk(tensor->type, &pool[random() % (pool.size() / 2)], bytes.data(), 0, 1, n, nullptr);
        ggml_backend_tensor_set(tensor, bytes.data(), at, std::min(bytes.size(), ggml_nbytes(tensor) - at));
    }
}

// Microseconds a layer: the median run after a warm-up. `prepare` is not timed.
template <class F> double time(ggml_backend_t backend, ggml_cgraph * graph, int n_layers, int repeats, F prepare) {
    std::vector<double> times;
    for (int i = -std::min(repeats - 1, 5); i < repeats; ++i) {
        prepare();
        const auto start = std::chrono::steady_clock::now();
        GGML_ASSERT(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
        if (i >= 0) {
            times.push_back(
                std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
        }
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2] / n_layers;
}

void report(ggml_backend_t backend, const Shape & s, int n_layers, int repeats) {
    const ggml_context_ptr our_context = new_context(16 * n_layers), their_context = new_context(16 * n_layers);
    ggml_context *         context = our_context.get();
    ggml_cgraph *          ours    = ggml_new_graph_custom(context, 16 * n_layers, false);
    ggml_cgraph *          theirs  = ggml_new_graph_custom(their_context.get(), 16 * n_layers, false);

    std::vector<Sources> layers;
    for (int i = 0; i < n_layers; ++i) {
        layers.push_back(new_sources(context, s));
        ggml_build_forward_expand(ours,
                                  new_node(context, s, layers[i], DeviceOp::of(ggml_backend_get_device(backend))));
        ggml_build_forward_expand(theirs, new_flash_attention(context, s, layers[i]));
    }
    std::printf("| %d | %s |", s.n_kv, ggml_type_name(ggml_type_of(s.type_k)));
    const ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(context, backend));
    if (!buffer) {
        std::puts(" does not fit | | | | | |");
        return;
    }
    ggml_backend_buffer_clear(buffer.get(), 0);
    for (const Sources & layer : layers) {
        fill(layer[kSrcK]);
        fill(layer[kSrcV]);
    }

    // A slow step after the first codes one block.
    const int  n_coded   = std::max(s.n_kv - 2 * kCodeRows, 0);
    const auto preparing = [&](int kind, int from) {
        return [&layers, step = step_of(s, kind, from)] {
            for (const Sources & layer : layers) {
                fill(layer[kSrcQ]);
                ggml_backend_tensor_set(layer[kSrcStep], &step, 0, sizeof step);
            }
        };
    };
    const double flash = time(backend, theirs, n_layers, repeats, preparing(SFI_STEP_DENSE, 0));
    const double dense = time(backend, ours, n_layers, repeats, preparing(SFI_STEP_DENSE, 0));
    time(backend, ours, n_layers, 1, preparing(SFI_STEP_SLOW, 0));
    const double slow = time(backend, ours, n_layers, repeats, preparing(SFI_STEP_SLOW, n_coded));
    const double fast = time(backend, ours, n_layers, repeats, preparing(SFI_STEP_FAST, n_coded));
    std::printf(" %.1f | %.1f | %.1f | %.1f | %.2f | %.1f |\n", flash, dense, slow, fast, flash / dense, flash / fast);
}

} // namespace

// A library, so that it meets the back ends that the Python package has loaded. The rows are multiples of 256.
extern "C" int print_timings(int n_layers, int repeats, const int * rows, int n) {
    ggml_backend_dev_t gpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU);
    if (!DeviceOp::of(gpu)) {
        return false;
    }
    const ggml_backend_ptr backend(ggml_backend_dev_init(gpu, nullptr));

    std::printf("%s, microseconds a layer\n\n", ggml_backend_dev_description(gpu));
    std::puts("| Rows | KV | Flash attention | Dense | Slow | Fast | Flash / dense | Flash / fast |");
    std::puts("|---|---|---|---|---|---|---|---|");
    for (int i = 0; i < n; ++i) {
        for (const KvType type : {KvType::f16, KvType::q8_0}) {
            report(backend.get(), shape_at(rows[i], type), n_layers, repeats);
        }
    }
    std::fflush(stdout);
    return true;
}
