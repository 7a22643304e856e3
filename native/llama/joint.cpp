// The joint graph has each graph's own nodes in their own order, so that its memory is reused as planned. Only the
// products with the weights are replaced: the tokens are gathered, multiplied together, and handed back.
#include "joint.h"

#include "device.h"
#include "ggml-cpp.h"
#include "ggml-impl.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <new>

namespace sfi {

namespace {

// A smaller matrix is still in the CPU's cache for the next graph. Upstream's kernels round a batch otherwise than a
// token, so they are given one only where that pays.
constexpr size_t kWorthSharing = 256 << 10;

bool has_experts(const ggml_tensor * product) { return product->op == GGML_OP_MUL_MAT_ID; }

int64_t count_tokens(const ggml_tensor * product) {
    return has_experts(product) ? product->ne[2] : ggml_nrows(product);
}

bool can_share(const ggml_tensor * node) {
    if (!is_product(node) || ggml_is_empty(node) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE)) {
        return false;
    }
    const ggml_tensor *weights = node->src[0], *x = node->src[1];
    return weights->op == GGML_OP_NONE && (has_experts(node) || ggml_is_matrix(weights)) && weights->buffer &&
           ggml_backend_buffer_get_usage(weights->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
           x->type == GGML_TYPE_F32 && ggml_is_contiguous(x) && ggml_is_contiguous(node) &&
           (ggml_nbytes(weights) >= kWorthSharing || cpu_takes_product(node));
}

// One product for the tokens of several.
struct Shared {
    std::vector<ggml_tensor *> parts;
    ggml_tensor *              x       = nullptr;
    ggml_tensor *              choices = nullptr; // of experts
    ggml_tensor *              product = nullptr;

    // Calls `copy` with a thread's share of the parts, each with its first token.
    template <class F> void each_part(int thread, int n_threads, F copy) const {
        int64_t token = 0;
        for (size_t i = 0; i < parts.size(); token += count_tokens(parts[i++])) {
            if (int(i) % n_threads == thread) {
                copy(parts[i], token);
            }
        }
    }

    char * at(const ggml_tensor * t, int64_t token) const {
        return static_cast<char *>(t->data) + ggml_nbytes(t) / count_tokens(product) * token;
    }

    static void gather(ggml_tensor *, int thread, int n_threads, void * shared) {
        const Shared & s = *static_cast<Shared *>(shared);
        s.each_part(thread, n_threads, [&](const ggml_tensor * part, int64_t first) {
            std::memcpy(s.at(s.x, first), part->src[1]->data, ggml_nbytes(part->src[1]));
            for (int64_t i = 0; s.choices && i < count_tokens(part); ++i) {
                const char * row = static_cast<const char *>(part->src[2]->data) + i * part->src[2]->nb[1];
                std::memcpy(s.at(s.choices, first + i), row, s.choices->nb[1]);
            }
        });
    }

    static void hand_back(ggml_tensor *, int thread, int n_threads, void * shared) {
        const Shared & s = *static_cast<Shared *>(shared);
        s.each_part(thread, n_threads, [&](ggml_tensor * part, int64_t first) {
            std::memcpy(part->data, s.at(s.product, first), ggml_nbytes(part));
        });
    }
};

class Joint {
  public:
    explicit Joint(const std::vector<ggml_cgraph *> & graphs) : graphs_(graphs), next_(graphs.size()) {
        size_t n_nodes = 0, n_products = 0;
        for (const ggml_cgraph * graph : graphs) {
            n_nodes += size_t(graph->n_nodes);
            n_products += size_t(std::count_if(graph->nodes, graph->nodes + graph->n_nodes, is_product));
        }
        // A shared product takes four tensors and three nodes, and replaces two products or more.
        n_nodes += n_products;
        const size_t size = 2 * n_products * ggml_tensor_overhead() + ggml_graph_overhead_custom(n_nodes, false);
        context_.reset(ggml_init({size, room_for(size, tensors_), true}));
        graph_ = ggml_new_graph_custom(context_.get(), n_nodes, false);

        // Each graph runs up to its next product with the model's weights, which is the same one in all.
        for (std::vector<ggml_tensor *> products; products = advance(), !products.empty();) {
            add_products(products);
        }
        give_memory();
    }

    ggml_cgraph * graph() const { return graph_; }

  private:
    // Both last, since a step would otherwise pay for fresh pages.
    static inline thread_local std::vector<char> tensors_, values_;

    static char * room_for(size_t size, std::vector<char> & bytes) {
        bytes.resize(std::max(bytes.size(), size + Arena::kAlign));
        return bytes.data() + (Arena::kAlign - reinterpret_cast<uintptr_t>(bytes.data()) % Arena::kAlign);
    }

    // The CPU fuses nodes by their uses, and must do so as it would in the graph alone.
    void add(ggml_tensor * node, int32_t n_uses = 1) {
        node->flags |= GGML_TENSOR_FLAG_COMPUTE;
        graph_->nodes[graph_->n_nodes++]                                              = node;
        graph_->use_counts[ggml_hash_find_or_insert(&graph_->visited_hash_set, node)] = n_uses;
    }

    std::vector<ggml_tensor *> advance() {
        std::vector<ggml_tensor *> products;
        for (size_t i = 0; i < graphs_.size(); ++i) {
            for (const ggml_cgraph * graph = graphs_[i]; next_[i] < graph->n_nodes;) {
                ggml_tensor * node = graph->nodes[next_[i]++];
                if (can_share(node)) {
                    products.push_back(node);
                    break;
                }
                if (node->flags & GGML_TENSOR_FLAG_COMPUTE) {
                    add(node, ggml_node_get_use_count(graph, next_[i] - 1));
                }
            }
        }
        return products;
    }

    // Up to SFI_MAX_STEPS tokens at a time, since those get the bits that each would get alone.
    void add_products(std::vector<ggml_tensor *> & products) {
        while (!products.empty()) {
            std::vector<ggml_tensor *> parts, left;
            int64_t                    n_tokens = 0;
            for (ggml_tensor * product : products) {
                const bool joins = parts.empty() || (product->src[0] == parts[0]->src[0] &&
                                                     n_tokens + count_tokens(product) <= SFI_MAX_STEPS);
                (joins ? parts : left).push_back(product);
                n_tokens += joins ? count_tokens(product) : 0;
            }
            parts.size() == 1 ? add(parts[0]) : add_shared(std::move(parts), n_tokens);
            products = std::move(left);
        }
    }

    void add_shared(std::vector<ggml_tensor *> parts, int64_t n_tokens) {
        ggml_context * const context = context_.get();
        ggml_tensor * const  first   = parts[0];
        const ggml_tensor *  x       = first->src[1];
        Shared &             s       = shared_.emplace_back();

        const auto custom = [&](ggml_custom_op_t run, int64_t n0, int64_t n1, int64_t n2) {
            return ggml_custom_4d(context, GGML_TYPE_F32, n0, n1, n2, 1, nullptr, 0, run, GGML_N_TASKS_MAX, &s);
        };
        s.parts = std::move(parts);
        if (has_experts(first)) {
            s.x       = custom(Shared::gather, x->ne[0], x->ne[1], n_tokens);
            s.choices = ggml_new_tensor_2d(context, GGML_TYPE_I32, first->src[2]->ne[0], n_tokens);
            s.product = ggml_mul_mat_id(context, first->src[0], s.x, s.choices);
        } else {
            s.x       = custom(Shared::gather, x->ne[0], n_tokens, 1);
            s.product = ggml_mul_mat(context, first->src[0], s.x);
        }
        std::memcpy(s.product->op_params, first->op_params, sizeof first->op_params);
        add(s.x);
        add(s.product);
        add(custom(Shared::hand_back, 1, 1, 1));
    }

    // One product is over before the next begins, so all use the same bytes.
    void give_memory() {
        const auto lay_out = [](Shared & s, char * base) {
            Arena arena(base);
            for (ggml_tensor * t : {s.x, s.choices, s.product}) {
                if (t) {
                    t->data = arena.take<char>(ggml_nbytes(t));
                }
            }
            return arena.size();
        };
        size_t size = 0;
        for (Shared & s : shared_) {
            size = std::max(size, lay_out(s, nullptr));
        }
        char * const base = room_for(size, values_);
        for (Shared & s : shared_) {
            lay_out(s, base);
        }
    }

    const std::vector<ggml_cgraph *> & graphs_;
    std::vector<int>                   next_; // node, in each
    ggml_context_ptr                   context_;
    ggml_cgraph *                      graph_;
    std::deque<Shared>                 shared_; // nodes point at them
};

} // namespace

std::optional<ggml_status> compute_jointly(ggml_backend_t cpu, const std::vector<ggml_cgraph *> & graphs) {
    try {
        const ggml_status status = ggml_backend_graph_compute(cpu, Joint(graphs).graph());
        return status == GGML_STATUS_ALLOC_FAILED ? std::nullopt : std::optional(status);
    } catch (const std::bad_alloc &) {
        return std::nullopt;
    }
}

} // namespace sfi
