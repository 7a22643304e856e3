// A decode as an app needs it: on threads that last, with a way to cancel, and with a status in place of an exception.
#include "device.h"
#include "ggml-cpu.h"
#include "llama-context.h"
#include "llama-impl.h"
#include "sfi.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <new>

#if !defined(_WIN32)
#include <unistd.h>
#endif

namespace {

constexpr int32_t kNoMemory = -2, kFailed = -3; // as llama_decode has them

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

// Lends a context a pool. Without one, ggml starts and joins its threads for every graph.
class Loan {
  public:
    explicit Loan(llama_context * ctx) : ctx_(ctx) {
        const std::pair key(process_id(), std::max(llama_n_threads(ctx), llama_n_threads_batch(ctx)));

        IdlePools &           idle = IdlePools::get();
        const std::lock_guard lock(idle.mutex);
        auto                  found = idle.pools.find(key);
        if (found == idle.pools.end()) {
            found = idle.pools.emplace(key, start_pool(key.second));
        }
        pool_ = idle.pools.extract(found);
        llama_attach_threadpool(ctx, pool_.mapped(), nullptr);
    }

    Loan(const Loan &)             = delete;
    Loan & operator=(const Loan &) = delete;

    ~Loan() {
        // The back end pauses the pool as it lets go of it. It must not do so later, under another context.
        ggml_backend_sched_t sched = ctx_->get_sched();
        if (sched) {
            sfi::cpu_function<decltype(ggml_backend_cpu_set_threadpool)>("ggml_backend_cpu_set_threadpool")(
                ggml_backend_sched_get_backend(sched, ggml_backend_sched_get_n_backends(sched) - 1), nullptr);
        }
        llama_detach_threadpool(ctx_);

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

    llama_context * const                 ctx_;
    decltype(IdlePools::pools)::node_type pool_;
};

} // namespace

int32_t sfi_decode(llama_context * ctx, const llama_batch * batch) {
    try {
        const Loan    loan(ctx);
        const int32_t status = ctx->decode(*batch);
        llama_synchronize(ctx); // a GPU has only begun
        return status;
    } catch (const std::exception & error) {
        LLAMA_LOG_ERROR("%s\n", error.what());
        return dynamic_cast<const std::bad_alloc *>(&error) ? kNoMemory : kFailed;
    }
}

void sfi_set_cancel_flag(llama_context * ctx, int32_t * flag) {
    const ggml_abort_callback is_set = [](void * data) { return *static_cast<volatile int32_t *>(data) != 0; };
    llama_set_abort_callback(ctx, flag ? is_set : nullptr, flag);
}
