// A limit on the time and memory that a chat template may take.
#pragma once

#include <cstddef>

namespace sfi {

// While one lives, Jinja on this thread throws once it has done too much for a request of this size.
struct Effort {
    Effort(size_t n_bytes, size_t n_messages);
    ~Effort();

    void check() const; // throws if it has
};

} // namespace sfi
