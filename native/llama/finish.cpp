// What is done to a graph once the model has built it.
#include "context.h"
#include "hooks.h"
#include "llama-cparams.h"
#include "llama-graph.h"
#include "op/node.h"

#include <unordered_set>

namespace sfi {

namespace {

// Only weights, caches and states have memory before a graph is allocated.
bool has_lasting_effect(const ggml_tensor * node) {
    const bool writes_to_state = node->view_src && node->view_src->buffer;
    return writes_to_state || (node->flags & GGML_TENSOR_FLAG_OUTPUT);
}

// In a batch without logits, that leaves only K and V of the last layer.
void skip_unread_nodes(ggml_cgraph * graph) {
    std::unordered_set<const ggml_tensor *> read;
    for (int i = ggml_graph_n_nodes(graph) - 1; i >= 0; --i) {
        ggml_tensor * node = ggml_graph_node(graph, i);
        if (ggml_is_empty(node)) {
            continue;
        }
        // A node that works in place may be read through the tensor that it views.
        if (has_lasting_effect(node) || read.count(node) || (node->view_src && read.count(node->view_src))) {
            read.insert(node);
            read.insert(node->view_src);
            read.insert(std::begin(node->src), std::end(node->src));
        } else {
            node->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
        }
    }
}

} // namespace

void finish_graph(const llm_graph_context & graph) {
    if (!graph.cparams.sfi) {
        return;
    }
    for (int i = 0; i < ggml_graph_n_nodes(graph.gf); ++i) {
        ggml_tensor * node = ggml_graph_node(graph.gf, i);
        if (!has_our_kernel(node) || ggml_is_empty(node)) {
            continue;
        }
        mark(node);
        // Of all the products, only ours gives a token the same bits in a draft as alone.
        if (is_product(node) && !cpu_takes_product(node)) {
            graph.cparams.sfi->note_inexact_drafts();
        }
    }
    if (graph.n_outputs == 0 && graph.cparams.sfi->layers().all_on_cpu_op()) {
        skip_unread_nodes(graph.gf);
    }
}

} // namespace sfi
