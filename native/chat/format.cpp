// From messages to a prompt, and to the grammar and parser of its reply.
#include "format.h"

#include "answer.h"
#include "choice.h"
#include "effort.h"
#include "generic.h"
#include "sfi-chat.h"

#include "json-schema-to-grammar.h"

#include <cstring>
#include <utility>

using sfi::json;

struct sfi_template {
    const llama_model *       model;
    common_chat_templates_ptr templates;
};

namespace {

// U+FDD0, with which sfi_gguf/chat/prompt/escape.py breaks up the spelling of a special token.
constexpr const char * shield = "\xEF\xB7\x90";

std::vector<std::string> spellings(const llama_vocab * vocab, int attributes) {
    std::vector<std::string> found;
    for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); token++) {
        if (llama_vocab_get_attr(vocab, token) & attributes) {
            found.emplace_back(llama_vocab_get_text(vocab, token));
        }
    }
    return found;
}

common_chat_templates_inputs read_inputs(const json & request) {
    common_chat_templates_inputs inputs;
    inputs.messages            = common_chat_msgs_parse_oaicompat(request.at("messages"));
    inputs.tools               = common_chat_tools_parse_oaicompat(request.value("tools", json()));
    inputs.tool_choice         = COMMON_CHAT_TOOL_CHOICE_NONE;
    inputs.parallel_tool_calls = request.at("parallel").get<bool>();
    inputs.reasoning_format    = COMMON_REASONING_FORMAT_DEEPSEEK;
    inputs.enable_thinking     = request.at("thinking").get<bool>();
    if (request.at("continues").get<bool>()) {
        inputs.continue_final_message = COMMON_CHAT_CONTINUATION_AUTO;
    }
    for (const auto & [name, value] : request.at("kwargs").items()) {
        inputs.chat_template_kwargs[name] = value.dump();
    }
    return inputs;
}

// The format of a reply that may or must call `inputs.tools`. `plain` is that of a reply without them.
common_chat_params with_calls(const common_chat_templates * templates, common_chat_templates_inputs inputs,
                              const common_chat_params & plain, bool generic) {
    if (!generic) {
        return common_chat_templates_apply(templates, inputs);
    }
    common_chat_params params = plain;
    sfi::expect_calls(params, inputs);
    return params;
}

// The prompt shows the tools as the caller wrote them, whichever may be called, so that a choice does not change its
// start. Grammars come from `callable` and `schema`, which are in the form that upstream reads rightly.
sfi_format apply(const sfi_template & chat, const json & request, common_chat_prompt & prompt) {
    const common_chat_templates * templates = chat.templates.get();
    common_chat_templates_inputs  inputs    = read_inputs(request);
    const bool                    generic   = request.at("generic_tools").get<bool>();
    const bool                    has_json  = request.contains("schema");
    const auto                    choice    = common_chat_tool_choice_parse_oaicompat(request.at("tool_choice"));

    if (generic) {
        inputs.tools.clear();
    }
    common_chat_params params = common_chat_templates_apply(templates, inputs);
    prompt                    = std::exchange(params.prompt, {});

    std::shared_ptr<common_chat_params> calls;
    if (auto callable = common_chat_tools_parse_oaicompat(request.at("callable")); !callable.empty()) {
        auto calling        = inputs;
        calling.tools       = std::move(callable);
        calling.tool_choice = choice == COMMON_CHAT_TOOL_CHOICE_NONE ? COMMON_CHAT_TOOL_CHOICE_AUTO
                              : has_json                             ? COMMON_CHAT_TOOL_CHOICE_REQUIRED
                                                                     : choice;
        // The template runs again, and might fail on `callable`.
        calling.chat_template_kwargs["tools"] = request.at("tools").dump();

        calls         = std::make_shared<common_chat_params>(with_calls(templates, calling, params, generic));
        calls->prompt = {};
        if (calling.tool_choice == COMMON_CHAT_TOOL_CHOICE_REQUIRED &&
            (has_json || !request.at("continues").get<bool>())) {
            sfi::forbid_text(*calls);
        }
    }

    if (has_json && choice != COMMON_CHAT_TOOL_CHOICE_REQUIRED) {
        inputs.json_schema = request.at("schema").dump();
        params             = common_chat_templates_apply(templates, inputs);
        params.prompt      = {};
        if (params.grammar.empty()) { // a few of upstream's formats ignore a schema
            sfi::expect_json(params, request.at("schema"));
        }
        if (calls && choice == COMMON_CHAT_TOOL_CHOICE_AUTO && !calls->grammar.empty()) {
            sfi::allow_either(params, *calls);
        } else {
            calls.reset();
        }
    } else if (calls && choice == COMMON_CHAT_TOOL_CHOICE_NONE) {
        sfi::forbid_calls(params, *std::exchange(calls, nullptr));
    } else if (calls) {
        params = std::move(*std::exchange(calls, nullptr));
    }
    string_replace_all(params.grammar, shield, "");
    string_replace_all(params.generation_prompt, shield, "");
    return {chat.model, std::make_shared<common_chat_params>(std::move(params)), std::move(calls)};
}

} // namespace

const char * sfi_template_open(const llama_model * model, const char * request, sfi_template ** out) {
    return sfi::answer([&] {
        const sfi::Effort         effort(0, 0);
        common_chat_templates_ptr templates;
        try {
            templates = common_chat_templates_init(model, json::parse(request).at("source"));
        } catch (const std::exception &) {
            effort.check(); // upstream loses the cause
            throw;
        }
        const auto vocab  = llama_model_get_vocab(model);
        const json caps   = common_chat_templates_get_caps(templates.get());
        const auto source = [&](const char * name) { return common_chat_templates_source(templates.get(), name); };

        json result = {
            {"source", source("") + source("tool_use")},
            {"system", caps.at("supports_system_role")},
            {"tools", caps.at("supports_tools").get<bool>() && caps.at("supports_tool_calls").get<bool>()},
            {"controls", spellings(vocab, LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN)},
            {"added", spellings(vocab, LLAMA_TOKEN_ATTR_USER_DEFINED)},
        };
        *out = new sfi_template{model, std::move(templates)};
        return result;
    });
}

const char * sfi_format_chat(const sfi_template * chat, const char * request, sfi_format ** out) {
    return sfi::answer([&] {
        const json         given = json::parse(request);
        const sfi::Effort  effort(std::strlen(request), given.at("messages").size());
        common_chat_prompt prompt;
        sfi_format         format = apply(*chat, given, prompt);

        json parts = json::array();
        for (const auto & part : prompt.parts) {
            parts.push_back({{"text", part.text}, {"input", part.is_input}});
        }
        json result = {
            {"parts", std::move(parts)},
            {"stops", format.params->additional_stops},
            {"markers", format.params->preserved_tokens},
            {"reasoning_start", format.params->thinking_start_tag},
            {"reasoning_end", format.params->thinking_end_tags},
            {"call_starts", sfi::call_starts(*format.params)},
        };
        *out = new sfi_format(std::move(format));
        return result;
    });
}

const char * sfi_format_raw(const llama_model * model, const char * request, sfi_format ** out) {
    return sfi::answer([&] {
        auto params = std::make_shared<common_chat_params>();
        if (const json given = json::parse(request); given.contains("schema")) {
            params->grammar = json_schema_to_grammar(given.at("schema"));
        }
        *out = new sfi_format{model, std::move(params), nullptr};
        return json::object();
    });
}

void sfi_template_free(sfi_template * chat) { delete chat; }

void sfi_format_free(sfi_format * format) { delete format; }
