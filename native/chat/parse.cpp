// Splits a reply into text, reasoning and tool calls. Unlike common_chat_parse, it tells whether and how far it got.
#include "answer.h"
#include "sfi-chat.h"
#include "writer.h"

#include "chat-peg-parser.h"

#include <algorithm>

using sfi::json;

namespace {

std::unique_ptr<common_chat_peg_mapper> mapper(common_chat_format format, common_chat_msg & message) {
    switch (format) {
        case COMMON_CHAT_FORMAT_PEG_GEMMA4: return std::make_unique<common_chat_peg_gemma4_mapper>(message);
        case COMMON_CHAT_FORMAT_PEG_MINIMAX_M3: return std::make_unique<common_chat_peg_minimax_m3_mapper>(message);
        default: return std::make_unique<common_chat_peg_mapper>(message);
    }
}

common_peg_parse_flags flags(const std::string & mode) {
    if (mode == "growing") {
        return COMMON_PEG_PARSE_FLAG_LENIENT;
    }
    return COMMON_PEG_PARSE_FLAG_COMPLETE |
           (mode == "ended" ? COMMON_PEG_PARSE_FLAG_LENIENT : COMMON_PEG_PARSE_FLAG_NONE);
}

struct Cut {
    size_t      start, stop; // in the reply
    std::string mark;
};

// The part of a reply that is parsed.
struct Excerpt {
    size_t           length;
    std::vector<Cut> cuts;

    common_chat_input of(const sfi_writer & writer) const {
        common_chat_input input;
        size_t            at = 0;
        for (const Cut & cut : cuts) {
            input.append(writer.input.substr(at, writer.n_start + cut.start - at));
            input.append(cut.mark, INT32_MAX); // an ordinary token
            at = writer.n_start + cut.stop;
        }
        input.append(writer.input.substr(at, writer.n_start + length - at));
        return input;
    }

    size_t in_reply(size_t byte) const {
        for (const Cut & cut : cuts) {
            byte += byte > cut.start ? cut.stop - cut.start - cut.mark.size() : 0;
        }
        return byte;
    }
};

json parse(const sfi_writer & writer, const common_chat_params & format, const Excerpt & part,
           const std::string & mode) {
    common_chat_input        input = part.of(writer);
    common_peg_parse_context ctx(std::move(input.text), std::move(input.tokens), flags(mode));
    const auto               result = format.parser.parse(ctx);
    if (result.fail()) {
        return {{"ok", false}};
    }

    common_chat_msg message;
    mapper(format.format, message)->from_ast(ctx.ast, result);

    size_t end = writer.n_start, reasoning_end = writer.n_start;
    ctx.ast.visit(result, [&](const common_peg_ast_node & node) {
        if (node.tag == common_chat_peg_builder::CONTENT || node.tag == common_chat_peg_builder::REASONING) {
            end = std::max(end, node.end);
        }
        if (node.tag == common_chat_peg_builder::REASONING) {
            reasoning_end = std::max(reasoning_end, node.end);
        }
    });

    json calls = json::array();
    for (const auto & call : message.tool_calls) {
        calls.push_back({{"id", call.id}, {"name", call.name}, {"arguments", call.arguments}});
    }
    return {
        {"ok", true},
        {"text", std::move(message.content)},
        {"reasoning", std::move(message.reasoning_content)},
        {"calls", std::move(calls)},
        {"end", part.in_reply(end - writer.n_start)},
        {"reasoning_end", part.in_reply(reasoning_end - writer.n_start)},
    };
}

} // namespace

const char * sfi_writer_parse(sfi_writer * writer, const char * request) {
    return sfi::answer([&] {
        const json given = json::parse(request);
        for (const auto & piece : given.at("add")) {
            writer->input.append(piece.at("text"), piece.at("token").get<llama_token>());
        }
        Excerpt part{given.at("length").get<size_t>(), {}};
        for (const auto & cut : given.at("cuts")) {
            part.cuts.push_back({cut.at(0).get<size_t>(), cut.at(1).get<size_t>(), cut.at(2).get<std::string>()});
        }
        const std::string mode = given.at("mode");
        if (writer->format.calls) {
            json calls = parse(*writer, *writer->format.calls, part, mode);
            if (calls.at("ok").get<bool>() && string_strip(calls.at("text")).empty()) {
                calls["text"] = "";
                return calls;
            }
        }
        return parse(*writer, *writer->format.params, part, mode);
    });
}
