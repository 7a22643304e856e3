#pragma once

#include "ggml-backend.h"

namespace sfi {

// Asks Linux to back a CPU buffer with huge pages as it is used. Whatever the buffer holds may become zeros.
// A step walks gigabytes and the scout gathers scattered rows, so with small pages both wait for the TLB.
void use_huge_pages(ggml_backend_buffer_t buffer);

// Copies a tensor from a mapped file, and takes the file's pages out of this process. They can still be read.
void move_weights(ggml_tensor * tensor, void * mapped);

} // namespace sfi
