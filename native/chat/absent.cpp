// Parts of upstream's common/ that are not built. Only code that we never call names them, but linkers insist.
#include "build-info.h"
#include "chat-tts-norm.h"
#include "fit.h"
#include "log.h"

int          llama_build_number() { return 0; }
const char * llama_commit() { return ""; }
const char * llama_compiler() { return ""; }
const char * llama_build_target() { return ""; }

void common_log_set_prefix(common_log *, bool) {}
void common_log_set_timestamps(common_log *, bool) {}
void common_log_default_callback(ggml_log_level, const char *, void *) {}

void common_memory_breakdown_print(const llama_context *) {}

common_params_fit_status common_fit_params(const std::vector<std::string> &, llama_model_params *,
                                           llama_context_params *, float *, llama_model_tensor_buft_override *,
                                           size_t *, uint32_t, const common_fit_extra_model *, ggml_log_level) {
    return COMMON_PARAMS_FIT_STATUS_ERROR;
}

void common_chat_tts_norm_add_builtins(jinja::context &, std::shared_ptr<const common_tts_dicts>, common_tts_g2p) {}
