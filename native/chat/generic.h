// Grammars and parsers for what a template's own format lacks. Each keeps the template's reasoning before it.
#pragma once

#include "chat.h"

namespace sfi {

// Tool calls as sfi_gguf/chat/prompt/fallbacks.py asks for them.
void expect_calls(common_chat_params & params, const common_chat_templates_inputs & inputs);

void expect_json(common_chat_params & params, const common_json & schema);

} // namespace sfi
