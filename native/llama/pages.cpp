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

void * reserve_pages(size_t size) {
#if defined(_WIN32)
    return VirtualAlloc(nullptr, size, MEM_RESERVE, PAGE_NOACCESS);
#else
    void * const pages = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    return pages == MAP_FAILED ? nullptr : pages;
#endif
}

void release_pages(void * reserved, [[maybe_unused]] size_t size) {
#if defined(_WIN32)
    VirtualFree(reserved, 0, MEM_RELEASE);
#else
    munmap(reserved, size);
#endif
}

bool commit_pages(void * bytes, size_t size) {
#if defined(_WIN32)
    return size == 0 || VirtualAlloc(bytes, size, MEM_COMMIT, PAGE_READWRITE);
#else
    const auto before = reinterpret_cast<uintptr_t>(bytes) % uintptr_t(sysconf(_SC_PAGESIZE));
    return size == 0 || mprotect(static_cast<char *>(bytes) - before, before + size, PROT_READ | PROT_WRITE) == 0;
#endif
}

void use_huge_pages([[maybe_unused]] void * bytes, [[maybe_unused]] size_t size) {
#if defined(__linux__) && defined(MADV_HUGEPAGE)
    advise(bytes, size, kHugePage, MADV_HUGEPAGE);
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
