#include "choice.h"

#include "chat-peg-parser.h"
#include "json-schema-to-grammar.h"

#include <cctype>

namespace {

using Texts = std::vector<std::string>;

// Of a trigger's start, which upstream makes of these five kinds and atomics.
Texts spellings(const common_peg_arena & arena, common_peg_parser_id id) {
    const auto & node = arena.get(id);
    if (const auto * literal = std::get_if<common_peg_literal_parser>(&node)) {
        return {literal->literal};
    }
    if (const auto * token = std::get_if<common_peg_token_parser>(&node)) {
        return {token->piece};
    }
    if (const auto * tag = std::get_if<common_peg_tag_parser>(&node)) {
        return spellings(arena, tag->child);
    }
    Texts found;
    if (const auto * choice = std::get_if<common_peg_choice_parser>(&node)) {
        for (const auto child : choice->children) {
            const Texts more = spellings(arena, child);
            found.insert(found.end(), more.begin(), more.end());
        }
    } else if (const auto * sequence = std::get_if<common_peg_sequence_parser>(&node)) {
        found = {""};
        for (const auto child : sequence->children) {
            Texts longer;
            for (const auto & end : spellings(arena, child)) {
                for (const auto & start : found) {
                    longer.push_back(start + end);
                }
            }
            found = std::move(longer);
        }
    } else {
        found = spellings(arena, std::get<common_peg_atomic_parser>(node).child);
    }
    return found;
}

std::string grammar_of(const common_peg_arena & arena) {
    return build_grammar([&](const auto & builder) { arena.build_grammar(builder); });
}

// The same GBNF, with `prefix` before the name of each rule.
std::string renamed(const std::string & grammar, const std::string & prefix) {
    std::string result;
    char        closer  = 0; // of the literal, class or count that is open
    bool        in_name = false;
    for (size_t i = 0; i < grammar.size(); i++) {
        const char c       = grammar[i];
        const bool is_name = !closer && (std::isalnum(static_cast<unsigned char>(c)) || c == '-');
        if (is_name && !in_name) {
            result += prefix;
        }
        in_name = is_name;
        result += c;
        if (!closer) {
            closer = c == '"' ? '"' : c == '[' ? ']' : c == '{' ? '}' : '\0';
        } else if (c == '\\') {
            result += grammar[++i];
        } else if (c == closer) {
            closer = 0;
        }
    }
    return result;
}

} // namespace

Texts sfi::call_starts(const common_chat_params & params) {
    Texts starts;
    for (const auto & trigger : params.grammar_triggers) {
        if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD) {
            starts.push_back(string_strip(trigger.value));
        }
    }
    for (common_peg_parser_id id = 0; id < params.parser.size(); id++) {
        const auto * rule = std::get_if<common_peg_rule_parser>(&params.parser.get(id));
        if (rule && rule->start != COMMON_PEG_INVALID_PARSER_ID) {
            const Texts more = spellings(params.parser, rule->start);
            starts.insert(starts.end(), more.begin(), more.end());
        }
    }
    return starts;
}

void sfi::forbid_text(common_chat_params & required) {
    if (required.grammar.empty()) {
        return;
    }
    common_peg_arena arena = required.parser;
    for (common_peg_parser_id id = 0; id < arena.size(); id++) {
        const auto * tag = std::get_if<common_peg_tag_parser>(&arena.get(id));
        if (tag && tag->tag == common_chat_peg_builder::CONTENT) {
            arena.get(id) = common_peg_space_parser{};
        }
    }
    required.grammar      = grammar_of(arena);
    required.grammar_lazy = false;
}

void sfi::forbid_calls(common_chat_params & params, const common_chat_params & calls) {
    const Texts starts = call_starts(calls);
    if (starts.empty()) {
        return;
    }
    params.grammar      = grammar_of(build_peg_parser(
        [&](common_peg_parser_builder & p) { return p.literal(params.generation_prompt) + p.until_one_of(starts); }));
    params.grammar_lazy = false;
    params.grammar_triggers.clear();
}

void sfi::allow_either(common_chat_params & params, const common_chat_params & other) {
    params.grammar = "root ::= a-root | b-root\n" + renamed(params.grammar, "a-") + renamed(other.grammar, "b-");
    params.preserved_tokens.insert(params.preserved_tokens.end(), other.preserved_tokens.begin(),
                                   other.preserved_tokens.end());
}
