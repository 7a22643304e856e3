#include "effort.h"

#include "jinja/utils.h"

#include <cmath>
#include <stdexcept>

namespace {

// In bytes made or copied. A statement counts as 64.
constexpr double base     = 512e6;
constexpr double per_byte = 1e3;  // of a request
constexpr double per_pair = 32e3; // of messages: some templates go through all of them for each one

thread_local double left = INFINITY;

} // namespace

void jinja::spend(size_t size, size_t count) {
    if ((left -= double(size) * double(count)) < 0) {
        throw std::runtime_error("it takes too much time or memory");
    }
}

sfi::Effort::Effort(size_t n_bytes, size_t n_messages) {
    left = base + per_byte * double(n_bytes) + per_pair * double(n_messages) * double(n_messages);
}

sfi::Effort::~Effort() { left = INFINITY; }

void sfi::Effort::check() const { jinja::spend(0); }
