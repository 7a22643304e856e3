// Holds a reply to its tool_choice, in any of upstream's formats.
#pragma once

#include "chat.h"

namespace sfi {

// What the calls of a format begin with. Empty if only a pattern can tell.
std::vector<std::string> call_starts(const common_chat_params & params);

// Upstream lets a required call wait behind any amount of text.
void forbid_text(common_chat_params & required);

// `calls` is the format that `params` would have if calls were allowed.
void forbid_calls(common_chat_params & params, const common_chat_params & calls);

// Widens the grammar of `params` by that of `other`. Neither may be lazy.
void allow_either(common_chat_params & params, const common_chat_params & other);

} // namespace sfi
