// Puts the op into llama.cpp's graph.
#include "accept.h"
#include "context.h"
#include "device.h"
#include "hooks.h"
#include "llama-batch.h"
#include "llama-cparams.h"
#include "llama-graph.h"
#include "llama-hparams.h"
#include "portable/layer.h"

#include <algorithm>
#include <optional>

namespace sfi {

namespace {

constexpr const char * kTooLong =
    "the context is too long for the portable op on this device; use a shorter one, or no GPU layers (-ngl 0)";

// llama.cpp sizes its buffers with made-up batches, whose tokens point at the batch's own list of sequences.
// The one-token batch has to count as a step, or a GPU's scratch would be missed.
bool is_rehearsal(const llama_ubatch & ubatch) { return ubatch.seq_id && ubatch.seq_id[0] == ubatch.seq_id_unq; }

// Without the mask, a step does nothing that grows with the context outside the op.
bool needs_mask(const llama_cparams & cparams, const llama_ubatch & ubatch) {
    if (!cparams.causal_attn || is_rehearsal(ubatch)) {
        return !cparams.causal_attn || ubatch.n_tokens > 1;
    }
    Context & context = *cparams.sfi;
    if (!context.in_order(ubatch)) {
        return true;
    }
    context.is_below_break_even(context.count_rows() - int(ubatch.n_tokens)); // it may change the steps
    return ubatch.n_tokens > 1 && !context.steps_through(ubatch);
}

// What a graph depends on in the layers that are not on the CPU op. There, every kind of step is data.
struct Variant {
    bool            is_stock = false; // upstream's attention takes the steps
    portable::Range watched{};

    Variant(Context & context, const llama_ubatch & ubatch, bool masked) {
        if (!masked && !is_rehearsal(ubatch) && !context.layers().all_on_cpu_op()) {
            const int n = int(ubatch.n_tokens);
            is_stock    = context.is_below_break_even(context.count_rows() - n) ||
                          context.next_steps(n)[0].kind == SFI_STEP_DENSE;
            watched     = context.watched();
        }
    }

    bool operator==(const Variant & other) const {
        return is_stock == other.is_stock && watched.begin == other.watched.begin && watched.end == other.watched.end;
    }
};

// The Step tensor. Steps are decided and counted here, because a reused graph runs no other code of ours on the host.
class StepInput : public llm_graph_input_i {
  public:
    StepInput(const llm_graph_context & graph, int64_t n_kv) :
        masked(needs_mask(graph.cparams, graph.ubatch)),
        variant(*graph.cparams.sfi, graph.ubatch, masked),
        tensor(new_steps(graph.ctx0, masked ? 1 : graph.n_tokens)),
        query_slots(ggml_new_tensor_1d(graph.ctx0, GGML_TYPE_I32, std::min<int64_t>(graph.n_tokens, SFI_MAX_POOL))),
        inputs(graph.ctx0),
        context_(*graph.cparams.sfi),
        n_kv_(n_kv),
        causal_(graph.cparams.causal_attn) {
        ggml_set_input(tensor);
        ggml_set_name(tensor, "sfi_step");
        ggml_set_input(query_slots);
        ggml_set_name(query_slots, "sfi_query_slots");
    }

    static StepInput & of(const llm_graph_context & graph, int64_t n_kv) {
        for (const auto & input : graph.res->inputs) {
            if (auto * step = dynamic_cast<StepInput *>(input.get())) {
                return *step;
            }
        }
        return *static_cast<StepInput *>(graph.res->add_input(std::make_unique<StepInput>(graph, n_kv)));
    }

    void set_input(const llama_ubatch * ubatch) override {
        const std::vector<Step> & steps = context_.begin_steps(*ubatch, masked, causal_);

        int32_t slots[SFI_MAX_POOL];
        for (int i = 0, n = int(query_slots->ne[0]); i < n; ++i) {
            slots[i] = (steps.back().n_rows - n + i) % SFI_MAX_POOL;
        }
        set_if_read(tensor, steps.data());
        set_if_read(query_slots, slots);
        inputs.set(steps.data());
        context_.expect_peaks(peaks);
    }

    // Upstream learns of a grown cache from its mask, which it skips when no node reads it.
    bool can_reuse(const llm_graph_params & params) override {
        return masked == needs_mask(params.cparams, params.ubatch) && context_.count_rows() <= n_kv_ &&
               variant == Variant(context_, params.ubatch, masked) &&
               (!built_ || built_->second == portable::Form(built_->first, last_step(built_->first)));
    }

    // One view for all layers, since the scheduler would copy each to the GPU and wait for it.
    ggml_tensor * of_token(ggml_context * context, int i) {
        ggml_tensor *& view = views_[i];
        return view         = view ? view : ggml_view_1d(context, tensor, tensor->ne[0], i * tensor->nb[1]);
    }

    // The portable form has a graph for each kind of step. All layers' forms change together.
    Step step_to_build(const Shape & shape) {
        const Step step = last_step(shape);
        built_.emplace(shape, portable::Form(shape, step));
        return step;
    }

    const bool          masked;
    const Variant       variant;
    ggml_tensor * const tensor;
    ggml_tensor * const query_slots; // in LayerState::queries, of the batch's last tokens
    portable::Inputs    inputs;

    const std::shared_ptr<std::vector<portable::Peaks>> peaks = std::make_shared<std::vector<portable::Peaks>>();

  private:
    Step last_step(const Shape & shape) const { return context_.next_steps(shape.n_tokens).back(); }

    static void set_if_read(ggml_tensor * input, const void * data) {
        if (input->buffer) {
            ggml_backend_tensor_set(input, data, 0, ggml_nbytes(input));
        }
    }

    Context &     context_;
    const int64_t n_kv_;
    const bool    causal_;

    std::array<ggml_tensor *, SFI_MAX_STEPS>        views_{};
    std::optional<std::pair<Shape, portable::Form>> built_;
};

// K and V must be views of a one-stream cache, with a row's heads side by side.
bool is_cache_view(const ggml_tensor * t) {
    const auto type = kv_type(t->type);
    return type && supports_head_size(*type, int(t->ne[0])) && t->nb[1] == ggml_row_size(t->type, t->ne[0]) &&
           t->ne[3] == 1 && t->view_src && t->view_src->buffer;
}

// What the op would do in a dense step, for a batch that goes to flash attention instead.
void store_queries(const llm_graph_context & graph, const Shape & s, ggml_tensor * q, const StepInput & step,
                   const Layer & layer) {
    const int64_t n = step.query_slots->ne[0];

    ggml_tensor * last =
        ggml_view_3d(graph.ctx0, q, s.d_k, n, s.n_head, q->nb[2], q->nb[1], (s.n_tokens - n) * q->nb[2]);
    ggml_build_forward_expand(graph.gf,
                              ggml_set_rows(graph.ctx0, layer.prompt_queries(graph.ctx0), last, step.query_slots));
}

bool is_view(const ggml_tensor * node) {
    return node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE || node->op == GGML_OP_PERMUTE ||
           node->op == GGML_OP_TRANSPOSE;
}

// Keeps the nodes from `first` on beside the cache. The scheduler would follow the neighbouring nodes, and copy the
// cache to wherever they run.
void pin(const llm_graph_context & graph, int first, ggml_backend_t backend) {
    for (int i = first; i < ggml_graph_n_nodes(graph.gf); ++i) {
        ggml_tensor * node = ggml_graph_node(graph.gf, i);
        if (is_view(node)) {
            continue;
        }
        if (ggml_backend_supports_op(backend, node)) {
            ggml_backend_sched_set_tensor_backend(graph.sched, node, backend);
        } else if (is_rehearsal(graph.ubatch)) {
            throw Declined{kTooLong};
        }
    }
}

// A fast step's output, or null. A rehearsal gets the largest steps, so that there is memory for any.
ggml_tensor * build_portable(const llm_graph_context & graph, const Shape & s, const Sources & sources,
                             StepInput & step, const Layer & layer, ggml_backend_t backend) {
    if (int64_t(s.n_kv) * s.n_head_kv > portable::kMaxRowIds) {
        throw Declined{kTooLong};
    }
    for (const Source i : {kSrcQ, kSrcK, kSrcV}) {
        ggml_build_forward_expand(graph.gf, sources[i]);
    }
    const auto build = [&](const Step & last) {
        const int     first = ggml_graph_n_nodes(graph.gf);
        ggml_tensor * out =
            portable::Layer::over(sources, graph.ctx0, graph.gf, layer.device, step.inputs, layer.portable, s, last)
                .build();
        // An output that nothing reads is never freed, and on Metal flash attention's holds scratch as large as K and
        // V.
        if (out && is_rehearsal(graph.ubatch)) {
            ggml_build_forward_expand(graph.gf, ggml_cont(graph.ctx0, out));
        }
        pin(graph, first, backend);
        return out;
    };
    if (!is_rehearsal(graph.ubatch)) {
        return build(step.step_to_build(s));
    }
    for (const int kind : {SFI_STEP_SLOW, SFI_STEP_FAST}) {
        build(graph.cparams.sfi->largest_step(kind, s.n_kv));
    }
    return nullptr;
}

// A GPU's own op takes one token, so a draft has a node for each. The weights are still read once.
ggml_tensor * build_on_device(const llm_graph_context & graph, const Shape & s, Sources sources, StepInput & step,
                              const Home & home) {
    ggml_tensor *q = sources[kSrcQ], *out = nullptr;
    for (int i = 0; i < s.n_tokens; ++i) {
        if (s.n_tokens > 1) {
            sources[kSrcQ]    = ggml_view_3d(graph.ctx0, q, s.d_k, s.n_head, 1, q->nb[1], q->nb[2], i * q->nb[2]);
            sources[kSrcStep] = step.of_token(graph.ctx0, i);
        }
        ggml_tensor * node = new_node(graph.ctx0, s.with_tokens(1), sources, home.device_op());
        ggml_backend_sched_set_tensor_backend(graph.sched, node, home.backend); // see `pin`
        ggml_tensor * row = ggml_view_1d(graph.ctx0, node, s.n_head * s.d_v, 0);
        out               = out ? ggml_concat(graph.ctx0, out, row, 1) : row;
        ggml_build_forward_expand(graph.gf, i > 0 ? out : node);
    }
    return out;
}

// Where the device cannot take a tensor as large as the logits, there are no peaks.
void build_peaks(const llm_graph_context & graph, const Shape & s, const Sources & sources, StepInput & step,
                 const Home & home) {
    const portable::Range watched{step.variant.watched.begin, std::min(step.variant.watched.end, s.n_kv)};
    if (watched.size() <= 0) {
        return;
    }
    const auto peaks =
        portable::find_peaks(graph.ctx0, ggml_backend_get_device(home.backend), step.inputs, s, sources, watched);
    for (const ggml_tensor * node = peaks.rows; node->op != GGML_OP_MUL_MAT; node = node->src[0]) {
        if (!ggml_backend_supports_op(home.backend, node) || !ggml_backend_supports_op(home.backend, node->src[0])) {
            return;
        }
    }
    ggml_build_forward_expand(graph.gf, sources[kSrcQ]);
    const int first = ggml_graph_n_nodes(graph.gf);
    ggml_build_forward_expand(graph.gf, peaks.shares);
    pin(graph, first, home.backend);
    step.peaks->push_back(peaks);
}

} // namespace

ggml_tensor * build_attn(const llm_graph_context & graph, ggml_tensor * q, ggml_tensor * k, ggml_tensor * v,
                         ggml_tensor * kq_b, ggml_tensor * kq_mask, ggml_tensor * kv_rows, ggml_tensor * sinks,
                         ggml_tensor * v_mla, bool is_global, float kq_scale, int il) {
    Context * context = graph.cparams.sfi.get();
    if (!context || !graph.cparams.flash_attn || kq_b || kv_rows || v_mla || !is_cache_view(k) || !is_cache_view(v) ||
        q->type != GGML_TYPE_F32 || q->nb[0] != sizeof(float) || q->ne[3] != 1 || kq_mask->type != GGML_TYPE_F16 ||
        !ggml_is_contiguous(kq_mask) || kq_mask->ne[0] != k->ne[2] || (sinks && sinks->type != GGML_TYPE_F32)) {
        return nullptr;
    }

    const Home home = home_of(graph, k->view_src, context->options().portable != 0);
    if (!home.backend) {
        return nullptr;
    }

    // Gemma 4 runs its last layers on a batch's output tokens alone, of which there may be none.
    const bool selects = is_global && q->ne[2] == graph.n_tokens;
    if (is_global && !selects) {
        context->forgo_pooling();
    }
    if (!selects) {
        context->note_inexact_drafts(); // under a mask, several tokens take the batch kernel
    }
    if (q->ne[2] == 0) {
        return nullptr;
    }

    Shape shape;
    shape.n_tokens     = int32_t(q->ne[2]);
    shape.n_head       = int32_t(q->ne[1]);
    shape.n_head_kv    = int32_t(k->ne[1]);
    shape.d_k          = int32_t(k->ne[0]);
    shape.d_v          = int32_t(v->ne[0]);
    shape.type_k       = *kv_type(k->type);
    shape.type_v       = *kv_type(v->type);
    shape.n_kv         = int32_t(k->ne[2]);
    shape.n_ctx        = int32_t(k->view_src->ne[1]);
    shape.max_selected = selects ? context->max_selected() : 0;
    shape.scale        = kq_scale;
    shape.softcap      = graph.hparams.attn_soft_cap ? graph.hparams.f_attn_logit_softcapping : 0.0f;
    shape.has_codes    = selects && context->options().largest.n_scout > 0;

    StepInput *   step   = selects ? &StepInput::of(graph, shape.n_kv) : nullptr;
    const Layer * layer  = selects ? &context->layer(il, shape, k, home) : nullptr;
    const bool    masked = !step || step->masked;

    Sources sources{
        q, k, v, masked ? kq_mask : nullptr, sinks, step ? step->tensor : nullptr, layer ? layer->native : nullptr};

    const auto flash_attention = [&](ggml_backend_t backend) {
        ggml_tensor * out = graph.build_attn_mha(q, k, v, nullptr, kq_mask, nullptr, sinks, nullptr, 0, kq_scale, il);
        if (out->view_src && ggml_backend_supports_op(backend, out->view_src)) {
            ggml_backend_sched_set_tensor_backend(graph.sched, out->view_src, backend);
        }
        return out;
    };

    if (!masked && home.op != Op::cpu) {
        if (context->layers().is_probed(il)) {
            build_peaks(graph, shape, {q, k, v, kq_mask, sinks}, *step, home);
        }
        if (!step->variant.is_stock) {
            ggml_tensor * out = home.op == Op::device
                                    ? build_on_device(graph, shape, sources, *step, home)
                                    : build_portable(graph, shape, sources, *step, *layer, home.backend);
            return out ? out : flash_attention(home.backend);
        }
    }
    // On a GPU, all else goes to upstream's flash attention.
    ggml_backend_t gpu = home.backend != graph.backend_cpu || (!masked && home.op != Op::cpu) ? home.backend
                         : masked && !context->options().reads_on_cpu ? gpu_for_batch(graph, shape)
                                                                      : nullptr;
    if (shape.max_selected > 0 && (gpu || home.op == Op::portable)) {
        store_queries(graph, shape, q, *step, *layer);
    }
    if (gpu) {
        return flash_attention(gpu);
    }
    // Forced on the CPU, the portable form still reads prompts with our kernel, which is several times as fast.
    if (home.op == Op::portable) {
        shape.max_selected = shape.has_codes = 0;
        sources[kSrcStep]                    = nullptr;
    }

    ggml_tensor * node = new_node(graph.ctx0, shape, sources, nullptr);
    ggml_backend_sched_set_tensor_backend(graph.sched, node, home.backend); // see `pin`
    ggml_build_forward_expand(graph.gf, node);
    return node;
}

uint32_t count_extra_nodes(const llama_cparams & cparams, const llama_hparams & hparams) {
    uint32_t n = 0;
    for (uint32_t il = 0; cparams.sfi && cparams.sfi->may_be_portable() && il < hparams.n_layer(); ++il) {
        n += uint32_t(portable::count_tensors(int(hparams.n_head_kv(il))));
    }
    return n;
}

void invalidate(const llama_cparams & cparams) {
    if (cparams.sfi) {
        cparams.sfi->invalidate();
    }
}

} // namespace sfi
