#include "check.h"

#include "device.h"
#include "ggml-alloc.h"
#include "op/standalone.h"
#include "portable/layer.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

namespace sfi {

namespace {

constexpr const char * kFailed =
    "the SFI op on this GPU failed its self-check against the CPU's; SFI runs with no GPU layers (-ngl 0)";
constexpr const char * kNoRowLists =
    "this GPU's flash attention takes no list of rows; SFI runs with no GPU layers (-ngl 0)";
constexpr const char * kNoOps =
    "this GPU lacks an op that SFI's portable form needs; SFI runs with no GPU layers (-ngl 0)";

constexpr int kRows        = 256;
constexpr int kRecentStart = 200;

// A row that is missed or counted twice moves some output by several times this.
constexpr float kTolerance = 4e-3f;

// Upstream's flash attention may sum in f16, and rounds a query to 8 bits for quantized keys. A topic's row that is
// missed or counted twice still moves some output by several times these.
constexpr float kFlashTolerance = 0.015f, kQuantizedFlashTolerance = 0.05f;

// The two ops round differently, so a near tie must not decide a selection. Each of two topics has its own rows,
// whose logits stand far above the noise for a query on that topic. Look-ahead adds the row after each.
// A topic has one channel in kTopicStride, since two bits cannot show how far a single one stands out.
constexpr int   kTopics = 2, kNoTopic = -1, kTopicStride = 4;
constexpr int   kTopicRows = 15, kTopicSpacing = 12, kSelected = 2 * kTopicRows;
constexpr float kTopicKey = 1.0f, kTopicLogit = 12.0f;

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
constexpr sfi_selector kScouting{4, 0, kSelected, 0, 1, 1, false, 60};

// CUDA captures the second run, and replays it for the others. Each slow step pools the query of the call before it.
constexpr Call kCalls[] = {
    {SFI_STEP_DENSE, kRows - 6, 0, kNoTopic, {}},
    {SFI_STEP_DENSE, kRows - 5, 0, 0, {}},
    {SFI_STEP_SLOW, kRows - 4, 0, 0, kFull},
    {SFI_STEP_FAST, kRows - 3, kSelected, kNoTopic, kFull},
    {SFI_STEP_FAST, kRows - 2, kSelected, 1, kFull},
    {SFI_STEP_SLOW, kRows - 1, kSelected, 1, kPlain},
    {SFI_STEP_FAST, kRows, kSelected, kNoTopic, kPlain},
    // Each op scouts in its own way, but any must find a topic's rows, and the others have no weight.
    {SFI_STEP_SLOW, kRows - 1, 0, 0, kScouting},
    {SFI_STEP_FAST, kRows, kSelected, 1, kScouting},
};

// Rows that one head holds, that the other does, and that neither does.
constexpr int32_t kEcho[] = {4, 10, 11, 13, 14, 55, kRecentStart - 1};

// The same numbers for each device.
class Inputs {
  public:
    explicit Inputs(const Shape & shape) : s_(shape) {}

    std::vector<float> keys() {
        std::vector<float> k = noise(kRows * s_.n_head_kv * s_.d_k, 1.0f);
        for (size_t at = 0; at < k.size(); at += kTopicStride) {
            std::fill_n(&k[at], kTopics, 0.0f);
        }
        for (int topic = 0; topic < kTopics; ++topic) {
            for (int i = 0; i < kTopicRows * s_.n_head_kv; ++i) {
                const int head = i / kTopicRows, row = topic_row(topic, head, i % kTopicRows);

                for (int d = topic; d < s_.d_k; d += kTopicStride) {
                    k[(row * s_.n_head_kv + head) * s_.d_k + d] = kTopicKey;
                }
            }
        }
        return k;
    }

    std::vector<float> values() { return noise(kRows * s_.n_head_kv * s_.d_v, 2.0f); }

    std::vector<float> sink_logits() { return noise(s_.n_head, 2.0f); }

    // The noise in its logits has a spread of about 1/2.
    std::vector<float> queries(int topic) {
        std::vector<float> q = noise(s_.n_head * s_.d_k, 2.0f);
        for (size_t at = 0; at < q.size(); at += kTopicStride) {
            for (int i = 0; i < kTopics; ++i) {
                q[at + i] = i == topic ? kTopicLogit * kTopicStride / (kTopicKey * s_.scale * float(s_.d_k)) : 0.0f;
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

Step step_of(const Call & call) {
    Step step{};
    step.kind         = call.kind;
    step.n_rows       = call.n_rows;
    step.recent_start = kRecentStart;
    step.n_held       = call.n_held;
    step.selector     = call.selector;
    step.n_echo       = int32_t(std::size(kEcho));
    std::copy(std::begin(kEcho), std::end(kEcho), step.echo);
    return step;
}

template <class T> std::vector<T> download(const ggml_tensor * tensor, int n) {
    std::vector<T> values(n);
    ggml_backend_tensor_get(tensor, values.data(), 0, values.size() * sizeof(T));
    return values;
}

// One layer on one device. Each member throws the reason why it failed.
class Trial {
  public:
    Trial(ggml_backend_dev_t device, bool portable, const Shape & s, bool has_sink_logits) :
        device_(device),
        s_(s),
        sources_(new_sources(context_.get(), s)),
        state_(portable ? portable::State(context_.get(), s) : portable::State()) {
        sources_[kSrcSinkLogits] =
            has_sink_logits ? ggml_new_tensor_1d(context_.get(), GGML_TYPE_F32, s.n_head) : nullptr;
        if (!portable) {
            node_  = new_node(context_.get(), s, sources_, DeviceOp::of(device));
            graph_ = ggml_new_graph_custom(context_.get(), sources_.size(), false);
            ggml_build_forward_expand(graph_, node_);
        }
    }

    void check_support() const {
        for (const Call & call : kCalls) {
            PortableStep step(*this, call);
        }
    }

    void start() {
        backend_.reset(ggml_backend_dev_init(device_, nullptr));
        buffer_ = allocate(context_.get());
        if (void * set_n_threads = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device_),
                                                                     "ggml_backend_set_n_threads")) {
            reinterpret_cast<ggml_backend_set_n_threads_t>(set_n_threads)(backend_.get(), 1);
        }
        ggml_backend_buffer_clear(buffer_.get(), 0);
        state_.start(s_);
        upload(sources_[kSrcK], inputs_.keys());
        upload(sources_[kSrcV], inputs_.values());
        if (sources_[kSrcSinkLogits]) {
            upload(sources_[kSrcSinkLogits], inputs_.sink_logits());
        }
    }

    // The output, unless the portable form leaves it to flash attention.
    std::vector<float> take(const Call & call) {
        const Step step = step_of(call);
        upload(sources_[kSrcQ], inputs_.queries(call.topic));
        if (node_) {
            ggml_backend_tensor_set(sources_[kSrcStep], &step, 0, sizeof step);
            return compute(graph_, node_);
        }
        const PortableStep            built(*this, call);
        const ggml_backend_buffer_ptr buffer = allocate(built.context.get());
        built.inputs.set(&step);
        return compute(built.graph, built.out);
    }

    // Each head's rows, in order.
    std::vector<int32_t> selected() const {
        auto rows = download<int32_t>(node_ ? sources_[kSrcState] : state_.selected, s_.n_head_kv * kSelected);
        for (int32_t & row : rows) {
            row /= node_ ? 1 : s_.n_head_kv;
        }
        for (auto head = rows.begin(); head != rows.end(); head += kSelected) {
            std::sort(head, head + kSelected);
        }
        return rows;
    }

  private:
    struct PortableStep {
        const size_t           size    = portable::count_tensors(2);
        const ggml_context_ptr context = new_context(size);
        ggml_cgraph * const    graph   = ggml_new_graph_custom(context.get(), size, false);
        portable::Inputs       inputs{context.get()};
        ggml_tensor *          out;

        PortableStep(const Trial & t, const Call & call) {
            out = portable::Layer::over(t.sources_, context.get(), graph, t.device_, inputs, t.state_, t.s_,
                                        step_of(call))
                      .build();
            for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
                if (const ggml_tensor * node = ggml_graph_node(graph, i);
                    !ggml_backend_dev_supports_op(t.device_, node)) {
                    throw Declined{node->op == GGML_OP_FLASH_ATTN_EXT ? kNoRowLists : kNoOps};
                }
            }
        }
    };

    ggml_backend_buffer_ptr allocate(ggml_context * context) const {
        ggml_backend_buffer_ptr buffer(backend_ ? ggml_backend_alloc_ctx_tensors(context, backend_.get()) : nullptr);
        if (!buffer) {
            throw Declined{kNoGpuMemory};
        }
        return buffer;
    }

    std::vector<float> compute(ggml_cgraph * graph, const ggml_tensor * out) const {
        if (ggml_backend_graph_compute(backend_.get(), graph) != GGML_STATUS_SUCCESS) {
            throw Declined{kFailed};
        }
        return out ? download<float>(out, s_.n_head * s_.d_v) : std::vector<float>();
    }

    const ggml_backend_dev_t device_;
    const Shape &            s_;
    const ggml_context_ptr   context_ = new_context();
    Sources                  sources_;
    const portable::State    state_;
    ggml_tensor *            node_  = nullptr; // of a native op
    ggml_cgraph *            graph_ = nullptr;
    Inputs                   inputs_{s_};
    ggml_backend_ptr         backend_;
    ggml_backend_buffer_ptr  buffer_;
};

void compare(Trial & trial, Trial & on_cpu, float tolerance) {
    // Written so that a NaN fails.
    const auto is_close = [&](float a, float b) { return std::fabs(a - b) <= tolerance; };

    trial.start();
    on_cpu.start();
    for (const Call & call : kCalls) {
        const std::vector<float> got = trial.take(call), expected = on_cpu.take(call);
        if (!std::equal(got.begin(), got.end(), expected.begin(), is_close) ||
            (call.selector.n_scout == 0 && trial.selected() != on_cpu.selected())) {
            throw Declined{kFailed};
        }
    }
}

} // namespace

const char * self_check(ggml_backend_dev_t device, bool portable, const Shape & layer, bool runs) {
    Shape s     = layer;
    s.n_head_kv = std::min(layer.n_head_kv, 2);
    s.n_head    = s.n_head_kv * layer.group();
    s.n_kv = s.n_ctx = kRows;
    s.max_selected   = kSelected;
    s.scale          = 1.0f / std::sqrt(float(s.d_k));
    s.softcap        = layer.softcap == 0.0f ? 0.0f : 2.5f * kTopicLogit;
    s.has_codes      = true;

    const float tolerance = !portable                 ? kTolerance
                            : s.type_k == KvType::f16 ? kFlashTolerance
                                                      : kQuantizedFlashTolerance;
    try {
        // The portable form has another graph for a model with sink logits.
        for (int has_sink_logits = portable ? 0 : 1; has_sink_logits <= 1; ++has_sink_logits) {
            Trial trial(device, portable, s, has_sink_logits != 0);
            if (portable) {
                trial.check_support();
            }
            if (runs) {
                Trial on_cpu(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), false, s, has_sink_logits != 0);
                compare(trial, on_cpu, tolerance);
            }
        }
    } catch (const Declined & declined) {
        return declined.reason;
    } catch (const std::exception &) { // Vulkan throws where a shader does not compile
        return kFailed;
    }
    return nullptr;
}

} // namespace sfi
