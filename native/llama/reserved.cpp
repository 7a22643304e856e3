#include "reserved.h"

#include "accept.h"
#include "ggml-backend-impl.h"
#include "hooks.h"
#include "llama-context.h"
#include "llama-kv-cache.h"
#include "op/node.h"
#include "pages.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

namespace sfi {

namespace {

constexpr int64_t kPadding = 256;  // rows; llama.cpp's views of a cache end at a multiple of this
constexpr size_t  kAlign   = 4096; // of each tensor

class Reservation {
  public:
    Reservation(std::vector<ggml_tensor *> tensors, size_t size, bool by_rows) :
        base(static_cast<char *>(reserve_pages(size))),
        size(size),
        tensors_(std::move(tensors)),
        by_rows_(by_rows) {
        if (!base) {
            throw std::bad_alloc();
        }
        if (by_rows) {
            use_huge_pages(base, size);
        }
    }

    Reservation(const Reservation &)             = delete;
    Reservation & operator=(const Reservation &) = delete;

    ~Reservation() { release_pages(base, size); }

    static Reservation & of(ggml_backend_buffer_t buffer) { return *static_cast<Reservation *>(buffer->context); }

    bool commit_all() const { return commit_pages(base, size); }

    // A tensor's first huge page would be most of a short chat's memory, so those begin once that much is in use.
    bool commit(int64_t n_rows) const {
        return !by_rows_ ? commit_all() : std::all_of(tensors_.begin(), tensors_.end(), [&](const ggml_tensor * t) {
            const auto start = reinterpret_cast<uintptr_t>(t->data);
            size_t     bytes = size_t(round_up(n_rows, kPadding)) * t->nb[1];
            if (bytes > kHugePage) {
                bytes = round_up<uintptr_t>(start + bytes, kHugePage) - start;
            }
            return commit_pages(t->data, std::min(bytes, ggml_nbytes(t)));
        });
    }

    char * const base;
    const size_t size;

  private:
    const std::vector<ggml_tensor *> tensors_;
    const bool                       by_rows_;
};

// A saved state may have any number of rows, so what is written from outside a graph commits its own bytes.
void * writable(void * bytes, size_t size) { return commit_pages(bytes, size) ? bytes : throw std::bad_alloc(); }

void free_buffer(ggml_backend_buffer_t buffer) { delete &Reservation::of(buffer); }

ggml_backend_buffer_i buffer_functions() {
    ggml_backend_buffer_i i{};
    i.free_buffer = free_buffer;
    i.get_base    = [](ggml_backend_buffer_t buffer) -> void * { return Reservation::of(buffer).base; };
    i.clear       = [](ggml_backend_buffer_t buffer, uint8_t value) {
        std::memset(writable(Reservation::of(buffer).base, buffer->size), value, buffer->size);
    };
    i.memset_tensor = [](ggml_backend_buffer_t, ggml_tensor * t, uint8_t value, size_t at, size_t size) {
        std::memset(writable(static_cast<char *>(t->data) + at, size), value, size);
    };
    i.set_tensor = [](ggml_backend_buffer_t, ggml_tensor * t, const void * from, size_t at, size_t size) {
        std::memcpy(writable(static_cast<char *>(t->data) + at, size), from, size);
    };
    i.get_tensor = [](ggml_backend_buffer_t, const ggml_tensor * t, void * to, size_t at, size_t size) {
        std::memcpy(to, static_cast<const char *>(t->data) + at, size);
    };
    return i;
}

// Of the global layers, or null.
Reservation * global_reservation(llama_context & ctx) {
    if (const llama_kv_cache * cache = find_caches(ctx.get_memory()).global) {
        for (const uint32_t il : cache->get_layer_ids()) {
            ggml_backend_buffer_t buffer = cache->get_k_storage(int32_t(il))->buffer;
            if (buffer && buffer->iface.free_buffer == free_buffer) {
                return &Reservation::of(buffer);
            }
        }
    }
    return nullptr;
}

thread_local std::vector<const Reservation *> * made           = nullptr; // by the context that this thread is making
thread_local int                                n_left_for_ram = 0;       // of its layers

} // namespace

bool keeps_in_ram(ggml_backend_dev_t device, bool has_window) {
    return n_left_for_ram > 0 && !has_window && is_gpu(device) && n_left_for_ram--;
}

ggml_backend_buffer_t reserve_cache(ggml_context * context, ggml_backend_buffer_type_t type, bool by_rows) {
    if (!made || type != ggml_backend_cpu_buffer_type()) {
        return nullptr;
    }
    std::vector<ggml_tensor *> tensors, views;
    size_t                     size = 0;
    for (ggml_tensor * t = ggml_get_first_tensor(context); t; t = ggml_get_next_tensor(context, t)) {
        (t->view_src ? views : tensors).push_back(t);
        size += t->view_src ? 0 : round_up(ggml_nbytes(t), kAlign);
    }
    auto reservation = std::make_unique<Reservation>(tensors, size, by_rows);
    made->push_back(reservation.get());

    char *                at     = reservation->base;
    ggml_backend_buffer_t buffer = ggml_backend_buffer_init(type, buffer_functions(), reservation.get(), size);
    reservation.release();
    for (ggml_tensor * t : tensors) {
        ggml_backend_tensor_alloc(buffer, t, at);
        at += round_up(ggml_nbytes(t), kAlign);
    }
    std::for_each(views.begin(), views.end(), ggml_backend_view_init);
    return buffer;
}

llama_context * new_llama_context(llama_model & model, const llama_context_params & params, bool waits, int n_in_ram) {
    std::vector<const Reservation *> reservations;
    made                = &reservations;
    n_left_for_ram      = n_in_ram;
    llama_context * ctx = llama_init_from_model(&model, params);
    made                = nullptr;
    n_left_for_ram      = 0;

    // A window's cache is a ring, and nothing is known of how a model uses a cache of its own.
    const Reservation * global = ctx && waits ? global_reservation(*ctx) : nullptr;
    if (ctx && !std::all_of(reservations.begin(), reservations.end(),
                            [&](const Reservation * each) { return each == global || each->commit_all(); })) {
        llama_free(ctx);
        return nullptr;
    }
    return ctx;
}

bool commit_rows(llama_context & ctx, int n_rows) {
    const Reservation * reservation = global_reservation(ctx);
    return !reservation || reservation->commit(n_rows);
}

} // namespace sfi
