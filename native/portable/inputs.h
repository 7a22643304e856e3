// The tensors that carry a step to its graph. Each is made when a layer first asks for it, and later layers share it.
#pragma once

#include "ggml-backend.h"
#include "op/op.h"

#include <functional>
#include <map>
#include <string>
#include <type_traits>
#include <vector>

namespace sfi::portable {

class Inputs {
  public:
    struct Extent {
        int64_t ne0, ne1 = 1, ne2 = 1, ne3 = 1;
    };

    // Those that `last` are not written over, so their graph can run again.
    explicit Inputs(ggml_context * context, bool last = false) : context_(context), last_(last) {}

    // T is float, int32_t or ggml_fp16_t. `fill(step, values)` starts from zeros. It is kept for as long as the graph,
    // and must be the same function wherever the name and the extent are the same.
    template <class T, class F> ggml_tensor * get(const char * name, Extent e, F fill) {
        return get_for_all<T>(name, e, [fill](const Step * steps, T * values) { fill(*steps, values); });
    }

    // The same, where `fill` takes the steps of all the batch's tokens.
    template <class T, class F> ggml_tensor * get_for_all(const char * name, Extent e, F fill) {
        Input & input = inputs_[{name, {e.ne0, e.ne1, e.ne2, e.ne3}}];
        if (!input.tensor) {
            const ggml_type type   = std::is_same_v<T, float>     ? GGML_TYPE_F32
                                     : std::is_same_v<T, int32_t> ? GGML_TYPE_I32
                                                                  : GGML_TYPE_F16;
            ggml_tensor *   tensor = input.tensor = ggml_new_tensor_4d(context_, type, e.ne0, e.ne1, e.ne2, e.ne3);
            ggml_set_input(ggml_format_name(tensor, "sfi_%s", name));
            if (last_) {
                ggml_set_output(tensor);
            }
            input.set = [tensor, fill](const Step * steps) {
                std::vector<T> values(size_t(ggml_nelements(tensor)));
                fill(steps, values.data());
                ggml_backend_tensor_set(tensor, values.data(), 0, ggml_nbytes(tensor));
            };
        }
        return input.tensor;
    }

    void set(const Step * steps) const {
        for (const auto & entry : inputs_) {
            if (entry.second.tensor->buffer) {
                entry.second.set(steps);
            }
        }
    }

  private:
    struct Input {
        ggml_tensor *                     tensor = nullptr;
        std::function<void(const Step *)> set;
    };

    ggml_context * const                                          context_;
    const bool                                                    last_;
    std::map<std::pair<std::string, std::vector<int64_t>>, Input> inputs_;
};

} // namespace sfi::portable
