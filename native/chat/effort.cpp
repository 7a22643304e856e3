#include "effort.h"

#include "jinja/utils.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace {

// In bytes made or copied. A statement counts as 64.
constexpr double base     = 512e6;
constexpr double per_byte = 16e3; // of a request: many templates go through all messages for each one
constexpr double most     = 8e9;

thread_local double left = INFINITY;

} // namespace

void jinja::spend(size_t size, size_t count) {
    if ((left -= double(size) * double(count)) < 0) {
        throw std::runtime_error("it takes too much time or memory");
    }
}

sfi::Effort::Effort(size_t n_bytes) { left = std::min(base + per_byte * double(n_bytes), most); }

sfi::Effort::~Effort() { left = INFINITY; }

void sfi::Effort::check() const { jinja::spend(0); }
