// A way for an app to cancel.
#include "llama.h"
#include "sfi.h"

void sfi_set_cancel_flag(llama_context * ctx, int32_t * flag) {
    const ggml_abort_callback is_set = [](void * data) { return *static_cast<volatile int32_t *>(data) != 0; };
    llama_set_abort_callback(ctx, flag ? is_set : nullptr, flag);
}
