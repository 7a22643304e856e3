// llama.cpp's quantizer, for a caller that has the rows but no GGUF file of them.
#include "llama-ext.h"
#include "llama-impl.h"
#include "sfi.h"

#include <exception>
#include <memory>
#include <vector>

int32_t sfi_choose_types(const sfi_outline * outline, int32_t file_type, sfi_tensor * tensors, int32_t n_tensors) try {
    llama_quant_model_desc desc = {};
    desc.architecture           = outline->architecture;
    desc.n_layer                = uint32_t(outline->n_layers);
    desc.n_head                 = uint32_t(outline->n_heads);
    desc.n_head_kv              = uint32_t(outline->n_kv_heads);

    const llama_model_quantize_params                               params = llama_model_quantize_default_params();
    const std::unique_ptr<llama_model, decltype(&llama_model_free)> model(llama_quant_model_from_metadata(&desc),
                                                                          llama_model_free);
    const std::unique_ptr<quantize_state_impl, decltype(&llama_quant_free)> state(
        llama_quant_init(model.get(), &params), llama_quant_free);

    std::vector<ggml_tensor>   shapes(n_tensors);
    std::vector<ggml_tensor *> pointers;
    for (int32_t i = 0; i < n_tensors; i++) {
        ggml_tensor & shape = shapes[i];
        shape.type          = GGML_TYPE_F32;
        shape.ne[0]         = tensors[i].n_columns;
        shape.ne[1]         = tensors[i].n_rows;
        shape.ne[2] = shape.ne[3] = 1;
        pointers.push_back(ggml_set_name(&shape, tensors[i].name));
    }
    std::vector<ggml_type> types(n_tensors);
    llama_quant_compute_types(state.get(), llama_ftype(file_type), pointers.data(), types.data(), types.size());
    for (int32_t i = 0; i < n_tensors; i++) {
        tensors[i].type = types[i];
    }
    return true;
} catch (const std::exception & error) {
    LLAMA_LOG_ERROR("%s\n", error.what());
    return false;
}

int32_t sfi_quantize_rows(int32_t type, const float * values, int64_t n_rows, int64_t n_columns, void * stored) {
    const size_t n_bytes = ggml_quantize_chunk(ggml_type(type), values, stored, 0, n_rows, n_columns, nullptr);
    return ggml_validate_row_data(ggml_type(type), stored, n_bytes);
}
