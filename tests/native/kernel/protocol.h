// What a runner and tests/support/kernel_runner.py say to each other: arrays of bytes, each behind its size.
// The runner sends its kernel's name. Then, for each call, it gets a Request and sends the output and the slots.
// For a layer with codes it also sends the rows found, the ladder and the count of rows read, and for a step that
// watches rows, its peaks.
#pragma once

#include "op/op.h"

#include <cstdio>
#include <cstring>
#include <optional>
#include <vector>

#if defined(_WIN32)
#include <fcntl.h>
#include <io.h>
#endif

using Bytes = std::vector<char>;

// Each array has its exact size, so that a sanitizer sees any access past its end.
inline Bytes receive() {
    uint64_t size = 0;
    if (std::fread(&size, sizeof size, 1, stdin) != 1) {
        return {};
    }
    Bytes bytes(size);
    bytes.resize(size ? std::fread(bytes.data(), 1, size, stdin) : 0);
    return bytes;
}

inline void send(const void * data, uint64_t size) {
    std::fwrite(&size, sizeof size, 1, stdout);
    if (size) {
        std::fwrite(data, 1, size, stdout);
    }
    std::fflush(stdout);
}

inline void greet(const char * kernel) {
#if defined(_WIN32)
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    send(kernel, std::strlen(kernel));
}

struct Request {
    struct Header {
        sfi::Shape shape;
        int32_t    n_threads; // or multiprocessors
        int32_t    new_layer;
        int32_t    q_head_stride;
        int32_t    k_stride;
        int32_t    v_stride;
    };

    Header header;
    Bytes  q, k, v, mask, sinks, step;

    static std::optional<Request> next() {
        const Bytes bytes = receive();
        if (bytes.size() != sizeof(Header)) {
            return std::nullopt;
        }
        Header header;
        std::memcpy(&header, bytes.data(), sizeof header);
        return Request{header, receive(), receive(), receive(), receive(), receive(), receive()};
    }

    // All but the state and the output. `place` gives the address at which the op finds an array.
    template <class F> sfi::Params params(F place) const {
        const auto at = [&](const Bytes & bytes) -> const void * { return bytes.empty() ? nullptr : place(bytes); };

        sfi::Params p{};
        p.shape          = header.shape;
        p.q              = static_cast<const char *>(at(q));
        p.q_head_stride  = header.q_head_stride;
        p.q_token_stride = p.q_head_stride * p.shape.n_head;
        p.k              = static_cast<const char *>(at(k));
        p.k_stride       = header.k_stride;
        p.v              = static_cast<const char *>(at(v));
        p.v_stride       = header.v_stride;
        p.mask           = static_cast<const uint16_t *>(at(mask));
        p.sink_logits    = static_cast<const float *>(at(sinks));
        p.step           = static_cast<const sfi::Step *>(at(step));
        return p;
    }
};
