#include "layers.h"

#include "llama-memory.h"
#include "op/scout.h"
#include "pages.h"

#include <algorithm>
#include <vector>

namespace sfi {

namespace {

bool any(const Layer &) { return true; }

bool scouts_on_cpu(const Layer & layer) { return layer.op == Op::cpu && layer.shape.has_codes && layer.native->data; }

ScoutState scout_of(const Layer & layer) { return LayerState(layer.shape, layer.native->data).scout; }

// From wherever the layer's state is.
template <class T> void fetch(const Layer & layer, const T * from, T * to, size_t n) {
    const auto offset = reinterpret_cast<const char *>(from) - static_cast<const char *>(layer.native->data);
    ggml_backend_tensor_get(layer.native, to, size_t(offset), n * sizeof *to);
}

size_t bytes_of(const Layer & layer) {
    size_t bytes = 0;
    for (ggml_tensor * t = ggml_get_first_tensor(layer.context.get()); t;
         t               = ggml_get_next_tensor(layer.context.get(), t)) {
        bytes += ggml_nbytes(t);
    }
    return bytes;
}

} // namespace

ggml_tensor * Layer::prompt_queries(ggml_context * graph) const {
    const Shape & s    = shape;
    const size_t  head = sizeof(float) * s.d_k;
    return native ? ggml_view_3d(graph, native, s.d_k, SFI_MAX_POOL, s.n_head, s.n_head * head, head,
                                 LayerState(s, nullptr).queries_offset)
                  : portable.queries;
}

const Layer & Layers::get(int il, const Shape & shape, const ggml_tensor * k, const Home & home) {
    if (const auto found = layers_.find(il); found != layers_.end()) {
        return found->second;
    }
    Layer layer;
    layer.shape  = shape;
    layer.op     = home.op;
    layer.device = ggml_backend_get_device(home.backend);
    layer.context.reset(ggml_init({portable::State::kTensors * ggml_tensor_overhead(), nullptr, true}));
    if (home.op == Op::portable) {
        layer.portable = portable::State(layer.context.get(), shape);
    } else {
        layer.native = new_state(layer.context.get(), shape);
    }
    for (ggml_tensor * t = ggml_get_first_tensor(layer.context.get()); t;
         t               = ggml_get_next_tensor(layer.context.get(), t)) {
        ggml_format_name(t, "sfi_%s_l%d", t == layer.portable.codes ? "codes" : "state", il);
    }

    layer.buffer = llama_memory_bufs::alloc_buf(layer.context.get(), ggml_backend_buffer_get_type(k->view_src->buffer),
                                                no_alloc_, "SFI's state");
    if (!no_alloc_ && layer.native) {
        // The codes and the packed rows are left untouched, and so take no memory until a context outgrows the budget.
        const LayerState state(shape, nullptr);
        ggml_backend_tensor_memset(layer.native, 0, 0, state.index_size);
        if (home.op == Op::cpu) {
            use_huge_pages(static_cast<char *>(layer.native->data) + state.index_size, state.size - state.index_size);
        }
    } else if (!no_alloc_) {
        ggml_backend_buffer_clear(layer.buffer.get(), 0);
        layer.portable.start(shape);
    }

    if (const std::string name = home.name(); kernel_.find(name) == std::string::npos) {
        kernel_ = kernel_.empty() ? name : home.op == Op::cpu ? kernel_ + "+" + name : name + "+" + kernel_;
    }
    n_on_cpu_op_ += home.op == Op::cpu;
    return layers_.emplace(il, std::move(layer)).first->second;
}

const Layer * Layers::last_off_cpu_op() const {
    const auto found =
        std::find_if(layers_.rbegin(), layers_.rend(), [](const auto & entry) { return entry.second.op != Op::cpu; });
    return found != layers_.rend() ? &found->second : nullptr;
}

// The heads that look facts up are mostly in the later half.
bool Layers::is_probed(int il) const {
    constexpr int kDepths[] = {50, 62, 74, 86}; // in hundredths

    const auto place = std::distance(layers_.begin(), layers_.find(il));
    return std::any_of(std::begin(kDepths), std::end(kDepths),
                       [&](int depth) { return depth * size() / 100 == place; });
}

template <class P, class F> double Layers::mean(P counts, F total) const {
    double sum     = 0.0;
    int    n_heads = 0;
    for (const auto & entry : layers_) {
        if (counts(entry.second)) {
            sum += double(total(entry.second));
            n_heads += entry.second.shape.n_head_kv;
        }
    }
    return sum / std::max(n_heads, 1);
}

double Layers::count_rows_read(const Step & step, bool is_stock) const {
    const int n_unheld = step.recent_start - step.selector.n_sink - step.n_held;
    return mean(any, [&](const Layer & layer) {
        const Shape & s = layer.shape;
        if (is_stock && layer.op != Op::cpu) {
            return float(s.n_head_kv * step.n_rows);
        }
        // Asking CUDA for its count would make every step wait for a copy.
        const float n_scouted = layer.op == Op::device && step.selector.n_scout > 0 ? layer.n_scouted : 0.0f;
        return n_scouted + float(s.n_head_kv * (layer.op == Op::portable ? portable::count_rows_read(s, step)
                                                                         : step.n_rows - n_unheld + step.n_echo));
    });
}

double Layers::count_rows_scouted() const {
    return mean(any, [](const Layer & layer) { return scouts_on_cpu(layer) ? *scout_of(layer).n_read : 0; });
}

float Layers::read_checks(const sfi_selector & selector, bool is_stock) {
    double missed  = 0.0;
    int    n_heads = 0;
    for (auto & entry : layers_) {
        Layer & layer = entry.second;
        if ((is_stock ? layer.op == Op::cpu : layer.native != nullptr) && layer.shape.has_codes &&
            selector.n_scout > 0) {
            Rung ladder[kRungs];
            fetch(layer, scout_of(layer).ladder, ladder, kRungs);

            const int rung  = choose_rung(ladder, layer.shape, selector);
            layer.bar       = bar_at(rung);
            layer.n_scouted = float(ladder[rung].rows) / Rung::kOne;
            missed += double(ladder[rung].missed) / Rung::kOne;
            n_heads += layer.shape.n_head;
        }
    }
    return n_heads > 0 ? float(1.0 - missed / n_heads) : -1.0f;
}

size_t Layers::scratch_bytes() const {
    size_t bytes = 0;
    for (const auto & entry : layers_) {
        bytes = std::max(bytes, entry.second.op == Op::cpu ? step_scratch_bytes(entry.second.shape) : 0);
    }
    return bytes;
}

int64_t Layers::state_bytes() const {
    size_t bytes = scratch_bytes();
    for (const auto & entry : layers_) {
        bytes += bytes_of(entry.second);
    }
    return int64_t(bytes);
}

int64_t Layers::row_bytes() const {
    size_t bytes = 0;
    for (const auto & entry : layers_) {
        const Shape & s = entry.second.shape;
        bytes += s.n_head_kv * (s.k_bytes() + s.v_bytes());
    }
    return int64_t(bytes);
}

int64_t Layers::code_bytes() const {
    double bytes = 0.0;
    for (const auto & entry : layers_) {
        const Layer & layer = entry.second;
        if (const Shape & s = layer.shape; s.has_codes) {
            bytes += layer.native ? double(s.n_head_kv * Patch::bytes(s)) / kCodeRows
                                  : double(ggml_nbytes(layer.portable.codes)) / s.n_ctx;
        }
    }
    return int64_t(bytes);
}

std::map<ggml_backend_buffer_type_t, size_t> Layers::memory_breakdown() const {
    std::map<ggml_backend_buffer_type_t, size_t> bytes{{ggml_backend_cpu_buffer_type(), scratch_bytes()}};
    for (const auto & entry : layers_) {
        bytes[ggml_backend_buffer_get_type(entry.second.buffer.get())] += bytes_of(entry.second);
    }
    return bytes;
}

int Layers::copy_peaks(int position, sfi_peak * peaks) const {
    int n = 0;
    for (const auto & entry : layers_) {
        const Shape & s = entry.second.shape;
        if (entry.second.op != Op::cpu) {
            continue;
        }
        if (peaks) {
            std::copy_n(LayerState(s, entry.second.native->data).peaks_at(s, position), s.n_head, peaks + n);
        }
        n += s.n_head;
    }
    return n;
}

const Layer * Layers::find(int il, int kv_head) const {
    const auto found = layers_.find(il);
    return found != layers_.end() && kv_head >= 0 && kv_head < found->second.shape.n_head_kv ? &found->second : nullptr;
}

int Layers::copy_selected(int il, int kv_head, int n_held, int32_t * rows) const {
    const Layer * layer = find(il, kv_head);
    if (!layer) {
        return -1;
    }
    // The slots lead a LayerState.
    const size_t first = size_t(kv_head) * (layer->native ? layer->shape.max_selected : n_held);
    if (n_held > 0) {
        ggml_backend_tensor_get(layer->native ? layer->native : layer->portable.selected, rows, first * sizeof *rows,
                                n_held * sizeof *rows);
    }
    if (!layer->native) {
        std::transform(rows, rows + n_held, rows, [&](int id) { return id / layer->shape.n_head_kv; });
    }
    return n_held;
}

int Layers::copy_scouted(int il, int kv_head, int n_candidates, int32_t * rows, float * bar) const {
    const Layer * layer = find(il, kv_head);
    if (!layer || !layer->native || !layer->shape.has_codes || n_candidates == 0) {
        return layer ? 0 : -1;
    }
    const ScoutState      scout = scout_of(*layer);
    std::vector<uint64_t> found(scout.n_words);
    fetch(*layer, scout.found + kv_head * scout.n_words, found.data(), found.size());
    *bar = layer->bar;

    int n = 0;
    for (int row = 0; row < n_candidates; ++row) {
        if (found[row / 64] >> (row % 64) & 1) {
            rows[n++] = row;
        }
    }
    return n;
}

} // namespace sfi
