// Moves a cache to a file, from one, or to another context. As llama.cpp does it, but in small pieces, so that the
// cache is never in memory twice, and stopping when told to.
#include "accept.h"
#include "llama-context.h"
#include "llama-impl.h"
#include "llama-io.h"
#include "llama-kv-cache.h"
#include "llama-memory.h"
#include "llama-mmap.h"
#include "sfi.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <set>
#include <stdexcept>
#include <vector>

namespace {

constexpr std::array<uint32_t, 3> kHeader{LLAMA_STATE_SEQ_MAGIC, LLAMA_STATE_SEQ_VERSION, 0}; // the last counts tokens

// Passes a tensor's bytes through a small buffer.
class Pieces {
  public:
    explicit Pieces(const int32_t * cancel) : cancel_(cancel) {}

    bool is_cancelled() const { return cancel_ && *cancel_; }

    // `move` takes the buffer, the offset and the size. After a cancel it is not called again.
    template <class F> void each(size_t size, F move) {
        for (size_t done = 0; done < size && !is_cancelled(); done += piece_.size()) {
            piece_.resize(std::min(size - done, size_t(1) << 20));
            move(piece_.data(), done, piece_.size());
        }
    }

  private:
    const volatile int32_t * cancel_;
    std::vector<uint8_t>     piece_;
};

class FileWriter : public llama_io_write_i {
  public:
    // Not "wb": ext4 starts to flush a truncated file when it is closed, and deleting it then waits for the disk.
    FileWriter(const char * path, Pieces & pieces) : file_(path, "ab"), pieces_(pieces) {}

    void write(const void * data, size_t size) override {
        if (!pieces_.is_cancelled()) {
            file_.write_raw(data, size);
            n_bytes_ += size;
        }
    }

    void write_tensor(ggml_tensor * tensor, size_t offset, size_t size) override {
        pieces_.each(size, [&](void * piece, size_t at, size_t n) {
            ggml_backend_tensor_get(tensor, piece, offset + at, n);
            write(piece, n);
        });
    }

    size_t n_bytes() override { return n_bytes_; }

  private:
    llama_file file_;
    Pieces &   pieces_;
    size_t     n_bytes_ = 0;
};

class FileReader : public llama_io_read_i {
  public:
    FileReader(const char * path, Pieces & pieces) : file_(path, "rb"), pieces_(pieces) {}

    void read(void * data, size_t size) override { file_.read_raw(data, size); }

    // A cancel skips the rest. After an exception, llama.cpp would write zeros to all the rows.
    void read_tensor(ggml_tensor * tensor, size_t offset, size_t size) override {
        const size_t end = file_.tell() + size;
        pieces_.each(size, [&](void * piece, size_t at, size_t n) {
            read(piece, n);
            ggml_backend_tensor_set(tensor, piece, offset + at, n);
        });
        file_.seek(end, SEEK_SET);
    }

    size_t n_bytes() override { return file_.tell(); }

  private:
    llama_file file_;
    Pieces &   pieces_;
};

// Takes a state from one context and gives it to another. Of the tensors it keeps only where they are.
class Relay : public llama_io_write_i, public llama_io_read_i {
  public:
    // `shortened` has the tensors of which only the first `n_rows` are copied.
    Relay(Pieces & pieces, std::set<const ggml_tensor *> shortened, size_t n_rows) :
        pieces_(pieces),
        shortened_(std::move(shortened)),
        n_rows_(n_rows) {}

    void write(const void * data, size_t size) override {
        bytes_.insert(bytes_.end(), static_cast<const char *>(data), static_cast<const char *>(data) + size);
    }

    void write_tensor(ggml_tensor * tensor, size_t offset, size_t size) override {
        spans_.push_back({tensor, offset, size});
    }

    void read(void * data, size_t size) override {
        if (size > bytes_.size() - n_read_) {
            throw std::runtime_error("the caches differ");
        }
        std::memcpy(data, bytes_.data() + n_read_, size);
        n_read_ += size;
    }

    // A window's rows may be written and read in different spans.
    void read_tensor(ggml_tensor * tensor, size_t offset, size_t size) override {
        while (size > 0) {
            if (spans_.empty()) {
                throw std::runtime_error("the caches differ");
            }
            Span &       from = spans_.front();
            const size_t n    = std::min(size, from.size);
            pieces_.each(count_wanted(from, n), [&](void * piece, size_t at, size_t n_piece) {
                ggml_backend_tensor_get(from.tensor, piece, from.offset + at, n_piece);
                ggml_backend_tensor_set(tensor, piece, offset + at, n_piece);
            });
            from.offset += n, offset += n;
            from.size -= n, size -= n;
            if (from.size == 0) {
                spans_.pop_front();
            }
        }
    }

    size_t n_bytes() override { return bytes_.size(); }

  private:
    struct Span {
        const ggml_tensor * tensor;
        size_t              offset;
        size_t              size;
    };

    size_t count_wanted(const Span & from, size_t size) const {
        if (!shortened_.count(from.tensor->view_src ? from.tensor->view_src : from.tensor)) {
            return size;
        }
        return std::clamp(n_rows_ * from.tensor->nb[1], from.offset, from.offset + size) - from.offset;
    }

    Pieces &                            pieces_;
    const std::set<const ggml_tensor *> shortened_;
    const size_t                        n_rows_;
    std::vector<char>                   bytes_;
    size_t                              n_read_ = 0;
    std::deque<Span>                    spans_;
};

// K of the global layers, and V unless it is transposed.
std::set<const ggml_tensor *> global_rows(llama_context & ctx) {
    std::set<const ggml_tensor *> tensors;
    if (const llama_kv_cache * cache = sfi::find_caches(ctx.get_memory()).global) {
        for (const uint32_t il : cache->get_layer_ids()) {
            tensors.insert(cache->get_k_storage(int32_t(il)));
            tensors.insert(ctx.get_cparams().flash_attn ? cache->get_v_storage(int32_t(il)) : nullptr);
        }
    }
    return tensors;
}

// The result of `move`, or 0 if it throws or is cancelled.
template <class F> int64_t attempt(llama_context & ctx, const int32_t * cancel, F move) {
    ctx.synchronize();
    try {
        Pieces       pieces(cancel);
        const size_t result = ctx.get_memory() ? move(*ctx.get_memory(), pieces) : 0;
        return pieces.is_cancelled() ? 0 : int64_t(result);
    } catch (const std::exception & error) {
        LLAMA_LOG_ERROR("%s\n", error.what());
        return 0;
    }
}

} // namespace

int64_t sfi_save_cache(llama_context * ctx, const char * path, const int32_t * cancel) {
    return attempt(*ctx, cancel, [&](const llama_memory_i & memory, Pieces & pieces) {
        FileWriter writer(path, pieces);
        writer.write(kHeader.data(), sizeof kHeader);
        memory.state_write(writer, 0, 0);
        return writer.n_bytes();
    });
}

int64_t sfi_load_cache(llama_context * ctx, const char * path, const int32_t * cancel) {
    return attempt(*ctx, cancel, [&](llama_memory_i & memory, Pieces & pieces) {
        FileReader              reader(path, pieces);
        std::array<uint32_t, 3> header;
        reader.read(header.data(), sizeof header);
        if (header != kHeader) {
            throw std::runtime_error("it is not a cache of this version");
        }
        memory.state_read(reader, 0, 0);
        return reader.n_bytes();
    });
}

int32_t sfi_copy_cache(llama_context * ctx, llama_context * source, int32_t n_rows, const int32_t * cancel) {
    return 0 != attempt(*ctx, cancel, [&](llama_memory_i & memory, Pieces & pieces) {
               Relay relay(pieces, global_rows(*source), size_t(n_rows));
               source->get_memory()->state_write(relay, 0, 0);
               memory.state_read(relay, 0, 0);
               return relay.n_bytes();
           });
}
