#pragma once

#include "chat.h"

#include <memory>

// Shared, so that a writer may outlive its format. The prompt has been taken out of `params`.
struct sfi_format {
    const llama_model *                       model;
    std::shared_ptr<const common_chat_params> params;
    std::shared_ptr<const common_chat_params> calls; // if set, the parser of a reply that has calls and no text
};
