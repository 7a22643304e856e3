// llama.cpp checks much of a model file with assertions, and a failed one would end the app that loads it.
#include "ggml.h"
#include "sfi.h"

#include <cstdio>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <string>

namespace {

thread_local int depth = 0;

// Loading a model and making a context both catch exceptions, log them and return null. Where nothing can catch one (in
// a destructor, or past C without unwind tables), and on any other thread, the process ends as it would have.
void on_abort(const char * message) {
    if (depth > 0) {
        // It starts "FILE:LINE: ", and the folder that the file was built in tells a user nothing.
        const std::string text = message;
        throw std::runtime_error(text.substr(text.find_last_of("/\\", text.find(": ")) + 1));
    }
    std::fprintf(stderr, "%s\n", message);
}

} // namespace

void sfi_catch_aborts(int32_t on) {
    static std::mutex            mutex;
    static int                   n_open   = 0; // on all threads
    static ggml_abort_callback_t previous = nullptr;

    // A thread's first exception allocates its records, and glibc ends the process if that fails. This does it early.
    [[maybe_unused]] const volatile int n_thrown = std::uncaught_exceptions();

    const std::lock_guard<std::mutex> lock(mutex);
    depth += on ? 1 : -1;
    if (on && n_open++ == 0) {
        previous = ggml_set_abort_callback(on_abort);
    } else if (!on && --n_open == 0) {
        ggml_set_abort_callback(previous);
    }
}
