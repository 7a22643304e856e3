// From messages to a prompt, and to the grammar and parser of its reply.
#include "format.h"

#include "answer.h"
#include "generic.h"
#include "sfi-chat.h"

#include "json-schema-to-grammar.h"

#include <algorithm>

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
    inputs.tool_choice         = common_chat_tool_choice_parse_oaicompat(request.at("tool_choice"));
    inputs.parallel_tool_calls = request.at("parallel").get<bool>();
    inputs.json_schema         = request.contains("schema") ? request.at("schema").dump() : "";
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

common_chat_params apply(const common_chat_templates * templates, const json & request) {
    common_chat_templates_inputs inputs  = read_inputs(request);
    const bool                   generic = request.at("generic_tools").get<bool>();

    // The prompt lists every tool, so that naming one does not change its start.
    std::vector<common_chat_tool> allowed = inputs.tools;
    if (request.contains("only")) {
        const std::string only  = request.at("only");
        const auto        other = [&](const common_chat_tool & tool) { return tool.name != only; };
        allowed.erase(std::remove_if(allowed.begin(), allowed.end(), other), allowed.end());
    }
    if (generic) {
        inputs.tools.clear();
    }
    common_chat_params params = common_chat_templates_apply(templates, inputs);

    if (inputs.tools.size() != allowed.size() && inputs.tool_choice != COMMON_CHAT_TOOL_CHOICE_NONE) {
        inputs.tools = allowed;
        if (generic) {
            sfi::expect_calls(params, inputs);
        } else {
            common_chat_prompt prompt = std::move(params.prompt);
            params                    = common_chat_templates_apply(templates, inputs);
            params.prompt             = std::move(prompt);
        }
    }
    if (!inputs.json_schema.empty() && params.grammar.empty()) { // a few of upstream's formats ignore a schema
        sfi::expect_json(params, request.at("schema"));
    }
    string_replace_all(params.grammar, shield, "");
    string_replace_all(params.generation_prompt, shield, "");
    return params;
}

} // namespace

const char * sfi_template_open(const llama_model * model, const char * request, sfi_template ** out) {
    return sfi::answer([&] {
        auto       templates = common_chat_templates_init(model, json::parse(request).at("source"));
        const auto vocab     = llama_model_get_vocab(model);
        const json caps      = common_chat_templates_get_caps(templates.get());
        const auto source    = [&](const char * name) { return common_chat_templates_source(templates.get(), name); };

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
        auto params = std::make_shared<common_chat_params>(apply(chat->templates.get(), json::parse(request)));

        json parts = json::array();
        for (const auto & part : params->prompt.parts) {
            parts.push_back({{"text", part.text}, {"input", part.is_input}});
        }
        params->prompt = {};

        json result = {
            {"parts", std::move(parts)},
            {"stops", params->additional_stops},
            {"markers", params->preserved_tokens},
            {"reasoning_end", params->thinking_end_tags},
        };
        *out = new sfi_format{chat->model, std::move(params)};
        return result;
    });
}

const char * sfi_format_raw(const llama_model * model, const char * request, sfi_format ** out) {
    return sfi::answer([&] {
        auto params = std::make_shared<common_chat_params>();
        if (const json given = json::parse(request); given.contains("schema")) {
            params->grammar = json_schema_to_grammar(given.at("schema"));
        }
        *out = new sfi_format{model, std::move(params)};
        return json::object();
    });
}

void sfi_template_free(sfi_template * chat) { delete chat; }

void sfi_format_free(sfi_format * format) { delete format; }
