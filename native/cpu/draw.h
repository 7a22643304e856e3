// Sparse reading: which far rows a chunk of a prompt attends to. docs/attention.md has the method.
#pragma once

#include "group.h"

namespace sfi::cpu {

constexpr int kChunk = 128; // tokens that share one draw

// The rows before a chunk. It reads the first, the near and the sampled ones whatever its queries are.
struct Landscape {
    static constexpr int kFirst   = 64;
    static constexpr int kNear    = 256;
    static constexpr int kSampled = 192;

    static constexpr int kLeastPosition = kFirst + kSampled + kNear;

    Range far;
    int   stride; // of the sampled rows
    int   first_sampled;

    explicit Landscape(int position) :
        far{kFirst, position - kNear},
        stride(far.size() / kSampled),
        first_sampled(far.begin + position / kChunk % stride) {}

    int sampled(int i) const { return first_sampled + i * stride; }
};

// The stages of a draw, in order. The team syncs after each.
class Draw {
  public:
    Draw(const Shape & s, int n_threads, Arena & arena);

    // Takes the keys' mean and spread from the sample.
    void begin(const Params & p, const Landscape & land, const Team & team) const;

    Rows sample() const { return {{0, Landscape::kSampled}, sample_}; }

    // Call this when a group has read the sample and nothing else.
    void note_sample(const QueryGroup & group, int n_queries) const;

    // `held` has the first, near and sampled rows.
    void choose_probes(const Params & p, const Landscape & land, const Partials & held, const Team & team) const;

    void draw_rows(const Params & p, const Landscape & land, const Team & team) const;

    void close_gaps(const Landscape & land, const Team & team) const;

    Rows rows_of(int kv_head) const;

  private:
    // A query's softmax over the sample.
    struct Sampled {
        float max;
        float mass;
    };

    // kPanel probes. For a key's bytes b, the logit is about unit * (weights . b) + offset.
    struct Probes {
        float unit[kPanel];
        float offset[kPanel];
        float bar[kPanel]; // the logit from which a row is certain to be read
    };

    struct Scratch;

    void measure_keys(const Params & p, const Landscape & land, int kv_head) const;
    void choose_probes(const Params & p, const Landscape & land, const Partials & held, int head,
                       const Scratch & t) const;
    void add_probe(const Params & p, int token, int head, float bar) const;
    void grade(const Params & p, int kv_head, Range rows, const Scratch & t) const;
    int  draw(const Landscape & land, int kv_head, Range rows, const float * grades) const;

    int8_t * weights_of(int kv_head, int panel) const {
        return weights_ + size_t(kv_head * n_panels_ + panel) * kPanel * s_.d_k;
    }

    Shape s_;
    int   n_panels_;    // for each KV head
    int   n_stretches_; // the same

    JobQueue           queue_;
    int32_t *          sample_;
    Sampled *          sampled_;     // [n_tokens][n_head]
    float *            mean_;        // [n_head_kv][d_k]
    float *            spread_;      // the same
    std::atomic<int> * n_probes_;    // [n_head_kv]
    Probes *           probes_;      // [n_head_kv][n_panels]
    int8_t *           weights_;     // [n_head_kv][n_panels] panels
    int32_t *          rows_;        // [n_head_kv][n_kv]
    float *            log_weights_; // the same
    int *              counts_;      // [n_head_kv][n_stretches]; in the end the first is their sum
    char *             scratch_;     // [n_threads]
};

} // namespace sfi::cpu
