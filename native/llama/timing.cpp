// Times a few ops on tensors of their own. That tells where a model should run, and from which length SFI pays there.
#include "context.h"
#include "fill.h"
#include "ggml-alloc.h"
#include "gpus.h"
#include "llama-context.h"
#include "op/standalone.h"
#include "portable/layer.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <stdexcept>

namespace sfi {

namespace {

template <class T> T must(T made) { return made ? std::move(made) : throw std::runtime_error("no memory"); }

// A graph whose own tensors share memory, as a model's do.
class Graph {
  public:
    Graph(ggml_backend_t backend, size_t n_tensors) :
        context(new_context(n_tensors).release()),
        nodes(ggml_new_graph_custom(context, n_tensors, false)),
        owner_(context),
        backend_(backend),
        allocator_(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend))) {}

    void allocate() {
        for (int i = 0; i < ggml_graph_n_nodes(nodes); ++i) {
            must(ggml_backend_supports_op(backend_, ggml_graph_node(nodes, i)));
        }
        must(ggml_gallocr_reserve(allocator_.get(), nodes) && ggml_gallocr_alloc_graph(allocator_.get(), nodes));
    }

    double run() const {
        const auto start = std::chrono::steady_clock::now();
        must(ggml_backend_graph_compute(backend_, nodes) == GGML_STATUS_SUCCESS);
        return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }

    // The best of a few runs. The first compiles shaders, and a GPU takes some more to raise its clock.
    double time() const {
        constexpr double kEnough = 0.06; // seconds

        run();
        double best = run(), spent = best;
        for (int n = 1; n < 50 && spent < kEnough; ++n) {
            const double seconds = run();
            best                 = std::min(best, seconds), spent += seconds;
        }
        return best;
    }

    ggml_context * const context;
    ggml_cgraph * const  nodes;

  private:
    const ggml_context_ptr owner_;
    const ggml_backend_t   backend_;
    const ggml_gallocr_ptr allocator_;
};

ggml_backend_ptr start(ggml_backend_dev_t device, int n_threads) {
    ggml_backend_ptr backend(must(ggml_backend_dev_init(must(device), nullptr)));
    if (void * set =
            ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), "ggml_backend_set_n_threads")) {
        reinterpret_cast<ggml_backend_set_n_threads_t>(set)(backend.get(), n_threads);
    }
    return backend;
}

// One layer's attention over random rows.
class Attention {
  public:
    Attention(const Layer & like, int n_rows, int n_threads) :
        s_(with_rows(like.shape, n_rows)),
        device_(like.device),
        backend_(start(device_, n_threads)),
        sources_(new_sources(context_.get(), s_)),
        state_(like.op == Op::portable ? portable::State(context_.get(), s_) : portable::State()),
        mask_(ggml_new_tensor_1d(context_.get(), GGML_TYPE_F16, n_rows)),
        buffer_(must(ggml_backend_alloc_ctx_tensors(context_.get(), backend_.get()))) {
        ggml_backend_buffer_clear(buffer_.get(), 0);
        state_.start(s_);
        RandomRows rows(1 << 18);
        for (const Source i : {kSrcQ, kSrcK, kSrcV}) {
            rows.fill(sources_[i], sources_[i]->nb[2], size_t(sources_[i]->ne[2]));
        }
    }

    // A dense step is upstream's. Where one layer is too quick to time, several wait for each other, as in a model.
    double time(const Step & step) const {
        constexpr int kLayers = 16;

        const double alone = time(step, 1);
        return step.kind == SFI_STEP_SLOW || alone > 2e-3 ? alone : time(step, kLayers) / kLayers;
    }

  private:
    static Shape with_rows(Shape s, int n_rows) {
        s.n_tokens = 1, s.n_kv = s.n_ctx = n_rows, s.max_selected = std::min(s.max_selected, n_rows);
        return s;
    }

    double time(const Step & step, int n_layers) const {
        Graph            graph(backend_.get(), size_t(n_layers * portable::count_tensors(s_.n_head_kv)));
        portable::Inputs inputs(graph.context, true);
        Sources          from = sources_;
        for (int i = 0; i < n_layers; ++i) {
            ggml_tensor * out = step.kind == SFI_STEP_DENSE ? new_flash_attention(graph.context, s_, from, mask_)
                                : !state_.queries ? new_node(graph.context, s_, from, DeviceOp::of(device_))
                                                  : portable::Layer::over(from, graph.context, graph.nodes, device_,
                                                                          inputs, state_, s_, step)
                                                        .build();
            if (out) {
                out = ggml_scale(graph.context, ggml_view_1d(graph.context, out, 1, 0), 0.0f);
                ggml_build_forward_expand(graph.nodes, from[kSrcQ] = ggml_add(graph.context, sources_[kSrcQ], out));
            }
        }
        graph.allocate();
        inputs.set(&step);
        ggml_backend_tensor_set(sources_[kSrcStep], &step, 0, sizeof step);
        return step.kind == SFI_STEP_SLOW ? graph.run() : graph.time();
    }

    const Shape                   s_;
    const ggml_backend_dev_t      device_;
    const ggml_backend_ptr        backend_;
    const ggml_context_ptr        context_ = new_context();
    const Sources                 sources_;
    const portable::State         state_;
    ggml_tensor * const           mask_;
    const ggml_backend_buffer_ptr buffer_;
};

// Where llama.cpp would put such weights. On the CPU, that is where they are repacked.
ggml_backend_buffer_type_t place_for(ggml_backend_dev_t device, ggml_tensor * product) {
    const auto extras =
        is_gpu(device)
            ? nullptr
            : cpu_function<ggml_backend_buffer_type_t *(ggml_backend_dev_t)>("ggml_backend_dev_get_extra_bufts");
    for (ggml_backend_buffer_type_t * type = extras ? extras(device) : nullptr; type && *type; ++type) {
        const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(*type, 0));
        product->src[0]->buffer = empty.get();
        const bool takes_it     = ggml_backend_dev_supports_op(device, product);
        product->src[0]->buffer = nullptr;
        if (takes_it) {
            return *type;
        }
    }
    return ggml_backend_dev_buffer_type(device);
}

// The seconds for one square matrix.
double time_products(ggml_backend_dev_t device, ggml_type type, int n_matrices, int n_tokens, int n_threads) {
    constexpr int64_t kWidth = 4096;

    const ggml_backend_ptr backend = start(device, n_threads);
    const ggml_context_ptr weights = new_context(size_t(n_matrices));
    Graph                  graph(backend.get(), size_t(2 * n_matrices + 1));
    ggml_tensor *          x = ggml_new_tensor_2d(graph.context, GGML_TYPE_F32, kWidth, n_tokens);
    ggml_set_input(x), ggml_set_output(x); // so that no run writes over it
    for (int i = 0; i < n_matrices; ++i) {
        ggml_tensor * product = ggml_mul_mat(graph.context, ggml_new_tensor_2d(weights.get(), type, kWidth, kWidth), x);
        mark(product);
        ggml_build_forward_expand(graph.nodes, product);
    }
    const ggml_backend_buffer_ptr buffer(must(
        ggml_backend_alloc_ctx_tensors_from_buft(weights.get(), place_for(device, ggml_graph_node(graph.nodes, 0)))));
    graph.allocate();

    // As a float of any size, these bytes are a small and normal one.
    const std::vector<char> bytes(std::max(ggml_nbytes(x), size_t(kWidth) * ggml_row_size(type, kWidth)), 0x31);
    for (ggml_tensor * t = ggml_get_first_tensor(weights.get()); t; t = ggml_get_next_tensor(weights.get(), t)) {
        ggml_backend_tensor_set(t, bytes.data(), 0, ggml_nbytes(t));
    }
    ggml_backend_tensor_set(x, bytes.data(), 0, ggml_nbytes(x));
    return graph.time() / n_matrices;
}

} // namespace

} // namespace sfi

// Vulkan also throws where a shader does not compile.
int32_t sfi_time_steps(llama_context * ctx, int32_t n_rows, double seconds[2], char name[256]) try {
    const sfi::Context & context = *ctx->get_cparams().sfi;
    const sfi::Layer &   layer   = *sfi::must(context.layers().last_off_cpu_op());
    const sfi::Shape &   s       = layer.shape;
    std::snprintf(name, 256, "%s heads=%d/%d sizes=%d/%d types=%d/%d softcap=%d scout=%d selects=%d",
                  layer.op == sfi::Op::portable ? "portable" : "own op", s.n_head, s.n_head_kv, s.d_k, s.d_v,
                  int(s.type_k), int(s.type_v), s.softcap != 0.0f, context.options().largest.n_scout,
                  s.max_selected > 0);
    if (n_rows > 0) {
        const sfi::Attention attention(layer, n_rows, llama_n_threads(ctx));
        const auto [slow, fast] = context.usual_steps(n_rows);
        sfi::must(fast.kind == SFI_STEP_FAST);
        seconds[0] = attention.time(sfi::Step{});
        attention.time(slow);
        seconds[1] = attention.time(fast);
    }
    return true;
} catch (const std::exception &) {
    return false;
}

double sfi_time_product(int32_t on_gpu, int32_t n_matrices, int32_t n_tokens, int32_t n_threads) try {
    ggml_backend_dev_t device = on_gpu ? sfi::first_gpu() : ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    return sfi::time_products(device, GGML_TYPE_Q4_K, n_matrices, n_tokens, n_threads);
} catch (const std::exception &) {
    return 0.0;
}

// Together the matrices are far larger than any cache, and each is small enough for any device.
double sfi_measure_gpu_bandwidth() try {
    return 4096.0 * 4096 * sizeof(ggml_fp16_t) / sfi::time_products(sfi::first_gpu(), GGML_TYPE_F16, 16, 1, 1);
} catch (const std::exception &) {
    return 0.0;
}
