// Decodes as an app needs them: several at once, on threads that last, with a way to cancel, and with a status in place
// of an exception.
#include "device.h"
#include "ggml-cpu.h"
#include "hooks.h"
#include "joint.h"
#include "llama-context.h"
#include "llama-impl.h"
#include "sfi.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <new>
#include <optional>
#include <utility>
#include <vector>

#if !defined(_WIN32)
#include <unistd.h>
#endif

namespace {

constexpr int32_t kNoMemory = -2, kFailed = -3; // as llama_decode has them

int32_t status_of(const std::exception & error) {
    LLAMA_LOG_ERROR("%s\n", error.what());
    return dynamic_cast<const std::bad_alloc *>(&error) ? kNoMemory : kFailed;
}

ggml_backend_t cpu_of(ggml_backend_sched_t sched) {
    return ggml_backend_sched_get_backend(sched, ggml_backend_sched_get_n_backends(sched) - 1);
}

// A child of fork() has none of its parent's threads.
long process_id() {
#if defined(_WIN32)
    return 0;
#else
    return long(getpid());
#endif
}

// The pools that no decode is using, by process and number of threads. They sleep, and are never freed: Windows cannot
// join a thread while a library is unloaded.
struct IdlePools {
    std::mutex                                             mutex;
    std::multimap<std::pair<long, int>, ggml_threadpool_t> pools;

    static IdlePools & get() {
        static IdlePools * const idle = new IdlePools;
        return *idle;
    }
};

using Contexts = std::vector<llama_context *>;

// Lends contexts one pool. Without it, ggml starts and joins its threads for every graph.
class Loan {
  public:
    explicit Loan(const Contexts & contexts) : contexts_(contexts) {
        const std::pair key(process_id(), std::max(llama_n_threads(contexts[0]), llama_n_threads_batch(contexts[0])));

        IdlePools &           idle = IdlePools::get();
        const std::lock_guard lock(idle.mutex);
        auto                  found = idle.pools.find(key);
        if (found == idle.pools.end()) {
            found = idle.pools.emplace(key, start_pool(key.second));
        }
        pool_ = idle.pools.extract(found);
        for (llama_context * ctx : contexts) {
            llama_attach_threadpool(ctx, pool_.mapped(), nullptr);
        }
    }

    Loan(const Loan &)             = delete;
    Loan & operator=(const Loan &) = delete;

    ~Loan() {
        for (llama_context * ctx : contexts_) {
            // The back end pauses the pool as it lets go of it. It must not do so later, under another context.
            if (ggml_backend_sched_t sched = ctx->get_sched()) {
                sfi::cpu_function<decltype(ggml_backend_cpu_set_threadpool)>("ggml_backend_cpu_set_threadpool")(
                    cpu_of(sched), nullptr);
            }
            llama_detach_threadpool(ctx);
        }
        IdlePools &           idle = IdlePools::get();
        const std::lock_guard lock(idle.mutex);
        idle.pools.insert(std::move(pool_));
    }

  private:
    // ggml asserts that each thread starts, and one does not where there is no memory for its stack.
    static ggml_threadpool_t start_pool(int n_threads) {
        ggml_threadpool_params params = ggml_threadpool_params_default(n_threads);
        params.paused                 = true;

        ggml_threadpool_t pool = nullptr;
        sfi_catch_aborts(1);
        try {
            pool = sfi::cpu_function<decltype(ggml_threadpool_new)>("ggml_threadpool_new")(&params);
        } catch (const std::exception &) {}
        sfi_catch_aborts(0);
        return pool ? pool : throw std::bad_alloc();
    }

    const Contexts &                      contexts_;
    decltype(IdlePools::pools)::node_type pool_;
};

// llama_decode builds a graph, runs it and takes the logits in one call. So where one decode would run its graph, the
// next begins, and the innermost runs all the graphs. Each then takes its logits on the way out.
class Decodes {
  public:
    static inline thread_local Decodes * current = nullptr;

    Decodes(const Contexts & contexts, const llama_batch * batches, int32_t * statuses) :
        contexts_(contexts),
        batches_(batches),
        statuses_(statuses) {
        graphs_.reserve(contexts.size());
    }

    // Those that have not begun. One that fails, or runs on a GPU, returns without having begun the next.
    void run() {
        while (n_begun_ < contexts_.size()) {
            const size_t i = n_begun_++;
            current        = this;
            try {
                statuses_[i] = contexts_[i]->decode(batches_[i]);
                llama_synchronize(contexts_[i]); // a GPU has only begun
            } catch (const std::exception & error) {
                statuses_[i] = status_of(error);
            }
            current = nullptr;
        }
    }

    // The status of a graph that has run with the others, or none if it is left to run alone.
    std::optional<ggml_status> join(ggml_backend_t cpu, ggml_cgraph * graph) {
        graphs_.push_back(graph);
        run();
        if (!std::exchange(has_tried_, true) && graphs_.size() > 1) {
            joint_status_ = sfi::compute_jointly(cpu, graphs_);
        }
        return joint_status_;
    }

  private:
    const Contexts &           contexts_;
    const llama_batch * const  batches_;
    int32_t * const            statuses_;
    size_t                     n_begun_ = 0;
    std::vector<ggml_cgraph *> graphs_;
    bool                       has_tried_ = false;
    std::optional<ggml_status> joint_status_;
};

void set_cancel(const Contexts & contexts, int32_t * flag) {
    const ggml_abort_callback is_set = [](void * data) { return *static_cast<volatile int32_t *>(data) != 0; };
    for (llama_context * ctx : contexts) {
        llama_set_abort_callback(ctx, flag ? is_set : nullptr, flag);
    }
}

} // namespace

ggml_status sfi::compute(ggml_backend_sched_t sched, ggml_cgraph * graph) {
    Decodes * const decodes = std::exchange(Decodes::current, nullptr); // a decode's later graphs run alone
    if (decodes && ggml_backend_sched_get_n_splits(sched) == 1 &&
        ggml_backend_sched_get_tensor_backend(sched, ggml_graph_node(graph, -1)) == cpu_of(sched)) {
        if (const auto status = decodes->join(cpu_of(sched), graph)) {
            return *status;
        }
    }
    return ggml_backend_sched_graph_compute_async(sched, graph);
}

void sfi_decode(llama_context * const * contexts, const llama_batch * batches, int32_t n, int32_t * cancel,
                int32_t * statuses) {
    try {
        const Contexts all(contexts, contexts + n);
        const Loan     loan(all);
        Decodes        decodes(all, batches, statuses);
        if (cancel) { // otherwise a drop-in's caller may have a callback of its own
            set_cancel(all, cancel);
        }
        decodes.run();
        if (cancel) {
            set_cancel(all, nullptr);
        }
    } catch (const std::exception & error) {
        std::fill_n(statuses, n, status_of(error));
    }
}

int32_t sfi_with_threads(llama_context * ctx, int32_t (*work)(void *), void * data) {
    try {
        const Contexts one{ctx};
        const Loan     loan(one);
        return work(data);
    } catch (const std::exception & error) {
        status_of(error);
        return 0;
    }
}
