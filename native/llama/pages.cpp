#include "pages.h"

#include <cstdint>

#if defined(_WIN32)
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace sfi {

namespace {

#if !defined(_WIN32)
// For the whole pages within the bytes. False if there are none, or if the system declines.
bool advise(void * bytes, size_t size, uintptr_t page, int advice) {
    const auto base  = reinterpret_cast<uintptr_t>(bytes);
    const auto begin = (base + page - 1) / page * page, end = (base + size) / page * page;
    return begin < end && madvise(reinterpret_cast<void *>(begin), end - begin, advice) == 0;
}
#endif

} // namespace

void use_huge_pages([[maybe_unused]] ggml_backend_buffer_t buffer) {
#if defined(__linux__) && defined(MADV_HUGEPAGE)
    constexpr uintptr_t kHuge = uintptr_t(2) << 20;

    void * const base = ggml_backend_buffer_get_base(buffer);
    const size_t size = ggml_backend_buffer_get_size(buffer);
    // Upstream has already touched a KV cache, so its small pages are given back.
    if (ggml_backend_buffer_get_type(buffer) == ggml_backend_cpu_buffer_type() &&
        advise(base, size, kHuge, MADV_HUGEPAGE)) {
        advise(base, size, kHuge, MADV_DONTNEED);
    }
#endif
}

void move_weights(ggml_tensor * tensor, void * mapped) {
    const size_t size = ggml_nbytes(tensor);
    ggml_backend_tensor_set(tensor, mapped, 0, size);
#if defined(_WIN32)
    // Pages that were not locked leave the working set. Those at the ends may hold a neighbour, and be locked for it.
    constexpr size_t kEnd = 64 << 10;
    if (size > 2 * kEnd) {
        VirtualUnlock(static_cast<char *>(mapped) + kEnd, size - 2 * kEnd);
    }
#else
    advise(mapped, size, uintptr_t(sysconf(_SC_PAGESIZE)), MADV_DONTNEED);
#endif
}

} // namespace sfi
