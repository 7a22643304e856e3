// The system's pages: reserving, committing and giving back.
#pragma once

#include "ggml-backend.h"

namespace sfi {

constexpr size_t kHugePage = size_t(2) << 20;

// Addresses that take no memory, and cannot be used until they are committed. Null if there are none.
void * reserve_pages(size_t size);
void   release_pages(void * reserved, size_t size);

// Makes reserved bytes usable. They are zeros at first, and resident once they are written. False without the memory.
bool commit_pages(void * bytes, size_t size);

// Asks Linux for huge pages wherever one fits in these bytes and is committed whole.
// A step walks gigabytes and the scout gathers scattered rows, so with small pages both wait for the TLB.
void use_huge_pages(void * bytes, size_t size);

// Copies a tensor from a mapped file, and takes the file's pages out of this process. They can still be read.
void move_weights(ggml_tensor * tensor, void * mapped);

} // namespace sfi
