// Writes a cache to a file as llama.cpp does, but in small pieces, and stops when it is told to.
#include "llama-context.h"
#include "llama-impl.h"
#include "llama-io.h"
#include "llama-memory.h"
#include "llama-mmap.h"
#include "sfi.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

namespace {

class Writer : public llama_io_write_i {
  public:
    // Not "wb": ext4 starts to flush a truncated file when it is closed, and deleting it then waits for the disk.
    Writer(const char * path, const int32_t * cancel) : file_(path, "ab"), cancel_(cancel) {}

    void write(const void * data, size_t size) override {
        if (cancel_ && *cancel_) {
            throw std::runtime_error("it was cancelled");
        }
        file_.write_raw(data, size);
        n_bytes_ += size;
    }

    void write_tensor(ggml_tensor * tensor, size_t offset, size_t size) override {
        for (size_t done = 0; done < size; done += piece_.size()) {
            piece_.resize(std::min(size - done, size_t(8) << 20));
            ggml_backend_tensor_get(tensor, piece_.data(), offset + done, piece_.size());
            write(piece_.data(), piece_.size());
        }
    }

    size_t n_bytes() override { return n_bytes_; }

  private:
    llama_file               file_;
    const volatile int32_t * cancel_;
    std::vector<uint8_t>     piece_;
    size_t                   n_bytes_ = 0;
};

} // namespace

int64_t sfi_save_cache(llama_context * ctx, const char * path, const int32_t * cancel) {
    ctx->synchronize();
    try {
        Writer         writer(path, cancel);
        const uint32_t header[] = {LLAMA_STATE_SEQ_MAGIC, LLAMA_STATE_SEQ_VERSION, 0}; // the last counts tokens
        writer.write(header, sizeof(header));
        if (const llama_memory_i * memory = ctx->get_memory()) {
            memory->state_write(writer, 0, 0);
        }
        return int64_t(writer.n_bytes());
    } catch (const std::exception & error) {
        LLAMA_LOG_ERROR("%s: %s\n", __func__, error.what());
        return 0;
    }
}
