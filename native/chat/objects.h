// GBNF for JSON objects. Upstream's json-schema-to-grammar.cpp declares and calls these.
#pragma once

#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

namespace sfi {

using Names   = std::vector<std::string>;
using AddRule = std::function<std::string(const std::string & name, const std::string & body)>;

// An object whose required properties keep their order, while the optional ones may come anywhere. "*" stands for any
// number of undeclared ones. `members` names the rule of each property with its value.
std::string any_order(const Names & required, const Names & optional,
                      const std::unordered_map<std::string, std::string> & members, const AddRule & add_rule);

// A string that is none of `names`, however it is escaped.
std::string other_key(const Names & names, const std::string & char_rule);

} // namespace sfi
