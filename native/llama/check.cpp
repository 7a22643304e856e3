#include "check.h"

#include "ggml-alloc.h"
#include "op/standalone.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <random>
#include <vector>

namespace sfi {

namespace {

constexpr int kRows        = 256;
constexpr int kRecentStart = 200;

// A row that is missed or counted twice moves some output by several times this.
constexpr float kTolerance = 4e-3f;

// The two ops round differently, so a near tie must not decide a selection. Each of two topics has its own rows,
// whose logits stand far above the noise for a query on that topic. Look-ahead adds the row after each.
constexpr int   kTopics = 2, kNoTopic = -1;
constexpr int   kTopicRows = 15, kTopicSpacing = 12, kSelected = 2 * kTopicRows;
constexpr float kTopicKey = 4.0f, kTopicLogit = 12.0f;

// The topics share every other row, so that a refresh keeps half of the slots.
int topic_row(int topic, int kv_head, int i) { return 10 + 3 * kv_head + kTopicSpacing * i + 6 * topic * (i % 2); }

struct Call {
    int          kind;
    int          n_rows;
    int          n_held;
    int          topic;
    sfi_selector selector;
};

constexpr sfi_selector kPlain{4, 0, kSelected, 1, 1, 1, false, 0}, kFull{4, 0, kSelected, 1, 1, 1, true, 0};

// CUDA captures the second run, and replays it for the others. Each slow step pools the query of the call before it.
constexpr Call kCalls[] = {
    {SFI_STEP_DENSE, kRows - 6, 0, kNoTopic, {}},
    {SFI_STEP_DENSE, kRows - 5, 0, 0, {}},
    {SFI_STEP_SLOW, kRows - 4, 0, 0, kFull},
    {SFI_STEP_FAST, kRows - 3, kSelected, kNoTopic, kFull},
    {SFI_STEP_FAST, kRows - 2, kSelected, 1, kFull},
    {SFI_STEP_SLOW, kRows - 1, kSelected, 1, kPlain},
    {SFI_STEP_FAST, kRows, kSelected, kNoTopic, kPlain},
};

// Rows that one head holds, that the other does, and that neither does.
constexpr int32_t kEcho[] = {4, 10, 11, 13, 14, 55, kRecentStart - 1};

// The same numbers for each device.
class Inputs {
  public:
    explicit Inputs(const Shape & shape) : s_(shape) {}

    std::vector<float> keys() {
        std::vector<float> k = noise(kRows * s_.n_head_kv * s_.d_k, 1.0f);
        for (size_t at = 0; at < k.size(); at += s_.d_k) {
            std::fill_n(&k[at], kTopics, 0.0f);
        }
        for (int topic = 0; topic < kTopics; ++topic) {
            for (int i = 0; i < kTopicRows * s_.n_head_kv; ++i) {
                const int head = i / kTopicRows, row = topic_row(topic, head, i % kTopicRows);

                k[(row * s_.n_head_kv + head) * s_.d_k + topic] = kTopicKey;
            }
        }
        return k;
    }

    std::vector<float> values() { return noise(kRows * s_.n_head_kv * s_.d_v, 2.0f); }

    std::vector<float> sink_logits() { return noise(s_.n_head, 2.0f); }

    // The noise in its logits has a spread of 2/3.
    std::vector<float> queries(int topic) {
        std::vector<float> q = noise(s_.n_head * s_.d_k, 2.0f);
        for (size_t at = 0; at < q.size(); at += s_.d_k) {
            for (int i = 0; i < kTopics; ++i) {
                q[at + i] = i == topic ? kTopicLogit / (kTopicKey * s_.scale) : 0.0f;
            }
        }
        return q;
    }

  private:
    // The standard's distributions differ between libraries.
    std::vector<float> noise(int n, float limit) {
        std::vector<float> x(n);
        std::generate(x.begin(), x.end(), [&] { return limit * (float(random_() >> 7) / float(1 << 23) - 1.0f); });
        return x;
    }

    const Shape &    s_;
    std::minstd_rand random_;
};

void upload(ggml_tensor * tensor, const std::vector<float> & values) {
    std::vector<char> bytes(ggml_nbytes(tensor));
    ggml_quantize_chunk(tensor->type, values.data(), bytes.data(), 0, 1, int64_t(values.size()), nullptr);
    ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
}

struct Results {
    std::vector<float>   outputs;
    std::vector<int32_t> selected;
};

// None if there is no memory for it. A run that fails gives no outputs.
std::optional<Results> run(ggml_backend_dev_t device, const Shape & s) {
    const ggml_context_ptr context = new_context();

    Sources sources         = new_sources(context.get(), s);
    sources[kSrcSinkLogits] = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, s.n_head);
    ggml_tensor * node      = new_node(context.get(), s, sources, DeviceOp::of(device));
    ggml_cgraph * graph     = ggml_new_graph_custom(context.get(), sources.size(), false);
    ggml_build_forward_expand(graph, node);

    const ggml_backend_ptr        backend(ggml_backend_dev_init(device, nullptr));
    const ggml_backend_buffer_ptr buffer(backend ? ggml_backend_alloc_ctx_tensors(context.get(), backend.get())
                                                 : nullptr);
    if (!buffer) {
        return std::nullopt;
    }
    if (void * set_n_threads =
            ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), "ggml_backend_set_n_threads")) {
        reinterpret_cast<ggml_backend_set_n_threads_t>(set_n_threads)(backend.get(), 1);
    }

    Inputs inputs(s);
    ggml_backend_buffer_clear(buffer.get(), 0);
    upload(sources[kSrcK], inputs.keys());
    upload(sources[kSrcV], inputs.values());
    upload(sources[kSrcSinkLogits], inputs.sink_logits());

    Results              results;
    std::vector<float>   out(s.n_head * s.d_v);
    std::vector<int32_t> slots(s.n_head_kv * kSelected);
    for (const Call & call : kCalls) {
        Step step{call.kind,
                  call.n_rows,
                  kRecentStart,
                  call.n_held,
                  call.selector,
                  int32_t(std::size(kEcho)),
                  {},
                  0,
                  0,
                  0.0f,
                  0,
                  0,
                  0,
                  0};
        std::copy(std::begin(kEcho), std::end(kEcho), step.echo);
        ggml_backend_tensor_set(sources[kSrcStep], &step, 0, sizeof step);
        upload(sources[kSrcQ], inputs.queries(call.topic));

        if (ggml_backend_graph_compute(backend.get(), graph) != GGML_STATUS_SUCCESS) {
            return Results{};
        }
        ggml_backend_tensor_get(node, out.data(), 0, out.size() * sizeof(float));
        results.outputs.insert(results.outputs.end(), out.begin(), out.end());

        ggml_backend_tensor_get(sources[kSrcState], slots.data(), 0, slots.size() * sizeof(int32_t));
        for (auto head = slots.begin(); head != slots.end(); head += kSelected) {
            std::sort(head, head + kSelected);
        }
        results.selected.insert(results.selected.end(), slots.begin(), slots.end());
    }
    return results;
}

} // namespace

const char * self_check(ggml_backend_dev_t gpu, const Shape & layer) {
    Shape s     = layer;
    s.n_head_kv = std::min(layer.n_head_kv, 2);
    s.n_head    = s.n_head_kv * layer.group();
    s.n_kv = s.n_ctx = kRows;
    s.max_selected   = kSelected;
    s.scale          = 1.0f / std::sqrt(float(s.d_k));
    s.softcap        = layer.softcap == 0.0f ? 0.0f : 2.5f * kTopicLogit;

    const auto got      = run(gpu, s);
    const auto expected = run(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), s);
    if (!got || !expected) {
        return kNoGpuMemory;
    }
    // Written so that a NaN fails.
    const auto is_close = [](float a, float b) { return std::fabs(a - b) <= kTolerance; };
    if (got->selected != expected->selected ||
        !std::equal(got->outputs.begin(), got->outputs.end(), expected->outputs.begin(), expected->outputs.end(),
                    is_close)) {
        return "the SFI op on this GPU failed its self-check against the CPU's";
    }
    return nullptr;
}

} // namespace sfi
