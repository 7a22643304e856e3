#include "objects.h"

#include "common.h"
#include "trie.h"

#include <stdexcept>

namespace {

// To write each optional property at most once takes a rule for each set of them. Past this, they may repeat.
constexpr size_t max_rules      = 128;
constexpr int    max_key_length = 200;

const std::string comma = R"( "," space )";

// What may follow the characters that lead to `node`, with the closing quote.
std::string key_rest(const common_trie & trie, size_t node, const std::string & char_rule, int depth) {
    if (depth > max_key_length) {
        throw std::invalid_argument("JSON schema has a property name of over 200 characters");
    }
    std::string taken, options = trie.nodes[node].pattern < 0 ? R"("\"" | )" : "";
    for (const auto & [symbol, child] : trie.nodes[node].children) {
        if (symbol.value >= ' ' && symbol.value != '"' && symbol.value != '\\') {
            const std::string escaped = string_format("\\U%08X", unsigned(symbol.value));
            taken += escaped;
            options += "[" + escaped + "] " + key_rest(trie, child, char_rule, depth + 1) + " | ";
        }
    }
    return "(" + options + R"([^"\\\x00-\x1F)" + taken + "] " + char_rule + R"(* "\""))";
}

} // namespace

std::string sfi::any_order(const Names & required, const Names & optional,
                           const std::unordered_map<std::string, std::string> & members, const AddRule & add_rule) {
    Names      once, repeated;
    const bool exact = optional.size() < 16 && (required.size() + 1) << optional.size() <= max_rules;
    for (const auto & name : optional) {
        (exact && name != "*" ? once : repeated).push_back(members.at(name));
    }
    const std::string any    = repeated.empty() ? "" : add_rule("any", string_join(repeated, " | "));
    const std::string spares = any.empty() ? "" : " (" + comma + any + ")* ";

    // after[n][set] is what may follow a member, once n required ones and a set of `once` have been written.
    std::vector<Names> after(required.size() + 1, Names(size_t(1) << once.size()));
    const auto         next = [&](size_t n, size_t set) {
        Names options;
        if (n < required.size()) {
            options.push_back(members.at(required[n]) + " " + after[n + 1][set]);
        }
        for (size_t i = 0; i < once.size(); i++) {
            if (!(set >> i & 1)) {
                options.push_back(once[i] + " " + after[n][set | size_t(1) << i]);
            }
        }
        return options;
    };
    const auto either = [&](const Names & options, const std::string & lead, size_t n) {
        return options.empty() ? ""
                               : "(" + lead + "(" + string_join(options, " | ") + (n < required.size() ? "))" : "))?");
    };
    for (size_t n = after.size(); n-- > 0;) {
        for (size_t set = after[n].size(); set-- > 0;) {
            const std::string body = spares + either(next(n, set), comma, n);
            after[n][set]          = body.empty() ? "" : add_rule(string_format("after-%zu-%zu", n, set), body);
        }
    }
    Names first = next(0, 0);
    if (!any.empty()) {
        first.push_back(any + " " + after[0][0]);
    }
    return R"("{" space )" + either(first, "", 0) + R"( space "}")";
}

std::string sfi::other_key(const Names & names, const std::string & char_rule) {
    return R"("\"" )" + key_rest(common_trie(names), 0, char_rule, 0);
}
